//! Lifetimes, and when it is worth looking for expired entries.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// A century: as good as for ever, and safe to add to any clock.
pub(crate) const LONGEST_TTL: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A lifetime in whole milliseconds, never zero.
#[inline]
pub(super) fn millis(ttl: Duration) -> u64 {
    ttl.clamp(Duration::from_millis(1), LONGEST_TTL).as_millis() as u64
}

pub(super) fn in_whole_millis(ttl: Duration) -> Duration {
    Duration::from_millis(millis(ttl))
}

/// The time between sweeps: a minute, or the shortest TTL in use, but at least a second.
pub(super) struct SweepInterval(AtomicU64);

impl SweepInterval {
    pub(super) fn new() -> Self {
        Self(AtomicU64::new(60))
    }

    pub(super) fn note_ttl(&self, ttl: Duration) {
        let seconds = ttl.as_secs().max(1);
        if seconds < self.0.load(Relaxed) {
            self.0.fetch_min(seconds, Relaxed);
        }
    }

    pub(super) fn get(&self) -> Duration {
        Duration::from_secs(self.0.load(Relaxed))
    }
}
