//! What a step is told, and how it fails.

use std::{error::Error as StdError, fmt};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use crate::store;

/// What a step's closure is given.
#[derive(Clone)]
pub struct Step {
    pub(crate) key: String,
    pub(crate) is_recovery: bool,
}

impl Step {
    /// A UUID to pass on as another service's idempotency key, or as a reference to look the work up
    /// by. It is the same on every attempt.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Whether an earlier attempt at this step failed or was cut off, and may have done the work.
    pub fn is_recovery(&self) -> bool {
        self.is_recovery
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").field("is_recovery", &self.is_recovery).finish_non_exhaustive()
    }
}

/// Why a step has no value.
///
/// `?` turns it into an `actix_web::Error` wherever it would the closure's own error. For a handler
/// with an error type of its own, implement `From<StepFault>` for that and call
/// [`flatten`](Self::flatten).
#[derive(Debug)]
pub enum StepError<E> {
    /// The closure's own error. If there is a next attempt, it runs the step again as a recovery.
    Failed(E),
    /// The step could not be started, or its value could not be stored or read.
    Fault(StepFault),
}

/// What kept a step from running or from counting as finished. Its message names the step and the
/// cause, and is logged. As an answer it tells the client neither.
#[derive(Debug, thiserror::Error)]
#[error("step {name:?}: {reason}")]
pub struct StepFault {
    name: String,
    pub(crate) reason: Reason,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Reason {
    #[error("its name was used twice in one attempt")]
    RepeatedName,
    #[error("it cannot start before the upload has ended; read the body first")]
    UploadUnfinished,
    #[error("the key's steps belong to another request")]
    OtherRequest,
    #[error("it has run, but its value cannot be stored: {0}")]
    Unwritable(String),
    #[error(
        "it has finished and will not run again, but its stored value no longer fits its type: {0}"
    )]
    Unreadable(String),
    #[error("its request has ended")]
    Ended,
    #[error("the scope and the key must not be empty")]
    Unnamed,
    #[error("another call with its key is still running")]
    Busy,
    #[error("an earlier attempt was interrupted, and `when_interrupted` refuses")]
    Interrupted,
    #[error("the process is shutting down")]
    ShuttingDown,
    #[error(transparent)]
    Store(#[from] store::Error),
}

impl StepFault {
    /// Whether the same call may work later, as when the store is down or the key is busy.
    pub fn is_temporary(&self) -> bool {
        match &self.reason {
            Reason::Store(error) => !matches!(error, store::Error::Unsupported(_)),
            reason => matches!(reason, Reason::Busy | Reason::ShuttingDown),
        }
    }
}

impl<E> StepError<E> {
    pub(crate) fn fault(name: &str, reason: impl Into<Reason>) -> Self {
        let fault = StepFault { name: name.to_owned(), reason: reason.into() };
        log::log!(
            if fault.is_temporary() { log::Level::Warn } else { log::Level::Error },
            "{fault}"
        );
        Self::Fault(fault)
    }

    /// Converts to an error type that takes both the closure's error and a fault.
    pub fn flatten<F: From<E> + From<StepFault>>(self) -> F {
        match self {
            Self::Failed(error) => error.into(),
            Self::Fault(fault) => fault.into(),
        }
    }
}

impl<E: fmt::Display> fmt::Display for StepError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(error) => error.fmt(f),
            Self::Fault(fault) => fault.fmt(f),
        }
    }
}

impl<E: fmt::Debug + fmt::Display> StdError for StepError<E> {}

/// CBOR describes itself, and unlike JSON keeps every float and any kind of map key.
pub(crate) fn encode(value: &impl Serialize, max_size: usize) -> Result<Bytes, Reason> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes)
        .map_err(|error| Reason::Unwritable(error.to_string()))?;
    if bytes.len() > max_size {
        return Err(Reason::Unwritable("it is larger than `max_response_size`".to_owned()));
    }
    Ok(bytes.into())
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Reason> {
    // serde's message may quote the value, which is sealed for a reason.
    ciborium::from_reader(bytes)
        .map_err(|_| Reason::Unreadable(std::any::type_name::<T>().to_owned()))
}
