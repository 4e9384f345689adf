//! A disk whose syncs are slow, as a library to preload.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

pub struct SlowDisk(TempDir);

impl SlowDisk {
    pub fn build() -> Self {
        let folder = TempDir::new().unwrap();
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755)).unwrap();
        fs::write(folder.path().join("slow_disk.c"), include_str!("slow_disk.c")).unwrap();
        let args = ["-shared", "-fPIC", "-o", "slow_disk.so", "slow_disk.c"];
        assert!(Command::new("cc").args(args).current_dir(&folder).status().unwrap().success());
        Self(folder)
    }

    /// The entry of a relay's environment that puts it on this disk.
    pub fn variable(&self) -> String {
        format!("LD_PRELOAD={}", self.0.path().join("slow_disk.so").display())
    }
}
