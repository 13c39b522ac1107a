//! What only a local file system on Linux offers.

use std::{fs::File, io, path::Path};

/// Whether every process that uses the directory loses power together with its page cache.
#[cfg(target_os = "linux")]
pub(super) fn is_local(root: &File) -> io::Result<bool> {
    // ext4, XFS, Btrfs, F2FS, tmpfs and overlayfs, from statfs(2).
    const KINDS: [u32; 6] =
        [0xEF53, 0x5846_5342, 0x9123_683E, 0xF2F5_2010, 0x0102_1994, 0x794C_7630];
    Ok(KINDS.contains(&(rustix::fs::fstatfs(root)?.f_type as u32)))
}

#[cfg(target_os = "linux")]
pub(super) fn sync_file_system(root: &File) -> io::Result<()> {
    Ok(rustix::fs::syncfs(root)?)
}

/// Reads a file's start if the kernel has it in memory. It fails where it would have to wait.
#[cfg(target_os = "linux")]
pub(super) fn read_cached(path: &Path, buffer: &mut [u8]) -> Option<usize> {
    use rustix::{
        fs::{CWD, Mode, OFlags, ResolveFlags, openat2},
        io::{ReadWriteFlags, preadv2},
    };

    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOATIME;
    let file = openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED).ok()?;
    preadv2(file, &mut [io::IoSliceMut::new(buffer)], 0, ReadWriteFlags::NOWAIT).ok()
}

#[cfg(not(target_os = "linux"))]
pub(super) fn is_local(_: &File) -> io::Result<bool> {
    Ok(false)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn sync_file_system(_: &File) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(not(target_os = "linux"))]
pub(super) fn read_cached(_: &Path, _: &mut [u8]) -> Option<usize> {
    None
}
