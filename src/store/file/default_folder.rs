//! The folder of a program that names none. It must outlast a deploy that moves the executable.

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_dir as symlink;
use std::{env, fs, io, path::PathBuf};

use sha2::{Digest, Sha256};

pub(super) fn find() -> io::Result<PathBuf> {
    let cache = dirs::cache_dir().ok_or_else(|| io::Error::other("the user has no home"))?;
    let (parent, mut program) = (cache.join("actix-web-idempotency"), env::current_exe()?);
    // What Linux calls an executable that a deploy has replaced.
    if let Some(path) = program.to_str().and_then(|path| path.strip_suffix(" (deleted)")) {
        program = path.into();
    }
    let by_name = parent.join(program.file_name().unwrap_or_default());

    // Version 1 named the folder after the whole path. Such a folder stays the store.
    let stem = program.file_stem().unwrap_or_default().to_string_lossy();
    let digest = Sha256::digest(program.as_os_str().as_encoded_bytes());
    let by_path = format!("{stem}-{}", hex::encode(&digest[..8]));
    if fs::exists(parent.join(&by_path))? {
        let (link, store) = (symlink(&by_path, &by_name), parent.join(by_path));
        if let Err(error) = link
            && !same_file::is_same_file(&by_name, &store).unwrap_or(false)
        {
            log::warn!(
                "cannot link {} to {}: {error}. Set `cache_dir` before this program moves",
                by_name.display(),
                store.display()
            );
        }
        return Ok(store);
    }
    Ok(fs::read_link(&by_name).map_or(by_name, |target| parent.join(target)))
}
