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
        HELD[id.shard(SHARDS)].lock().entry(id).or_default().holders += 1;
        Self(id)
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        if let Entry::Occupied(mut entry) = HELD[self.0.shard(SHARDS)].lock().entry(self.0) {
            match entry.get_mut() {
                Held { holders: 1, .. } => drop(entry.remove()),
                Held { holders, bell } => (*holders, *bell) = (*holders - 1, None),
            }
        }
    }
}

/// Ends when a holder in this process lets go. `None` if there is none.
pub(super) fn let_go(id: RecordId) -> Option<impl Future<Output = ()>> {
    let mut shard = HELD[id.shard(SHARDS)].lock();
    let mut bell = shard.get_mut(&id)?.bell.get_or_insert_default().subscribe();
    Some(async move { bell.changed().await.unwrap_or_default() })
}
