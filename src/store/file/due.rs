//! What expires when. A file in `due/` lists the ids to look at from the second in its name on, so
//! that the sweep never has to read a live entry.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    mem,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    change::now,
    layout::{self, DUE, TTLS},
};
use crate::store::id::RecordId;

/// A TTL's entries are spread over about this many lists.
const LISTS_PER_TTL: u64 = 256;

pub(super) struct Calendar {
    /// In the names of this process's lists: an append is not atomic on a network volume.
    token: u64,
    unwritten: Mutex<BTreeMap<u64, Vec<u8>>>,
    /// The longest TTL that this process has told the directory of, in seconds.
    longest_told: AtomicU64,
}

impl Calendar {
    pub(super) fn new() -> Self {
        Self { token: rand::random(), unwritten: Mutex::default(), longest_told: AtomicU64::new(0) }
    }

    pub(super) fn add(&self, id: RecordId, expires: u64) {
        let step = (expires.saturating_sub(now()) / 1000 / LISTS_PER_TTL).next_power_of_two();
        let second = expires.div_ceil(1000).next_multiple_of(step);
        self.unwritten.lock().entry(second).or_default().extend(id.as_bytes());
    }

    pub(super) fn write(&self, root: &Path) -> io::Result<()> {
        let mut lists = mem::take(&mut *self.unwritten.lock());
        // A sweep may be reading any list that is due.
        let soonest = now() / 1000 + 2;
        let mut failure = Ok(());
        lists.retain(|second, ids| {
            let path = root.join(DUE).join(format!("{}-{:016x}", soonest.max(*second), self.token));
            let file = layout::healing(root, || layout::private_file().append(true).open(&path));
            file.and_then(|mut file| append(&mut file, ids))
                .map_err(|error| failure = Err(error))
                .is_err()
        });
        let mut unwritten = self.unwritten.lock();
        lists
            .into_iter()
            .for_each(|(second, ids)| unwritten.entry(second).or_default().extend(ids));
        failure
    }

    /// An empty file in `ttls/` is named after each process's longest TTL.
    pub(super) fn note_ttl(&self, root: &Path, ttl_ms: u64) -> io::Result<()> {
        let seconds = ttl_ms.div_ceil(1000);
        if seconds > self.longest_told.load(Relaxed) {
            let path = root.join(TTLS).join(seconds.to_string());
            layout::healing(root, || layout::private_file().open(&path))?;
            self.longest_told.fetch_max(seconds, Relaxed);
        }
        Ok(())
    }
}

/// Starts at a whole id, even after a write that a full disk cut short.
fn append(list: &mut std::fs::File, ids: &[u8]) -> io::Result<()> {
    let length = list.metadata()?.len();
    list.write_all(&[0; 32][..(length.next_multiple_of(32) - length) as usize])?;
    list.write_all(ids)
}

/// The longest TTL that the directory has seen.
pub(super) fn longest_ttl(root: &Path) -> io::Result<Option<Duration>> {
    let seconds =
        layout::list(&root.join(TTLS))?.filter_map(|file| file.file_name().to_str()?.parse().ok());
    Ok(seconds.max().map(Duration::from_secs))
}

/// The lists whose second has come, oldest first.
pub(super) fn lists(root: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let named = layout::list(&root.join(DUE))?.filter_map(|file| {
        Some((file.file_name().to_str()?.split_once('-')?.0.parse().ok()?, file.path()))
    });
    let second = now() / 1000;
    let mut due: Vec<_> = named.filter(|(due, _)| *due <= second).collect();
    due.sort();
    Ok(due)
}
