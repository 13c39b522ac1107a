//! Deletes what has expired, in the background, one process at a time.

use std::{
    fs::{self, DirEntry, TryLockError},
    io,
    sync::Weak,
    thread,
    time::{Duration, Instant},
};

use super::{
    cache,
    directory::{Directory, LOCKS},
    line::{Entry, Line},
    private,
};
use crate::store::RecordId;

/// A pass works for one slice, then rests for five times as long as that took.
const SLICE: Duration = Duration::from_micros(500);
const REST_FACTOR: u32 = 5;
/// A younger lockfile may be one that its claim is about to lock.
const LOCKFILE_GRACE: Duration = Duration::from_secs(1);
/// An older temporary file belongs to a write that was killed.
const TEMPORARY_GRACE: Duration = Duration::from_secs(3600);

pub(super) fn start(directory: Weak<Directory>) -> io::Result<()> {
    let thread = thread::Builder::new().name("idempotency-sweep".to_owned());
    thread.spawn(move || {
        let mut last: Option<(Instant, Duration)> = None;
        while let Some(directory) = directory.upgrade() {
            let interval = directory.sweep_interval.get();
            if last.is_none_or(|(end, rest)| end.elapsed() >= interval.max(rest)) {
                let rest = pass(&directory).unwrap_or_else(|error| {
                    log::warn!("cannot sweep {}: {error}", directory.root.display());
                    Duration::ZERO
                });
                last = Some((Instant::now(), rest));
            }
            drop(directory);
            thread::sleep(Duration::from_millis(250));
        }
    })?;
    Ok(())
}

/// Returns how long to rest: long after a long pass that found little to delete.
fn pass(directory: &Directory) -> io::Result<Duration> {
    let turn = private::file().open(directory.root.join("sweep.lock"))?;
    match turn.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(Duration::ZERO),
        other => other?,
    }
    let temporary = fs::read_dir(directory.root.join(cache::TEMPORARY)).into_iter().flatten();
    for file in temporary.flatten().filter(|file| is_older(file, TEMPORARY_GRACE)) {
        let _ = fs::remove_file(file.path());
    }

    let lockfiles = fs::read_dir(directory.root.join(LOCKS))?;
    let lockfiles = lockfiles.map(|file| stale_lockfile(&file.ok()?));
    let (started, mut slice) = (Instant::now(), Instant::now());
    let (mut seen, mut kept) = (1.0, 0.0);
    for stale in lockfiles.chain(cache::scan(&directory.root)) {
        seen += 1.0;
        match stale.map(|id| (id, directory.tidy(id))) {
            Some((id, Err(error))) => log::warn!("cannot sweep record {id}: {error}"),
            Some(_) => {}
            None => kept += 1.0,
        }
        if slice.elapsed() >= SLICE {
            thread::sleep(slice.elapsed().min(20 * SLICE) * REST_FACTOR);
            slice = Instant::now();
        }
    }
    turn.unlock()?;
    Ok(started.elapsed().mul_f64(kept / seen) * REST_FACTOR)
}

/// Looks without the lock, which would make a claim wait. `tidy` decides under it.
fn stale_lockfile(file: &DirEntry) -> Option<RecordId> {
    let id = file.file_name().to_str()?.parse().ok()?;
    if !is_older(file, LOCKFILE_GRACE) {
        return None;
    }
    match Line::decode_all(&fs::read(file.path()).ok()?).ok()?.last() {
        Some((line @ Line { entry: Entry::Trace(_), .. }, _)) if line.is_live() => None,
        _ => Some(id),
    }
}

fn is_older(file: &DirEntry, age: Duration) -> bool {
    let modified = file.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|elapsed| elapsed > age))
}
