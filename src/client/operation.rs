//! What the caller learns about an operation, however it ends.

use http::HeaderValue;

/// An operation's key and attempts. It is in the extensions of the last response:
/// `response.extensions().get::<Operation>()`.
#[derive(Clone, Debug)]
pub struct Operation {
    pub(super) key: Option<HeaderValue>,
    pub(super) attempts: u32,
}

impl Operation {
    /// The key that every attempt carried, if any. Send it again to continue the operation later.
    pub fn key(&self) -> Option<&str> {
        self.key.as_ref()?.to_str().ok()
    }

    /// How many attempts were started.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }
}

/// An operation that got no response. It may still have run.
///
/// ```
/// use actix_web_idempotency::client::RetryError;
///
/// fn key_to_resume(error: &reqwest_middleware::Error) -> Option<&str> {
///     RetryError::of(error)?.operation().key()
/// }
/// ```
#[derive(Debug, thiserror::Error)]
#[error(
    "no response after {} attempts (idempotency key {}): {failure}",
    operation.attempts,
    operation.key().unwrap_or("not set")
)]
pub struct RetryError {
    pub(super) operation: Operation,
    #[source]
    pub(super) failure: Failure,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Attempt(#[from] reqwest_middleware::Error),
    #[error("the deadline passed")]
    Deadline,
}

impl RetryError {
    /// Finds this inside the error that `send` returned.
    pub fn of(error: &reqwest_middleware::Error) -> Option<&Self> {
        match error {
            reqwest_middleware::Error::Middleware(error) => error.downcast_ref(),
            reqwest_middleware::Error::Reqwest(_) => None,
        }
    }

    /// The operation's key and attempts.
    pub fn operation(&self) -> &Operation {
        &self.operation
    }

    /// The last error, or `None` if the deadline cut the last attempt short.
    pub fn last_error(&self) -> Option<&reqwest_middleware::Error> {
        match &self.failure {
            Failure::Attempt(error) => Some(error),
            Failure::Deadline => None,
        }
    }
}
