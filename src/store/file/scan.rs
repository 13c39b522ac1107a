//! Finds what no list in `due/` names: the entries of version 1, and what a crash has left.

use std::{
    fs::{self, DirEntry, File},
    io::{self, Read, Write},
    path::Path,
    sync::atomic::Ordering::Relaxed,
    thread,
    time::{Duration, Instant, SystemTime},
};

use super::{
    cache::{self, Bucket},
    due,
    keys::Keys,
    layout::{self, CONTENT, INDEX, LOCKS, TEMPORARY, is_older},
    line::{self, Line, Value},
};
use crate::store::{error::Error, id::RecordId};

/// Its time is that of the last scan.
const SCANNED: &str = "scanned";
/// A younger lockfile may be one that its claim is about to lock.
const LOCKFILE_GRACE: Duration = Duration::from_secs(1);
/// An older temporary file belongs to a write that was killed.
const TEMPORARY_GRACE: Duration = Duration::from_secs(3600);
const SCAN_GAPS: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(86_400));
/// A scan works for one slice, then rests for five times as long.
const SLICE: Duration = Duration::from_micros(500);

/// Removes what a process left when it was killed before it had stored anything.
pub(super) fn remove_litter(keys: &Keys) -> io::Result<()> {
    for file in
        layout::list(&keys.root.join(TEMPORARY))?.filter(|file| is_older(file, TEMPORARY_GRACE))
    {
        let _ = fs::remove_file(file.path());
    }
    for file in layout::list(&keys.root.join(LOCKS))? {
        if file.metadata().is_ok_and(|metadata| metadata.len() == 0)
            && is_older(&file, LOCKFILE_GRACE)
        {
            report(&file, id_of_lockfile(&file).map_or(Ok(()), |id| keys.tidy(id)));
        }
    }
    Ok(())
}

/// The first scan of a directory reads every entry. Later ones read only what is older than any TTL.
pub(super) fn run_if_due(keys: &Keys) -> io::Result<()> {
    let (mark, longest) = (keys.root.join(SCANNED), due::longest_ttl(&keys.root)?);
    let last = layout::unless_missing(fs::metadata(&mark).and_then(|mark| mark.modified()))?;
    let gap = longest.unwrap_or(SCAN_GAPS.1).clamp(SCAN_GAPS.0, SCAN_GAPS.1);
    let is_due = last.is_none_or(|last| last.elapsed().is_ok_and(|elapsed| elapsed > gap));
    if !is_due && !keys.has_orphans.load(Relaxed) {
        return Ok(());
    }
    // Fails if the store has vanished. Version 1 takes the same turn for its sweep.
    fs::metadata(keys.root.join(layout::MARK))?;
    let turn = layout::private_file().open(keys.root.join("sweep.lock"))?;
    if !layout::try_lock(&turn)? {
        return Ok(());
    }
    keys.has_orphans.store(false, Relaxed);
    let age = longest.filter(|_| last.is_some()).unwrap_or_default();
    walk(&keys.root.join(CONTENT), 2, age, |file| remove_if_orphan(keys, file))?;
    if is_due {
        walk(&keys.root.join(LOCKS), 0, age, |file| book(keys, file, id_of_lockfile(file)))?;
        walk(&keys.root.join(INDEX), 2, age, |file| book(keys, file, None))?;
        keys.calendar.write(&keys.root)?;
        layout::private_file().open(mark)?.write_all(b"\n")?;
    }
    turn.unlock()
}

/// Visits the files that are `depth` folders down and at least this old.
fn walk(
    top: &Path,
    depth: usize,
    age: Duration,
    mut visit: impl FnMut(&DirEntry) -> Result<(), Error>,
) -> io::Result<()> {
    let (mut folders, mut slice) = (vec![(top.to_owned(), depth)], Instant::now());
    while let Some((folder, depth)) = folders.pop() {
        let mut is_empty = true;
        for file in layout::list(&folder)? {
            is_empty = false;
            match file.file_type()? {
                kind if kind.is_dir() && depth > 0 => folders.push((file.path(), depth - 1)),
                kind if kind.is_file() && is_older(&file, age) => report(&file, visit(&file)),
                _ => {}
            }
            if slice.elapsed() >= SLICE {
                thread::sleep(slice.elapsed().min(20 * SLICE) * 5);
                slice = Instant::now();
            }
        }
        if is_empty && folder != top {
            let _ = fs::remove_dir(folder);
        }
    }
    Ok(())
}

/// Reads without the lock, which would make a claim wait.
fn book(keys: &Keys, file: &DirEntry, id: Option<RecordId>) -> Result<(), Error> {
    let Some(content) = layout::unless_missing(fs::read(file.path()))? else {
        return Ok(());
    };
    let written =
        file.metadata()?.modified()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let id = id.or_else(|| {
        line::id_in(&content).filter(|id| Bucket::new(&keys.root, *id).path == file.path())
    });
    match (id, Line::last(&content)) {
        (Some(id), Ok(line)) => {
            if line.stamp == 0 {
                keys.calendar.note_ttl(
                    &keys.root,
                    line.expires.saturating_sub(written.as_millis() as u64),
                )?;
            }
            keys.calendar.add(id, line.expires);
        }
        (Some(id), Err(_)) => keys.calendar.add(id, 0),
        // Damaged, and no longer says whose it is.
        (None, _) if due::longest_ttl(&keys.root)?.is_some_and(|ttl| is_older(file, ttl)) => {
            fs::remove_file(file.path())?;
            cache::remove_empty_folders(&file.path());
        }
        (None, _) => {}
    }
    Ok(())
}

/// A content file starts with its id.
fn remove_if_orphan(keys: &Keys, file: &DirEntry) -> Result<(), Error> {
    let (path, mut id) = (file.path(), [0; 32]);
    let _ = File::open(&path)?.read(&mut id)?;
    let bucket = Bucket::new(&keys.root, id.into());
    let names_it = |line: &Line| matches!(line.value, Value::Content(hash) if bucket.content_path(&hash) == path);
    let is_kept = || bucket.line().map_or(true, |line| line.as_ref().is_some_and(names_it));
    if !is_kept()
        && let Some(mut lockfile) = keys.lock(id.into())?
    {
        lockfile.read()?;
        if !is_kept() && !lockfile.last.as_ref().is_some_and(names_it) {
            fs::remove_file(&path)?;
            cache::remove_empty_folders(&path);
        }
        lockfile.close()?;
    }
    Ok(())
}

fn id_of_lockfile(file: &DirEntry) -> Option<RecordId> {
    file.file_name().to_str()?.parse().ok()
}

fn report(file: &DirEntry, result: Result<(), Error>) {
    // One that has gone was moved or swept meanwhile.
    if let Err(error) = result
        && file.path().exists()
    {
        log::warn!("cannot sweep {}: {error}", file.path().display());
    }
}
