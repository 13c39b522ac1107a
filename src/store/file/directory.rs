//! What a process has of a store's directory.

use std::{io, path::PathBuf, sync::atomic::AtomicBool};

use super::{due::Calendar, journal::Journal, keys::Keys, pool::Pool, sweep::Sweep};
use crate::store::expiry::SweepInterval;

pub(super) struct Directory {
    pub(super) keys: Keys,
    /// Without one, each change syncs its own files.
    pub(super) journal: Option<Journal>,
    pub(super) sweep: Sweep,
    pub(super) litter_interval: SweepInterval,
    pub(super) pool: Pool,
}

impl Directory {
    pub(super) fn new(root: PathBuf) -> io::Result<Self> {
        let journal = Journal::open(&root)?;
        let (is_local, has_orphans) = (journal.is_some(), AtomicBool::new(false));
        Ok(Self {
            keys: Keys { root, is_local, calendar: Calendar::new(), has_orphans },
            journal,
            sweep: Sweep::default(),
            litter_interval: SweepInterval::new(),
            pool: Pool::new()?,
        })
    }
}
