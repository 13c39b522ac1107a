//! Deletes what the lists in `due/` name.

use std::{
    fs::{self, File},
    io::{self, Read},
    thread,
    time::Instant,
};

use parking_lot::Mutex;

use super::{
    cache::{self, Bucket},
    change::now,
    due,
    keys::Keys,
    layout,
};
use crate::store::id::RecordId;

const IDS_AT_A_TIME: usize = 2048;
/// A busy store would only have to make its emptied folders again.
const QUIET_LIST: usize = 256;
const SLICE: usize = 32;
/// In seconds. To lose this much ground is worth a warning.
const LATE: u64 = 60;
/// In milliseconds.
const RETRY_AFTER_FAILURE: u64 = 60_000;

#[derive(Default)]
pub(super) struct Sweep {
    /// The ids that are next, from the list that is being read.
    queue: Mutex<Vec<RecordId>>,
    /// The least that a list has been late since the last warning.
    lateness: Mutex<Option<u64>>,
}

impl Sweep {
    /// Takes the next `count` ids. Each new key pays for one, so the sweep keeps pace with any rate.
    pub(super) fn take_some(&self, keys: &Keys, count: usize) -> usize {
        let ids = {
            let mut queue = self.queue.lock();
            let rest = queue.len().saturating_sub(count);
            queue.split_off(rest)
        };
        for id in &ids {
            if let Err(error) = keys.tidy(*id) {
                log::warn!("cannot sweep record {id}: {error}");
                keys.calendar.add(*id, now() + RETRY_AFTER_FAILURE);
            }
        }
        ids.len()
    }

    /// Works through the lists that are due, but for those that another process has.
    pub(super) fn run(&self, keys: &Keys) -> io::Result<()> {
        for (second, path) in due::lists(&keys.root)? {
            let Some(list) =
                layout::unless_missing(File::options().read(true).write(true).open(&path))?
            else {
                continue;
            };
            if !layout::try_lock(&list)? {
                continue;
            }
            self.note_lateness(keys, (now() / 1000).saturating_sub(second));
            self.work_through(keys, &list)?;
            layout::unless_missing(fs::remove_file(path))?;
        }
        Ok(())
    }

    /// A backlog from while no process ran is no cause for alarm, as long as it shrinks.
    fn note_lateness(&self, keys: &Keys, seconds: u64) {
        let mut slot = self.lateness.lock();
        let least = slot.get_or_insert(seconds);
        if seconds > *least + LATE {
            log::warn!(
                "the sweep of {} is {seconds} s behind, so its disk is filling",
                keys.root.display()
            );
            *least = seconds;
        }
        *least = seconds.min(*least);
    }

    fn work_through(&self, keys: &Keys, list: &File) -> io::Result<()> {
        loop {
            let mut bytes = Vec::new();
            list.take(32 * IDS_AT_A_TIME as u64).read_to_end(&mut bytes)?;
            let ids: Vec<_> = bytes.as_chunks().0.iter().map(|id| RecordId::from(*id)).collect();
            self.queue.lock().extend(&ids);
            // At most half of a core.
            while let started = Instant::now()
                && self.take_some(keys, SLICE) > 0
            {
                thread::sleep(started.elapsed());
            }
            if list.metadata()?.len() <= 32 * QUIET_LIST as u64 {
                ids.iter()
                    .for_each(|id| cache::remove_empty_folders(&Bucket::new(&keys.root, *id).path));
            }
            if ids.len() < IDS_AT_A_TIME {
                return Ok(());
            }
        }
    }
}
