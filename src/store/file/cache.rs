//! Finished records, in cacache's layout. An entry's key is the id in hex.

use std::{
    cell::RefCell,
    fs,
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use sha1::{Digest, Sha1};

use super::{
    layout::{self, CONTENT, INDEX, TEMPORARY},
    line::{self, Line, Value},
    local,
};
use crate::store::{
    error::Error,
    id::{RecordId, to_hex},
};

const INLINE_LIMIT: usize = 8 << 10;

/// One id's place in the index. Changing it needs the id's lock.
pub(super) struct Bucket<'a> {
    root: &'a Path,
    id: RecordId,
    pub(super) path: PathBuf,
}

impl<'a> Bucket<'a> {
    pub(super) fn new(root: &'a Path, id: RecordId) -> Self {
        Self { root, id, path: fan_out(root, INDEX, &Sha1::digest(to_hex(id.as_bytes()))) }
    }

    /// A small, live record that the kernel has in memory. `None` proves nothing.
    pub(super) fn cached(&self) -> Option<Bytes> {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; 2 * INLINE_LIMIT]));
        let line = BUFFER.with_borrow_mut(|buffer| {
            let length = local::read_cached(&self.path, buffer)?;
            Line::last(&buffer[..length]).ok().filter(Line::is_live)
        });
        match line?.value {
            Value::Inline(record) => Some(record),
            _ => None,
        }
    }

    /// cacache would read a damaged line as "no entry", but a bucket exists only for a record.
    pub(super) fn line(&self) -> Result<Option<Line>, Error> {
        layout::unless_missing(fs::read(&self.path))?
            .map(|content| Line::last(&content))
            .transpose()
    }

    pub(super) fn load(&self, value: &Value) -> Result<Bytes, Error> {
        let hash = match value {
            Value::Inline(record) => return Ok(record.clone()),
            Value::Content(hash) => hash,
            Value::Trace(_) => return Err(Error::Damaged),
        };
        let integrity = line::integrity(hash).parse().map_err(Error::unavailable)?;
        let content = match cacache::read_hash_sync(self.root, &integrity) {
            Ok(content) => Bytes::from(content),
            Err(cacache::Error::IoError(error, _)) if error.kind() != ErrorKind::NotFound => {
                Err(error)?
            }
            Err(_) => return Err(Error::Damaged),
        };
        let record = content.strip_prefix(self.id.as_bytes()).ok_or(Error::Damaged)?;
        Ok(content.slice_ref(record))
    }

    /// Writes a large record's content file. Returns what the record's line must hold.
    pub(super) fn prepare(&self, record: &Bytes, sync: bool) -> io::Result<Value> {
        if record.len() <= INLINE_LIMIT {
            return Ok(Value::Inline(record.clone()));
        }
        // cacache would make any missing folder, even a root that has vanished.
        layout::healing(self.root, || fs::metadata(self.root.join(TEMPORARY)))?;
        let options = cacache::WriteOpts::new().algorithm(cacache::Algorithm::Sha256);
        let mut writer = options.open_hash_sync(self.root).map_err(io_error)?;
        // With the id in front, no two ids share a content file.
        writer.write_all(self.id.as_bytes())?;
        writer.write_all(record)?;
        let integrity = writer.commit().map_err(io_error)?.to_string();
        let hash = line::parse_integrity(&integrity).ok_or(ErrorKind::InvalidData)?;

        let path = self.content_path(&hash);
        path.ancestors().skip(1).take(2).try_for_each(layout::make_private)?;
        if sync {
            fs::File::options().write(true).open(&path)?.sync_all()?;
            layout::sync_folders_of(self.root, &path)?;
        }
        Ok(Value::Content(hash))
    }

    /// Makes a lockfile that ends in a record the bucket.
    pub(super) fn adopt(&self, lockfile: &Path) -> io::Result<()> {
        let create = |up| match layout::private_folder()
            .create(self.path.ancestors().nth(up).unwrap_or(self.root))
        {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            other => other,
        };
        // Most folders are there already. A sweep may take an empty one in between.
        (fs::rename(lockfile, &self.path))
            .or_else(|_| create(1).and_then(|()| fs::rename(lockfile, &self.path)))
            .or_else(|_| {
                layout::healing(self.root, || create(2).and_then(|()| create(1)))?;
                fs::rename(lockfile, &self.path)
            })
    }

    /// Deletes the entry with the content that `line` names, and says whether there was one.
    pub(super) fn remove(&self, line: Option<&Line>) -> io::Result<bool> {
        self.remove_content(line)?;
        Ok(layout::unless_missing(fs::remove_file(&self.path))?.is_some())
    }

    pub(super) fn remove_content(&self, line: Option<&Line>) -> io::Result<()> {
        if let Some(Line { value: Value::Content(hash), .. }) = line {
            let path = self.content_path(hash);
            layout::unless_missing(fs::remove_file(&path))?;
            remove_empty_folders(&path);
        }
        Ok(())
    }

    pub(super) fn content_path(&self, hash: &[u8; 32]) -> PathBuf {
        fan_out(self.root, CONTENT, hash)
    }
}

pub(super) fn remove_empty_folders(file: &Path) {
    // Fails, as it should, on a folder that holds other files.
    let _ = file.ancestors().skip(1).take(2).try_for_each(fs::remove_dir);
}

/// cacache's layout, which it does not expose: a digest in hex, split 2/2/rest.
fn fan_out(root: &Path, tree: &str, digest: &[u8]) -> PathBuf {
    let digits = hex::encode(digest);
    let mut path = PathBuf::with_capacity(root.as_os_str().len() + 96);
    path.push(root);
    path.extend([tree, &digits[..2], &digits[2..4], &digits[4..]]);
    path
}

/// cacache's own message names the step but hides the cause.
fn io_error(error: cacache::Error) -> io::Error {
    match error {
        cacache::Error::IoError(cause, _) => cause,
        other => io::Error::other(other),
    }
}
