//! One id's lock. Its last line is the claim's trace, or a record on its way into the index.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use same_file::Handle;

use super::{
    layout::{self, LOCKS},
    line::Line,
};
use crate::store::{error::Error, id::RecordId};

/// A longer file is replaced, not appended to.
const APPEND_LIMIT: usize = 2 << 10;

pub(super) struct Lockfile {
    file: File,
    pub(super) id: RecordId,
    pub(super) path: PathBuf,
    pub(super) last: Option<Line>,
    /// Once it is a bucket, `path` may be another holder's.
    pub(super) is_moved: bool,
    length: usize,
    /// Whether the file holds whole lines only.
    is_intact: bool,
}

impl Lockfile {
    /// Takes the lock, or returns `None` if another holder has it.
    pub(super) fn lock(root: &Path, id: RecordId, is_local: bool) -> io::Result<Option<Self>> {
        let path = path_of(root, id);
        // Each further round means that another holder came and went.
        for _ in 0..8 {
            let file = layout::healing(root, || layout::private_file().open(&path))?;
            if !layout::try_lock(&file)? {
                break;
            }
            let metadata = file.metadata()?;
            if (is_local && is_new(&metadata)) || is_still_at(&file, &path)? {
                let length = metadata.len() as usize;
                return Ok(Some(Self {
                    file,
                    id,
                    path,
                    last: None,
                    is_moved: false,
                    length,
                    is_intact: length == 0,
                }));
            }
        }
        Ok(None)
    }

    /// Reads what earlier holders left.
    pub(super) fn read(&mut self) -> Result<(), Error> {
        if self.length > 0 {
            let mut content = Vec::new();
            self.file.read_to_end(&mut content)?;
            let (last, is_torn) = Line::of_lockfile(&content)?;
            (self.last, self.is_intact) = (last, !is_torn);
        }
        Ok(())
    }

    /// Makes `line` the last, so that a kill leaves either it or the one before.
    pub(super) fn write(
        &mut self,
        root: &Path,
        line: Line,
        may_append: bool,
        sync: bool,
    ) -> io::Result<()> {
        let encoded = line.encode(self.id)?;
        if self.is_intact && (self.length == 0 || (may_append && self.length < APPEND_LIMIT)) {
            (self.is_intact, self.length) = (false, self.length + encoded.len());
            write_out(&self.file, &encoded, sync)?;
        } else {
            let next = layout::locked_temporary(root)?;
            write_out(next.as_file(), &encoded, sync)?;
            (self.file, self.length) = (next.persist(&self.path)?, encoded.len());
        }
        (self.last, self.is_intact) = (Some(line), true);
        if sync { layout::sync_folder(&root.join(LOCKS)) } else { Ok(()) }
    }

    /// Unlocks. A file without a line that counts is unlinked first.
    pub(super) fn close(&mut self) -> io::Result<()> {
        match self.last {
            None => fs::remove_file(&self.path),
            Some(_) => self.unlock(),
        }
    }

    /// Dropping would not do: a child process between `fork` and `exec` shares the lock.
    pub(super) fn unlock(&self) -> io::Result<()> {
        self.file.unlock()
    }
}

pub(super) fn path_of(root: &Path, id: RecordId) -> PathBuf {
    let mut path = PathBuf::with_capacity(root.as_os_str().len() + 80);
    path.push(root);
    path.extend([LOCKS, &id.to_string()]);
    path
}

/// Whether someone holds the id's lock.
pub(super) fn is_locked(root: &Path, id: RecordId) -> io::Result<bool> {
    let path = path_of(root, id);
    let Some(file) = layout::unless_missing(File::open(&path))? else {
        return Ok(false);
    };
    match file.try_lock_shared() {
        Err(fs::TryLockError::WouldBlock) => Ok(true),
        // A holder that has just replaced the file has its lock on the new one.
        result => result
            .map_err(io::Error::from)
            .and_then(|()| file.unlock())
            .and_then(|()| Ok(!is_still_at(&file, &path)?)),
    }
}

fn write_out(mut file: &File, bytes: &[u8], sync: bool) -> io::Result<()> {
    file.write_all(bytes)?;
    if sync { file.sync_data() } else { Ok(()) }
}

/// Only a file with a record is ever moved, so an empty one that has a name has its first.
/// That is not so on NFS, which keeps an unlinked file under another name.
#[cfg(unix)]
fn is_new(metadata: &fs::Metadata) -> bool {
    metadata.len() == 0 && std::os::unix::fs::MetadataExt::nlink(metadata) == 1
}

#[cfg(not(unix))]
fn is_new(_: &fs::Metadata) -> bool {
    false
}

/// The last holder may have moved, replaced or unlinked the file since it was opened.
fn is_still_at(file: &File, path: &Path) -> io::Result<bool> {
    let linked = layout::unless_missing(Handle::from_path(path))?;
    Ok(linked == Some(Handle::from_file(file.try_clone()?)?))
}
