//! The backend, as a runner sees it.

use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;
use kube::api::ListParams;
use sandbox_core::backend::{Attached, Swappable};
use sandbox_core::{
    Capabilities, Capability, Check, CheckStatus, Error, ErrorKind, Filter, Network, Result, SandboxId, SandboxInfo,
    SandboxSpec,
};

use crate::cluster::{Cluster, call};
use crate::config::K8sConfig;
use crate::delivery::Delivery;
use crate::instance::{PodInstance, Witness};
use crate::launch::{Caller, Live, Shared};
use crate::record::{ROLE, Record, searchable};
use crate::trouble::gone;
use crate::{NAME, claims, lifecycle, policy};

/// A Pod has no pids limit of its own and no `noexec` mount, and cannot see this machine's folders.
const OFFERED: Capabilities = Capabilities::of(&[
    Capability::Images,
    Capability::MemoryLimit,
    Capability::CpuLimit,
    Capability::TmpfsLimits,
    Capability::ClosedNetwork,
    Capability::OpenNetwork,
    Capability::AllowList,
    Capability::NetworkUpdate,
    Capability::DeniedHosts,
    Capability::Ports,
    Capability::NamedWorkspace,
    Capability::ReadOnlyWorkspace,
    Capability::ProjectCache,
    Capability::Detach,
    Capability::Terminal,
    Capability::TreeKill,
    Capability::SignalReport,
    Capability::OomReport,
    Capability::UsageReport,
    Capability::PrivateProcesses,
    Capability::ReadOnlyRoot,
    Capability::ProtectedMetadata,
    Capability::Guest,
]);

const NEED_A_POLICY: [Capability; 4] =
    [Capability::ClosedNetwork, Capability::AllowList, Capability::NetworkUpdate, Capability::DeniedHosts];

/// Runs each sandbox as a Job in one namespace of a Kubernetes cluster. Cheap to clone.
#[derive(Clone, Debug)]
pub struct K8sBackend(Arc<Shared>);

impl K8sBackend {
    /// Connects with the default settings, to the kubeconfig's current context or to the cluster that this runs in.
    pub async fn connect() -> Result<Self> {
        Self::new(K8sConfig::new()).await
    }

    /// Checks the settings and that the API server answers. It makes nothing in the cluster.
    pub async fn new(config: K8sConfig) -> Result<Self> {
        config.check()?;
        let delivery = match Delivery::choose(&config) {
            Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
            other => other,
        };
        let cluster = Cluster::connect(&config).await?;
        cluster.version().await?;
        let (guest_verified, policy_enforced) = Default::default();
        Ok(Self(Arc::new(Shared { config, cluster, delivery, guest_verified, policy_enforced })))
    }

    /// Whether the cluster enforces network policies, as tried between three small Pods of the spec's image.
    ///
    /// The first spec whose network is not open asks this by itself, so call it only to learn sooner. The answer is
    /// kept, and after a no, [`capabilities`](Swappable::capabilities) lacks the closed network and the allow-list.
    pub async fn enforces_network_policy(&self, spec: &SandboxSpec) -> Result<bool> {
        let image = self.0.image_of(spec)?;
        policy::check_present(&self.0.cluster).await?;
        self.0.policy_enforced.get_or_try_init(|| Box::pin(policy::probe(&self.0, image))).await.copied()
    }

    async fn hand_over(&self, live: Live) -> Result<Attached> {
        let (report, mut capabilities) = (live.client.report(), self.capabilities());
        if !report.failed_checks.is_empty() {
            capabilities = capabilities.without(Capability::TreeKill);
        }
        if !report.oom_counter || !live.survives_running_out_of_memory().await {
            capabilities = capabilities.without(Capability::OomReport);
        }
        if live.record.network == Network::Open {
            capabilities = capabilities.without(Capability::NetworkUpdate);
        }
        let mut info = live.record.info(&live.job).ok_or_else(gone)?;
        info.state = sandbox_core::SandboxState::Running;
        let witness = Witness { cluster: self.0.cluster.clone(), pod: live.pod.name_any() };
        let mut attached = Attached::new(info, capabilities, PodInstance { client: live.client, witness });
        attached.limits = live.record.limits;
        Ok(attached)
    }

    async fn network_check(&self) -> Result<(CheckStatus, String)> {
        policy::check_present(&self.0.cluster).await?;
        let enforced = match (self.0.policy_enforced.get(), &self.0.config.image) {
            (Some(&known), _) => known,
            (None, Some(_)) => self.enforces_network_policy(&SandboxSpec::new()).await?,
            (None, None) => {
                let detail = "in place; the first closed sandbox tests that it is enforced, or set `image` to test now";
                return Ok((CheckStatus::Passed, detail.into()));
            }
        };
        if enforced { Ok((CheckStatus::Passed, "in place and enforced".into())) } else { Err(policy::not_enforced()) }
    }
}

#[async_trait]
impl Swappable for K8sBackend {
    fn name(&self) -> &str {
        NAME
    }

    fn location(&self) -> String {
        format!("{NAME}:{}/{}", self.0.cluster.server, self.0.cluster.namespace)
    }

    fn capabilities(&self) -> Capabilities {
        match self.0.policy_enforced.get() {
            Some(false) => NEED_A_POLICY.into_iter().fold(OFFERED, Capabilities::without),
            _ => OFFERED,
        }
    }

    async fn create(&self, spec: &SandboxSpec) -> Result<Attached> {
        if spec.details().network != Network::Open && !self.enforces_network_policy(spec).await? {
            return Err(policy::not_enforced());
        }
        self.hand_over(Box::pin(self.0.launch(spec, false)).await?).await
    }

    async fn connect(&self, id: &SandboxId) -> Result<Attached> {
        let job = self.0.find(id.name()).await?.ok_or_else(gone)?;
        self.hand_over(self.0.attach(job, Caller::Visitor(None)).await?).await
    }

    async fn list(&self, filter: &Filter) -> Result<Vec<SandboxInfo>> {
        let wanted = filter.labels().iter().map(|(name, value)| searchable(name, value));
        let selector = wanted.chain([format!("{ROLE}=sandbox")]).collect::<Vec<_>>().join(",");
        let (api, mut page) = (self.0.cluster.api::<Job>(), ListParams::default().labels(&selector).limit(250));
        let mut found = Vec::new();
        loop {
            let jobs = call("list the Jobs", api.list(&page)).await?;
            found.extend(jobs.iter().filter_map(|job| Record::read(job)?.info(job)));
            page.continue_token = jobs.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(found);
            }
        }
    }

    async fn destroy(&self, id: &SandboxId) -> Result<()> {
        match self.0.find(id.name()).await? {
            Some(job) => lifecycle::destroy(&self.0.cluster, &job).await,
            None => Ok(()),
        }
    }

    async fn remove_workspace(&self, name: &str) -> Result<()> {
        claims::remove(&self.0.cluster, &claims::workspace_name(name)).await
    }

    async fn remove_cache(&self, project: &str) -> Result<()> {
        claims::remove(&self.0.cluster, &claims::cache_name(project)).await
    }

    async fn diagnose(&self) -> Vec<Check> {
        let Shared { cluster, delivery, .. } = &*self.0;
        let passed = |detail| (CheckStatus::Passed, detail);
        let check = |name: &str, otherwise, finding: Result<_>| {
            let (status, detail) = finding.unwrap_or_else(|error: Error| (otherwise, error.to_string()));
            Check::new(name, status, detail)
        };
        let version = cluster.version().await.map(|version| passed(format!("{version} at {}", cluster.server)));
        let guest = delivery.as_ref().map(|delivery| passed(format!("for {} nodes", delivery.architecture)));
        let rights = crate::rights::check(cluster).await.map(|()| passed(format!("enough in {}", cluster.namespace)));
        vec![
            check("cluster", CheckStatus::Failed, version),
            check("permissions", CheckStatus::Failed, rights),
            check("guest", CheckStatus::Failed, guest.map_err(Error::clone)),
            check("network policy", CheckStatus::Limited, self.network_check().await),
        ]
    }
}
