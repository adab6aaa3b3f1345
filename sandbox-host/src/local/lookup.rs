//! Finding a command's program and directory as the sandbox would see them.
//!
//! This only gives the typed errors. The confinement decides what can really be entered and executed.

use std::path::{Path, PathBuf};

use sandbox_core::util::excerpt;
use sandbox_core::{Error, ErrorKind, Result};

use crate::policy::{Access, Policy, resolve};

pub(super) fn program(policy: &Policy, name: &str, search: &str, directory: &Path) -> Result<PathBuf> {
    let folders = if name.contains('/') { "" } else { search };
    let mut unusable = false;
    for candidate in folders.split(':').map(|folder| directory.join(folder).join(name)) {
        if candidate.exists() && is_visible(policy, &candidate) {
            if candidate.is_file() && rustix::fs::access(&candidate, rustix::fs::Access::EXEC_OK).is_ok() {
                return Ok(candidate);
            }
            unusable = true;
        }
    }
    let name = excerpt(name);
    Err(if unusable {
        Error::new(
            ErrorKind::NotExecutable,
            format!("{name} is not an executable file; `chmod +x` it, or name its interpreter"),
        )
    } else {
        let message = format!("the sandbox has no program {name}; install it, or list its folder as `readable`");
        Error::new(ErrorKind::ProgramNotFound, message)
    })
}

/// The shell's path and its name. The command's own `PATH` has no say in this.
pub(super) fn shell(policy: &Policy) -> Result<(PathBuf, &'static str)> {
    let search = format!("/bin:/usr/bin:{}", policy.environment.get("PATH").map_or("/bin", String::as_str));
    let find = |name| program(policy, name, &search, Path::new("/")).map(|path| (path, name));
    find("bash").or_else(|_| find("sh"))
}

pub(super) fn check_directory(policy: &Policy, directory: &Path) -> Result<()> {
    let usable = directory.is_dir() && (directory.parent().is_none() || is_visible(policy, directory));
    if usable { Ok(()) } else { Err(no_directory(&directory.to_string_lossy())) }
}

pub(super) fn no_directory(directory: &str) -> Error {
    let message = format!("the sandbox has no directory {}; make it first", excerpt(directory));
    Error::new(ErrorKind::DirectoryNotFound, message)
}

fn is_visible(policy: &Policy, path: &Path) -> bool {
    let is_kernel_s = |path: &Path| path.starts_with("/proc") || path.starts_with("/dev");
    resolve(path).is_ok_and(|found| policy.access(&found.path) != Access::Hidden || is_kernel_s(&found.path))
}
