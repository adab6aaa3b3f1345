//! What the mechanisms share: the machine, the state folder and the life of a sandbox.

pub(crate) mod detect;
mod engine;
mod site;

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use sandbox_core::util::{config_dir, lock, state_dir};
use sandbox_core::{Error, ErrorKind, Result};

pub(crate) use self::engine::Engine;
pub(crate) use self::site::{Purpose, Site};
#[cfg(target_os = "linux")]
use crate::linux::cgroup::Cgroups;
use crate::policy::{Machine, expand_home};
use crate::state::{Name, State};
use crate::{HostConfig, NAME};

/// How long another process may take to create the sandbox with the same key.
const TURN_LIMIT: Duration = Duration::from_mins(3);

#[derive(Debug)]
pub(crate) struct Host {
    pub(crate) config: HostConfig,
    pub(crate) machine: Machine,
    pub(crate) state: State,
    #[cfg(target_os = "linux")]
    pub(crate) cgroups: Cgroups,
    owned: Mutex<HashMap<Name, Weak<Site>>>,
}

impl Host {
    pub(crate) fn new(mut config: HostConfig) -> Result<Self> {
        let users_home = std::env::home_dir();
        let HostConfig { home, state_dir: state, bwrap, guest, cgroup, .. } = &mut config;
        for path in [home, state, bwrap, guest, cgroup].into_iter().flatten() {
            *path = std::path::absolute(expand_home(path, users_home.as_deref())?).map_err(|error| {
                Error::io(format_args!("cannot use `{}` in the host settings", path.display()), error)
            })?;
        }
        let folder = config.state_dir.clone().map_or_else(|| state_dir().map(|state| state.join(NAME)), Ok)?;
        #[cfg(target_os = "linux")]
        let cgroups = Cgroups::find(config.cgroup.as_deref())?;
        #[cfg(target_os = "linux")]
        let state = State::open(&folder, cgroups.parents())?;
        #[cfg(not(target_os = "linux"))]
        let state = State::open(&folder, Vec::new())?;

        let ours: Vec<_> = [Ok(state.root.clone()), state_dir(), config_dir()].into_iter().flatten().collect();
        let homes: Vec<_> = config.home.iter().cloned().chain(users_home).collect();
        let machine = Machine::survey(&homes, &ours, |name| std::env::var(name).ok());
        Ok(Self {
            config,
            machine,
            state,
            #[cfg(target_os = "linux")]
            cgroups,
            owned: Mutex::default(),
        })
    }

    /// Replicas that share a session store may have the same folder on different machines.
    pub(crate) fn location(&self) -> String {
        let mut name = [0u8; 256];
        // SAFETY: the call writes at most the given length, which leaves the last byte zero.
        unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
        format!("{}:{}", String::from_utf8_lossy(&name).trim_end_matches('\0'), self.state.root.display())
    }

    /// A live sandbox that this backend owns.
    pub(crate) fn owned(&self, name: Name) -> Option<Arc<Site>> {
        lock(&self.owned).get(&name)?.upgrade()
    }

    /// Waits until no other task or process is creating a sandbox with this key. The turn ends with the file.
    pub(crate) async fn take_turn(&self, key: &str) -> Result<File> {
        // Waiting on a blocking thread instead could use up the threads that the lock's holder needs.
        let turn = async {
            loop {
                match self.state.try_lock_key(key)? {
                    Some(file) => return Ok(file),
                    None => tokio::time::sleep(Duration::from_millis(5)).await,
                }
            }
        };
        let stuck =
            |_| Err(Error::new(ErrorKind::Busy, "another process is still creating this sandbox; try again later"));
        tokio::time::timeout(TURN_LIMIT, turn).await.unwrap_or_else(stuck)
    }
}

/// Runs `work` on a thread that may block.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Err(Error::new(ErrorKind::Unavailable, "the runtime is shutting down")),
    })
}
