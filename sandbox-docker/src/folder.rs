//! A folder of this machine as the workspace: whose it is, where the daemon finds it, and whether it arrived.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandbox_core::backend::{Instance, Program, RawEvent, SpawnRequest};
use sandbox_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::config::DockerConfig;
use crate::container::WORKSPACE;
use crate::daemon::facts::Facts;
use crate::error::{invalid, needs_consent};

/// How many of the folder's entries are looked for inside.
const SAMPLE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct User {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl User {
    pub(crate) const ROOT: Self = Self { uid: 0, gid: 0 };
    pub(crate) const SANDBOX: Self = Self { uid: 10001, gid: 10001 };
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.uid, self.gid)
    }
}

#[cfg(unix)]
pub(crate) fn owner(metadata: &std::fs::Metadata) -> Option<User> {
    use std::os::unix::fs::MetadataExt;
    Some(User { uid: metadata.uid(), gid: metadata.gid() })
}

#[cfg(not(unix))]
pub(crate) fn owner(_: &std::fs::Metadata) -> Option<User> {
    None
}

#[derive(Clone, Debug)]
pub(crate) struct Folder {
    local: PathBuf,
    /// Its path for the daemon.
    pub(crate) source: String,
    /// Who commands run as, so that the files they make are the folder's owner's.
    pub(crate) user: User,
    /// What must be read-only within it, relative to it.
    pub(crate) protected: Vec<String>,
}

impl Folder {
    pub(crate) fn examine(local: &Path, protect_git: bool, config: &DockerConfig, facts: &Facts) -> Result<Self> {
        let metadata = local.metadata().map_err(|error| Error::io(format!("cannot use {}", local.display()), error))?;
        let owner = owner(&metadata).unwrap_or(User::SANDBOX);
        if owner.uid == 0 && !config.allow_root_folders {
            let what = format!("{} belongs to root, so commands would run as root; give it to a user", local.display());
            return Err(needs_consent(what, "allow_root_folders"));
        }
        Ok(Self {
            local: local.to_owned(),
            source: daemon_path(local, config)?,
            user: seen_as(owner, facts),
            protected: if protect_git { git_paths(local)? } else { Vec::new() },
        })
    }

    /// Fails unless commands see this very folder and may use it.
    ///
    /// A daemon in a virtual machine or elsewhere mounts whatever it has at that path. Nothing may be written to the
    /// folder to find out, so its entries are compared.
    pub(crate) async fn verify(&self, inside: &dyn Instance, writable: bool) -> Result<()> {
        // Someone may be changing the folder, and a shared one can lag. So only a difference that stays counts.
        let mut pause = Duration::from_millis(20);
        while !self.looks_the_same(inside).await.map_err(|error| self.closed(error))? {
            if pause > Duration::from_millis(500) {
                let message = format!(
                    "the daemon's {} is not this machine's {}; share the folder with the daemon's virtual machine, \
                     set `daemon_paths`, or use a fresh workspace and copy the files in",
                    self.source,
                    self.local.display()
                );
                return Err(Error::new(ErrorKind::NotFound, message));
            }
            tokio::time::sleep(pause).await;
            pause *= 3;
        }
        if writable && !may_write(inside, self.user).await? {
            return Err(self.closed(Error::new(ErrorKind::PermissionDenied, "it is not writable")));
        }
        Ok(())
    }

    async fn looks_the_same(&self, inside: &dyn Instance) -> Result<bool> {
        let unreadable = |error| Error::io("cannot list it", error);
        let mut names = BTreeSet::new();
        for entry in self.local.read_dir().map_err(unreadable)?.take(SAMPLE) {
            names.insert(entry.map_err(unreadable)?.file_name());
        }
        if names.is_empty() {
            // Two empty folders differ only in their times, which a shared file system may round.
            let here = self.local.metadata().and_then(|metadata| metadata.modified()).map_err(unreadable)?;
            let there = inside.stat(WORKSPACE).await?.modified;
            let apart = here.duration_since(there).unwrap_or_else(|early| early.duration());
            return Ok(apart <= Duration::from_secs(2) && inside.list(WORKSPACE).await?.is_empty());
        }
        let checks = names.iter().filter_map(|name| name.to_str()).map(|name| async move {
            match inside.stat(&format!("{WORKSPACE}/{name}")).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    Ok(self.local.join(name).symlink_metadata().is_err())
                }
                found => found.map(|_| true),
            }
        });
        Ok(futures::future::try_join_all(checks).await?.into_iter().all(|same| same))
    }

    fn closed(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::PermissionDenied {
            return error;
        }
        let message = format!(
            "the sandbox's user ({}) cannot use {}: {error}; check the folder's mode, and on SELinux give it the type \
             `container_file_t`",
            self.user,
            self.local.display()
        );
        Error::new(ErrorKind::PermissionDenied, message)
    }
}

/// An image without a shell cannot be asked, and learns it at its first write.
async fn may_write(inside: &dyn Instance, user: User) -> Result<bool> {
    use futures::TryStreamExt;
    // BusyBox takes it that uid 0 may write anything, but ours has no capabilities.
    if user.uid == 0 && inside.stat(WORKSPACE).await?.mode & 0o200 == 0 {
        return Ok(false);
    }
    let mut process = match inside.spawn(SpawnRequest::new(Program::Shell(format!("[ -w {WORKSPACE} ]")))).await {
        Err(error) if error.kind() == ErrorKind::ProgramNotFound => return Ok(true),
        process => process?,
    };
    while let Some(event) = process.events.try_next().await? {
        if let RawEvent::Exit(exit) = event {
            return Ok(exit.status != sandbox_core::backend::ExitStatus::Code(1));
        }
    }
    Ok(true)
}

/// A rootless daemon, and Docker Desktop for Linux, show their own user to a container as root.
fn seen_as(owner: User, facts: &Facts) -> User {
    let desktop_for_linux = facts.desktop && !facts.wsl && cfg!(target_os = "linux");
    if facts.rootless || desktop_for_linux { User::ROOT } else { owner }
}

pub(crate) fn daemon_path(local: &Path, config: &DockerConfig) -> Result<String> {
    // The map is sorted, so of the folders that contain `local` the last is the innermost.
    let mapped =
        config.daemon_paths.iter().rev().find_map(|(here, there)| Some(there.join(local.strip_prefix(here).ok()?)));
    let path: PathBuf = mapped.as_deref().unwrap_or(local).components().collect();
    path.into_os_string()
        .into_string()
        .map_err(|_| invalid("workspace", format!("Docker needs a path in UTF-8; rename {}", local.display())))
}

/// `.git`, and the folder that it names if it is a file and that folder is in the workspace.
///
/// An earlier sandbox may have written `.git`, and the daemon follows links on the host when it mounts. So nothing that
/// it leads to is mounted unless it is inside the workspace anyway.
fn git_paths(folder: &Path) -> Result<Vec<String>> {
    let git = folder.join(".git");
    let Ok(metadata) = git.symlink_metadata() else { return Ok(Vec::new()) };
    if metadata.is_symlink() {
        let reason =
            format!("{} is a link, which cannot be kept read-only; replace it, or allow commits", git.display());
        return Err(Error::new(ErrorKind::Unsupported, reason));
    }
    let named = || {
        let text = std::fs::read_to_string(&git).ok()?;
        let target = folder.join(text.strip_prefix("gitdir:")?.trim()).canonicalize().ok()?;
        Some(target.strip_prefix(folder).ok()?.to_str()?.to_owned()).filter(|path| !matches!(&**path, "" | ".git"))
    };
    let named = (metadata.is_file() && metadata.len() <= 4096).then(named).flatten();
    Ok([".git".to_owned()].into_iter().chain(named).collect())
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;

    use super::*;
    use crate::daemon::recorded;

    #[test]
    fn the_innermost_mapping_wins() {
        let config = DockerConfig::new().daemon_paths([("/app", "/srv/app"), ("/app/data", "/mnt/data")]);
        for (local, expected) in [("/app", "/srv/app"), ("/app/data/a", "/mnt/data/a"), ("/apple", "/apple")] {
            assert_eq!(daemon_path(Path::new(local), &config).unwrap(), expected);
        }
    }

    #[test]
    fn a_rootless_daemon_shows_the_owner_as_root() {
        let owner = User { uid: 1000, gid: 100 };
        assert_eq!(seen_as(owner, &recorded::docker_20()), owner);
        assert_eq!(seen_as(owner, &recorded::rootless()), User::ROOT);
        assert_eq!(seen_as(owner, &Facts { wsl: true, ..recorded::desktop() }), owner);
    }

    #[test]
    fn git_never_leads_a_mount_out_of_the_workspace() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().canonicalize().unwrap().join("project");
        fs::create_dir_all(folder.join(".bare")).unwrap();
        assert!(git_paths(&folder).unwrap().is_empty());
        fs::write(folder.join(".git"), "gitdir: ./.bare\n").unwrap();
        assert_eq!(git_paths(&folder).unwrap(), [".git", ".bare"]);
        fs::write(folder.join(".git"), "gitdir: ..\n").unwrap();
        assert_eq!(git_paths(&folder).unwrap(), [".git"]);
        fs::remove_file(folder.join(".git")).unwrap();
        std::os::unix::fs::symlink(root.path(), folder.join(".git")).unwrap();
        assert_eq!(git_paths(&folder).unwrap_err().kind(), ErrorKind::Unsupported);
    }
}
