//! Wakes a duplicate when a holder in this process lets go, so that it need not poll.
//!
//! This is only a hint about how to wait. The store alone says who holds an id. So ids may share a
//! slot: a waiter then polls, or wakes early.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use tokio::sync::{Notify, futures::Notified};

use crate::store::RecordId;

const SLOTS: usize = 1024;

/// The tag of each slot's latest holder, or zero.
static HOLDERS: [AtomicU64; SLOTS] = [const { AtomicU64::new(0) }; SLOTS];
static BELLS: [Notify; SLOTS] = [const { Notify::const_new() }; SLOTS];
static WAITERS: AtomicUsize = AtomicUsize::new(0);

fn slot(id: &RecordId) -> usize {
    (id.tag() % SLOTS as u64) as usize
}

/// Wakes the id's waiters when dropped.
pub(super) struct Holder(pub(super) RecordId);

impl Holder {
    pub(super) fn new(id: RecordId) -> Self {
        HOLDERS[slot(&id)].store(id.tag(), SeqCst);
        Self(id)
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let _ = HOLDERS[slot(&self.0)].compare_exchange(self.0.tag(), 0, SeqCst, SeqCst);
        if WAITERS.load(SeqCst) > 0 {
            BELLS[slot(&self.0)].notify_waiters();
        }
    }
}

/// Counts as waiting until it is dropped.
pub(super) struct Waiter(());

impl Waiter {
    pub(super) fn new() -> Self {
        WAITERS.fetch_add(1, SeqCst);
        Self(())
    }

    /// Ends when the id's next holder in this process lets go. Says whether there is one now.
    pub(super) fn listen(&self, id: &RecordId) -> (Notified<'static>, bool) {
        (BELLS[slot(id)].notified(), HOLDERS[slot(id)].load(SeqCst) == id.tag())
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        WAITERS.fetch_sub(1, SeqCst);
    }
}
