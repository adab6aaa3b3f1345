//! The backend's handle.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use reqwest::Method;
use sandbox_core::{
    Capabilities, Capability, Check, Error, ErrorKind, Filter, Result, SandboxId, SandboxInfo, SandboxSpec, Swappable,
    backend::{Attached, Images, Snapshots},
    util::{excerpt, finish_even_if_dropped},
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::{
    Dialect, E2bConfig, NAME, PortAccess,
    api::{Cluster, Detail, Grant, gone, seconds},
    create::{self, Plan},
    http::Repeat,
    record::{OURS, Record},
};

/// A sandbox lacks `Ports` without `perl`, and `Desktop` without a desktop.
pub(crate) const CAPABILITIES: Capabilities = Capabilities::of(&[
    Capability::Images,
    Capability::Snapshots,
    Capability::MemoryLimit,
    Capability::CpuLimit,
    Capability::ClosedNetwork,
    Capability::OpenNetwork,
    Capability::AllowList,
    Capability::Ports,
    Capability::Detach,
    Capability::Pause,
    Capability::Terminal,
    Capability::Reattach,
    Capability::Desktop,
    Capability::OomReport,
    Capability::PrivateProcesses,
]);

/// Runs sandboxes as microVMs on one E2B or CubeSandbox cluster. Clones share their connections.
#[derive(Clone, Debug)]
pub struct E2bBackend {
    pub(crate) cluster: Arc<Cluster>,
    /// Creates with one key take turns within a process, as a race between them costs a microVM.
    turns: Arc<[Mutex<()>; 16]>,
}

impl E2bBackend {
    /// The cluster that E2B's usual variables name: hosted E2B, unless `E2B_API_URL` or `E2B_DOMAIN` is set.
    pub async fn connect() -> Result<Self> {
        Self::new(E2bConfig::new()).await
    }

    /// Checks the settings. The cluster is contacted only if its [dialect](E2bConfig::dialect) has to be asked.
    pub async fn new(config: E2bConfig) -> Result<Self> {
        let cluster = Cluster::new(config.with_environment(|name| std::env::var(name).ok())).await?;
        Ok(Self { cluster: Arc::new(cluster), turns: Arc::default() })
    }

    /// Which product the cluster runs.
    pub fn dialect(&self) -> Dialect {
        self.cluster.dialect
    }

    /// The URL and headers with which an HTTP client reaches a port. It resumes a sandbox that is paused.
    ///
    /// Such requests do not count against the idle limit; [`keep_alive`](sandbox_core::Sandbox::keep_alive) does.
    pub async fn port_access(&self, id: &SandboxId, port: u16) -> Result<PortAccess> {
        let (envd, _) = create::reach(&self.cluster, &self.detail(id).await?).await?;
        Ok(PortAccess::new(&envd, port))
    }

    /// Copies a running sandbox with its memory and processes, and returns the copy's id to connect to.
    ///
    /// The copy has the labels, network and expiry of the original, which must be detached and have no key. Cube
    /// cannot fork. The request is never repeated: if its reply is lost, the copy expires with the short lease.
    pub async fn fork(&self, id: &SandboxId) -> Result<SandboxId> {
        #[derive(Deserialize)]
        struct Outcome {
            sandbox: Option<Grant>,
            error: Option<Value>,
        }

        let cluster = self.cluster.clone();
        if cluster.dialect == Dialect::Cube {
            return Err(Error::new(ErrorKind::Unsupported, "CubeSandbox cannot fork; use a checkpoint or a snapshot"));
        }
        let detail = self.detail(id).await?;
        if !Record::of(&detail).is_some_and(|record| record.detached && record.key.is_none()) {
            return Err(Error::invalid("a copy inherits the owner and the key; fork a detached sandbox without a key"));
        }
        finish_even_if_dropped(async move {
            let body = json!({"count": 1, "timeout": seconds(cluster.config.lease)});
            let url = cluster.route(&["sandboxes", &detail.id, "fork"]);
            let reply = cluster.call(Method::POST, url, Some(&body), Repeat::Never).await?;
            let outcome = cluster.expect::<Vec<Outcome>>("fork the sandbox", &reply)?.pop();
            let Some(Outcome { sandbox: Some(copy), .. }) = outcome else {
                let said = outcome.and_then(|outcome| outcome.error).unwrap_or_default()["message"].to_string();
                let message = format!("the copy did not start: {}; try again", excerpt(&cluster.http.scrub(&said)));
                return Err(Error::new(ErrorKind::Unavailable, message));
            };
            // Attaching checks that the copy is secured, and gives it its idle limit.
            match Self::attach(&cluster, &copy.id).await {
                Ok(attached) => Ok(attached.info.id),
                Err(error) => {
                    cluster.withdraw(&copy.id).await;
                    Err(error)
                }
            }
        })
        .await
    }

    pub(crate) async fn detail(&self, id: &SandboxId) -> Result<Detail> {
        if id.backend() != NAME {
            return Err(Error::new(ErrorKind::Mismatch, format!("{id} belongs to another backend; choose that one")));
        }
        self.cluster.detail(id.name()).await?.ok_or_else(|| gone(id.name()))
    }

    async fn attach(cluster: &Arc<Cluster>, id: &str) -> Result<Attached> {
        let detail = cluster.detail(id).await?.ok_or_else(|| gone(id))?;
        let early = || Error::new(ErrorKind::Busy, format!("the sandbox e2b:{id} is still being made; try again"));
        create::attach(cluster, &detail).await?.ok_or_else(early)
    }
}

#[async_trait]
impl Swappable for E2bBackend {
    fn name(&self) -> &str {
        NAME
    }

    fn location(&self) -> String {
        self.cluster.location()
    }

    fn capabilities(&self) -> Capabilities {
        CAPABILITIES
    }

    async fn create(&self, spec: &SandboxSpec) -> Result<Attached> {
        let plan = Plan::new(&self.cluster, spec, false).await?;
        let Some(key) = &spec.details().key else { return plan.carry_out().await };
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let _turn = self.turns[hasher.finish() as usize % self.turns.len()].lock().await;
        plan.carry_out().await
    }

    async fn connect(&self, id: &SandboxId) -> Result<Attached> {
        Self::attach(&self.cluster, id.name()).await
    }

    async fn list(&self, _filter: &Filter) -> Result<Vec<SandboxInfo>> {
        let found = self.cluster.find(OURS.0, OURS.1).await?;
        Ok(found.iter().filter_map(|detail| Record::of(detail)?.info(&detail.id, detail.is_paused()).ok()).collect())
    }

    async fn destroy(&self, id: &SandboxId) -> Result<()> {
        self.cluster.kill(id.name()).await
    }

    /// The cluster expires running sandboxes by itself. This is for paused ones, which it keeps for good.
    async fn sweep(&self) -> Result<Vec<SandboxId>> {
        let (mut removed, mut failure) = (Vec::new(), None);
        let (listed, now) = (Swappable::list(self, &Filter::new()).await?, std::time::SystemTime::now());
        for info in listed.iter().filter(|info| info.expires.is_some_and(|end| end <= now)) {
            match self.destroy(&info.id).await {
                Ok(()) => removed.push(info.id.clone()),
                Err(error) => failure = Some(error),
            }
        }
        self.cluster.store.prune_tokens(listed.iter().map(|info| info.id.name()), Duration::from_hours(24)).await;
        failure.map_or(Ok(removed), Err)
    }

    async fn diagnose(&self) -> Vec<Check> {
        self.quick_check().await
    }

    async fn diagnose_fully(&self) -> Vec<Check> {
        self.full_check().await
    }

    fn images(&self) -> Option<&dyn Images> {
        Some(self)
    }

    fn snapshots(&self) -> Option<&dyn Snapshots> {
        Some(self)
    }
}
