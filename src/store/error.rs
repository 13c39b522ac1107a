use std::{error::Error as StdError, io};

/// Why a store could not answer. It reaches logs, and never a response.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The disk or the server failed, or cannot be reached.
    #[error("{0}")]
    Unavailable(#[source] Box<dyn StdError + Send + Sync>),

    /// The store has no room for a new key.
    #[error("the store is full")]
    Full,

    /// The id holds something that cannot be read.
    #[error("the stored entry is damaged, or from a newer release; `forget` removes it")]
    Damaged,

    /// The call passed its time limit.
    #[error("the store did not answer in time")]
    TimedOut,

    /// The claim's lease ended and another request took the id.
    #[error("the claim's lease ended and another request took the key")]
    ClaimLost,

    /// The store does not implement this method, which has a default that only fails.
    #[error("the store does not implement `{0}`")]
    Unsupported(&'static str),
}

impl Error {
    /// Wraps a driver's error, or a message, as [`Error::Unavailable`].
    pub fn unavailable(source: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self::Unavailable(source.into())
    }
}

impl From<io::Error> for Error {
    fn from(source: io::Error) -> Self {
        Self::unavailable(source)
    }
}

/// Lets `?` work in a `main` that returns `io::Result`.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
