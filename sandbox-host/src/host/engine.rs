//! The two ways of running commands: one guest under bubblewrap, or one confined process for each command.

use std::sync::Arc;

use sandbox_core::backend::{Attached, Instance};
use sandbox_core::{Capabilities, Capability, Error, ErrorKind, Result, SandboxSpec};

use super::{Host, Purpose, Site, blocking};
use crate::Mechanism;
use crate::local::Local;
#[cfg(target_os = "linux")]
use crate::{bubblewrap::Bubblewrap, linux::landlock};

const EVERYWHERE: Capabilities = Capabilities::of(&[
    Capability::ClosedNetwork,
    Capability::OpenNetwork,
    Capability::HostFolder,
    Capability::NamedWorkspace,
    Capability::ReadOnlyWorkspace,
    Capability::ProjectCache,
    Capability::Detach,
    Capability::Terminal,
    Capability::SignalReport,
    Capability::ReadOnlyRoot,
]);

/// What bubblewrap and Seatbelt have, and Landlock lacks.
const FINE_GRAINED: Capabilities = Capabilities::of(&[
    Capability::AllowList,
    Capability::NetworkUpdate,
    Capability::DeniedHosts,
    Capability::ProtectedGit,
    Capability::ProtectedMetadata,
]);

/// A mechanism that is present, with what it needs.
#[derive(Clone, Debug)]
pub(crate) enum Engine {
    #[cfg(target_os = "linux")]
    Bubblewrap(Arc<Bubblewrap>),
    #[cfg(target_os = "linux")]
    Landlock { version: u8 },
    #[cfg(target_os = "macos")]
    Seatbelt,
}

impl Engine {
    /// Finds what `mechanism` needs. Only running a command shows that it works.
    pub(super) fn find(mechanism: Mechanism, host: &Host) -> Result<Self> {
        match mechanism {
            #[cfg(target_os = "linux")]
            Mechanism::Bubblewrap => Ok(Self::Bubblewrap(Arc::new(Bubblewrap::find(&host.config)?))),
            #[cfg(target_os = "linux")]
            Mechanism::Landlock => Ok(Self::Landlock { version: landlock::version(host.config.max_landlock_abi)? }),
            #[cfg(target_os = "macos")]
            Mechanism::Seatbelt => Ok(Self::Seatbelt),
            _ => {
                let message = format!("{} does not have it; leave the mechanism unset", host.location());
                Err(Error::new(ErrorKind::Unavailable, message))
            }
        }
    }

    pub(crate) fn mechanism(&self) -> Mechanism {
        match self {
            #[cfg(target_os = "linux")]
            Self::Bubblewrap(_) => Mechanism::Bubblewrap,
            #[cfg(target_os = "linux")]
            Self::Landlock { .. } => Mechanism::Landlock,
            #[cfg(target_os = "macos")]
            Self::Seatbelt => Mechanism::Seatbelt,
        }
    }

    pub(crate) fn capabilities(&self, host: &Host) -> Capabilities {
        use Capability::{Guest, Ports, PrivateProcesses, TreeKill, UsageReport};
        let (shared, own): (_, &[_]) = match self.mechanism() {
            Mechanism::Bubblewrap => (FINE_GRAINED, &[Guest, Ports, PrivateProcesses, TreeKill, UsageReport]),
            Mechanism::Landlock => (Capabilities::default(), &[TreeKill]),
            Mechanism::Seatbelt => (FINE_GRAINED, &[]),
        };
        EVERYWHERE.iter().chain(shared.iter()).chain(own.iter().copied()).chain(host.limit_capabilities()).collect()
    }

    pub(crate) async fn create(&self, host: &Arc<Host>, spec: &SandboxSpec, purpose: Purpose) -> Result<Attached> {
        let (host, spec, engine) = (host.clone(), spec.clone(), self.clone());
        // Everything that blocks is done in one visit to another thread.
        let prepare = move || Site::create(&host, engine.mechanism(), &spec, purpose);
        match self {
            #[cfg(target_os = "linux")]
            Self::Bubblewrap(bubblewrap) => {
                let bubblewrap = bubblewrap.clone();
                let starting = blocking(move || bubblewrap.launch(prepare()?, purpose)).await?;
                let site = starting.site.clone();
                Ok(self.attached(&site, starting.finish().await?))
            }
            _ => {
                let engine = self.clone();
                let local = blocking(move || Local::start(prepare()?, &engine)).await?;
                Ok(self.attached(&local.site.clone(), local))
            }
        }
    }

    pub(crate) async fn connect(&self, site: Arc<Site>) -> Result<Attached> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Bubblewrap(_) => Ok(self.attached(&site, Bubblewrap::connect(site.clone()).await?)),
            _ => {
                let (engine, shared) = (self.clone(), site.clone());
                Ok(self.attached(&site, blocking(move || Local::open(shared, &engine)).await?))
            }
        }
    }

    fn attached(&self, site: &Arc<Site>, instance: impl Instance) -> Attached {
        site.arm_lifetime();
        let mut capabilities = self.capabilities(&site.host);
        if site.record.limits.memory.is_none() {
            capabilities = capabilities.without(Capability::OomReport);
        }
        let mut attached = Attached::new(site.record.info(site.name, true), capabilities, instance);
        attached.limits = site.record.limits;
        attached.workspace = site.policy.workspace.to_string_lossy().into_owned();
        attached.host_folder = site.record.host_folder;
        attached.held.push(Box::new(site.clone()));
        attached
    }
}

impl Host {
    /// What the machine's cgroups add.
    pub(super) fn limit_capabilities(&self) -> Vec<Capability> {
        #[cfg(target_os = "linux")]
        return self.cgroups.capabilities().collect();
        #[cfg(not(target_os = "linux"))]
        Vec::new()
    }
}
