//! Decides what a spec means on this daemon, before anything is made.

use std::time::{SystemTime, UNIX_EPOCH};

use sandbox_core::backend::{Env, SpecDetails};
use sandbox_core::{Capabilities, Capability, Cpus, Error, Limits, PinnedImage, Result, Size, Workspace};

use crate::claim::Claim;
use crate::config::{DockerConfig, Transport};
use crate::container::{CACHE, SCRATCH};
use crate::daemon::endpoint::Address;
use crate::daemon::facts::Facts;
use crate::error::{invalid, needs_consent};
use crate::folder::{Folder, User};
use crate::record::{self, Record, milliseconds};
use crate::socket::{self, Socket};

/// A sandbox or a set-up run, ready to be made.
#[derive(Clone, Debug)]
pub(crate) struct Plan<'a> {
    pub(crate) spec: &'a SpecDetails,
    pub(crate) record: Record,
    /// Whether commands are root on a writable root, for a snapshot.
    pub(crate) set_up: bool,
    pub(crate) runtime: Option<String>,
    pub(crate) folder: Option<Folder>,
    pub(crate) socket: Option<Socket>,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(
        spec: &'a SpecDetails,
        set_up: bool,
        config: &DockerConfig,
        facts: &Facts,
        address: &Address,
    ) -> Result<Self> {
        let folder = match &spec.workspace {
            Workspace::Folder(path) => {
                Some(Folder::examine(path, !spec.allow_commits && !spec.read_only, config, facts)?)
            }
            _ => None,
        };
        let record = Record {
            format: record::FORMAT,
            claim: Claim::now().to_string(),
            transport: Transport::Guest,
            user: if set_up { User::ROOT } else { folder.as_ref().map_or(User::SANDBOX, |folder| folder.user) },
            network: spec.network.clone(),
            limits: limits(spec.limits, config, facts)?,
            host_folder: folder.is_some(),
            read_only: spec.read_only,
            docker_socket: spec.docker_socket,
            detached: spec.detached,
            created_ms: milliseconds(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()),
            idle_limit_ms: milliseconds(spec.idle_limit),
            max_lifetime_ms: milliseconds(spec.max_lifetime),
            image: image(spec, config)?,
            profile: spec.profile.clone(),
            labels: spec.labels.clone(),
        };
        let socket = spec.docker_socket.then(|| Socket::find(config, facts, address)).transpose()?;
        Ok(Self { spec, record, set_up, runtime: config.runtime.clone(), folder, socket })
    }

    /// The variables that are laid over the image's.
    pub(crate) fn environment(&self) -> Env {
        let mut env: Env = [("HOME", SCRATCH), ("TMPDIR", SCRATCH)].into_iter().collect();
        env.extend(self.spec.environment(CACHE).iter());
        if self.socket.is_some() {
            env.set("DOCKER_HOST", format!("unix://{}", socket::INSIDE));
        }
        env
    }
}

/// What the container runs: the spec's snapshot, its image, or the installation's default.
pub(crate) fn image(spec: &SpecDetails, config: &DockerConfig) -> Result<PinnedImage> {
    if let Some(snapshot) = &spec.snapshot {
        return snapshot.id.parse();
    }
    spec.image.as_ref().or(config.image.as_ref()).cloned().ok_or_else(|| {
        Error::invalid(
            "a Docker sandbox needs an image: name a profile or a pinned image (`sandbox profile pin TAG` prints \
             one), or give the Docker setting `image`",
        )
    })
}

pub(crate) fn check_runtime(config: &DockerConfig, facts: &Facts) -> Result<()> {
    // A name with dots is a containerd shim, which the daemon finds without having it listed.
    match config.runtime.as_ref().filter(|name| !facts.runtimes.contains(name) && !name.contains('.')) {
        Some(name) => {
            let known = facts.runtimes.join(", ");
            Err(invalid("runtime", format!("the daemon has no `{name}`, only {known}; add it to its daemon.json")))
        }
        None => Ok(()),
    }
}

/// The limits that the daemon would accept and not apply.
pub(crate) fn missing_limits(facts: &Facts) -> Vec<&'static str> {
    let all = [
        ("memory", facts.limits_memory),
        ("swap", facts.limits_swap),
        ("CPU", facts.limits_cpus),
        ("processes", facts.limits_pids),
    ];
    all.into_iter().filter_map(|(name, works)| (!works).then_some(name)).collect()
}

pub(crate) fn cgroup_remedy(facts: &Facts) -> &'static str {
    if facts.rootless {
        "use cgroup v2 and have systemd delegate `cpu memory pids` to the daemon's user"
    } else {
        "boot with those cgroup controllers on (`cgroup_enable=memory swapaccount=1`)"
    }
}

fn limits(mut asked: Limits, config: &DockerConfig, facts: &Facts) -> Result<Limits> {
    // Without a CPU limit a sandbox can only slow the machine, so that default alone gives way unasked.
    let vital: Vec<_> = missing_limits(facts).into_iter().filter(|name| *name != "CPU").collect();
    if !vital.is_empty() && !config.allow_missing_limits {
        let what = format!("the daemon cannot limit {}; {}", vital.join(" or "), cgroup_remedy(facts));
        return Err(needs_consent(what, "allow_missing_limits"));
    }
    if asked.memory.is_none() && facts.memory < Size::gib(2).as_bytes() {
        asked.memory = Some(Size::mib(facts.memory >> 20));
    }
    let mut limits = asked.with_defaults(Cpus::cores(facts.cpus))?;
    limits.memory = limits.memory.filter(|_| facts.limits_memory && facts.limits_swap);
    limits.cpus = limits.cpus.filter(|_| facts.limits_cpus);
    limits.pids = limits.pids.filter(|_| facts.limits_pids);
    Ok(limits)
}

/// What a sandbox can do on this daemon by this transport.
pub(crate) fn capabilities(facts: &Facts, transport: Transport) -> Capabilities {
    use Capability::*;
    const ALWAYS: Capabilities = Capabilities::of(&[
        Images,
        Snapshots,
        TmpfsLimits,
        ClosedNetwork,
        OpenNetwork,
        NamedWorkspace,
        ReadOnlyWorkspace,
        ProjectCache,
        DockerSocket,
        Terminal,
        PrivateProcesses,
        ReadOnlyRoot,
        ProtectedMetadata,
        NoexecTmp,
    ]);
    let by_transport: &[_] = match transport {
        Transport::Guest => &[Guest, AllowList, NetworkUpdate, DeniedHosts, Ports, TreeKill, SignalReport, UsageReport],
        Transport::Exec => &[],
    };
    let memory = facts.limits_memory && facts.limits_swap;
    let by_daemon = [
        (MemoryLimit, memory),
        (OomReport, memory),
        (CpuLimit, facts.limits_cpus),
        (PidsLimit, facts.limits_pids),
        // Podman closes a container's stdin when any client leaves, which ends the exec transport's first process.
        (Detach, !facts.podman || transport == Transport::Guest),
        // With shifted ids, no user of a container is the folder's owner.
        (HostFolder, !facts.remapped),
        (ProtectedGit, !facts.remapped),
    ];
    let by_daemon = by_daemon.into_iter().filter_map(|(capability, offered)| offered.then_some(capability));
    ALWAYS.iter().chain(by_transport.iter().copied()).chain(by_daemon).collect()
}

#[cfg(test)]
mod tests {
    use sandbox_core::ErrorKind;

    use super::*;
    use crate::daemon::recorded;

    #[test]
    fn defaults_adapt_to_a_small_machine() {
        let limits = limits(Limits::default(), &DockerConfig::new(), &recorded::desktop()).unwrap();
        assert_eq!((limits.memory, limits.cpus), (Some(Size::gib(1)), Some(Cpus::cores(1))));
    }

    #[test]
    fn a_daemon_without_cgroups_needs_consent_and_then_promises_no_limits() {
        let facts = recorded::rootless_without_cgroups();
        let error = limits(Limits::default(), &DockerConfig::new(), &facts).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Forbidden);
        assert!(error.to_string().contains("memory or swap or processes; use cgroup v2"), "{error}");
        let limits = limits(Limits::default(), &DockerConfig::new().allow_missing_limits(true), &facts).unwrap();
        assert_eq!((limits.memory, limits.cpus, limits.pids), (None, None, None));
        assert!(!capabilities(&facts, Transport::Guest).contains(Capability::MemoryLimit));
    }

    #[test]
    fn what_a_daemon_lacks_is_not_offered() {
        assert_eq!(limits(Limits::default(), &DockerConfig::new(), &recorded::rootless()).unwrap().cpus, None);
        assert!(!capabilities(&recorded::rootless(), Transport::Guest).contains(Capability::CpuLimit));
        let podman = Facts { podman: true, ..recorded::docker_20() };
        assert!(!capabilities(&podman, Transport::Exec).contains(Capability::Detach));
        assert!(!capabilities(&recorded::remapped(), Transport::Guest).contains(Capability::HostFolder));
    }

    #[test]
    fn an_unknown_runtime_is_named_with_the_known_ones() {
        let error = check_runtime(&DockerConfig::new().runtime("runsc"), &recorded::docker_20()).unwrap_err();
        assert!(error.to_string().contains("no `runsc`, only runc"), "{error}");
    }
}
