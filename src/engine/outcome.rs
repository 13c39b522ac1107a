//! What became of a keyed request, for logs and metrics.

use std::{fmt, time::Duration};

use actix_web::http::{Method, StatusCode};

use super::route::Route;
use crate::{operation::timing::Timing, store::RecordId};

/// What became of a keyed request. It is in the response's extensions, and is passed to
/// [`Builder::observe`](crate::Builder::observe).
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub(super) kind: OutcomeKind,
    pub(super) record_id: Option<RecordId>,
    pub(super) is_recovery: bool,
    pub(super) timing: Timing,
    pub(super) route: Option<&'static Route>,
    pub(super) method: &'static Method,
    pub(super) status: Option<StatusCode>,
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
    /// The handler ran without effect, and a retry runs as a first attempt.
    Released,
    /// The handler was interrupted, answered 5xx, or does not know what it did. A retry is a recovery.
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
    #[inline]
    pub(super) fn new(method: &Method) -> Self {
        static METHODS: [Method; 4] = [Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
        Self {
            // No other has an outcome.
            method: METHODS.iter().find(|known| **known == *method).unwrap_or(&METHODS[0]),
            route: None,
            status: None,
            kind: OutcomeKind::Unknown,
            record_id: None,
            is_recovery: false,
            timing: Timing::default(),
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

    /// The route's pattern, such as `/orders/{id}`, or `None` where no route matches. It is never the
    /// caller's text, so it is safe as a label.
    pub fn route(&self) -> Option<&'static str> {
        Some(&self.route?.pattern)
    }

    /// The request's method.
    pub fn method(&self) -> &'static Method {
        self.method
    }

    /// The answer's status. `None` if the handler panicked or was cut off.
    pub fn status(&self) -> Option<StatusCode> {
        self.status
    }

    /// Whether the handler ran after an interrupted attempt.
    pub fn is_recovery(&self) -> bool {
        self.is_recovery
    }

    /// The time spent waiting for another request with the same key.
    pub fn wait_time(&self) -> Duration {
        self.timing.waiting
    }

    /// The time spent in store calls. Unless the app has an observer, only calls that had to wait count.
    pub fn store_time(&self) -> Duration {
        self.timing.in_store
    }

    pub(super) fn of_kind(self, kind: OutcomeKind) -> Self {
        Self { kind, ..self }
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
