//! Claiming, recording and removing an id, in blocking calls.
//!
//! An id's state is its lockfile's last line and its bucket. Both change only under the lock.

use std::{fs, io, thread, time::Duration};

use bytes::Bytes;

use super::{
    cache::Slot,
    directory::{Directory, LOCKS},
    expiry_after,
    flush::Durability,
    line::{Entry, Line},
    lockfile::Lockfile,
};
use crate::store::{Error, RecordId};

pub(super) enum Found {
    Record(Bytes),
    Busy,
    /// Locked by the caller, with the live trace of an earlier holder, if any.
    Free(Lockfile, Option<Bytes>),
}

impl Directory {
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
        let (mut lockfile, earlier) = match self.inspect(id, &slot, durability)? {
            Found::Free(lockfile, earlier) => (lockfile, earlier),
            other => return Ok(other),
        };
        let entry = Entry::Trace(earlier.clone().unwrap_or(trace));
        if let Err(error) = lockfile.append(Line { entry, expires: expiry_after(ttl) }) {
            lockfile.close()?;
            return Err(error.into());
        }
        if let Err(error) = self.flusher.flush(lockfile.path.clone(), durability) {
            release(lockfile)?;
            return Err(error.into());
        }
        Ok(Found::Free(lockfile, earlier))
    }

    /// Empties `held` once the record is safe.
    pub(super) fn complete(
        &self,
        held: &mut Option<Lockfile>,
        record: Bytes,
        ttl: Duration,
        durability: Durability,
    ) -> Result<(), Error> {
        let Some(lockfile) = held else {
            return Ok(());
        };
        let slot = Slot::new(&self.root, lockfile.id);
        let entry = slot.entry_for(&record);
        lockfile.pop_record();
        // The line comes first, so that no kill leaves a content file that nothing names.
        lockfile.append(Line { entry: entry.clone(), expires: expiry_after(ttl) })?;
        if let Entry::Content(hash) = &entry {
            let path = slot.content_path(hash);
            slot.write_content(&path, &record)?;
            self.flusher.flush(path, durability)?;
        }
        log::trace!("record {} would now survive a kill", lockfile.id);
        if durability == Durability::Now {
            lockfile.sync()?;
        }
        self.sweep_interval.note_ttl(ttl);
        held.take().map_or(Ok(()), |lockfile| self.move_to_cache(lockfile, &slot, durability))
    }

    pub(super) fn remove(&self, id: RecordId) -> Result<bool, Error> {
        let slot = Slot::new(&self.root, id);
        // A duplicate or a sweep holds the lock for a moment; a handler holds it for longer.
        for _ in 0..20 {
            if let Some(mut lockfile) = self.lock(id)? {
                let had_line = lockfile.read().is_err() || lockfile.last().is_some();
                let had_record = slot.remove()?;
                lockfile.last().map_or(Ok(()), |line| slot.remove_content(&line.entry))?;
                lockfile.clear();
                lockfile.close()?;
                return Ok(had_line || had_record);
            }
            thread::sleep(Duration::from_millis(5));
        }
        Ok(false)
    }

    /// Deletes whatever of this id has expired, and finishes a move that a kill cut short.
    pub(super) fn tidy(&self, id: RecordId) -> Result<(), Error> {
        match self.inspect(id, &Slot::new(&self.root, id), Durability::Soon)? {
            Found::Free(lockfile, _) => Ok(lockfile.close()?),
            _ => Ok(()),
        }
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
        lockfile.read()?;
        if let Some(record) = slot.read().transpose() {
            lockfile.close()?;
            return record.map(Found::Record);
        }
        // A holder that was killed while it wrote the content file sent no response.
        if let Some(Line { entry: Entry::Content(hash), .. }) = lockfile.last()
            && !fs::exists(slot.content_path(hash))?
        {
            lockfile.pop();
        }
        match lockfile.last().cloned() {
            None => Ok(Found::Free(lockfile, None)),
            Some(expired) if !expired.is_live() => {
                slot.remove_content(&expired.entry)?;
                lockfile.clear();
                Ok(Found::Free(lockfile, None))
            }
            Some(Line { entry: Entry::Trace(trace), .. }) => Ok(Found::Free(lockfile, Some(trace))),
            Some(Line { entry, .. }) => {
                let record = slot.load(entry)?;
                self.move_to_cache(lockfile, slot, durability)?;
                Ok(Found::Record(record))
            }
        }
    }

    /// If the move fails the record stays in the lockfile, where claims and the sweep find it.
    fn move_to_cache(
        &self,
        lockfile: Lockfile,
        slot: &Slot<'_>,
        durability: Durability,
    ) -> Result<(), Error> {
        let path = match slot.adopt(&lockfile.path) {
            Ok(bucket) => bucket,
            Err(error) => {
                log::warn!("record {} stays in its lockfile for now: {error}", lockfile.id);
                lockfile.path.clone()
            }
        };
        lockfile.close()?;
        Ok(self.flusher.flush(path, durability)?)
    }
}

/// Takes back the holder's own trace.
pub(super) fn release(mut lockfile: Lockfile) -> io::Result<()> {
    lockfile.pop_record();
    lockfile.pop();
    lockfile.close()
}

/// Leaves the holder's trace for `ttl` from now, or the record if one got as far as the lockfile.
pub(super) fn abandon(mut lockfile: Lockfile, ttl: Duration) -> io::Result<()> {
    if let Some(Line { entry: entry @ Entry::Trace(_), .. }) = lockfile.last().cloned() {
        lockfile.append(Line { entry, expires: expiry_after(ttl) })?;
    }
    lockfile.close()
}
