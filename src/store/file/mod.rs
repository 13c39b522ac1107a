//! The default store: records in cacache, claims in lockfiles.

mod cache;
mod default_folder;
mod directory;
mod flush;
mod line;
mod lockfile;
mod pool;
mod private;
mod protocol;
mod sweep;

use std::{
    fmt,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use parking_lot::Mutex;

use self::{directory::Directory, flush::Durability, lockfile::Lockfile, protocol::Found};
use super::{Claim, Error, Hold, RecordId, Store, StoreFuture, expiry};

/// Keeps records in a directory, shared by every worker and process that sees it.
///
/// Locks are the kernel's, so a dead process frees its keys at once. A record survives a killed
/// process at once, and a power cut within a second. Expired records are swept in the background.
/// All file operations run on the store's own threads.
///
/// A network volume must provide server-side locks and must not cache "not found".
///
/// ```
/// use actix_web_idempotency::{Idempotency, store::FileStore};
///
/// # let dir = tempfile::tempdir().unwrap();
/// let store = FileStore::new(dir.path()).durable(true);
/// assert!(Idempotency::builder().scope(|_| Some("all")).store(store).build().is_ok());
/// ```
#[derive(Clone)]
pub struct FileStore {
    path: PathBuf,
    durability: Durability,
    directory: OnceLock<Arc<Directory>>,
}

impl FileStore {
    /// A store in `dir`, which is created, private to the user, when the middleware is built.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { path: dir.into(), durability: Durability::Soon, directory: OnceLock::new() }
    }

    /// Syncs each claim and record to disk before the request goes on. Off by default.
    pub fn durable(mut self, durable: bool) -> Self {
        self.durability = if durable { Durability::Now } else { Durability::Soon };
        self
    }

    /// A store in the user's cache directory.
    pub(crate) fn for_this_program() -> Result<Self, Error> {
        Ok(Self::new(default_folder::find()?))
    }

    fn directory(&self) -> Result<&Arc<Directory>, Error> {
        if let Some(directory) = self.directory.get() {
            return Ok(directory);
        }
        let opened = Directory::open(&self.path)?;
        Ok(self.directory.get_or_init(|| opened))
    }
}

impl Store for FileStore {
    fn claim<'a>(&'a self, id: RecordId, trace: &'a [u8], ttl: Duration) -> StoreFuture<'a, Claim> {
        Box::pin(async move {
            let (directory, durability) = (self.directory()?, self.durability);
            let trace = Bytes::copy_from_slice(trace);
            let claim = move |dir: &Directory| dir.claim(id, trace, ttl, durability);
            // Nobody waits for a late win and no handler ran, so it must not look interrupted.
            let undo = |found| {
                if let Ok(Found::Free(lockfile, _)) = found {
                    let _ = protocol::release(lockfile);
                }
            };
            Ok(match directory.run_or_undo(claim, undo).await? {
                Found::Record(record) => Claim::Recorded(record),
                Found::Busy => Claim::Busy,
                Found::Free(lockfile, trace) => {
                    let hold = FileHold {
                        directory: Arc::clone(directory),
                        lockfile: Some(Arc::new(Mutex::new(Some(lockfile)))),
                        durability,
                        trace_ttl: Some(ttl),
                    };
                    Claim::held(hold, trace)
                }
            })
        })
    }

    fn remove(&self, id: RecordId) -> StoreFuture<'_, bool> {
        Box::pin(async move { self.directory()?.run(move |dir| dir.remove(id)).await })
    }

    fn describe(&self) -> String {
        let path = std::path::absolute(&self.path);
        let path = path.as_ref().unwrap_or(&self.path);
        format!("the file store in {}", path.display())
    }

    fn open(&self) -> Result<(), Error> {
        self.directory().map(drop)
    }
}

impl fmt::Debug for FileStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FileStore").field(&self.path).finish()
    }
}

struct FileHold {
    directory: Arc<Directory>,
    /// Shared with the pool, so that a call that timed out can be repeated. `None` once ended.
    lockfile: Option<Arc<Mutex<Option<Lockfile>>>>,
    durability: Durability,
    /// `None` once a release has been asked for, even one that timed out.
    trace_ttl: Option<Duration>,
}

impl FileHold {
    /// Runs `step` on the pool, and ends the hold if it succeeds.
    fn end(
        &mut self,
        step: impl FnOnce(&Directory, &mut Option<Lockfile>) -> Result<(), Error> + Send + 'static,
    ) -> StoreFuture<'_, ()> {
        Box::pin(async move {
            if let Some(slot) = self.lockfile.clone() {
                let job = move |dir: &Directory| step(dir, &mut slot.lock());
                self.directory.run(job).await?;
                self.lockfile = None;
            }
            Ok(())
        })
    }
}

impl Hold for FileHold {
    fn complete(&mut self, record: Bytes, ttl: Duration) -> StoreFuture<'_, ()> {
        let durability = self.durability;
        self.end(move |dir, slot| dir.complete(slot, record, ttl, durability))
    }

    fn release(&mut self) -> StoreFuture<'_, ()> {
        self.trace_ttl = None;
        self.abandon()
    }

    fn abandon(&mut self) -> StoreFuture<'_, ()> {
        let trace_ttl = self.trace_ttl;
        self.end(move |_, slot| Ok(let_go(slot, trace_ttl)?))
    }
}

impl Drop for FileHold {
    fn drop(&mut self) {
        if let Some(slot) = self.lockfile.take() {
            let trace_ttl = self.trace_ttl;
            // Even closing a file can block. If this fails, the claim's own trace stands.
            self.directory.pool.spawn(move || drop(let_go(&mut slot.lock(), trace_ttl)));
        }
    }
}

fn let_go(slot: &mut Option<Lockfile>, trace_ttl: Option<Duration>) -> std::io::Result<()> {
    match (slot.take(), trace_ttl) {
        (Some(lockfile), Some(ttl)) => protocol::abandon(lockfile, ttl),
        (Some(lockfile), None) => protocol::release(lockfile),
        (None, _) => Ok(()),
    }
}

/// In milliseconds since the Unix epoch.
fn expiry_after(ttl: Duration) -> u64 {
    now() + expiry::millis(ttl)
}

fn now() -> u64 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    since_epoch.as_millis() as u64
}
