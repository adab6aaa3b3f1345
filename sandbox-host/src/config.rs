//! The settings of the host backend.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The feature of the operating system that confines commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mechanism {
    /// Linux namespaces through `bwrap`, with a system-call filter. The strongest on Linux.
    Bubblewrap,
    /// Linux's Landlock, with a system-call filter. It needs Linux 6.2 and nothing installed.
    Landlock,
    /// The sandbox of macOS, through `/usr/bin/sandbox-exec`.
    Seatbelt,
}

impl fmt::Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Bubblewrap => "bubblewrap",
            Self::Landlock => "landlock",
            Self::Seatbelt => "seatbelt",
        })
    }
}

/// Settings for a [`HostBackend`](crate::HostBackend), which are also the `[host]` table of `sandbox.toml`.
///
/// In the lists of readable, writable and hidden paths, `~` is the home and a relative path starts at each sandbox's
/// workspace. The most specific path wins, and of two equal ones the stricter. Patterns and variables are refused.
/// In the other settings, `~` is the user's own home and a relative path starts at the current directory.
///
/// ```
/// use sandbox_host::{HostConfig, Mechanism};
///
/// let config = HostConfig::new()
///     .mechanism(Mechanism::Bubblewrap)
///     .readable("~/datasets")
///     .hidden("~/datasets/private")
///     .hidden(".env");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct HostConfig {
    pub(crate) mechanism: Option<Mechanism>,
    pub(crate) readable: Vec<PathBuf>,
    pub(crate) writable: Vec<PathBuf>,
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) approved_folders: Option<Vec<PathBuf>>,
    pub(crate) home: Option<PathBuf>,
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) bwrap: Option<PathBuf>,
    pub(crate) guest: Option<PathBuf>,
    pub(crate) cgroup: Option<PathBuf>,
    pub(crate) max_landlock_abi: Option<u8>,
    pub(crate) trust_service: bool,
}

impl HostConfig {
    /// The strongest mechanism that works, and the default policy.
    pub fn new() -> Self {
        Self::default()
    }

    /// Requires this mechanism. If it does not work, there is no backend.
    pub fn mechanism(mut self, mechanism: Mechanism) -> Self {
        self.mechanism = Some(mechanism);
        self
    }

    /// Lets commands read and execute a file or folder, which must exist unless its path is relative.
    pub fn readable(mut self, path: impl Into<PathBuf>) -> Self {
        self.readable.push(path.into());
        self
    }

    /// Lets commands change a file or folder, which must exist unless its path is relative.
    pub fn writable(mut self, path: impl Into<PathBuf>) -> Self {
        self.writable.push(path.into());
        self
    }

    /// Keeps a file or folder from commands. On Linux it must exist by the time that a sandbox is made.
    pub fn hidden(mut self, path: impl Into<PathBuf>) -> Self {
        self.hidden.push(path.into());
        self
    }

    /// Admits only these exact folders as workspaces, after resolving links. An empty list admits none.
    pub fn approved_folders(mut self, folders: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.approved_folders = Some(folders.into_iter().map(Into::into).collect());
        self
    }

    /// The home to look for toolchains in, in place of the user's. Both are hidden, with their credentials.
    pub fn home(mut self, folder: impl Into<PathBuf>) -> Self {
        self.home = Some(folder.into());
        self
    }

    /// Where sandboxes, named workspaces and caches are kept, in place of the library's state folder.
    pub fn state_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.state_dir = Some(folder.into());
        self
    }

    /// The `bwrap` to run. By default it is taken from the system's folders, and `PATH` is not searched.
    pub fn bwrap(mut self, program: impl Into<PathBuf>) -> Self {
        self.bwrap = Some(program.into());
        self
    }

    /// A guest built elsewhere, for bubblewrap to run in place of the embedded one.
    pub fn guest(mut self, program: impl Into<PathBuf>) -> Self {
        self.guest = Some(program.into());
        self
    }

    /// The cgroup v2 folder under which limits are set. By default it is the nearest one that this user may use.
    ///
    /// If it cannot be used, there is no backend.
    pub fn cgroup(mut self, folder: impl Into<PathBuf>) -> Self {
        self.cgroup = Some(folder.into());
        self
    }

    /// Uses no more of Landlock than this version has, to see how an older kernel behaves. The least is 3.
    pub fn max_landlock_abi(mut self, version: u8) -> Self {
        self.max_landlock_abi = Some(version);
        self
    }

    /// On macOS, lets commands under an allow-list use the system's certificate service, which TLS in Go needs.
    ///
    /// It is off by default because that service fetches addresses that a certificate names, past the allow-list.
    pub fn trust_service(mut self, allow: bool) -> Self {
        self.trust_service = allow;
        self
    }
}
