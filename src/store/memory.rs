use std::{
    collections::hash_map,
    fmt,
    future::ready,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::{
    contract::{Claim, Hold, Store, StoreFuture, Stored, Traits},
    error::Error,
    expiry::LONGEST_TTL,
    id::RecordId,
};

const SHARDS: usize = 64;
const DEFAULT_MAX_SIZE: usize = 512 << 20;
/// Charged for each entry beside its bytes: its slot in a half-empty table, and allocator headers.
const ENTRY_OVERHEAD: usize = 224;
/// A purge scans a whole shard, so it is spaced out.
const PURGE_GAP: Duration = Duration::from_millis(500);

/// Keeps records in the process's memory. They end with it, so a retry after a restart runs again.
///
/// When full, it refuses new keys until records expire. It never evicts a live one.
#[derive(Clone)]
pub struct MemoryStore(Arc<Table>);

struct Table {
    shards: [Mutex<Shard>; SHARDS],
    size: AtomicUsize,
    max_size: AtomicUsize,
}

#[derive(Default)]
struct Shard {
    entries: HashMap<RecordId, Entry>,
    first_expiry: Option<Instant>,
    last_purge: Option<Instant>,
}

struct Entry {
    state: State,
    bytes: Bytes,
    expires: Instant,
}

#[derive(PartialEq)]
enum State {
    Held,
    Abandoned,
    Recorded,
}

impl MemoryStore {
    /// The one store of this process, whichever worker asks for it.
    pub fn shared() -> Self {
        static SHARED: LazyLock<MemoryStore> = LazyLock::new(MemoryStore::isolated);
        SHARED.clone()
    }

    /// A new, empty store, for a test. Only its clones share its records, so do not call this
    /// inside `HttpServer::new`.
    pub fn isolated() -> Self {
        Self(Arc::new(Table {
            shards: std::array::from_fn(|_| Mutex::default()),
            size: AtomicUsize::new(0),
            max_size: AtomicUsize::new(DEFAULT_MAX_SIZE),
        }))
    }

    /// Sets the size at which this store and its clones refuse new keys. The default is 512 MiB.
    ///
    /// Handlers that are already running still get their responses recorded.
    pub fn max_size(self, bytes: usize) -> Self {
        self.0.max_size.store(bytes, Relaxed);
        self
    }

    fn claim_now(&self, id: RecordId, trace: &[u8], ttl: Duration) -> Result<Claim, Error> {
        let (table, now) = (&self.0, Instant::now());
        if table.is_full() {
            for shard in &table.shards {
                table.purge(&mut shard.lock(), now);
            }
        }
        let mut shard = table.shard(id).lock();
        table.purge(&mut shard, now);

        let held =
            || Entry { state: State::Held, bytes: Bytes::copy_from_slice(trace), expires: now };
        let earlier = match shard.entries.entry(id) {
            hash_map::Entry::Vacant(_) if table.is_full() => return Err(Error::Full),
            hash_map::Entry::Vacant(slot) => {
                table.size.fetch_add(slot.insert(held()).size(), Relaxed);
                None
            }
            hash_map::Entry::Occupied(slot) => match slot.into_mut() {
                entry if entry.is_expired(now) => {
                    table.replace(entry, held());
                    None
                }
                entry if entry.state == State::Held => return Ok(Claim::Busy),
                entry if entry.state == State::Recorded => {
                    return Ok(Claim::Recorded(entry.bytes.clone()));
                }
                entry => {
                    entry.state = State::Held;
                    Some(entry.bytes.clone())
                }
            },
        };
        let hold =
            MemoryHold { table: Some(Arc::clone(table)), id, ttl, is_recovery: earlier.is_some() };
        Ok(Claim::held(hold, earlier))
    }
}

impl Store for MemoryStore {
    fn claim<'a>(&'a self, id: RecordId, trace: &'a [u8], ttl: Duration) -> StoreFuture<'a, Claim> {
        Box::pin(ready(self.claim_now(id, trace, ttl)))
    }

    fn remove(&self, id: RecordId) -> StoreFuture<'_, bool> {
        let removed = match self.0.shard(id).lock().entries.entry(id) {
            hash_map::Entry::Occupied(slot) if slot.get().state != State::Held => {
                self.0.size.fetch_sub(slot.get().size(), Relaxed);
                !slot.remove().is_expired(Instant::now())
            }
            _ => false,
        };
        Box::pin(ready(Ok(removed)))
    }

    fn peek(&self, id: RecordId) -> StoreFuture<'_, Option<Stored>> {
        let shard = self.0.shard(id).lock();
        let live = shard.entries.get(&id).filter(|entry| !entry.is_expired(Instant::now()));
        Box::pin(ready(Ok(live.map(|Entry { state, bytes, .. }| match state {
            State::Held => Stored::Held(bytes.clone()),
            State::Abandoned => Stored::Interrupted(bytes.clone()),
            State::Recorded => Stored::Recorded(bytes.clone()),
        }))))
    }

    fn traits(&self) -> Traits {
        Traits { is_in_process: true, ..Traits::default() }
    }

    fn describe(&self) -> String {
        match Arc::ptr_eq(&self.0, &Self::shared().0) {
            true => "the memory store of this process".to_owned(),
            false => "an isolated memory store, which only its clones share".to_owned(),
        }
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

impl Table {
    fn shard(&self, id: RecordId) -> &Mutex<Shard> {
        &self.shards[id.shard(SHARDS)]
    }

    fn is_full(&self) -> bool {
        self.size.load(Relaxed) >= self.max_size.load(Relaxed)
    }

    fn replace(&self, entry: &mut Entry, new: Entry) {
        // Wraps, and so subtracts, when the new entry is smaller.
        let growth = new.size().wrapping_sub(entry.size());
        self.size.fetch_add(growth, Relaxed);
        *entry = new;
    }

    fn purge(&self, shard: &mut Shard, now: Instant) {
        if shard.first_expiry.is_none_or(|first| first > now)
            || shard.last_purge.is_some_and(|last| now < last + PURGE_GAP)
        {
            return;
        }
        let expired = shard.entries.extract_if(|_, entry| entry.is_expired(now));
        let freed = expired.map(|(_, entry)| entry.size()).sum();
        self.size.fetch_sub(freed, Relaxed);
        shard.entries.shrink_to(shard.entries.len() * 2);

        let free = shard.entries.values().filter(|e| e.state != State::Held);
        shard.first_expiry = free.map(|entry| entry.expires).min();
        shard.last_purge = Some(now);
    }
}

impl Entry {
    fn size(&self) -> usize {
        self.bytes.len() + ENTRY_OVERHEAD
    }

    fn is_expired(&self, now: Instant) -> bool {
        self.state != State::Held && self.expires <= now
    }
}

struct MemoryHold {
    /// Taken when the claim ends.
    table: Option<Arc<Table>>,
    id: RecordId,
    ttl: Duration,
    is_recovery: bool,
}

impl MemoryHold {
    /// Ends the claim, leaving what `next` makes of its entry.
    fn end(&mut self, next: impl FnOnce(&Entry) -> Option<Entry>) {
        let Some(table) = self.table.take() else {
            return;
        };
        let shard = &mut *table.shard(self.id).lock();
        let hash_map::Entry::Occupied(mut slot) = shard.entries.entry(self.id) else {
            return;
        };
        if let Some(entry) = next(slot.get()) {
            let first = shard.first_expiry.unwrap_or(entry.expires);
            shard.first_expiry = Some(first.min(entry.expires));
            table.replace(slot.get_mut(), entry);
        } else {
            table.size.fetch_sub(slot.remove().size(), Relaxed);
        }
    }

    fn leave_trace(&mut self) {
        let ttl = self.ttl;
        self.end(|held| Some(trace_of(held, after(ttl))));
    }
}

fn trace_of(held: &Entry, expires: Instant) -> Entry {
    Entry { state: State::Abandoned, bytes: held.bytes.clone(), expires }
}

fn after(ttl: Duration) -> Instant {
    Instant::now() + ttl.min(LONGEST_TTL)
}

impl Hold for MemoryHold {
    fn complete(&mut self, record: Bytes, ttl: Duration) -> StoreFuture<'_, ()> {
        let entry = Entry { state: State::Recorded, bytes: record, expires: after(ttl) };
        self.end(|_| Some(entry));
        Box::pin(async { Ok(()) })
    }

    fn checkpoint(&mut self, trace: Bytes) -> StoreFuture<'_, ()> {
        let replaced = self.table.as_ref().and_then(|table| {
            let mut shard = table.shard(self.id).lock();
            let entry = shard.entries.get_mut(&self.id)?;
            table
                .replace(entry, Entry { state: State::Held, bytes: trace, expires: entry.expires });
            Some(())
        });
        Box::pin(ready(replaced.ok_or(Error::ClaimLost)))
    }

    fn release(&mut self) -> StoreFuture<'_, ()> {
        let is_recovery = self.is_recovery;
        self.end(|held| is_recovery.then(|| trace_of(held, held.expires)));
        Box::pin(async { Ok(()) })
    }

    fn abandon(&mut self) -> StoreFuture<'_, ()> {
        self.leave_trace();
        Box::pin(async { Ok(()) })
    }
}

impl Drop for MemoryHold {
    fn drop(&mut self) {
        self.leave_trace();
    }
}
