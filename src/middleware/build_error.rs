use std::fmt;

use crate::store;

/// Why the middleware cannot start.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// The TTL is zero, which would protect nothing.
    #[error("`ttl` must be above zero")]
    ZeroTtl,

    /// The size cap is zero, which would keep no response.
    #[error("`max_response_size` must be above zero")]
    ZeroResponseSize,

    /// The store cannot be used.
    #[error("cannot use {store}: {source}")]
    #[non_exhaustive]
    Store {
        /// Which store, and where.
        store: String,
        /// The cause.
        source: store::Error,
    },
}

impl BuildError {
    /// For a start that actix makes, which drops the cause.
    pub(super) fn announce(&self) {
        let message = format!("the idempotency middleware cannot start: {self}");
        if log::log_enabled!(log::Level::Error) {
            log::error!("{message}");
        } else {
            eprintln!("{message}");
        }
    }
}

impl fmt::Debug for BuildError {
    /// The message, since this is what `main` prints for an error.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Lets `?` work in a `main` that returns `io::Result`.
impl From<BuildError> for std::io::Error {
    fn from(error: BuildError) -> Self {
        Self::other(error)
    }
}
