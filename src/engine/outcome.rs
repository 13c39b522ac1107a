//! What became of a keyed request, for logs and metrics.

use std::{
    fmt,
    time::{Duration, Instant},
};

use actix_web::HttpResponse;
use futures_util::FutureExt;

use super::{Settings, within_limit};
use crate::store::{Error, RecordId, StoreFuture};

/// What became of a keyed request. It is in the response's extensions, and is passed to
/// [`Builder::observe`](crate::Builder::observe).
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub(super) kind: OutcomeKind,
    pub(super) record_id: Option<RecordId>,
    pub(super) is_recovery: bool,
    pub(super) wait_time: Duration,
    store_time: Duration,
}

/// The ways in which a keyed request ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OutcomeKind {
    /// The handler ran, and retries get its response.
    Recorded,
    /// The handler ran, and retries get a 410.
    NotKept,
    /// The handler ran, and the store has not taken its record: it failed, or the lease was lost.
    RecordFailed,
    /// The handler ran, and a retry runs it again.
    Released,
    /// The handler was interrupted, or does not know what it did. A retry is a recovery.
    Unknown,
    /// The handler ran without protection: no marker, no scope, or a [`Fallback`](crate::Fallback).
    Unprotected,
    /// The handler did not run, and the first response was given again.
    Replayed,
    /// The handler did not run, and the request was refused with this code.
    Refused(&'static str),
    /// The handler did not run, because the upload or the scope extractor failed.
    Failed,
}

impl Outcome {
    pub(crate) fn new() -> Self {
        Self {
            kind: OutcomeKind::Unknown,
            record_id: None,
            is_recovery: false,
            wait_time: Duration::ZERO,
            store_time: Duration::ZERO,
        }
    }

    /// How the request ended.
    pub fn kind(&self) -> OutcomeKind {
        self.kind
    }

    /// The operation's id. `None` if the request ended before it had a valid key and a scope.
    pub fn record_id(&self) -> Option<RecordId> {
        self.record_id
    }

    /// Whether the handler ran after an interrupted attempt.
    pub fn is_recovery(&self) -> bool {
        self.is_recovery
    }

    /// The time spent waiting for another request with the same key.
    pub fn wait_time(&self) -> Duration {
        self.wait_time
    }

    /// The time spent in store calls.
    pub fn store_time(&self) -> Duration {
        self.store_time
    }

    /// Makes a store call, within its time limit, and counts its time.
    pub(super) fn timed<'a, T>(
        &mut self,
        call: impl FnOnce() -> StoreFuture<'a, T>,
    ) -> impl Future<Output = Result<T, Error>> {
        let started = Instant::now();
        within_limit(call()).inspect(move |_| self.store_time += started.elapsed())
    }

    pub(super) fn report(self, settings: Option<&Settings>, response: Option<&mut HttpResponse>) {
        if let Some(observe) = settings.and_then(|settings| settings.options.observe.as_ref()) {
            observe(&self);
        }
        if let Some(response) = response {
            response.extensions_mut().insert(self);
        }
    }
}

impl OutcomeKind {
    /// A label for metrics, such as `replayed`, or a refusal's code.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Recorded => "recorded",
            Self::NotKept => "not_kept",
            Self::RecordFailed => "record_failed",
            Self::Released => "released",
            Self::Unknown => "unknown",
            Self::Unprotected => "unprotected",
            Self::Replayed => "replayed",
            Self::Refused(code) => code,
            Self::Failed => "failed",
        }
    }
}

impl fmt::Display for OutcomeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
