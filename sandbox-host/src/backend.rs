//! The backend's public face.

use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use sandbox_core::backend::{Attached, Swappable};
use sandbox_core::{Capabilities, Check, Error, ErrorKind, Filter, Result, SandboxId, SandboxInfo, SandboxSpec};

use crate::host::{Engine, Host, Purpose, Site, blocking, detect};
use crate::state::Name;
use crate::{HostConfig, Mechanism, NAME};

/// Runs commands on this machine, confined by bubblewrap, Landlock or Seatbelt.
///
/// Make one and keep it: making it really runs a command, to prove that the mechanism works.
#[derive(Clone, Debug)]
pub struct HostBackend {
    host: Arc<Host>,
    engine: Engine,
}

impl HostBackend {
    /// The strongest mechanism that works here, with the default policy.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unavailable`] if none works. The message says why each failed and how to mend it.
    pub async fn detect() -> Result<Self> {
        Self::new(HostConfig::new()).await
    }

    /// Like [`detect`](Self::detect), with these settings.
    pub async fn new(config: HostConfig) -> Result<Self> {
        let host = Arc::new(blocking(|| Host::new(config)).await?);
        let engine = detect::strongest(&host).await?;
        tracing::debug!(mechanism = %engine.mechanism(), "host backend ready");
        Ok(Self { host, engine })
    }

    /// What confines this backend's commands.
    pub fn mechanism(&self) -> Mechanism {
        self.engine.mechanism()
    }

    /// Runs `work` off the runtime's threads, as it touches the disk.
    async fn with_host<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Host>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let host = self.host.clone();
        blocking(move || work(&host)).await
    }

    /// The live sandbox with this key. One that has ended is cleared away.
    async fn find(&self, key: &str) -> Result<Option<Attached>> {
        for (name, record, _) in self.with_host(|host| host.state.records()).await? {
            if record.detached.is_some_and(|detached| detached.key.as_deref() == Some(key)) {
                match self.connect(&name.id()).await {
                    Err(error) if error.kind() == ErrorKind::SandboxGone => self.destroy(&name.id()).await?,
                    found => return found.map(Some),
                }
            }
        }
        Ok(None)
    }
}

#[async_trait]
impl Swappable for HostBackend {
    fn name(&self) -> &str {
        NAME
    }

    fn location(&self) -> String {
        self.host.location()
    }

    fn capabilities(&self) -> Capabilities {
        self.engine.capabilities(&self.host)
    }

    async fn create(&self, spec: &SandboxSpec) -> Result<Attached> {
        let mut _turn = None;
        if let Some(key) = &spec.details().key {
            _turn = Some(self.host.take_turn(key).await?);
            if let Some(found) = self.find(key).await? {
                return Ok(found);
            }
        }
        self.engine.create(&self.host, spec, Purpose::Work).await
    }

    async fn connect(&self, id: &SandboxId) -> Result<Attached> {
        let unknown = || Error::new(ErrorKind::SandboxGone, format!("there is no sandbox {id}; make another"));
        let name = Name::parse(id.name()).ok_or_else(unknown)?;
        let site = self.with_host(move |host| Site::reopen(host, name)).await?;
        let (theirs, ours) = (site.record.mechanism, self.mechanism());
        if theirs != ours {
            let message = format!("{id} is confined by {theirs} and this backend uses {ours}; choose {theirs}");
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        self.engine.connect(site).await
    }

    async fn list(&self, _filter: &Filter) -> Result<Vec<SandboxInfo>> {
        let records = self.with_host(|host| host.state.records()).await?;
        Ok(records.iter().map(|(name, record, alive)| record.info(*name, *alive)).collect())
    }

    async fn destroy(&self, id: &SandboxId) -> Result<()> {
        let Some(name) = Name::parse(id.name()) else { return Ok(()) };
        match self.host.owned(name) {
            Some(site) => site.end().await,
            None => self.with_host(move |host| host.state.destroy(name)).await,
        }
    }

    async fn sweep(&self) -> Result<Vec<SandboxId>> {
        self.with_host(|host| {
            let (mut removed, mut failure) = (Vec::new(), None);
            for name in host.state.names()? {
                let (listed, ended) = match host.state.read(name) {
                    Ok((record, alive)) => (true, !alive || record.expires <= SystemTime::now()),
                    Err(error) => (error.kind() != ErrorKind::SandboxGone, host.state.is_abandoned(name)),
                };
                match ended.then(|| host.state.destroy(name)) {
                    Some(Ok(())) if listed => removed.push(name.id()),
                    Some(Err(error)) => failure = Some(error),
                    _ => {}
                }
            }
            failure.map_or(Ok(removed), Err)
        })
        .await
    }

    async fn remove_workspace(&self, name: &str) -> Result<()> {
        let folder = self.host.state.workspace(name);
        self.with_host(move |host| host.state.remove_kept(&folder)).await
    }

    async fn remove_cache(&self, project: &str) -> Result<()> {
        let folder = self.host.state.cache(project);
        self.with_host(move |host| host.state.remove_kept(&folder)).await
    }

    async fn diagnose(&self) -> Vec<Check> {
        detect::diagnose(&self.host, &self.engine).await
    }
}
