//! Records in cacache. An entry's key is the id in hex, and its `time` is its expiry.
//!
//! A small record is the entry's `metadata`, in base64. A large one is a content file.

use std::{
    fs,
    io::{self, ErrorKind::NotFound},
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use cacache::{Algorithm, Integrity, Metadata, Value, WriteOpts};
use sha1::{Digest, Sha1};
use sha2::Sha256;

use super::{Expiring, now, private};
use crate::store::{Error, RecordId};

pub(super) const INDEX: &str = "index-v5";
pub(super) const CONTENT: &str = "content-v2/sha256";
pub(super) const TEMPORARY: &str = "tmp";

const INLINE_LIMIT: usize = 8 << 10;
/// cacache reads an entry without an integrity as deleted, so an inline one names empty content.
const NO_CONTENT: &str = "sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU=";

/// One id's place in the cache. Changing it needs the id's lock.
pub(super) struct Slot<'a> {
    root: &'a Path,
    id: RecordId,
    key: String,
    bucket: PathBuf,
}

pub(super) enum Lookup {
    Missing,
    Expired,
    Live(Bytes),
}

impl<'a> Slot<'a> {
    pub(super) fn new(root: &'a Path, id: RecordId) -> Self {
        let key = id.to_string();
        let bucket = fan_out(root, INDEX, &hex::encode(Sha1::digest(&key)));
        Self { root, id, key, bucket }
    }

    /// The live record, if it reads at the first try. Needs no lock, and `None` proves nothing.
    pub(super) fn peek(&self) -> Option<Bytes> {
        let entry = cacache::index::find(self.root, &self.key).ok()??;
        is_live(&entry).then(|| self.load(entry).ok())?
    }

    pub(super) fn read(&self) -> Result<Lookup, Error> {
        if !fs::exists(&self.bucket)? {
            return Ok(Lookup::Missing);
        }
        // cacache reads a damaged line as "no entry", but a bucket exists only for a record.
        let entry = self.entry()?.ok_or(Error::Damaged)?;
        if !is_live(&entry) {
            return Ok(Lookup::Expired);
        }
        self.load(entry).map(Lookup::Live)
    }

    /// Stores the record, and returns the files that hold it.
    pub(super) fn write(&self, record: &Expiring) -> Result<Vec<PathBuf>, Error> {
        let options = WriteOpts::new().time(record.expires.into());
        let mut files = Vec::with_capacity(2);
        let options = if record.bytes.len() <= INLINE_LIMIT {
            let integrity = NO_CONTENT.parse().map_err(Error::unavailable)?;
            let text = Value::String(BASE64_STANDARD.encode(&record.bytes));
            options.integrity(integrity).metadata(text)
        } else {
            // With the id in front, no two ids share a content file.
            let content = [self.id.as_bytes(), &record.bytes[..]].concat();
            let path = fan_out(self.root, CONTENT, &hex::encode(Sha256::digest(&content)));
            let write =
                || cacache::write_hash_sync_with_algo(Algorithm::Sha256, self.root, &content);
            let integrity = in_private_folder(&path, || write().map_err(io_error))?;
            files.push(path);
            options.integrity(integrity).size(content.len())
        };
        // Made here, because cacache would make it readable by all. Emptied, so that damage to
        // the new line cannot uncover an older one.
        let mut create = private::file();
        let bucket = in_private_folder(&self.bucket, || create.open(&self.bucket))?;
        if bucket.metadata()?.len() > 0 {
            create.truncate(true).open(&self.bucket)?;
        }
        cacache::index::insert(self.root, &self.key, options).map_err(io_error)?;
        files.push(self.bucket.clone());
        Ok(files)
    }

    /// Deletes the entry, its content and the folders that this empties.
    pub(super) fn remove(&self) -> Result<bool, Error> {
        if let Some(entry) = self.entry()?.filter(|entry| entry.metadata.is_null()) {
            remove_with_folders(&self.content_path(&entry.integrity))?;
        }
        Ok(remove_with_folders(&self.bucket)?)
    }

    fn entry(&self) -> io::Result<Option<Metadata>> {
        cacache::index::find(self.root, &self.key).map_err(io_error)
    }

    fn load(&self, entry: Metadata) -> Result<Bytes, Error> {
        if let Value::String(text) = entry.metadata {
            let record = BASE64_STANDARD.decode(text).map_err(|_| Error::Damaged)?;
            return Ok(record.into());
        }
        let content = match cacache::read_hash_sync(self.root, &entry.integrity) {
            Ok(content) => Bytes::from(content),
            Err(cacache::Error::IoError(error, _)) if error.kind() != NotFound => Err(error)?,
            Err(_) => return Err(Error::Damaged),
        };
        let record = content.strip_prefix(self.id.as_bytes());
        Ok(content.slice_ref(record.ok_or(Error::Damaged)?))
    }

    fn content_path(&self, integrity: &Integrity) -> PathBuf {
        fan_out(self.root, CONTENT, &integrity.to_hex().1)
    }
}

/// One item for each entry, so that a caller can pace itself: the id if the entry has expired.
pub(super) fn scan(root: &Path) -> impl Iterator<Item = Option<RecordId>> {
    cacache::index::ls(root).map(|entry| entry.ok().filter(|e| !is_live(e))?.key.parse().ok())
}

fn is_live(entry: &Metadata) -> bool {
    entry.time > now().into()
}

/// cacache's layout, which it does not expose: a digest in hex, split 2/2/rest.
fn fan_out(root: &Path, tree: &str, digest: &str) -> PathBuf {
    let (first, rest) = digest.split_at_checked(2).unwrap_or_default();
    let (second, rest) = rest.split_at_checked(2).unwrap_or_default();
    let mut path = PathBuf::with_capacity(root.as_os_str().len() + 96);
    path.push(root);
    path.extend([tree, first, second, rest]);
    path
}

/// Makes the file's folders and runs `create`, again if a sweep takes the empty folders between.
fn in_private_folder<T>(file: &Path, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let attempt = || private::create_dir_all(file.parent().unwrap_or(file)).and_then(|()| create());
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
