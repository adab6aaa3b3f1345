//! What a sandbox is made of.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use crate::{
    Capabilities, Capability, Cpus, Env, Error, Limits, Network, PinnedImage, Result, Size, Snapshot,
    id::is_plain_name, util::excerpt,
};

/// Where the workspace's files live.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Workspace {
    /// An empty one that goes with the sandbox. This is the default.
    #[default]
    Fresh,
    /// One that the backend keeps under this name, from one sandbox to the next.
    ///
    /// A name is up to 63 letters, digits, `-`, `_` and `.`.
    Named(String),
    /// A folder of this machine. Its `.git` is read-only unless the spec allows commits.
    Folder(PathBuf),
}

/// Describes a sandbox. The default is closed: no network, no inherited environment and a fresh workspace.
///
/// A limit that is set here is enforced, or the spec is refused. Nothing is checked until it is used.
///
/// ```
/// # use sandbox_core::{Network, SandboxSpec, Size};
/// let spec = SandboxSpec::new()
///     .memory(Size::gib(1))
///     .network(Network::allow(["packages.example.com"])?)
///     .env("CI", "true");
/// # Ok::<_, sandbox_core::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct SandboxSpec(SpecDetails);

/// What a [`SandboxSpec`] holds, for a backend to read. Each field is described at the method that sets it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SpecDetails {
    /// See [`SandboxSpec::image`].
    pub image: Option<PinnedImage>,
    /// See [`SandboxSpec::snapshot`]. It takes the place of the image.
    pub snapshot: Option<Snapshot>,
    /// See [`SandboxSpec::profile`].
    pub profile: Option<String>,
    /// The limits that were asked for.
    pub limits: Limits,
    /// See [`SandboxSpec::network`].
    pub network: Network,
    /// See [`SandboxSpec::workspace`]. A folder reaches the backend checked, absolute and without links.
    pub workspace: Workspace,
    /// See [`SandboxSpec::read_only`].
    pub read_only: bool,
    /// See [`SandboxSpec::allow_commits`].
    pub allow_commits: bool,
    /// See [`SandboxSpec::project`].
    pub project: Option<String>,
    /// See [`SandboxSpec::cache_env`].
    pub cache_env: Env,
    /// See [`SandboxSpec::env`].
    pub env: Env,
    /// See [`SandboxSpec::docker_socket`].
    pub docker_socket: bool,
    /// See [`SandboxSpec::label`].
    pub labels: BTreeMap<String, String>,
    /// See [`SandboxSpec::detached`].
    pub detached: bool,
    /// See [`SandboxSpec::key`].
    pub key: Option<String>,
    /// See [`SandboxSpec::idle_limit`].
    pub idle_limit: Duration,
    /// See [`SandboxSpec::max_lifetime`].
    pub max_lifetime: Duration,
    /// See [`SandboxSpec::require`].
    pub required: Capabilities,
}

impl Default for SpecDetails {
    fn default() -> Self {
        Self {
            image: None,
            snapshot: None,
            profile: None,
            limits: Limits::default(),
            network: Network::None,
            workspace: Workspace::Fresh,
            read_only: false,
            allow_commits: false,
            project: None,
            cache_env: Env::default(),
            env: Env::default(),
            docker_socket: false,
            labels: BTreeMap::new(),
            detached: false,
            key: None,
            idle_limit: Duration::from_mins(30),
            max_lifetime: Duration::from_hours(24),
            required: Capabilities::default(),
        }
    }
}

/// Keeps tools from waiting for a person who is not there.
const NON_INTERACTIVE: [(&str, &str); 8] = [
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("EDITOR", "true"),
    ("GIT_EDITOR", "true"),
    ("GIT_PAGER", "cat"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("PAGER", "cat"),
    ("PIP_NO_INPUT", "1"),
    ("PYTHONUNBUFFERED", "1"),
];

impl SpecDetails {
    /// The variables to lay over the image's: the non-interactive set, the cache variables, then the caller's.
    ///
    /// `cache` is where the sandbox sees its cache: `/cache` in a container.
    pub fn environment(&self, cache: &str) -> Env {
        let mut env: Env = NON_INTERACTIVE.into_iter().collect();
        for (name, value) in self.cache_env.iter() {
            env.set(name, value.strip_prefix("/cache").map_or_else(|| value.into(), |rest| format!("{cache}{rest}")));
        }
        env.extend(self.env.iter());
        env
    }
}

impl SandboxSpec {
    /// The backend's default environment, closed.
    pub fn new() -> Self {
        Self::default()
    }

    /// What has been set so far.
    pub fn details(&self) -> &SpecDetails {
        &self.0
    }

    /// Runs this image, which must be present: running never pulls.
    pub fn image(mut self, image: PinnedImage) -> Self {
        self.0.image = Some(image);
        self
    }

    /// Starts from a set-up snapshot. If an image is set too, it must be the snapshot's base.
    pub fn snapshot(mut self, snapshot: Snapshot) -> Self {
        self.0.snapshot = Some(snapshot);
        self
    }

    /// Names the profile that results report. The catalogue sets it; it selects nothing.
    pub fn profile(mut self, id: impl Into<String>) -> Self {
        self.0.profile = Some(id.into());
        self
    }

    /// Limits memory, tmpfs folders included.
    pub fn memory(mut self, size: Size) -> Self {
        self.0.limits.memory = Some(size);
        self
    }

    /// Limits CPU time. More than the machine has counts as all that it has.
    pub fn cpus(mut self, cpus: Cpus) -> Self {
        self.0.limits.cpus = Some(cpus);
        self
    }

    /// Limits the number of processes and threads.
    pub fn pids(mut self, count: u32) -> Self {
        self.0.limits.pids = Some(count);
        self
    }

    /// Sizes the tmpfs that holds `HOME` and `TMPDIR`.
    pub fn scratch(mut self, size: Size) -> Self {
        self.0.limits.scratch = Some(size);
        self
    }

    /// Sizes `/tmp`.
    pub fn tmp(mut self, size: Size) -> Self {
        self.0.limits.tmp = Some(size);
        self
    }

    /// Sizes `/dev/shm`.
    pub fn shm(mut self, size: Size) -> Self {
        self.0.limits.shm = Some(size);
        self
    }

    /// Chooses what the sandbox may reach.
    pub fn network(mut self, network: Network) -> Self {
        self.0.network = network;
        self
    }

    /// Chooses where the workspace's files live.
    pub fn workspace(mut self, workspace: Workspace) -> Self {
        self.0.workspace = workspace;
        self
    }

    /// Makes the workspace read-only.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.0.read_only = read_only;
        self
    }

    /// Makes a host folder's `.git` writable. Hooks and config written there later run outside the sandbox.
    pub fn allow_commits(mut self, allow: bool) -> Self {
        self.0.allow_commits = allow;
        self
    }

    /// Keeps the cache under this key, of up to 256 bytes, for the project's later sandboxes.
    pub fn project(mut self, key: impl Into<String>) -> Self {
        self.0.project = Some(key.into());
        self
    }

    /// Points a variable at a path under `/cache`, wherever the backend keeps that folder.
    pub fn cache_env(mut self, name: impl Into<String>, path: impl Into<String>) -> Self {
        self.0.cache_env.set(name, path);
        self
    }

    /// Sets a variable for every command. A secret belongs on the one [`Command`](crate::Command) that needs it.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.env.set(name, value);
        self
    }

    /// Hands over the Docker socket, which is root on the host. It needs an open network and the installation's consent.
    pub fn docker_socket(mut self, mount: bool) -> Self {
        self.0.docker_socket = mount;
        self
    }

    /// Adds a label for [`Runner::list`](crate::Runner::list) to filter by.
    ///
    /// There may be 32. A name is up to 48 letters, digits, `-`, `_` and `.`, and a value up to 256 bytes.
    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.labels.insert(name.into(), value.into());
        self
    }

    /// Lets the sandbox outlive its handles and its maker, until it is destroyed, idle or too old.
    pub fn detached(mut self, detached: bool) -> Self {
        self.0.detached = detached;
        self
    }

    /// Makes creation idempotent: while a sandbox with this key lives, creating gives that one.
    ///
    /// A key is up to 256 bytes. The sandbox must be [`detached`](Self::detached), as it has no single owner.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.0.key = Some(key.into());
        self
    }

    /// Ends a detached sandbox that no caller has used for this long. The default is 30 minutes.
    pub fn idle_limit(mut self, limit: Duration) -> Self {
        self.0.idle_limit = limit;
        self
    }

    /// Ends the sandbox this long after it was made, whatever it is doing. The default is 24 hours.
    pub fn max_lifetime(mut self, limit: Duration) -> Self {
        self.0.max_lifetime = limit;
        self
    }

    /// Refuses to make the sandbox unless it gets this capability.
    pub fn require(mut self, capability: Capability) -> Self {
        self.0.required = self.0.required.with(capability);
        self
    }

    /// Everything that a backend must be able to do to make this sandbox.
    pub(crate) fn requirements(&self) -> Capabilities {
        let spec = &self.0;
        let implied = [
            (spec.image.is_some(), Capability::Images),
            (spec.snapshot.is_some(), Capability::Snapshots),
            (matches!(spec.workspace, Workspace::Folder(_)), Capability::HostFolder),
            (matches!(spec.workspace, Workspace::Named(_)), Capability::NamedWorkspace),
            (spec.read_only, Capability::ReadOnlyWorkspace),
            (spec.project.is_some(), Capability::ProjectCache),
            (spec.docker_socket, Capability::DockerSocket),
            (spec.detached, Capability::Detach),
            (true, spec.network.requirement()),
        ];
        let implied = implied.into_iter().filter_map(|(needed, capability)| needed.then_some(capability));
        implied.chain(spec.limits.requirements()).chain(spec.required.iter()).collect()
    }

    /// Refuses what no backend could make.
    pub(crate) fn check(&self) -> Result<()> {
        let spec = &self.0;
        spec.limits.check()?;
        spec.network.check()?;
        spec.environment("/cache").check()?;
        if let Workspace::Named(name) = &spec.workspace {
            check_name("workspace name", name, 63)?;
        }
        for (what, key) in [("project key", &spec.project), ("key", &spec.key), ("profile", &spec.profile)] {
            key.as_deref().map_or(Ok(()), |key| check_key(what, key))?;
        }
        ensure(spec.labels.len() <= 32, "a sandbox may have 32 labels; drop some")?;
        for (name, value) in &spec.labels {
            check_name("label name", name, 48)?;
            if !value.is_empty() {
                check_key("label value", value)?;
            }
        }
        for (name, path) in spec.cache_env.iter() {
            let inside = (path == "/cache" || path.starts_with("/cache/")) && path.split('/').all(|part| part != "..");
            ensure(inside, &format!("the cache variable {name} must be a path under /cache, without `..`"))?;
        }
        let sensible = Duration::from_secs(1)..=Duration::from_hours(24 * 365);
        ensure(
            sensible.contains(&spec.idle_limit) && sensible.contains(&spec.max_lifetime),
            "the idle limit and the maximum lifetime must each be 1 second to 365 days",
        )?;
        ensure(spec.key.is_none() || spec.detached, "a sandbox with a key has no single owner; make it detached")?;
        ensure(
            !spec.docker_socket || spec.network == Network::Open,
            "the Docker socket gets round any network rule; open the network, or do without the socket",
        )
    }
}

fn ensure(condition: bool, message: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::invalid(message)) }
}

pub(crate) fn check_name(what: &str, name: &str, limit: usize) -> Result<()> {
    let rule = "letters, digits, `-`, `_` and `.`, starting with a letter or digit";
    ensure(is_plain_name(name, limit), &format!("the {what} {} must be 1 to {limit} {rule}", excerpt(name)))
}

pub(crate) fn check_key(what: &str, key: &str) -> Result<()> {
    ensure(
        (1..=256).contains(&key.len()) && !key.contains(char::is_control),
        &format!("the {what} {} must be 1 to 256 bytes without control characters", excerpt(key)),
    )
}
