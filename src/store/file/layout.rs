//! The directory's files and folders, which only their user can open.

#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::{
    fs::{self, DirBuilder, DirEntry, File, OpenOptions},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    time::Duration,
};

pub(super) const LOCKS: &str = "locks";
pub(super) const INDEX: &str = "index-v5";
pub(super) const CONTENT: &str = "content-v2/sha256";
pub(super) const TEMPORARY: &str = "tmp";
pub(super) const JOURNALS: &str = "journals";
pub(super) const DUE: &str = "due";
pub(super) const TTLS: &str = "ttls";
/// Tells a store whose empty folders were removed from a volume that is not mounted.
pub(super) const MARK: &str = "store.lock";
/// While this is there, files that read well may not be on disk.
pub(super) const SYNC_FAILED: &str = "sync-failed";

/// Makes the store, checks that it can be used, and returns its canonical path.
pub(super) fn create(path: &Path) -> io::Result<PathBuf> {
    if path.as_os_str().is_empty() {
        return Err(io::Error::other("the path is empty"));
    }
    create_folders(path)?;
    let mut probe = tempfile::tempfile_in(path.join(LOCKS))?;
    probe.try_lock()?;
    probe.write_all(b"probe")?;
    let root = fs::canonicalize(path)?;
    if !fs::exists(root.join(MARK))? {
        private_file().open(root.join(MARK))?.write_all(b"actix-web-idempotency\n")?;
        sync_folder(&root)?;
        // The folders above may be new too, and need not be ours to open.
        root.ancestors().skip(1).for_each(|folder| drop(sync_folder(folder)));
    }
    Ok(root)
}

fn create_folders(root: &Path) -> io::Result<()> {
    let folders = [LOCKS, INDEX, CONTENT, TEMPORARY, JOURNALS, DUE, TTLS];
    folders.iter().try_for_each(|folder| private_folder().recursive(true).create(root.join(folder)))
}

/// Runs `create`, again if a cleaner had removed its folder. A store that has vanished stays gone:
/// to start afresh would run its keys again.
pub(super) fn healing<T>(root: &Path, mut create: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    match create() {
        Err(error) if error.kind() == ErrorKind::NotFound && root.join(MARK).exists() => {
            create_folders(root)?;
            sync_folder(root)?;
            create()
        }
        result => result,
    }
}

/// A new file under a random name, locked before anyone can look for it.
pub(super) fn locked_temporary(root: &Path) -> io::Result<tempfile::NamedTempFile> {
    let file = healing(root, || tempfile::NamedTempFile::new_in(root.join(TEMPORARY)))?;
    file.as_file().try_lock()?;
    Ok(file)
}

pub(super) fn private_folder() -> DirBuilder {
    #[cfg_attr(not(unix), allow(unused_mut))]
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    builder.mode(0o700);
    builder
}

#[cfg_attr(not(unix), allow(unused_variables))]
pub(super) fn make_private(folder: &Path) -> io::Result<()> {
    #[cfg(unix)]
    fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
    Ok(())
}

/// Options that open a file for reading and writing, and create it if it is missing.
pub(super) fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    options.mode(0o600);
    options.read(true).write(true).create(true).truncate(false);
    options
}

/// Whether the lock was free, and is now the caller's.
pub(super) fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Err(fs::TryLockError::WouldBlock) => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}

pub(super) fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// A folder that a cleaner has removed is empty.
pub(super) fn list(folder: &Path) -> io::Result<impl Iterator<Item = DirEntry> + use<>> {
    Ok(unless_missing(fs::read_dir(folder))?.into_iter().flatten().flatten())
}

pub(super) fn is_older(file: &DirEntry, age: Duration) -> bool {
    let modified = file.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|elapsed| elapsed >= age))
}

/// Syncs the folders from the file's own up to the root.
pub(super) fn sync_folders_of(root: &Path, file: &Path) -> io::Result<()> {
    let mut folders = file.ancestors().skip(1).take_while(|folder| folder.starts_with(root));
    folders.try_for_each(|folder| unless_missing(sync_folder(folder)).map(drop))
}

pub(super) fn sync_folder(folder: &Path) -> io::Result<()> {
    // Windows has no such call.
    if cfg!(unix) {
        File::open(folder)?.sync_all()?;
    }
    Ok(())
}
