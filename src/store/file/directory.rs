//! A store's directory with its threads. A process has one `Directory` for each path.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{cache, flush::Flusher, pool::Pool, private, sweep};
use crate::store::{Error, expiry::SweepInterval};

pub(super) const LOCKS: &str = "locks";

pub(super) struct Directory {
    pub(super) root: PathBuf,
    pub(super) pool: Pool,
    pub(super) sweep_interval: SweepInterval,
    pub(super) flusher: Flusher,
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
            private::folder().recursive(true).create(path.join(folder))?;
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
}
