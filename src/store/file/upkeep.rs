//! Opens a directory once in each process, and looks after it in the background.

use std::{
    io,
    path::Path,
    sync::{Arc, Weak},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{directory::Directory, journal::Journal, keys::Keys, layout, recover, scan};
use crate::store::error::Error;

const TICK: Duration = Duration::from_millis(250);

pub(super) fn open(path: &Path) -> Result<Arc<Directory>, Error> {
    static OPEN: Mutex<Vec<Weak<Directory>>> = Mutex::new(Vec::new());

    let root = layout::create(path)?;
    let mut open = OPEN.lock();
    open.retain(|directory| directory.strong_count() > 0);
    if let Some(found) = open.iter().filter_map(Weak::upgrade).find(|open| open.keys.root == root) {
        return Ok(found);
    }
    let directory = Arc::new(Directory::new(root)?);
    if let Some(journal) = &directory.journal {
        recover::take_over_dead_journals(&directory.keys, journal, true)?;
    }
    start_threads(&directory)?;
    open.push(Arc::downgrade(&directory));
    Ok(directory)
}

/// Each job can take long, and must not hold up the others.
fn start_threads(directory: &Arc<Directory>) -> io::Result<()> {
    every(directory, "sync", TICK, |Directory { keys, journal, .. }| {
        if let Some(journal) = journal
            && let Err(error) = journal.sync()
        {
            journal.failure.lock().get_or_insert(error.to_string());
        }
        Ok(keys.calendar.write(&keys.root)?)
    })?;
    let mut must_rewrite = directory.keys.root.join(layout::SYNC_FAILED).exists();
    every(directory, "checkpoint", TICK, move |Directory { keys, journal, .. }| match journal {
        Some(journal) => checkpoint(keys, journal, &mut must_rewrite),
        None => Ok(()),
    })?;
    every(directory, "sweep", TICK, |directory| Ok(directory.sweep.run(&directory.keys)?))?;
    let mut last: Option<Instant> = None;
    every(
        directory,
        "scan",
        4 * TICK,
        move |Directory { keys, journal, litter_interval, .. }| {
            if last.is_none_or(|last| last.elapsed() >= litter_interval.get()) {
                last = Some(Instant::now());
                scan::remove_litter(keys)?;
            }
            if let Some(journal) = journal {
                recover::take_over_dead_journals(keys, journal, false)?;
            }
            Ok(scan::run_if_due(keys)?)
        },
    )
}

fn checkpoint(keys: &Keys, journal: &Journal, must_rewrite: &mut bool) -> Result<(), Error> {
    let rotated = journal.rotate_if_due(&keys.root);
    let finished = journal.finished();
    if !finished.is_empty() {
        if *must_rewrite {
            recover::replay(keys, &journal.paths(), true)?;
        }
        // On a full disk the segments must leave all the same. A scan finds what no list names.
        let _ = keys.calendar.write(&keys.root);
        let (synced, mark) = (journal.checkpoint(&finished), keys.root.join(layout::SYNC_FAILED));
        // The mark tells the next process, should this one be stopped first.
        match (&synced, std::mem::replace(must_rewrite, synced.is_err())) {
            (Err(_), _) => drop(layout::private_file().open(mark)),
            (Ok(()), true) => drop(std::fs::remove_file(mark)),
            (Ok(()), false) => {}
        }
        synced.inspect_err(|error| *journal.failure.lock() = Some(error.to_string()))?;
    }
    if !*must_rewrite && !journal.has_failed_segment() {
        *journal.failure.lock() = None;
    }
    Ok(rotated?)
}

/// The thread ends with the directory. It logs a failure once, until the job has worked again.
fn every(
    directory: &Arc<Directory>,
    name: &'static str,
    period: Duration,
    mut job: impl FnMut(&Directory) -> Result<(), Error> + Send + 'static,
) -> io::Result<()> {
    let (directory, mut is_failing) = (Arc::downgrade(directory), false);
    let work = move || {
        while let Some(directory) = directory.upgrade() {
            let result = job(&directory);
            if let (Err(error), false) = (&result, is_failing) {
                log::error!(
                    "the {name} of {} failed, and will be tried again: {error}",
                    directory.keys.root.display()
                );
            }
            is_failing = result.is_err();
            drop(directory);
            thread::sleep(period);
        }
    };
    thread::Builder::new().name(format!("idempotency-{name}")).spawn(work).map(drop)
}
