//! Finished records, in cacache. An entry's key is the id in hex.

use std::{
    fs,
    io::{self, ErrorKind::NotFound},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use cacache::Algorithm;
use sha1::{Digest, Sha1};
use sha2::Sha256;

use super::{
    line::{self, Entry, Line},
    now, private,
};
use crate::store::{Error, RecordId};

pub(super) const INDEX: &str = "index-v5";
pub(super) const CONTENT: &str = "content-v2/sha256";
pub(super) const TEMPORARY: &str = "tmp";

const INLINE_LIMIT: usize = 8 << 10;

/// One id's place in the cache. Changing it needs the id's lock.
pub(super) struct Slot<'a> {
    root: &'a Path,
    id: RecordId,
    key: String,
}

impl<'a> Slot<'a> {
    pub(super) fn new(root: &'a Path, id: RecordId) -> Self {
        Self { root, id, key: id.to_string() }
    }

    pub(super) fn bucket(&self) -> PathBuf {
        fan_out(self.root, INDEX, &Sha1::digest(&self.key))
    }

    pub(super) fn content_path(&self, hash: &[u8; 32]) -> PathBuf {
        fan_out(self.root, CONTENT, hash)
    }

    /// The live record, if it reads at the first try. Needs no lock, and `None` proves nothing.
    pub(super) fn peek(&self) -> Option<Bytes> {
        self.load(self.find().ok()?.filter(Line::is_live)?.entry).ok()
    }

    /// The live record. An expired one is deleted.
    pub(super) fn read(&self) -> Result<Option<Bytes>, Error> {
        if !fs::exists(self.bucket())? {
            return Ok(None);
        }
        // cacache reads a damaged line as "no entry", but a bucket exists only for a record.
        match self.find()?.ok_or(Error::Damaged)? {
            line if line.is_live() => self.load(line.entry).map(Some),
            _ => self.remove().map(|_| None),
        }
    }

    pub(super) fn load(&self, entry: Entry) -> Result<Bytes, Error> {
        let hash = match entry {
            Entry::Inline(record) => return Ok(record),
            Entry::Content(hash) => hash,
            Entry::Trace(_) => return Err(Error::Damaged),
        };
        let integrity = line::integrity(&hash).parse().map_err(Error::unavailable)?;
        let content = match cacache::read_hash_sync(self.root, &integrity) {
            Ok(content) => Bytes::from(content),
            Err(cacache::Error::IoError(error, _)) if error.kind() != NotFound => Err(error)?,
            Err(_) => return Err(Error::Damaged),
        };
        let record = content.strip_prefix(self.id.as_bytes()).ok_or(Error::Damaged)?;
        Ok(content.slice_ref(record))
    }

    pub(super) fn entry_for(&self, record: &Bytes) -> Entry {
        if record.len() <= INLINE_LIMIT {
            return Entry::Inline(record.clone());
        }
        // With the id in front, no two ids share a content file.
        let hasher = Sha256::new_with_prefix(self.id.as_bytes()).chain_update(record);
        Entry::Content(hasher.finalize().into())
    }

    pub(super) fn write_content(&self, path: &Path, record: &[u8]) -> io::Result<()> {
        let content = [self.id.as_bytes(), record].concat();
        let write = || cacache::write_hash_sync_with_algo(Algorithm::Sha256, self.root, &content);
        in_private_folders(path, || write().map(drop).map_err(io_error))
    }

    /// Makes a lockfile that ends in a record the id's bucket, and returns the bucket's path.
    pub(super) fn adopt(&self, lockfile: &Path) -> io::Result<PathBuf> {
        let bucket = self.bucket();
        in_private_folders(&bucket, || fs::rename(lockfile, &bucket))?;
        Ok(bucket)
    }

    /// Deletes the entry, its content and the folders that this empties.
    pub(super) fn remove(&self) -> Result<bool, Error> {
        if let Some(line) = self.find()? {
            self.remove_content(&line.entry)?;
        }
        Ok(remove_with_folders(&self.bucket())?)
    }

    pub(super) fn remove_content(&self, entry: &Entry) -> io::Result<()> {
        match entry {
            Entry::Content(hash) => remove_with_folders(&self.content_path(hash)).map(drop),
            _ => Ok(()),
        }
    }

    fn find(&self) -> io::Result<Option<Line>> {
        let found = cacache::index::find(self.root, &self.key).map_err(io_error)?;
        Ok(found.and_then(|found| {
            let entry = Entry::record(&found.integrity.to_string(), found.metadata.as_str())?;
            Some(Line { entry, expires: found.time.try_into().ok()? })
        }))
    }
}

/// One item for each entry, so that a caller can pace itself: the id if the entry has expired.
pub(super) fn scan(root: &Path) -> impl Iterator<Item = Option<RecordId>> {
    let expired = |entry: cacache::Metadata| (entry.time <= now().into()).then_some(entry.key);
    cacache::index::ls(root).map(move |entry| expired(entry.ok()?)?.parse().ok())
}

/// cacache's layout, which it does not expose: a digest in hex, split 2/2/rest.
fn fan_out(root: &Path, tree: &str, digest: &[u8]) -> PathBuf {
    let digits = hex::encode(digest);
    let mut path = PathBuf::with_capacity(root.as_os_str().len() + 96);
    path.push(root);
    path.extend([tree, &digits[..2], &digits[2..4], &digits[4..]]);
    path
}

/// Makes the file's two folders, which cacache would make readable by all, and runs `create`.
/// Tries again, since a sweep may take the empty folders in between.
fn in_private_folders(file: &Path, create: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let attempt = || {
        for folder in [2, 1].into_iter().filter_map(|up| file.ancestors().nth(up)) {
            match private::folder().create(folder) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                other => other?,
            }
        }
        create()
    };
    attempt().or_else(|_| attempt())
}

fn remove_with_folders(file: &Path) -> io::Result<bool> {
    let removed = match fs::remove_file(file) {
        Err(error) if error.kind() == NotFound => false,
        result => result.map(|()| true)?,
    };
    // Fails, as it should, on a folder that holds other files.
    let _ = file.ancestors().skip(1).take(2).try_for_each(fs::remove_dir);
    Ok(removed)
}

/// cacache's own message names the step but hides the cause.
fn io_error(error: cacache::Error) -> io::Error {
    match error {
        cacache::Error::IoError(cause, _) => cause,
        other => io::Error::other(other),
    }
}
