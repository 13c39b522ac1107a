//! A key's state is its lockfile's last line and its bucket. Both change only under its lock.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::SystemTime,
};

use bytes::Bytes;

use super::{
    cache::Bucket,
    change::{Change, Kind},
    due::{self, Calendar},
    layout,
    line::{Line, Value},
    lockfile::{self, Lockfile},
};
use crate::store::{contract::Stored, error::Error, id::RecordId};

pub(super) struct Keys {
    pub(super) root: PathBuf,
    pub(super) is_local: bool,
    pub(super) calendar: Calendar,
    /// Set when an entry has left that did not say where its content is.
    pub(super) has_orphans: AtomicBool,
}

pub(super) enum Found {
    /// With its expiry.
    Record(Bytes, u64),
    Busy,
    /// Locked by the caller. Its last line is an earlier holder's live trace, if there is one.
    Free(Lockfile),
}

impl Keys {
    pub(super) fn lock(&self, id: RecordId) -> io::Result<Option<Lockfile>> {
        Lockfile::lock(&self.root, id, self.is_local)
    }

    /// Takes the id's lock and reads its state, dropping what has expired.
    pub(super) fn inspect(&self, bucket: &Bucket<'_>, id: RecordId) -> Result<Found, Error> {
        let Some(mut lockfile) = self.lock(id)? else {
            return Ok(Found::Busy);
        };
        if let Err(error) = lockfile.read() {
            self.outlast(error, id, &lockfile.path)?;
        }
        let recorded = self.read_bucket(bucket, id);
        if !matches!(recorded, Ok(None)) {
            lockfile.close()?;
        }
        if let Some(found) = recorded? {
            return Ok(found);
        }

        match lockfile.last.clone() {
            Some(line) if !line.is_live() => {
                bucket.remove_content(lockfile.last.take().as_ref())?
            }
            None | Some(Line { value: Value::Trace(_), .. }) => {}
            // Version 1 named a content file before it wrote it, and sent no response in between.
            Some(Line { value: Value::Content(hash), stamp: 0, .. })
                if !fs::exists(bucket.content_path(&hash))? =>
            {
                lockfile.last =
                    Line::before_last(&fs::read(&lockfile.path)?).ok().filter(Line::is_live);
            }
            Some(line) => {
                let record = bucket.load(&line.value)?;
                self.move_to_index(&mut lockfile, bucket, !self.is_local)?;
                return Ok(Found::Record(record, line.expires));
            }
        }
        Ok(Found::Free(lockfile))
    }

    fn read_bucket(&self, bucket: &Bucket<'_>, id: RecordId) -> Result<Option<Found>, Error> {
        let line = match bucket.line() {
            Ok(None) => return Ok(None),
            Ok(Some(line)) if line.is_live() => {
                return Ok(Some(Found::Record(bucket.load(&line.value)?, line.expires)));
            }
            Ok(expired) => expired,
            Err(error) => self.outlast(error, id, &bucket.path).map(|()| None)?,
        };
        bucket.remove(line.as_ref())?;
        Ok(None)
    }

    /// Passes the error on, unless it is damage to a file that any TTL would have ended by now.
    fn outlast(&self, error: Error, id: RecordId, file: &Path) -> Result<(), Error> {
        if !matches!(error, Error::Damaged) {
            return Err(error);
        }
        let ttl = due::longest_ttl(&self.root)?.ok_or(Error::Damaged)?;
        let end = fs::metadata(file)?.modified()?.checked_add(ttl).ok_or(Error::Damaged)?;
        if end > SystemTime::now() {
            let since_epoch = end.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            self.calendar.add(id, since_epoch.as_millis() as u64 + 1);
            return Err(Error::Damaged);
        }
        log::warn!("record {id} is damaged, and older than any TTL; its key is new again");
        self.has_orphans.store(true, Relaxed);
        Ok(())
    }

    /// Changes nothing, and so works without the lock.
    pub(super) fn peek(&self, id: RecordId) -> Result<Option<Stored>, Error> {
        let bucket = Bucket::new(&self.root, id);
        let (mut last, mut is_held) = (None, false);
        // The lockfile first, since a record moves from there to the bucket.
        if let Some(mut file) =
            layout::unless_missing(fs::File::open(lockfile::path_of(&self.root, id)))?
        {
            let mut content = Vec::new();
            file.read_to_end(&mut content)?;
            last = Line::of_lockfile(&content)?.0;
            is_held = last.is_some() && lockfile::is_locked(&self.root, id)?;
        }
        let live =
            bucket.line()?.filter(Line::is_live).or(last.filter(|line| is_held || line.is_live()));
        Ok(match live.map(|line| line.value) {
            Some(Value::Trace(trace)) if is_held => Some(Stored::Held(trace)),
            Some(Value::Trace(trace)) => Some(Stored::Interrupted(trace)),
            Some(value) => Some(Stored::Recorded(bucket.load(&value)?)),
            // Unless the whole store has gone.
            None => fs::metadata(self.root.join(layout::MARK)).map(|_| None)?,
        })
    }

    /// Carries a change out. Only a trace that `goes_on` keeps its lock.
    pub(super) fn apply(
        &self,
        lockfile: &mut Lockfile,
        change: &Change,
        goes_on: bool,
        sync: bool,
    ) -> io::Result<()> {
        let line = |value| Line { value, expires: change.expires, stamp: change.stamp };
        match change.kind {
            // Only the sync of the move is left to do.
            _ if lockfile.is_moved => {
                layout::sync_folders_of(&self.root, &Bucket::new(&self.root, change.id).path)
            }
            Kind::Nothing => {
                lockfile.last = None;
                lockfile.close()
            }
            Kind::Trace => {
                lockfile.write(
                    &self.root,
                    line(Value::Trace(change.bytes.clone())),
                    goes_on,
                    sync,
                )?;
                if goes_on {
                    return Ok(());
                }
                self.calendar.add(change.id, change.expires);
                lockfile.close()
            }
            Kind::Record => {
                let bucket = Bucket::new(&self.root, change.id);
                lockfile.write(
                    &self.root,
                    line(bucket.prepare(&change.bytes, sync)?),
                    true,
                    sync,
                )?;
                log::trace!("record {} would now survive a kill", change.id);
                self.calendar.add(change.id, change.expires);
                self.move_to_index(lockfile, &bucket, sync)
            }
        }
    }

    /// If the move fails the record stays in the lockfile, where claims and the sweep find it.
    fn move_to_index(
        &self,
        lockfile: &mut Lockfile,
        bucket: &Bucket<'_>,
        sync: bool,
    ) -> io::Result<()> {
        match bucket.adopt(&lockfile.path).inspect(|()| lockfile.is_moved = true) {
            Ok(()) if sync => layout::sync_folders_of(&self.root, &bucket.path),
            Ok(()) => Ok(()),
            Err(error) => {
                log::warn!("record {} stays in its lockfile for now: {error}", lockfile.id);
                lockfile.unlock()
            }
        }
    }

    /// Deletes whatever of this id has expired, and books the next look at what has not.
    pub(super) fn tidy(&self, id: RecordId) -> Result<(), Error> {
        let expires = match self.inspect(&Bucket::new(&self.root, id), id) {
            Ok(Found::Record(_, expires)) => Some(expires),
            Ok(Found::Free(mut lockfile)) => {
                lockfile.close().map(|()| lockfile.last.map(|line| line.expires))?
            }
            // The holder books it, as `outlast` has for damage.
            Ok(Found::Busy) | Err(Error::Damaged) => None,
            Err(error) => return Err(error),
        };
        expires.inspect(|expires| self.calendar.add(id, *expires));
        Ok(())
    }
}
