//! One id's lock, which is also its write-ahead log: a trace, then the record.

use std::{
    fs::{self, TryLockError},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use same_file::Handle;

use super::{
    line::{Entry, Line},
    private,
};
use crate::store::{Error, RecordId};

pub(super) struct Lockfile {
    handle: Handle,
    pub(super) id: RecordId,
    pub(super) path: PathBuf,
    /// Each with the offset of its end.
    lines: Vec<(Line, u64)>,
    /// Whether the file or its cursor may reach past the last of `lines`.
    has_tail: bool,
}

impl Lockfile {
    /// Takes the lock, or returns `None` if another holder has it.
    pub(super) fn lock(folder: &Path, id: RecordId) -> io::Result<Option<Self>> {
        let path = folder.join(id.to_string());
        // Each further round means that another holder came and went.
        for _ in 0..8 {
            let file = private::file().open(&path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => break,
                other => other?,
            }
            // The last holder may have moved or unlinked this file since we opened it.
            let handle = Handle::from_file(file)?;
            match Handle::from_path(&path) {
                Ok(linked) if linked == handle => {
                    return Ok(Some(Self { handle, id, path, lines: Vec::new(), has_tail: false }));
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Reads what earlier holders left.
    pub(super) fn read(&mut self) -> Result<(), Error> {
        let mut content = Vec::new();
        // `take` spares the two system calls that would size the buffer.
        self.handle.as_file().take(u64::MAX).read_to_end(&mut content)?;
        self.lines = Line::decode_all(&content)?;
        self.has_tail = content.len() as u64 > self.end();
        Ok(())
    }

    pub(super) fn last(&self) -> Option<&Line> {
        self.lines.last().map(|(line, _)| line)
    }

    /// Takes back the last line. It leaves the file with the next `append` or `close`.
    pub(super) fn pop(&mut self) {
        self.has_tail |= self.lines.pop().is_some();
    }

    /// Takes back a record that did not become safe.
    pub(super) fn pop_record(&mut self) {
        if self.last().is_some_and(|line| !matches!(line.entry, Entry::Trace(_))) {
            self.pop();
        }
    }

    pub(super) fn clear(&mut self) {
        self.has_tail |= !self.lines.is_empty();
        self.lines.clear();
    }

    pub(super) fn append(&mut self, line: Line) -> io::Result<()> {
        self.cut_tail()?;
        let encoded = line.encode(self.id)?;
        self.has_tail = true;
        self.handle.as_file().write_all(&encoded)?;
        self.has_tail = false;
        self.lines.push((line, self.end() + encoded.len() as u64));
        Ok(())
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.handle.as_file().sync_data()
    }

    /// Unlocks. A file without lines is unlinked first.
    pub(super) fn close(mut self) -> io::Result<()> {
        if self.lines.is_empty() {
            return fs::remove_file(&self.path);
        }
        self.cut_tail()?;
        // Dropping would not do: a child process between `fork` and `exec` shares the lock.
        self.handle.as_file().unlock()
    }

    fn cut_tail(&mut self) -> io::Result<()> {
        if self.has_tail {
            let mut file = self.handle.as_file();
            file.set_len(self.end())?;
            file.seek(SeekFrom::Start(self.end()))?;
            self.has_tail = false;
        }
        Ok(())
    }

    fn end(&self) -> u64 {
        self.lines.last().map_or(0, |(_, end)| *end)
    }
}
