//! One sandbox's record, folders and cgroups, from their making to their removal.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use sandbox_core::backend::{Env, SpecDetails};
use sandbox_core::util::lock;
use sandbox_core::{Error, ErrorKind, Network, Result, SandboxSpec, Workspace};
use tokio::sync::watch;
use tokio::task::AbortHandle;

use super::{Host, blocking};
use crate::launch::in_background;
#[cfg(target_os = "linux")]
use crate::linux::{cgroup::Membership, landlock};
use crate::policy::{Policy, Reach, Request};
use crate::state::janitor::Until;
use crate::state::{Detached, Name, Record, VERSION, make_folder};
use crate::{HostConfig, Mechanism};

/// How long a guest gets to leave by itself before it is killed.
const GUEST_PATIENCE: Duration = Duration::from_secs(5);

/// Why a sandbox is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Work,
    /// To try a mechanism. The installation's paths are left out, so that a wrong one is not taken for its failure.
    Probe,
}

/// A sandbox's place on the machine. Dropping the last handle to an owned one ends the sandbox.
#[derive(Debug)]
pub(crate) struct Site {
    pub(crate) host: Arc<Host>,
    pub(crate) name: Name,
    pub(crate) record: Record,
    pub(crate) policy: Policy,
    pub(crate) network: Network,
    /// The spec's variables, which go over the policy's.
    pub(crate) environment: Env,
    /// The guest's stream and the news of its exit, where there is a guest of this process's.
    pub(crate) guest: OnceLock<(OwnedFd, watch::Receiver<bool>)>,
    /// The locked record, for as long as this process answers for the sandbox.
    claim: Mutex<Option<File>>,
    ended: AtomicBool,
    lifetime: OnceLock<AbortHandle>,
}

impl Site {
    pub(crate) fn create(
        host: &Arc<Host>,
        mechanism: Mechanism,
        spec: &SandboxSpec,
        purpose: Purpose,
    ) -> Result<Arc<Self>> {
        let spec = spec.details();
        let name = host.state.new_name(spec.detached);
        let request = request(host, name, spec)?;
        let defaults = HostConfig::new();
        let policy =
            Policy::new(&host.machine, if purpose == Purpose::Work { &host.config } else { &defaults }, &request)?;
        #[cfg(target_os = "linux")]
        if mechanism == Mechanism::Landlock {
            landlock::check(&policy)?;
        }

        let environment = spec.environment(&request.cache.to_string_lossy());
        let created = SystemTime::now();
        let record = Record {
            version: VERSION,
            mechanism,
            labels: spec.labels.clone(),
            profile: spec.profile.clone(),
            created,
            expires: created + spec.max_lifetime,
            limits: spec.limits,
            workspace: policy.workspace.clone(),
            host_folder: request.host_folder,
            cache: request.cache.clone(),
            cgroups: Vec::new(),
            detached: spec.detached.then(|| Detached {
                key: spec.key.clone(),
                idle_limit: spec.idle_limit,
                policy: policy.clone(),
                network: spec.network.clone(),
                environment: environment.iter().map(|(name, value)| (name.into(), value.into())).collect(),
            }),
        };
        #[cfg(target_os = "linux")]
        let record = {
            let limits = host.cgroups.limits(spec.limits);
            Record { limits, cgroups: host.cgroups.folders(name, &limits), ..record }
        };

        let failed = |error| Error::io(format_args!("cannot make a sandbox in {}", host.state.run.display()), error);
        let claim = host.state.register(name, &record).map_err(failed)?;
        let site = Self::new(host, name, record, policy, spec.network.clone(), environment);
        *lock(&site.claim) = Some(claim);
        // Only the folders that have a rule must exist for the mechanism to start.
        let has_rule = |folder: &&PathBuf| site.policy.rules().any(|(path, _)| path == *folder);
        site.folders().iter().filter(has_rule).try_for_each(|folder| make_folder(folder)).map_err(failed)?;
        #[cfg(target_os = "linux")]
        host.cgroups.make(name, &site.record.limits).map_err(|error| {
            let message = format!("cannot set the sandbox's limits ({error}); ask for less, or see `sandbox doctor`");
            Error::new(ErrorKind::Unsupported, message)
        })?;
        if !spec.detached {
            lock(&host.owned).insert(name, Arc::downgrade(&site));
        }
        Ok(site)
    }

    /// The place of a live detached sandbox.
    pub(crate) fn reopen(host: &Arc<Host>, name: Name) -> Result<Arc<Self>> {
        let (record, alive) = host.state.read(name)?;
        if !alive || record.expires <= SystemTime::now() {
            return Err(name.gone());
        }
        let Some(Detached { policy, network, environment, .. }) = record.detached.clone() else {
            let message = format!("{} belongs to the process that made it; make it detached to share it", name.id());
            return Err(Error::new(ErrorKind::Conflict, message));
        };
        Ok(Self::new(host, name, record, policy, network, environment.into_iter().collect()))
    }

    fn new(
        host: &Arc<Host>,
        name: Name,
        record: Record,
        policy: Policy,
        network: Network,
        environment: Env,
    ) -> Arc<Self> {
        let (guest, claim, ended, lifetime) = Default::default();
        Arc::new(Self { host: host.clone(), name, record, policy, network, environment, guest, claim, ended, lifetime })
    }

    /// The folders of this sandbox that are ours to make.
    fn folders(&self) -> Vec<PathBuf> {
        let private = self.host.state.private(self.name);
        let workspace = (!self.record.host_folder).then(|| self.record.workspace.clone());
        [private.join("home"), private.join("tmp"), private, self.record.cache.clone()]
            .into_iter()
            .chain(workspace)
            .collect()
    }

    /// Makes the folders that commands need.
    pub(crate) fn furnish(&self) -> io::Result<()> {
        self.folders().iter().try_for_each(|folder| make_folder(folder))
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn membership(&self) -> io::Result<Membership> {
        Membership::open(&self.record.cgroups, &self.record.limits)
    }

    /// Leaves a detached sandbox to a janitor of its own. Until this, it goes with its maker like an owned one.
    pub(crate) fn hand_over(&self, until: Until<'_>) -> io::Result<()> {
        let mut claim = lock(&self.claim);
        if let Some(record) = &*claim {
            self.host.state.watch_detached(self.name, until, record)?;
        }
        *claim = None;
        Ok(())
    }

    /// Ends an owned sandbox at its maximum lifetime. A detached one has its guest or janitor for that.
    pub(super) fn arm_lifetime(self: &Arc<Self>) {
        if self.record.detached.is_none() {
            let (site, left) = (Arc::downgrade(self), self.time_left());
            let timer = tokio::spawn(async move {
                tokio::time::sleep(left).await;
                if let Some(site) = site.upgrade() {
                    _ = site.end().await;
                }
            });
            _ = self.lifetime.set(timer.abort_handle());
        }
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.record.expires.duration_since(SystemTime::now()).unwrap_or_default()
    }

    /// Fails if the sandbox was destroyed, by whichever process.
    pub(crate) fn check_alive(&self) -> Result<()> {
        if self.host.state.file(self.name, "json").exists() { Ok(()) } else { Err(self.name.gone()) }
    }

    /// Remembers a changed allow-list for those who connect later.
    pub(crate) fn save_network(&self, network: &Network) -> Result<()> {
        let has_list = self.record.detached.is_some() && self.policy.network == Reach::Proxy;
        if has_list { self.host.state.save_network(self.name, network) } else { Ok(()) }
    }

    /// The allow-list as the callers of a detached sandbox last left it.
    pub(crate) fn saved_network(&self) -> Option<Network> {
        self.record.detached.as_ref().map(|detached| self.host.state.network(self.name, &detached.network))
    }

    /// Ends an owned sandbox, and returns when its processes are gone. Its files are removed after that.
    pub(crate) async fn end(self: &Arc<Self>) -> Result<()> {
        self.host.state.unregister(self.name);
        let mut left = false;
        if let Some((stream, exited)) = self.guest.get() {
            _ = rustix::net::shutdown(stream, rustix::net::Shutdown::Both);
            left = tokio::time::timeout(GUEST_PATIENCE, exited.clone().wait_for(|exited| *exited)).await.is_ok();
        }
        if !left {
            let site = self.clone();
            blocking(move || site.host.state.kill(site.name)).await?;
        }
        // A detached sandbox is here only if it failed to start. It has more files, which dropping it removes.
        if self.record.detached.is_none() && !self.ended.swap(true, Ordering::Relaxed) {
            let site = self.clone();
            _ = in_background(move || site.host.state.tidy(site.name, &site.record.cgroups));
        }
        Ok(())
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.lifetime.get().inspect(|timer| timer.abort());
        lock(&self.host.owned).remove(&self.name);
        if lock(&self.claim).is_some() && !*self.ended.get_mut() {
            let (host, name) = (self.host.clone(), self.name);
            host.state.unregister(name);
            _ = in_background(move || _ = host.state.destroy(name));
        }
    }
}

fn request(host: &Host, name: Name, spec: &SpecDetails) -> Result<Request> {
    let unknown = |what| Error::new(ErrorKind::Unsupported, format!("the host backend has no such {what}; upgrade it"));
    let private = host.state.private(name);
    Ok(Request {
        workspace: match &spec.workspace {
            Workspace::Fresh => private.join("work"),
            Workspace::Named(name) => host.state.workspace(name),
            Workspace::Folder(folder) => folder.clone(),
            _ => return Err(unknown("workspace")),
        },
        host_folder: matches!(spec.workspace, Workspace::Folder(_)),
        read_only: spec.read_only,
        allow_commits: spec.allow_commits,
        cache: spec.project.as_ref().map_or_else(|| private.join("cache"), |project| host.state.cache(project)),
        network: match spec.network {
            Network::None => Reach::Nothing,
            Network::Allow(_) => Reach::Proxy,
            Network::Open => Reach::Everything,
            _ => return Err(unknown("network")),
        },
        private,
    })
}
