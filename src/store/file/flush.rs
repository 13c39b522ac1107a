//! Gets files and their folders from the page cache to the disk.

use std::{
    collections::BTreeSet,
    fs::{File, OpenOptions},
    io, mem,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::Mutex;

const PERIOD: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Durability {
    /// Synced before the call returns.
    Now,
    /// Synced in the background, within a second.
    Soon,
}

pub(super) struct Flusher(Arc<Backlog>);

struct Backlog {
    root: PathBuf,
    files: Mutex<Vec<PathBuf>>,
}

impl Flusher {
    pub(super) fn start(root: PathBuf) -> io::Result<Self> {
        // The root may be new. Its parent need not be ours to open.
        let _ = root.parent().map(sync_folder);
        let files = Mutex::default();
        let backlog = Arc::new(Backlog { root, files });
        let watched = Arc::downgrade(&backlog);
        let thread = thread::Builder::new().name("idempotency-sync".to_owned());
        thread.spawn(move || {
            while watched.upgrade().map(|backlog| backlog.sync()).is_some() {
                thread::sleep(PERIOD);
            }
        })?;
        Ok(Self(backlog))
    }

    pub(super) fn flush(&self, file: PathBuf, durability: Durability) -> io::Result<()> {
        if durability == Durability::Now {
            return sync_each(&self.0.root, &[file]);
        }
        self.0.files.lock().push(file);
        Ok(())
    }
}

impl Backlog {
    fn sync(&self) {
        let files = mem::take(&mut *self.files.lock());
        if let Err(error) = sync_batch(&self.root, &files) {
            log::error!("cannot sync {}: {error}", self.root.display());
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.sync();
    }
}

fn sync_batch(root: &Path, files: &[PathBuf]) -> io::Result<()> {
    // One by one, a busy server's files would take longer than a second. A quiet one need not
    // flush what other programs wrote to the file system.
    #[cfg(target_os = "linux")]
    if files.len() > 16 {
        return Ok(rustix::fs::syncfs(File::open(root)?)?);
    }
    sync_each(root, files)
}

fn sync_each(root: &Path, files: &[PathBuf]) -> io::Result<()> {
    let folders: BTreeSet<&Path> = (files.iter().flat_map(|file| file.ancestors().skip(1)))
        .filter(|folder| folder.starts_with(root))
        .collect();
    let sync_file = |file| OpenOptions::new().write(true).open(file)?.sync_all();
    let results = (files.iter().map(sync_file)).chain(folders.into_iter().rev().map(sync_folder));
    // What has been deleted since needs no sync, and one failure must not skip the rest.
    let failures =
        results.filter(|result| !matches!(result, Err(e) if e.kind() == io::ErrorKind::NotFound));
    failures.fold(Ok(()), Result::and)
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    // Windows has no such call.
    if cfg!(unix) {
        File::open(folder)?.sync_all()?;
    }
    Ok(())
}
