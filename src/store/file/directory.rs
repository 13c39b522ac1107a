//! The store's protocol, in blocking calls. A process has one `Directory` for each path.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    Expiring,
    cache::{self, Lookup, Slot},
    expiry_after,
    flush::{Durability, Flusher},
    lockfile::{Frame, Lockfile},
    pool::Pool,
    private, sweep,
};
use crate::store::{Error, RecordId, expiry::SweepInterval};

pub(super) const LOCKS: &str = "locks";

pub(super) struct Directory {
    pub(super) root: PathBuf,
    pub(super) pool: Pool,
    pub(super) sweep_interval: SweepInterval,
    flusher: Flusher,
}

pub(super) enum Found {
    Record(Bytes),
    Busy,
    /// Locked by the caller, with the live trace of an earlier holder, if any.
    Free {
        lockfile: Lockfile,
        trace: Option<Bytes>,
    },
}

impl Directory {
    /// The only place that makes `locks`: if it vanishes, as with an unmounted volume, claims fail
    /// instead of starting afresh in an empty directory.
    pub(super) fn open(path: &Path) -> io::Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Weak<Directory>>> = Mutex::new(Vec::new());

        if path.as_os_str().is_empty() {
            return Err(io::Error::other("the path is empty"));
        }
        for folder in [LOCKS, cache::INDEX, cache::CONTENT, cache::TEMPORARY] {
            private::create_dir_all(&path.join(folder))?;
        }
        let mut probe = tempfile::tempfile_in(path.join(LOCKS))?;
        probe.try_lock()?;
        probe.write_all(b"probe")?;
        let root = fs::canonicalize(path)?;

        let mut open = OPEN.lock();
        open.retain(|directory| directory.strong_count() > 0);
        if let Some(found) = open.iter().filter_map(Weak::upgrade).find(|d| d.root == root) {
            return Ok(found);
        }
        let directory = Arc::new(Self {
            pool: Pool::new()?,
            sweep_interval: SweepInterval::new(),
            flusher: Flusher::start(root.clone())?,
            root,
        });
        sweep::start(Arc::downgrade(&directory))?;
        open.push(Arc::downgrade(&directory));
        Ok(directory)
    }

    /// Runs `job` off the caller's thread.
    pub(super) async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.run_or_undo(job, drop).await
    }

    /// As `run`; `undo` gets the result if the caller has stopped waiting.
    pub(super) async fn run_or_undo<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
        undo: fn(Result<T, Error>),
    ) -> Result<T, Error> {
        let (directory, (sender, receiver)) = (Arc::clone(self), oneshot::channel());
        let job = move || sender.send(job(&directory)).unwrap_or_else(undo);
        self.pool.submit(job).await;
        receiver.await.map_err(Error::unavailable)?
    }

    pub(super) fn claim(
        &self,
        id: RecordId,
        trace: Bytes,
        ttl: Duration,
        durability: Durability,
    ) -> Result<Found, Error> {
        let slot = Slot::new(&self.root, id);
        if let Some(record) = slot.peek() {
            return Ok(Found::Record(record));
        }
        self.sweep_interval.note_ttl(ttl);
        let mut found = self.inspect(id, &slot, durability)?;
        if let Found::Free { lockfile, trace: earlier } = &mut found {
            let bytes = earlier.clone().unwrap_or(trace);
            let expires = expiry_after(ttl);
            let written = lockfile.append(Frame::Trace(Expiring { bytes, expires }));
            let path = lockfile.path().to_owned();
            if let Err(error) = written.and_then(|()| self.flusher.flush([path], durability)) {
                found.leave()?;
                return Err(error.into());
            }
        }
        Ok(found)
    }

    /// Empties `held` once the record is safe.
    pub(super) fn complete(
        &self,
        held: &mut Option<Lockfile>,
        bytes: Bytes,
        ttl: Duration,
        durability: Durability,
    ) -> Result<(), Error> {
        let Some(lockfile) = held else {
            return Ok(());
        };
        let expires = expiry_after(ttl);
        let record = Expiring { bytes, expires };
        lockfile.append(Frame::Record(record.clone()))?;
        self.sweep_interval.note_ttl(ttl);
        if durability == Durability::Now {
            lockfile.sync()?;
        }
        if let Some(lockfile) = held.take() {
            self.move_to_cache(lockfile, &record, durability);
        }
        Ok(())
    }

    pub(super) fn remove(&self, id: RecordId) -> Result<bool, Error> {
        // A duplicate or a sweep holds the lock for a moment; a handler holds it for longer.
        for _ in 0..20 {
            if let Some(mut lockfile) = self.lock(id)? {
                let had_entry = !matches!(lockfile.read(), Ok(None));
                let had_record = Slot::new(&self.root, id).remove()?;
                lockfile.remove()?;
                return Ok(had_entry || had_record);
            }
            thread::sleep(Duration::from_millis(5));
        }
        Ok(false)
    }

    /// Deletes whatever of this id has expired, and finishes a move that a kill cut short.
    pub(super) fn tidy(&self, id: RecordId) -> Result<(), Error> {
        let found = self.inspect(id, &Slot::new(&self.root, id), Durability::Now)?;
        Ok(found.leave()?)
    }

    fn lock(&self, id: RecordId) -> io::Result<Option<Lockfile>> {
        Lockfile::lock(&self.root.join(LOCKS), id)
    }

    /// Takes the id's lock and reads its state, dropping what has expired.
    fn inspect(
        &self,
        id: RecordId,
        slot: &Slot<'_>,
        durability: Durability,
    ) -> Result<Found, Error> {
        let Some(mut lockfile) = self.lock(id)? else {
            return Ok(Found::Busy);
        };
        let trace = match lockfile.read()? {
            Some(Frame::Record(record)) if record.is_live() => {
                self.move_to_cache(lockfile, &record, durability);
                return Ok(Found::Record(record.bytes));
            }
            Some(Frame::Record(expired)) => {
                // A move that was cut short may have left content that no entry names.
                slot.write(&expired)?;
                None
            }
            Some(Frame::Trace(trace)) if trace.is_live() => Some(trace.bytes),
            _ => None,
        };
        if trace.is_none() {
            lockfile.clear();
        }
        let record = slot.read().and_then(|lookup| match lookup {
            Lookup::Live(record) => Ok(Some(record)),
            Lookup::Expired => slot.remove().map(|_| None),
            Lookup::Missing => Ok(None),
        });
        match record.transpose() {
            None => Ok(Found::Free { lockfile, trace }),
            Some(record) => {
                lockfile.restore()?;
                record.map(Found::Record)
            }
        }
    }

    /// If this fails the record stays in the lockfile, where claims and the sweep find it.
    fn move_to_cache(&self, lockfile: Lockfile, record: &Expiring, durability: Durability) {
        let id = lockfile.id();
        let files = Slot::new(&self.root, id).write(record);
        let moved = match files.and_then(|files| Ok(self.flusher.flush(files, durability)?)) {
            Ok(()) => lockfile.remove().map_err(Error::from),
            Err(error) => {
                let _ = self.flusher.flush([lockfile.path().to_owned()], Durability::Soon);
                let _ = lockfile.unlock();
                Err(error)
            }
        };
        if let Err(error) = moved {
            log::warn!("record {id} stays in its lockfile for now: {error}");
        }
    }
}

impl Found {
    /// Gives the lock back, if it was taken, without changing anything.
    pub(super) fn leave(self) -> io::Result<()> {
        match self {
            Self::Free { lockfile, .. } => lockfile.restore(),
            _ => Ok(()),
        }
    }
}
