//! One id's lock, which is also its write-ahead log.
//!
//! The file is a list of frames, of which the last whole one counts:
//! `kind (1) | expiry (8) | length (8) | CRC-32 of these (4) | bytes | CRC-32 of the bytes (4)`.

use std::{
    fs::{self, TryLockError},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use bytes::{Buf, BufMut, Bytes};
use same_file::Handle;

use super::{Expiring, private};
use crate::store::{Error, RecordId};

const TRACE: u8 = b'T';
const RECORD: u8 = b'R';
const HEADER: usize = 17;
const CHECKSUM: usize = 4;

#[derive(Clone)]
pub(super) enum Frame {
    Trace(Expiring),
    Record(Expiring),
}

pub(super) struct Lockfile {
    handle: Handle,
    id: RecordId,
    path: PathBuf,
    last: Option<Frame>,
    /// Where the last whole frame ends.
    end: u64,
    /// Whether the file or its cursor may reach past `end`.
    has_tail: bool,
    /// The length that `restore` goes back to.
    restore_point: u64,
}

impl Lockfile {
    /// Takes the lock, or returns `None` if another holder has it.
    pub(super) fn lock(folder: &Path, id: RecordId) -> io::Result<Option<Self>> {
        let path = folder.join(id.to_string());
        // Each further round means that another holder came and went.
        for _ in 0..8 {
            let file = private::file().open(&path)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => break,
                Err(TryLockError::Error(error)) => return Err(error),
            }
            // The last holder may have unlinked this file since we opened it. Its link count
            // would not tell on NFS, which renames an open file instead.
            let handle = Handle::from_file(file)?;
            match Handle::from_path(&path) {
                Ok(linked) if linked == handle => {
                    return Ok(Some(Self {
                        handle,
                        id,
                        path,
                        last: None,
                        end: 0,
                        has_tail: false,
                        restore_point: 0,
                    }));
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }

    pub(super) fn id(&self) -> RecordId {
        self.id
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Reads what earlier holders left.
    pub(super) fn read(&mut self) -> Result<Option<Frame>, Error> {
        let mut content = Vec::new();
        // `take` spares the two system calls that would size the buffer.
        (self.handle.as_file().take(u64::MAX)).read_to_end(&mut content)?;
        let length = content.len() as u64;
        (self.last, self.end) = last_frame(content.into())?;
        self.has_tail = length > self.end;
        self.restore_point = self.end;
        Ok(self.last.clone())
    }

    /// Forgets what earlier holders left.
    pub(super) fn clear(&mut self) {
        self.has_tail |= self.end > 0;
        (self.last, self.end, self.restore_point) = (None, 0, 0);
    }

    pub(super) fn append(&mut self, frame: Frame) -> io::Result<()> {
        let mut file = self.handle.as_file();
        if self.has_tail {
            file.set_len(self.end)?;
            file.seek(SeekFrom::Start(self.end))?;
        }
        let encoded = frame.encode();
        self.has_tail = true;
        file.write_all(&encoded)?;
        self.has_tail = false;
        self.end += encoded.len() as u64;
        self.last = Some(frame);
        Ok(())
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.handle.as_file().sync_data()
    }

    /// Unlocks, leaving the file as this holder found it.
    pub(super) fn restore(self) -> io::Result<()> {
        if self.restore_point == 0 {
            return self.remove();
        }
        self.handle.as_file().set_len(self.restore_point)?;
        self.unlock()
    }

    /// Unlocks, leaving the trace until `expires`.
    pub(super) fn abandon(mut self, expires: u64) -> io::Result<()> {
        if let Some(Frame::Trace(Expiring { bytes, .. })) = self.last.take() {
            self.append(Frame::Trace(Expiring { bytes, expires }))?;
        }
        self.unlock()
    }

    /// Closing would not do: a child process between `fork` and `exec` shares the lock.
    pub(super) fn unlock(self) -> io::Result<()> {
        self.handle.as_file().unlock()
    }

    /// Unlinks the file while it is still locked.
    pub(super) fn remove(self) -> io::Result<()> {
        fs::remove_file(&self.path)
    }
}

impl Frame {
    fn encode(&self) -> Vec<u8> {
        let (kind, entry) = match self {
            Self::Trace(entry) => (TRACE, entry),
            Self::Record(entry) => (RECORD, entry),
        };
        let mut out = Vec::with_capacity(HEADER + 2 * CHECKSUM + entry.bytes.len());
        out.put_u8(kind);
        out.put_u64(entry.expires);
        out.put_u64(entry.bytes.len() as u64);
        out.put_u32(crc32fast::hash(&out));
        out.put_slice(&entry.bytes);
        out.put_u32(crc32fast::hash(&entry.bytes));
        out
    }
}

/// The last whole frame and where it ends. A kill can cut a later frame short; anything else that
/// does not read is damage.
pub(super) fn last_frame(mut content: Bytes) -> Result<(Option<Frame>, u64), Error> {
    let (length, mut last, mut end) = (content.len(), None, 0);
    while let Some(mut header) = take_checked(&mut content, HEADER as u64)? {
        let (kind, expires, size) = (header.get_u8(), header.get_u64(), header.get_u64());
        let Some(bytes) = take_checked(&mut content, size)? else {
            break;
        };
        last = Some(match kind {
            TRACE => Frame::Trace(Expiring { bytes, expires }),
            RECORD => Frame::Record(Expiring { bytes, expires }),
            _ => return Err(Error::Damaged),
        });
        end = length - content.len();
    }
    if last.is_none() && length > 0 {
        return Err(Error::Damaged);
    }
    Ok((last, end as u64))
}

fn take_checked(content: &mut Bytes, size: u64) -> Result<Option<Bytes>, Error> {
    if (content.len() as u64) < size.saturating_add(CHECKSUM as u64) {
        return Ok(None);
    }
    let bytes = content.split_to(size as usize);
    if content.get_u32() != crc32fast::hash(&bytes) {
        return Err(Error::Damaged);
    }
    Ok(Some(bytes))
}
