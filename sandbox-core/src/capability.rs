//! What a backend or a sandbox can do.

use std::fmt;

use crate::{Error, ErrorKind, Result};

macro_rules! capabilities {
    ($($capability:ident = $name:literal, $meaning:literal;)*) => {
        /// One thing that a backend may or may not do. Asking for a missing one is an error, never a fallback.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Capability {
            $(#[doc = concat!("Can ", $meaning, ".")] $capability,)*
        }

        impl Capability {
            /// Every capability that this release knows.
            pub const ALL: &[Self] = &[$(Self::$capability),*];

            /// The stable name, such as `memory_limit`.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$capability => $name,)* }
            }

            fn meaning(self) -> &'static str {
                match self { $(Self::$capability => $meaning,)* }
            }
        }
    };
}

capabilities! {
    Images = "images", "run a pinned image";
    Snapshots = "snapshots", "make a set-up snapshot and start from it";
    MemoryLimit = "memory_limit", "enforce a memory limit";
    CpuLimit = "cpu_limit", "enforce a CPU limit";
    PidsLimit = "pids_limit", "limit the number of processes";
    TmpfsLimits = "tmpfs_limits", "limit the size of the scratch, tmp and shm folders";
    ClosedNetwork = "closed_network", "close the network";
    OpenNetwork = "open_network", "open the network";
    AllowList = "allow_list", "limit the network to listed hosts";
    NetworkUpdate = "network_update", "change the allow-list of a live sandbox";
    DeniedHosts = "denied_hosts", "report the hosts that the allow-list refused";
    Ports = "ports", "open a byte stream to a port inside";
    HostFolder = "host_folder", "use a folder of this machine as the workspace";
    ProtectedGit = "protected_git", "keep `.git` read-only in a writable workspace";
    NamedWorkspace = "named_workspace", "keep a named workspace between sandboxes";
    ReadOnlyWorkspace = "read_only_workspace", "make the workspace read-only";
    ProjectCache = "project_cache", "keep a cache for each project";
    DockerSocket = "docker_socket", "hand the Docker socket to a sandbox";
    Detach = "detach", "keep a sandbox without its maker, for any process to connect to";
    Pause = "pause", "pause a sandbox and resume it";
    Terminal = "terminal", "run a command in a terminal";
    Reattach = "reattach", "attach again to a terminal after a cut";
    Desktop = "desktop", "relay a desktop";
    TreeKill = "tree_kill", "end every descendant of a command for certain";
    SignalReport = "signal_report", "tell death by a signal from an exit code of 128 + n";
    OomReport = "oom_report", "tell that a command ran out of memory";
    UsageReport = "usage_report", "report CPU time and peak memory";
    PrivateProcesses = "private_processes", "hide every process outside the sandbox";
    ReadOnlyRoot = "read_only_root", "keep the system's files read-only";
    ProtectedMetadata = "protected_metadata", "stop changes of mode and time to files outside the writable folders";
    NoexecTmp = "noexec_tmp", "stop programs in `/tmp` from running";
    Guest = "guest", "serve commands over one held stream, at about a millisecond each";
}

impl Capability {
    /// The error with which `backend` refuses this capability.
    pub fn refused_by(self, backend: &str) -> Error {
        let message = format!(
            "the {backend} backend cannot {} here (capability `{self}`); \
             do without it, or run `sandbox doctor` to see which backend can",
            self.meaning()
        );
        Error::new(ErrorKind::Unsupported, message)
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A set of capabilities.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Capabilities(u64);

impl Capabilities {
    /// The set of exactly these.
    pub const fn of(capabilities: &[Capability]) -> Self {
        match capabilities {
            [] => Self(0),
            [first, rest @ ..] => Self::of(rest).with(*first),
        }
    }

    /// Whether the set has it.
    pub const fn contains(self, capability: Capability) -> bool {
        self.0 & 1 << capability as u32 != 0
    }

    /// The set with it.
    #[must_use]
    pub const fn with(self, capability: Capability) -> Self {
        Self(self.0 | 1 << capability as u32)
    }

    /// The set without it.
    #[must_use]
    pub const fn without(self, capability: Capability) -> Self {
        Self(self.0 & !(1 << capability as u32))
    }

    /// The members, in the order of [`Capability::ALL`].
    pub fn iter(self) -> impl Iterator<Item = Capability> {
        Capability::ALL.iter().copied().filter(move |capability| self.contains(*capability))
    }

    pub(crate) fn check(self, needed: impl IntoIterator<Item = Capability>, backend: &str) -> Result<()> {
        needed.into_iter().find(|need| !self.contains(*need)).map_or(Ok(()), |need| Err(need.refused_by(backend)))
    }
}

impl FromIterator<Capability> for Capabilities {
    fn from_iter<I: IntoIterator<Item = Capability>>(capabilities: I) -> Self {
        capabilities.into_iter().fold(Self::default(), Self::with)
    }
}

impl fmt::Debug for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}
