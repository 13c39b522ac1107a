//! This process's journal. A change is on disk here before it is made to a key's files, so one sync
//! serves a whole batch. Once the file system has been synced, a segment is not needed any more.

use std::{
    fs::{self, File},
    io, mem,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;

use super::{layout, local, segment::Segment};

/// These bound the work after a crash.
const LARGEST_SEGMENT: u64 = 32 << 20;
const OLDEST_SEGMENT: Duration = Duration::from_secs(10);
/// A full disk fails each new segment too.
const AFTER_FAILURE: Duration = Duration::from_secs(1);

pub(super) struct Journal {
    /// Open from the start: a sync needs no new descriptor, and reports every failure since.
    root: File,
    /// A batch keeps a clone until its changes are in the files.
    current: Mutex<Arc<Segment>>,
    retired: Mutex<Vec<Arc<Segment>>>,
    /// Why what was accepted may not be on disk. New keys are refused meanwhile.
    pub(super) failure: Mutex<Option<String>>,
}

impl Journal {
    /// `None` where other hosts would outlive a power cut, and could not wait for a recovery.
    pub(super) fn open(path: &Path) -> io::Result<Option<Self>> {
        let root = if cfg!(unix) { File::open(path)? } else { return Ok(None) };
        if !local::is_local(&root)? {
            return Ok(None);
        }
        let current = Mutex::new(Arc::new(Segment::create(path)?));
        Ok(Some(Self { root, current, retired: Mutex::default(), failure: Mutex::default() }))
    }

    pub(super) fn current(&self) -> Arc<Segment> {
        Arc::clone(&self.current.lock())
    }

    pub(super) fn retire(&self, segments: impl IntoIterator<Item = Segment>) {
        self.retired.lock().extend(segments.into_iter().map(Arc::new));
    }

    /// Syncs what no request has waited for.
    pub(super) fn sync(&self) -> io::Result<()> {
        self.segments()
            .iter()
            .map(|segment| segment.sync(segment.length()))
            .fold(Ok(()), Result::and)
    }

    pub(super) fn paths(&self) -> Vec<PathBuf> {
        self.segments().iter().map(|segment| segment.path.clone()).collect()
    }

    fn segments(&self) -> Vec<Arc<Segment>> {
        let retired = self.retired.lock();
        retired.iter().cloned().chain([self.current()]).collect()
    }

    pub(super) fn rotate_if_due(&self, root: &Path) -> io::Result<()> {
        let current = self.current();
        let is_old = current.length() > 0 && current.opened.elapsed() > OLDEST_SEGMENT;
        if is_old
            || current.length() > LARGEST_SEGMENT
            || (current.has_failed() && current.opened.elapsed() > AFTER_FAILURE)
        {
            let next = Arc::new(Segment::create(root)?);
            let mut retired = self.retired.lock();
            retired.push(mem::replace(&mut self.current.lock(), next));
        }
        Ok(())
    }

    /// The retired segments whose changes have all been made.
    pub(super) fn finished(&self) -> Vec<Arc<Segment>> {
        self.retired
            .lock()
            .iter()
            .filter(|segment| Arc::strong_count(segment) == 1)
            .cloned()
            .collect()
    }

    /// Syncs the file system, and deletes the segments that this has made needless.
    pub(super) fn checkpoint(&self, finished: &[Arc<Segment>]) -> io::Result<()> {
        local::sync_file_system(&self.root)?;
        for segment in finished {
            layout::unless_missing(fs::remove_file(&segment.path))?;
            self.retired.lock().retain(|other| !Arc::ptr_eq(other, segment));
        }
        Ok(())
    }

    /// Whether a segment holds changes that only a checkpoint can make safe.
    pub(super) fn has_failed_segment(&self) -> bool {
        self.segments().iter().any(|segment| segment.has_failed())
    }
}
