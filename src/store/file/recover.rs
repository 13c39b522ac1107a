//! Makes the keys' files agree with the journals of dead processes.
//!
//! After a kill they do already. After a power cut, any file that a journal names may be missing,
//! stale or damaged. A key may have moved on since, so nothing newer is ever overwritten.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    path::PathBuf,
};

use super::{
    cache::Bucket,
    change::{Change, Kind, now},
    journal::Journal,
    keys::Keys,
    layout::{self, JOURNALS, MARK},
    line::{Line, Value},
    segment::{self, Segment},
};
use crate::store::error::Error;

/// A start must wait for another process's recovery. The background need not.
pub(super) fn take_over_dead_journals(
    keys: &Keys,
    journal: &Journal,
    must_wait: bool,
) -> Result<(), Error> {
    let turn = File::open(keys.root.join(MARK))?;
    if must_wait {
        turn.lock()?;
    } else if !layout::try_lock(&turn)? {
        return Ok(());
    }
    let mut dead = Vec::new();
    for path in all_segments(keys)? {
        if let Some(file) = layout::unless_missing(File::open(&path))?
            && layout::try_lock(&file)?
        {
            dead.push(Segment::adopt(file, path));
        }
    }
    if !dead.is_empty() {
        replay(
            keys,
            &Vec::from_iter(dead.iter().map(|segment| segment.path.clone())),
            keys.root.join(layout::SYNC_FAILED).exists(),
        )?;
        journal.retire(dead);
    }
    Ok(turn.unlock()?)
}

/// With `rewrite`, even files that read well are written again, as a failed sync demands.
pub(super) fn replay(keys: &Keys, segments: &[PathBuf], rewrite: bool) -> Result<(), Error> {
    // Each key's latest change, unless a living process made it.
    let mut latest = HashMap::<_, (u64, Option<Change>)>::new();
    for path in all_segments(keys)? {
        let is_due = segments.contains(&path);
        for change in
            segment::changes_in(layout::unless_missing(fs::read(&path))?.unwrap_or_default().into())
        {
            let entry = latest.entry(change.id).or_default();
            if change.stamp >= entry.0 {
                *entry = (change.stamp, is_due.then_some(change));
            }
        }
    }
    latest
        .into_values()
        .filter_map(|(_, change)| change)
        .try_for_each(|change| restore(keys, change, rewrite))
}

fn all_segments(keys: &Keys) -> io::Result<Vec<PathBuf>> {
    Ok(layout::list(&keys.root.join(JOURNALS))?.map(|file| file.path()).collect())
}

fn restore(keys: &Keys, mut change: Change, rewrite: bool) -> Result<(), Error> {
    let bucket = Bucket::new(&keys.root, change.id);
    // A record that cannot be read just now may well be whole.
    let is_whole =
        |line: &Line| line.is_live() && !matches!(bucket.load(&line.value), Err(Error::Damaged));
    let stamp = change.stamp;
    let stands = |line: &Line| is_whole(line) && !(rewrite && line.stamp == stamp);
    keys.calendar.add(change.id, change.expires);
    if unless_damaged(bucket.line())?.flatten().is_some_and(|line| stands(&line)) {
        return Ok(());
    }
    // Whoever holds the lock has outlived the journal's writer, and has seen its files.
    let Some(mut lockfile) = keys.lock(change.id)? else {
        return Ok(());
    };
    unless_damaged(lockfile.read())?;
    let recorded = unless_damaged(bucket.line())?.flatten();
    let is_newer = lockfile.last.as_ref().is_some_and(|line| match line.value {
        // Version 1 has no stamps. It took over from whatever it found, unless steps came after it.
        Value::Trace(ref trace) if line.stamp == 0 => {
            change.kind == Kind::Nothing
                || (change.kind == Kind::Trace && trace.len() >= change.bytes.len())
        }
        Value::Trace(_) => line.stamp > change.stamp || (line.stamp == change.stamp && !rewrite),
        _ => stands(line),
    });
    if recorded.as_ref().is_some_and(stands) {
        return Ok(lockfile.close()?);
    }
    // Even beside a whole lockfile: an earlier recovery may have been cut just before its move.
    if is_newer || change.kind != Kind::Record || change.expires <= now() {
        bucket.remove(None)?;
    }
    if is_newer {
        return Ok(lockfile.close()?);
    }
    if change.expires <= now() {
        change.kind = Kind::Nothing;
    }
    Ok(keys.apply(&mut lockfile, &change, false, false)?)
}

fn unless_damaged<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::Damaged) => Ok(None),
        other => other.map(Some),
    }
}
