//! The ids that this process holds, so that its duplicates are woken instead of polling.
//!
//! This is only a hint about how to wait. The store alone says who holds an id.

use std::{collections::hash_map::Entry, sync::LazyLock};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::store::RecordId;

const SHARDS: usize = 16;

static HELD: LazyLock<[Mutex<HashMap<RecordId, Held>>; SHARDS]> = LazyLock::new(Default::default);

#[derive(Default)]
struct Held {
    /// The next holder may arrive before the last one has left.
    holders: usize,
    /// Dropped to wake the waiters.
    bell: Option<watch::Sender<()>>,
}

/// Wakes the id's waiters when dropped.
pub(super) struct Holder(pub(super) RecordId);

impl Holder {
    pub(super) fn new(id: RecordId) -> Self {
        update(id, |held| held.holders += 1);
        Self(id)
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        update(self.0, |held| (held.holders, held.bell) = (held.holders - 1, None));
    }
}

/// Listens for the id's next holder in this process to let go.
pub(super) struct Waiter {
    id: RecordId,
    /// Taken by `drop`.
    bell: Option<watch::Receiver<()>>,
    /// If not, the holder is in another process, or has not heard from the store yet.
    pub(super) has_holder: bool,
}

impl Waiter {
    pub(super) fn new(id: RecordId) -> Self {
        update(id, |held| Self {
            id,
            bell: Some(held.bell.get_or_insert_default().subscribe()),
            has_holder: held.holders > 0,
        })
    }

    pub(super) async fn woken(&mut self) {
        if let Some(bell) = &mut self.bell {
            let _ = bell.changed().await;
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        update(self.id, |_| self.bell = None);
    }
}

/// An entry lasts while it has a holder or a waiter.
fn update<T>(id: RecordId, change: impl FnOnce(&mut Held) -> T) -> T {
    let mut shard = HELD[id.shard(SHARDS)].lock();
    let mut entry = match shard.entry(id) {
        Entry::Occupied(entry) => entry,
        vacant => vacant.insert_entry(Held::default()),
    };
    let result = change(entry.get_mut());
    if entry.get().holders == 0 && entry.get().bell.as_ref().is_none_or(watch::Sender::is_closed) {
        entry.remove();
    }
    result
}
