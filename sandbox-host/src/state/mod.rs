//! The backend's folder of state.
//!
//! | Path | Holds |
//! |---|---|
//! | `run/NAME.json` | the record, which exists from before anything else of the sandbox is made |
//! | `run/NAME/` | `home`, `tmp` and, unless they are kept elsewhere, `work` and `cache` |
//! | `run/NAME.*` | a detached sandbox's socket, idle time and changed allow-list |
//! | `workspaces/NAME/`, `caches/HASH/` | named workspaces and project caches |
//! | `locks/` | what makes creating by key happen once |
//!
//! Commands can write to `run/NAME/` only, so nothing in there is ever opened from outside.

pub(crate) mod janitor;
mod record;

use std::collections::BTreeSet;
use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use sandbox_core::util::sha256_hex;
use sandbox_core::{Error, ErrorKind, Network, Result};

pub(crate) use self::record::{Detached, Name, Record, VERSION, random_number};
use crate::launch;

const PRIVATE_FOLDERS: [&str; 4] = ["work", "home", "tmp", "cache"];

/// How long killed processes get to go. One that is stuck in the kernel can take longer.
pub(crate) const KILL_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct State {
    pub(crate) root: PathBuf,
    pub(crate) run: PathBuf,
    cgroup_parents: Vec<PathBuf>,
    /// This owner's sandboxes are named after this, which is how its janitor knows them.
    owner: Name,
    serial: AtomicU32,
    /// The janitor wakes when this closes.
    _lifeline: OwnedFd,
}

impl State {
    pub(crate) fn open(folder: &Path, cgroup_parents: Vec<PathBuf>) -> Result<Self> {
        let open = || {
            make_folder(&folder.join("run"))?;
            let root = folder.canonicalize()?;
            if root.to_str().is_none() || root.join("run").metadata()?.uid() != rustix::process::geteuid().as_raw() {
                return Err(io::Error::new(
                    io::ErrorKind::PermissionDenied,
                    "it is another user's, or not named in UTF-8",
                ));
            }
            let (pipe, _lifeline) = launch::pipe()?;
            let (owner, serial) = (Name::random(), AtomicU32::new(0));
            let state = Self { run: root.join("run"), root, cgroup_parents, owner, serial, _lifeline };
            state.watch_owned(&owner.prefix(), pipe.as_fd())?;
            Ok(state)
        };
        let shown = folder.display();
        open().map_err(|error| Error::io(format_args!("cannot keep state in {shown} (SANDBOX_HOME moves it)"), error))
    }

    pub(crate) fn new_name(&self, detached: bool) -> Name {
        if detached { Name::random() } else { self.owner.sibling(self.serial.fetch_add(1, Ordering::Relaxed)) }
    }

    pub(crate) fn private(&self, name: Name) -> PathBuf {
        self.run.join(name.to_string())
    }

    pub(crate) fn file(&self, name: Name, extension: &str) -> PathBuf {
        self.run.join(format!("{name}.{extension}"))
    }

    pub(crate) fn workspace(&self, name: &str) -> PathBuf {
        self.root.join("workspaces").join(name)
    }

    pub(crate) fn cache(&self, project: &str) -> PathBuf {
        self.root.join("caches").join(&sha256_hex(project)[..32])
    }

    /// Writes a record and returns the file that holds its lock. Until it has content, nobody takes it for dead.
    pub(crate) fn register(&self, name: Name, record: &Record) -> io::Result<File> {
        let mut file = create_private(&self.file(name, "json"))?;
        file.lock()?;
        file.write_all(&serde_json::to_vec(record)?)?;
        Ok(file)
    }

    /// A sandbox's record, and whether the sandbox is alive.
    pub(crate) fn read(&self, name: Name) -> Result<(Record, bool)> {
        let failed = |error| Error::io(format_args!("cannot read the record of {}", name.id()), error);
        let mut file = match File::open(self.file(name, "json")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(name.gone()),
            file => file.map_err(failed)?,
        };
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(failed)?;
        Ok((Record::parse(name, &bytes)?, is_locked(&file)))
    }

    /// Whether a name whose record cannot be read has nobody who is still writing or using it.
    pub(crate) fn is_abandoned(&self, name: Name) -> bool {
        let Ok(file) = File::open(self.file(name, "json")) else { return true };
        let age = file.metadata().ok().and_then(|metadata| metadata.modified().ok()?.elapsed().ok());
        age.is_some_and(|age| age > Duration::from_secs(60)) && !is_locked(&file)
    }

    /// Every name of which something is here.
    pub(crate) fn names(&self) -> Result<BTreeSet<Name>> {
        let entries = self
            .run
            .read_dir()
            .map_err(|error| Error::io(format_args!("cannot list {}", self.run.display()), error))?;
        Ok(entries.flatten().filter_map(|entry| Name::parse(entry.file_name().to_str()?.split('.').next()?)).collect())
    }

    /// The records that can be read. One odd file does not fail a listing.
    pub(crate) fn records(&self) -> Result<Vec<(Name, Record, bool)>> {
        let read = |name| self.read(name).ok().map(|(record, alive)| (name, record, alive));
        Ok(self.names()?.into_iter().filter_map(read).collect())
    }

    /// Takes the lock for a key, unless somebody has it. The lock goes with the file.
    pub(crate) fn try_lock_key(&self, key: &str) -> Result<Option<File>> {
        let lock = || {
            make_folder(&self.root.join("locks"))?;
            let file = File::create(self.root.join("locks").join(&sha256_hex(key)[..2]))?;
            match file.try_lock() {
                Ok(()) => Ok(Some(file)),
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(error)) => Err(error),
            }
        };
        lock().map_err(|error| Error::io(format_args!("cannot take a lock in {}", self.root.display()), error))
    }

    /// Keeps a detached sandbox's changed allow-list, so that connecting again cannot bring the old one back.
    pub(crate) fn save_network(&self, name: Name, network: &Network) -> Result<()> {
        let draft = self.file(name, &format!("network-{}", random_number()));
        let save = || {
            create_private(&draft)?.write_all(&serde_json::to_vec(network)?)?;
            std::fs::rename(&draft, self.file(name, "network"))
        };
        save().map_err(|error| Error::io(format_args!("cannot store the allow-list of {}", name.id()), error))
    }

    /// The allow-list as last saved, or else `first`. It stays a list, because the sandbox still has its proxy.
    pub(crate) fn network(&self, name: Name, first: &Network) -> Network {
        match std::fs::read(self.file(name, "network")).map(|bytes| serde_json::from_slice(&bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => first.clone(),
            Ok(Ok(Network::Allow(rules))) => Network::Allow(rules),
            _ => Network::Allow(Vec::new()),
        }
    }

    /// Takes a sandbox off the list. A command that starts after this finds it gone and stops itself.
    pub(crate) fn unregister(&self, name: Name) {
        _ = std::fs::remove_file(self.file(name, "json"));
    }

    /// Kills a sandbox's processes, whoever started them, and returns when they are gone.
    pub(crate) fn kill(&self, name: Name) -> Result<()> {
        #[cfg(target_os = "linux")]
        let ended = name.mark().kill(KILL_PATIENCE);
        #[cfg(target_os = "macos")]
        let ended = crate::local::groups::kill_recorded(&self.file(name, "group-"), KILL_PATIENCE);
        let message = || format!("a process of {} is stuck in the kernel; try again later", name.id());
        if ended { Ok(()) } else { Err(Error::new(ErrorKind::DeadlineExceeded, message())) }
    }

    /// Removes the files and cgroups of an owned sandbox whose processes are gone.
    pub(crate) fn tidy(&self, name: Name, cgroups: &[PathBuf]) {
        let private = self.private(name);
        // Most short sandboxes leave empty folders, which need no janitor. Commands cannot replace the parent, and
        // `rmdir` follows no link at the end of a path.
        for folder in PRIVATE_FOLDERS {
            _ = std::fs::remove_dir(private.join(folder));
        }
        let mut folders = cgroups.iter().chain([&private]);
        if !folders.all(|folder| std::fs::remove_dir(folder).is_ok()) {
            _ = self.run_janitor(name);
        }
    }

    /// Ends a sandbox of any owner and removes all that it left.
    pub(crate) fn destroy(&self, name: Name) -> Result<()> {
        let cgroups = self.read(name).map(|(record, _)| record.cgroups).unwrap_or_default();
        #[cfg(target_os = "linux")]
        name.janitor_mark().kill(KILL_PATIENCE);
        self.unregister(name);
        self.kill(name)?;
        for cgroup in cgroups {
            _ = std::fs::remove_dir(cgroup);
        }
        self.run_janitor(name).map_err(|error| Error::io(format_args!("cannot remove {}", name.id()), error))
    }

    /// Deletes a named workspace or a project's cache.
    pub(crate) fn remove_kept(&self, folder: &Path) -> Result<()> {
        let uses = |record: &Record| record.workspace == folder || record.cache == folder;
        if let Some((name, ..)) = self.records()?.into_iter().find(|(_, record, alive)| *alive && uses(record)) {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("the sandbox {} is using it; destroy that first", name.id()),
            ));
        }
        // Under a name of this owner's it is gone at once, and the janitor finishes if this process cannot.
        let name = self.new_name(false);
        match std::fs::rename(folder, self.private(name)).and_then(|()| self.run_janitor(name)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(Error::io(format_args!("cannot remove {}", folder.display()), error))
            }
            _ => Ok(()),
        }
    }
}

/// Makes a folder and its parents, for this user alone.
pub(crate) fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

fn is_locked(file: &File) -> bool {
    matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock | TryLockError::Error(_)))
}
