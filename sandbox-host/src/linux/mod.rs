//! The features of the Linux kernel that confine, limit and find processes.

pub(crate) mod cgroup;
pub(crate) mod landlock;
pub(crate) mod mark;
pub(crate) mod seccomp;

use std::fs::File;
use std::io::{self, Seek, Write};

use rustix::fs::{MemfdFlags, SealFlags};

/// A file with no path that holds `bytes` and that nobody can change, positioned at its start.
pub(crate) fn sealed_file(name: &str, bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all(bytes)?;
    file.rewind()?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE)?;
    Ok(file)
}
