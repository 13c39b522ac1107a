//! One file of a journal. Its writer holds its lock for as long as it lives.
//!
//! An entry is `CRC-32 (4) | length (8) | head in postcard | the trace or record`. The first one that
//! does not read ends the file.

use std::{
    fs::File,
    io::{self, IoSlice, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::Instant,
};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;

use super::{
    change::{Change, Kind},
    layout::{self, JOURNALS},
};

/// The file grows by zeros well ahead of its entries, so that these seldom depend on metadata.
static ZEROS: [u8; 256 << 10] = [0; 256 << 10];

type Head = ([u8; 32], Kind, u64, u64);

pub(super) struct Segment {
    pub(super) path: PathBuf,
    pub(super) opened: Instant,
    file: File,
    /// The file's size. Held while appending.
    room: Mutex<u64>,
    written: AtomicU64,
    /// Held while syncing, so that all who wait share the next sync.
    synced: Mutex<u64>,
    /// After a failed write or sync nothing later can be trusted to be reachable.
    has_failed: AtomicBool,
}

impl Segment {
    pub(super) fn create(root: &Path) -> io::Result<Self> {
        let path = root.join(JOURNALS).join(format!("{:016x}", rand::random::<u64>()));
        let file = layout::healing(root, || Ok(layout::locked_temporary(root)?.persist(&path)?))?;
        let segment = Self::adopt(file, path);
        // On a full disk it counts as failed, and records can still be replayed.
        let _ =
            segment.append(std::iter::empty()).and_then(|_| segment.unless_failed(File::sync_all));
        layout::sync_folder(&root.join(JOURNALS))
            .inspect_err(|_| drop(std::fs::remove_file(&segment.path)))?;
        Ok(segment)
    }

    /// For a locked file that will not be written.
    pub(super) fn adopt(file: File, path: PathBuf) -> Self {
        let (room, written, synced, has_failed) = Default::default();
        Self { path, opened: Instant::now(), file, room, written, synced, has_failed }
    }

    pub(super) fn length(&self) -> u64 {
        self.written.load(SeqCst)
    }

    pub(super) fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }

    /// Returns the length that a sync must cover.
    pub(super) fn append<'a>(&self, changes: impl Iterator<Item = &'a Change>) -> io::Result<u64> {
        let entries = changes
            .map(|change| Ok((frame(change)?, &change.bytes)))
            .collect::<io::Result<Vec<_>>>()?;
        let mut slices: Vec<_> = entries
            .iter()
            .flat_map(|(frame, bytes)| [IoSlice::new(frame), IoSlice::new(bytes)])
            .collect();
        let size = slices.iter().map(|slice| slice.len() as u64).sum::<u64>();

        let mut room = self.room.lock();
        let end = self.length() + size;
        self.unless_failed(|mut file| {
            let mut rest = &mut slices[..];
            while !rest.is_empty() {
                match file.write_vectored(rest)? {
                    0 => return Err(io::ErrorKind::WriteZero.into()),
                    written => IoSlice::advance_slices(&mut rest, written),
                }
            }
            if end + ZEROS.len() as u64 > *room {
                *room = file.seek(SeekFrom::Start(end.max(*room)))? + ZEROS.len() as u64;
                file.write_all(&ZEROS)?;
                file.seek(SeekFrom::Start(end))?;
            }
            Ok(())
        })?;
        self.written.store(end, SeqCst);
        Ok(end)
    }

    pub(super) fn sync(&self, length: u64) -> io::Result<()> {
        let mut synced = self.synced.lock();
        if *synced < length {
            let written = self.length();
            self.unless_failed(File::sync_data)?;
            *synced = written;
        }
        Ok(())
    }

    /// The kernel reports a failed sync once, and then treats the pages as written.
    fn unless_failed(&self, step: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        if self.has_failed() {
            return Err(io::Error::other("an earlier write or sync of the journal has failed"));
        }
        step(&self.file).inspect_err(|_| self.has_failed.store(true, SeqCst))
    }
}

/// All of an entry but its last part.
fn frame(change: &Change) -> io::Result<Vec<u8>> {
    let head: Head = (*change.id.as_bytes(), change.kind, change.stamp, change.expires);
    let mut frame = Vec::with_capacity(72);
    frame.resize(12, 0);
    let mut frame = postcard::to_extend(&head, frame).map_err(io::Error::other)?;
    let length = (frame.len() - 12 + change.bytes.len()) as u64;
    frame[4..12].copy_from_slice(&length.to_le_bytes());
    let mut sum = crc32fast::Hasher::new();
    sum.update(&frame[4..]);
    sum.update(&change.bytes);
    frame[..4].copy_from_slice(&sum.finalize().to_le_bytes());
    Ok(frame)
}

pub(super) fn changes_in(mut content: Bytes) -> impl Iterator<Item = Change> {
    std::iter::from_fn(move || {
        let sum = content.try_get_u32_le().ok()?;
        let length =
            usize::try_from(u64::from_le_bytes(*content.first_chunk()?)).ok()?.checked_add(8)?;
        let entry = content.get(..length).filter(|entry| crc32fast::hash(entry) == sum)?;
        let ((id, kind, stamp, expires), bytes) =
            postcard::take_from_bytes::<Head>(&entry[8..]).ok()?;
        let change =
            Change { id: id.into(), kind, stamp, expires, bytes: content.slice_ref(bytes) };
        content.advance(length);
        Some(change)
    })
}
