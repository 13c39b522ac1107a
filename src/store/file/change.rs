//! A key's next state, as it goes into the journal and then into the key's files.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::store::{expiry, id::RecordId};

#[derive(Clone)]
pub(super) struct Change {
    pub(super) id: RecordId,
    pub(super) kind: Kind,
    /// Orders one key's changes across processes.
    pub(super) stamp: u64,
    /// In milliseconds since the Unix epoch.
    pub(super) expires: u64,
    pub(super) bytes: Bytes,
}

/// The order of the variants is the journal's format.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Kind {
    Trace,
    Record,
    Nothing,
}

impl Change {
    /// Call it with the key's lock held.
    pub(super) fn new(id: RecordId, kind: Kind, bytes: Bytes, expires: u64) -> Self {
        // Microseconds, which never go back or repeat within a process.
        static LAST: AtomicU64 = AtomicU64::new(0);
        LAST.fetch_max(since_epoch().as_micros() as u64, Relaxed);
        Self { id, kind, stamp: LAST.fetch_add(1, Relaxed), expires, bytes }
    }
}

pub(super) fn expiry_after(ttl: Duration) -> u64 {
    now() + expiry::millis(ttl)
}

/// In milliseconds since the Unix epoch.
pub(super) fn now() -> u64 {
    since_epoch().as_millis() as u64
}

fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
