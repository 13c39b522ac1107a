//! The store and its holds: the worker's side, which never waits for the disk.

use std::{
    fmt,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{
    cache::Bucket,
    change::{Kind, expiry_after},
    default_folder,
    directory::Directory,
    jobs::{Done, Job, LockState, SharedLock},
    upkeep,
};
use crate::store::{
    batch::{Batch, Batches},
    contract::{Claim, Hold, Store, StoreFuture, Stored},
    error::Error,
    id::RecordId,
    transfer::LARGE,
};

/// Keeps records in a directory, shared by every worker and process that sees it.
///
/// A claim is on disk before its handler starts, and a record before its response leaves. Locks are
/// the kernel's, so a dead process frees its keys at once. Expired records leave as fast as new ones
/// come. No worker ever waits for the disk.
///
/// A network volume must provide server-side locks and must not cache "not found".
///
/// ```
/// use actix_web_idempotency::{Idempotency, store::FileStore};
///
/// # let dir = tempfile::tempdir().unwrap();
/// let store = FileStore::new(dir.path());
/// assert!(Idempotency::builder().scope(|_| Some("all")).store(store).build().is_ok());
/// ```
#[derive(Clone)]
pub struct FileStore {
    path: PathBuf,
    is_durable: bool,
    dispatcher: OnceLock<Arc<Dispatcher>>,
}

impl FileStore {
    /// A store in `dir`, which is created, private to the user, when the middleware is built.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { path: dir.into(), is_durable: true, dispatcher: OnceLock::new() }
    }

    /// With `false`, requests do not wait for the disk. A power cut can then lose the last second's
    /// records, and their retries run again without being told.
    ///
    /// It has an effect only on a local file system on Linux. Elsewhere every change is synced.
    pub fn durable(self, durable: bool) -> Self {
        Self { is_durable: durable, ..Self::new(self.path) }
    }

    /// A store in the user's cache directory.
    pub(crate) fn for_this_program() -> Result<Self, Error> {
        Ok(Self::new(default_folder::find()?))
    }

    fn dispatcher(&self) -> Result<&Arc<Dispatcher>, Error> {
        if let Some(dispatcher) = self.dispatcher.get() {
            return Ok(dispatcher);
        }
        let directory = upkeep::open(&self.path)?;
        let opened = Dispatcher { directory, is_durable: self.is_durable, batches: Batches::new() };
        Ok(self.dispatcher.get_or_init(|| Arc::new(opened)))
    }
}

impl Store for FileStore {
    fn claim<'a>(&'a self, id: RecordId, trace: &'a [u8], ttl: Duration) -> StoreFuture<'a, Claim> {
        Box::pin(async move {
            let dispatcher = self.dispatcher()?;
            let keys = &dispatcher.directory.keys;
            if let Some(record) =
                keys.is_local.then(|| Bucket::new(&keys.root, id).cached()).flatten()
            {
                return Ok(Claim::Recorded(record));
            }
            let job = Job::Claim { id, trace: Bytes::copy_from_slice(trace), ttl };
            Ok(match dispatcher.run(job, false).await? {
                Answer::Record(record) => Claim::Recorded(record),
                Answer::Won(mut hold) => {
                    hold.trace_ttl = Some(ttl);
                    let earlier = hold.earlier_expiry.map(|_| hold.trace.clone());
                    Claim::held(hold, earlier)
                }
                Answer::Other => Claim::Busy,
            })
        })
    }

    fn remove(&self, id: RecordId) -> StoreFuture<'_, bool> {
        Box::pin(
            async move { self.dispatcher()?.on_pool(move |this| this.directory.remove(id)).await },
        )
    }

    fn peek(&self, id: RecordId) -> StoreFuture<'_, Option<Stored>> {
        Box::pin(async move {
            self.dispatcher()?.on_pool(move |this| this.directory.keys.peek(id)).await
        })
    }

    fn describe(&self) -> String {
        let path = std::path::absolute(&self.path);
        let path = path.as_ref().unwrap_or(&self.path);
        format!("the file store in {}", path.display())
    }

    fn open(&self) -> Result<(), Error> {
        self.dispatcher().map(drop)
    }
}

impl fmt::Debug for FileStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FileStore").field(&self.path).finish()
    }
}

/// Hands each worker's jobs to the pool, a batch at a time.
struct Dispatcher {
    directory: Arc<Directory>,
    is_durable: bool,
    batches: Batches<Job, Result<Answer, Error>>,
}

enum Answer {
    Record(Bytes),
    Won(FileHold),
    Other,
}

impl Dispatcher {
    async fn run(self: &Arc<Self>, job: Job, is_alone: bool) -> Result<Answer, Error> {
        if let Some(_alone) = self.batches.if_quiet() {
            return Box::pin(
                self.on_pool(|this| this.work(vec![job]).pop().unwrap_or(Ok(Answer::Other))),
            )
            .await;
        }
        self.batches.run(job, is_alone, |batch| Arc::clone(self).send(batch)).await?
    }

    async fn send(self: Arc<Self>, batch: Batch<Job, Result<Answer, Error>>) {
        batch.gather().await;
        // The batch stays open while it waits.
        let room = self.directory.pool.room().await;
        let (jobs, callers) = batch.close();
        callers.answer(self.in_room(room, |this| Ok(this.work(jobs))).await);
    }

    /// Blocks.
    fn work(self: &Arc<Self>, jobs: Vec<Job>) -> Vec<Result<Answer, Error>> {
        let done = self.directory.run(jobs, self.is_durable);
        let won = done.iter().filter(|done| matches!(done, Ok(Done::Won(..)))).count();
        self.directory.sweep.take_some(&self.directory.keys, won);
        done.into_iter().map(|done| Ok(self.answer(done?))).collect()
    }

    fn answer(self: &Arc<Self>, done: Done) -> Answer {
        match done {
            Done::Record(record) => Answer::Record(record),
            Done::Won(lockfile, trace, earlier_expiry) => Answer::Won(FileHold {
                dispatcher: Arc::clone(self),
                lock: Some(Arc::new(Mutex::new(LockState::Held(lockfile)))),
                trace,
                earlier_expiry,
                trace_ttl: None,
            }),
            Done::Busy | Done::Written => Answer::Other,
        }
    }

    async fn on_pool<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Arc<Self>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.in_room(self.directory.pool.room().await, job).await
    }

    async fn in_room<T: Send + 'static>(
        self: &Arc<Self>,
        room: Option<OwnedSemaphorePermit>,
        job: impl FnOnce(&Arc<Self>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (this, (sender, receiver)) = (Arc::clone(self), oneshot::channel());
        self.directory.pool.spawn(move || drop((sender.send(job(&this)), room)));
        receiver.await.map_err(Error::unavailable)?
    }
}

struct FileHold {
    dispatcher: Arc<Dispatcher>,
    /// `None` once ended.
    lock: Option<SharedLock>,
    trace: Bytes,
    earlier_expiry: Option<u64>,
    /// `None` while letting go is a release: until a request has the hold, and once one was asked for.
    trace_ttl: Option<Duration>,
}

impl FileHold {
    fn ending(&self, kind: Kind, bytes: Bytes, expires: u64) -> Option<Job> {
        Some(Job::Write { lock: self.lock.clone()?, kind, bytes, expires, goes_on: false })
    }

    fn letting_go(&self) -> Option<Job> {
        match self.trace_ttl.map(expiry_after).or(self.earlier_expiry) {
            Some(expires) => self.ending(Kind::Trace, self.trace.clone(), expires),
            None => self.ending(Kind::Nothing, Bytes::new(), 0),
        }
    }

    fn end(&mut self, job: Option<Job>, is_alone: bool) -> StoreFuture<'_, ()> {
        Box::pin(async move {
            if let Some(job) = job {
                self.dispatcher.run(job, is_alone).await?;
                self.lock = None;
            }
            Ok(())
        })
    }
}

impl Hold for FileHold {
    fn complete(&mut self, record: Bytes, ttl: Duration) -> StoreFuture<'_, ()> {
        let is_large = record.len() > LARGE;
        self.end(self.ending(Kind::Record, record, expiry_after(ttl)), is_large)
    }

    fn checkpoint(&mut self, trace: Bytes) -> StoreFuture<'_, ()> {
        Box::pin(async move {
            let (lock, ttl) = self.lock.clone().zip(self.trace_ttl).ok_or(Error::ClaimLost)?;
            self.trace = trace.clone();
            let job = Job::Write {
                lock,
                kind: Kind::Trace,
                bytes: trace,
                expires: expiry_after(ttl),
                goes_on: true,
            };
            self.dispatcher.run(job, self.trace.len() > LARGE).await.map(drop)
        })
    }

    fn release(&mut self) -> StoreFuture<'_, ()> {
        self.trace_ttl = None;
        self.abandon()
    }

    fn abandon(&mut self) -> StoreFuture<'_, ()> {
        self.end(self.letting_go(), false)
    }
}

impl Drop for FileHold {
    fn drop(&mut self) {
        if let Some(job) = self.letting_go() {
            self.lock = None;
            // Even closing a file can block. If this fails, the claim's own trace stands.
            let (directory, is_durable) =
                (Arc::clone(&self.dispatcher.directory), self.dispatcher.is_durable);
            self.dispatcher
                .directory
                .pool
                .spawn(move || drop(directory.run(vec![job], is_durable)));
        }
    }
}
