//! A batch of claims and endings, in blocking calls: lock, journal, sync once, change the files.

use std::{io, sync::Arc, thread, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    cache::Bucket,
    change::{Change, Kind, expiry_after, now},
    directory::Directory,
    keys::Found,
    layout,
    line::{Line, Value},
    lockfile::Lockfile,
    segment::Segment,
};
use crate::store::{error::Error, expiry, id::RecordId};

/// A claim's lockfile. It is shared with the pool, so that a call that timed out can be repeated.
pub(super) type SharedLock = Arc<Mutex<LockState>>;

pub(super) enum LockState {
    Held(Lockfile),
    /// With a job that has not finished.
    InUse,
    Ended,
}

pub(super) enum Job {
    Claim { id: RecordId, trace: Bytes, ttl: Duration },
    Write { lock: SharedLock, kind: Kind, bytes: Bytes, expires: u64, goes_on: bool },
}

pub(super) enum Done {
    Record(Bytes),
    Busy,
    /// With the trace that is stored now, and the expiry that it had if it is an earlier holder's.
    Won(Lockfile, Bytes, Option<u64>),
    Written,
}

/// A job that has its lock, and waits for the journal.
struct Pending {
    lockfile: Lockfile,
    change: Change,
    goes_on: bool,
    /// `None` for a claim.
    lock: Option<SharedLock>,
}

enum Progress {
    Pending(Pending),
    Done(Done),
}

/// How a batch's changes get to the disk.
enum Safety {
    /// The segment must outlive the changes to the files.
    Journal(Arc<Segment>),
    OwnSyncs,
}

impl Directory {
    pub(super) fn run(&self, jobs: Vec<Job>, is_durable: bool) -> Vec<Result<Done, Error>> {
        let begun: Vec<_> = jobs.into_iter().map(|job| self.begin(job)).collect();
        let changes = Vec::from_iter(begun.iter().filter_map(|progress| match progress {
            Ok(Progress::Pending(pending)) => Some(&pending.change),
            _ => None,
        }));
        let safety = self.write_ahead(&changes, is_durable);
        let finish = |progress| match progress? {
            Progress::Pending(pending) => self.finish(pending, &safety),
            Progress::Done(done) => Ok(done),
        };
        begun.into_iter().map(finish).collect()
    }

    fn begin(&self, job: Job) -> Result<Progress, Error> {
        match job {
            Job::Claim { id, trace, ttl } => self.begin_claim(id, trace, ttl),
            Job::Write { lock, kind, bytes, expires, goes_on } => {
                if kind == Kind::Record {
                    self.note_ttl(Duration::from_millis(expires.saturating_sub(now())))?;
                }
                let state = std::mem::replace(&mut *lock.lock(), LockState::InUse);
                let lockfile = match state {
                    LockState::Held(lockfile) => lockfile,
                    LockState::InUse => return Err(Error::TimedOut),
                    LockState::Ended => {
                        *lock.lock() = LockState::Ended;
                        return Ok(Progress::Done(Done::Written));
                    }
                };
                // A trace only grows, so a shorter one is a checkpoint that was held up.
                let bytes = match &lockfile.last {
                    Some(Line { value: Value::Trace(stored), .. })
                        if kind == Kind::Trace && stored.len() > bytes.len() =>
                    {
                        stored.clone()
                    }
                    _ => bytes,
                };
                let change = Change::new(lockfile.id, kind, bytes, expires);
                Ok(Progress::Pending(Pending { lockfile, change, goes_on, lock: Some(lock) }))
            }
        }
    }

    fn begin_claim(&self, id: RecordId, trace: Bytes, ttl: Duration) -> Result<Progress, Error> {
        let bucket = Bucket::new(&self.keys.root, id);
        // Without the lock first, so that replays neither wait for each other nor write.
        if let Ok(Some(line)) = bucket.line()
            && line.is_live()
            && let Ok(record) = bucket.load(&line.value)
        {
            return Ok(Progress::Done(Done::Record(record)));
        }
        if let Some(cause) =
            self.journal.as_ref().and_then(|journal| journal.failure.lock().clone())
        {
            return Err(Error::unavailable(format!("a sync has failed: {cause}")));
        }
        self.note_ttl(ttl)?;
        let lockfile = match self.keys.inspect(&bucket, id)? {
            Found::Record(record, _) => return Ok(Progress::Done(Done::Record(record))),
            Found::Busy => return Ok(Progress::Done(Done::Busy)),
            Found::Free(lockfile) => lockfile,
        };
        let trace = match &lockfile.last {
            Some(Line { value: Value::Trace(earlier), .. }) => earlier.clone(),
            _ => trace,
        };
        let change = Change::new(id, Kind::Trace, trace, expiry_after(ttl));
        Ok(Progress::Pending(Pending { lockfile, change, goes_on: true, lock: None }))
    }

    fn note_ttl(&self, ttl: Duration) -> io::Result<()> {
        self.litter_interval.note_ttl(ttl);
        self.keys.calendar.note_ttl(&self.keys.root, expiry::millis(ttl))
    }

    fn write_ahead(&self, changes: &[&Change], is_durable: bool) -> io::Result<Safety> {
        let Some(journal) = self.journal.as_ref().filter(|_| !changes.is_empty()) else {
            return Ok(Safety::OwnSyncs);
        };
        let segment = journal.current();
        let Ok(length) = segment.append(changes.iter().copied()) else {
            // A running handler's record may still fit where the journal's next stretch does not.
            return Ok(Safety::OwnSyncs);
        };
        // A release that is lost only makes the retry a recovery.
        if is_durable && changes.iter().any(|change| change.kind != Kind::Nothing) {
            segment.sync(length)?;
        }
        Ok(Safety::Journal(segment))
    }

    fn finish(&self, pending: Pending, safety: &io::Result<Safety>) -> Result<Done, Error> {
        let Pending { mut lockfile, change, goes_on, lock } = pending;
        let earlier = lockfile.last.clone();
        let applied = match safety {
            Ok(safety) => {
                self.keys.apply(&mut lockfile, &change, goes_on, matches!(safety, Safety::OwnSyncs))
            }
            Err(error) => Err(io::Error::other(format!("cannot sync the journal: {error}"))),
        };
        match (lock, applied) {
            (None, Ok(())) => {
                Ok(Done::Won(lockfile, change.bytes, earlier.map(|line| line.expires)))
            }
            (None, Err(error)) => {
                // No handler will run, so a recovery must not bring this claim back.
                let kind = if earlier.is_some() { Kind::Trace } else { Kind::Nothing };
                let undo = Change::new(
                    change.id,
                    kind,
                    change.bytes,
                    earlier.as_ref().map_or(0, |line| line.expires),
                );
                let _ = self.write_ahead(&[&undo], false);
                lockfile.last = earlier;
                lockfile.close()?;
                Err(error.into())
            }
            (Some(lock), applied) => {
                let state = if goes_on || applied.is_err() {
                    LockState::Held(lockfile)
                } else {
                    LockState::Ended
                };
                *lock.lock() = state;
                Ok(applied.map(|()| Done::Written)?)
            }
        }
    }

    pub(super) fn remove(&self, id: RecordId) -> Result<bool, Error> {
        let (root, bucket) = (&self.keys.root, Bucket::new(&self.keys.root, id));
        // A duplicate or a sweep holds the lock for a moment; a handler holds it for longer.
        for _ in 0..20 {
            let Some(mut lockfile) = self.keys.lock(id)? else {
                thread::sleep(Duration::from_millis(5));
                continue;
            };
            let had_line = lockfile.read().is_err() || lockfile.last.is_some();
            // So that a recovery does not bring it back.
            let change = Change::new(id, Kind::Nothing, Bytes::new(), 0);
            if let Safety::Journal(segment) = self.write_ahead(&[&change], true)? {
                segment.sync(segment.length())?;
            }
            let had_record = bucket.remove(bucket.line().ok().flatten().as_ref())?;
            bucket.remove_content(lockfile.last.as_ref())?;
            self.keys.apply(&mut lockfile, &change, false, true)?;
            layout::sync_folders_of(root, &bucket.path)?;
            layout::sync_folders_of(root, &lockfile.path)?;
            return Ok(had_line || had_record);
        }
        Ok(false)
    }
}
