//! A file system of the test's own. Mounting one needs root.

use std::{fs::File, path::PathBuf, process::Command};

use rustix::ioctl::{Setter, ioctl, opcode};
use tempfile::TempDir;

use crate::support::run;

pub(super) struct Volume {
    dir: TempDir,
    pub(super) path: PathBuf,
}

impl Volume {
    fn unmounted() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("volume");
        std::fs::create_dir(&path).unwrap();
        Self { dir, path }
    }

    pub(super) fn ext4() -> Self {
        let volume = Self::unmounted();
        let image = volume.dir.path().join("image");
        File::create(&image).unwrap().set_len(2 << 30).unwrap();
        run(Command::new("mkfs.ext4").args(["-q", "-i", "8192"]).arg(image));
        volume.mount();
        volume
    }

    /// One that the store does not know to be local.
    pub(super) fn ramfs() -> Self {
        let volume = Self::unmounted();
        run(Command::new("mount").args(["-t", "ramfs", "none"]).arg(&volume.path));
        volume
    }

    fn mount(&self) {
        run(Command::new("mount")
            .args(["-o", "loop"])
            .arg(self.dir.path().join("image"))
            .arg(&self.path));
    }

    /// Nothing that is only in memory reaches the disk any more.
    pub(super) fn cut_power(&self) {
        const EXT4_IOC_SHUTDOWN: rustix::ioctl::Opcode = opcode::read::<u32>(b'X', 125);
        const NOLOGFLUSH: u32 = 2;
        // SAFETY: the kernel reads one `u32` for this request.
        unsafe {
            ioctl(
                File::open(&self.path).unwrap(),
                Setter::<EXT4_IOC_SHUTDOWN, u32>::new(NOLOGFLUSH),
            )
        }
        .unwrap();
    }

    pub(super) async fn restart(&self) {
        // A child of this process may have a descriptor on it for a moment.
        crate::support::until("the volume is unmounted", async || {
            Command::new("umount").arg(&self.path).output().unwrap().status.success()
        })
        .await;
        self.mount();
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.path).status();
    }
}
