//! The backend, as the runner sees it.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use sandbox_core::backend::{Attached, Images, Snapshots};
use sandbox_core::{
    Capabilities, Check, Error, ErrorKind, Filter, Result, SandboxId, SandboxInfo, SandboxSpec, Swappable,
};
use sandbox_guest::Binary;

use crate::config::{DockerConfig, Transport};
use crate::daemon::Daemon;
use crate::error::{gone, invalid};
use crate::images::DockerImages;
use crate::inventory::{self, Container};
use crate::names::{self, Role};
use crate::{plan, remove, sweep, transport, volumes};

/// Runs each sandbox as a hardened container of one Docker daemon. Clones share the connection.
///
/// The root is read-only, commands are not root and have no capabilities, and memory, CPU and processes are limited.
/// Only pinned images run, and running never pulls.
#[derive(Clone, Debug)]
pub struct DockerBackend(Arc<Engine>);

#[derive(Debug)]
pub(crate) struct Engine {
    pub(crate) daemon: Daemon,
    pub(crate) config: DockerConfig,
    /// The guest for the daemon's architecture.
    pub(crate) guest: Option<Binary>,
    /// Why the guest does not work under this daemon's runtime, once its self-test has shown that.
    guest_unfit: OnceLock<String>,
    images: DockerImages,
    pub(crate) making_kit: tokio::sync::Mutex<()>,
}

impl DockerBackend {
    /// Connects to the daemon that the `docker` command would use, with the default settings.
    pub async fn connect() -> Result<Self> {
        Self::new(DockerConfig::new()).await
    }

    /// Connects with these settings.
    ///
    /// A daemon that cannot be reached is [`Unavailable`](ErrorKind::Unavailable), with where it was looked for.
    pub async fn new(config: DockerConfig) -> Result<Self> {
        config.check()?;
        let daemon = Daemon::connect(&config).await?;
        plan::check_runtime(&config, &daemon.facts)?;
        let guest = guest_for(&config, &daemon.facts.arch)?;
        let (guest_unfit, making_kit) = Default::default();
        let images = DockerImages::new(daemon.clone());
        Ok(Self(Arc::new(Engine { daemon, config, guest, guest_unfit, images, making_kit })))
    }
}

fn guest_for(config: &DockerConfig, arch: &str) -> Result<Option<Binary>> {
    let Some(path) = &config.guest else {
        let embedded = Binary::embedded(arch);
        if embedded.is_none() && config.transport == Some(Transport::Guest) {
            return Err(Error::new(ErrorKind::Unsupported, Binary::remedy(arch)));
        }
        return Ok(embedded);
    };
    let guest = Binary::from_file(path)?;
    if guest.architecture() != arch {
        let (path, built_for) = (path.display(), guest.architecture());
        return Err(invalid("guest", format!("{path} is for {built_for} and the daemon is {arch}; build it for that")));
    }
    Ok(Some(guest))
}

impl Engine {
    /// The transport of the next sandbox.
    pub(crate) fn transport(&self) -> Transport {
        let guest_works = self.guest.is_some() && self.guest_unfit.get().is_none();
        self.config.transport.unwrap_or(if guest_works { Transport::Guest } else { Transport::Exec })
    }

    pub(crate) fn why_no_guest(&self) -> Option<String> {
        self.guest_unfit
            .get()
            .cloned()
            .or_else(|| self.guest.is_none().then(|| Binary::remedy(&self.daemon.facts.arch)))
    }

    /// Goes over to the exec transport for good, unless the settings insist on the guest.
    pub(crate) fn give_up_on_the_guest(&self, reasons: String) -> Result<()> {
        let reason = format!("the guest's self-test failed under this runtime ({reasons})");
        if self.config.transport == Some(Transport::Guest) {
            return Err(Error::new(ErrorKind::Unsupported, format!("{reason}; remove the setting `transport`")));
        }
        tracing::warn!("commands will go by exec: {reason}");
        self.guest_unfit.get_or_init(|| reason);
        Ok(())
    }

    /// The sandbox or set-up run with this id. No id can name a container that is not ours.
    pub(crate) async fn find(&self, id: &SandboxId) -> Result<Option<Container>> {
        let Some(reference) = names::container_of(&self.daemon.facts, id)? else { return Ok(None) };
        let found = inventory::container(&self.daemon, reference).await?;
        Ok(found.filter(|found| found.id.starts_with(reference) && !matches!(found.role, Role::Helper(_))))
    }
}

#[async_trait]
impl Swappable for DockerBackend {
    fn name(&self) -> &str {
        names::BACKEND
    }

    fn location(&self) -> String {
        self.0.daemon.location()
    }

    fn capabilities(&self) -> Capabilities {
        plan::capabilities(&self.0.daemon.facts, self.0.transport())
    }

    async fn create(&self, spec: &SandboxSpec) -> Result<Attached> {
        self.0.create(spec, false).await
    }

    async fn connect(&self, id: &SandboxId) -> Result<Attached> {
        let container = self.0.find(id).await?.ok_or_else(|| gone(id))?;
        transport::open_existing(&self.0.daemon, &container, None).await
    }

    async fn list(&self, filter: &Filter) -> Result<Vec<SandboxInfo>> {
        inventory::sandboxes(&self.0.daemon, filter).await
    }

    async fn destroy(&self, id: &SandboxId) -> Result<()> {
        match self.0.find(id).await {
            Ok(Some(container)) => remove::container(&self.0.daemon, &container.id).await,
            other => other.map(drop),
        }
    }

    async fn sweep(&self) -> Result<Vec<SandboxId>> {
        sweep::sweep(&self.0.daemon).await
    }

    async fn remove_workspace(&self, name: &str) -> Result<()> {
        volumes::remove_workspace(&self.0.daemon, name).await
    }

    async fn remove_cache(&self, project: &str) -> Result<()> {
        volumes::remove_cache(&self.0.daemon, project).await
    }

    async fn diagnose(&self) -> Vec<Check> {
        self.0.diagnose().await
    }

    fn images(&self) -> Option<&dyn Images> {
        Some(&self.0.images)
    }

    fn snapshots(&self) -> Option<&dyn Snapshots> {
        Some(&*self.0)
    }
}
