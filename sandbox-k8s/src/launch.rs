//! Makes a sandbox's Job and attaches to its guest, or leaves nothing behind.

use std::sync::OnceLock;
use std::time::Duration;

use futures::TryStreamExt;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams, PostParams};
use sandbox_core::backend::Instance;
use sandbox_core::{Cpus, Error, ErrorKind, Network, PinnedImage, Result, SandboxSpec, SandboxState, Workspace};
use sandbox_guest::{Client, ClientConfig};
use serde_json::json;
use tokio::sync::OnceCell;

use crate::cluster::{Cluster, call, object, unless};
use crate::config::{K8sConfig, LEAST_OWNER_TIMEOUT};
use crate::delivery::Delivery;
use crate::instance::Witness;
use crate::job::{CACHE, Plan, final_deadline};
use crate::record::{self, FORMAT, Record, STARTED};
use crate::trouble::{self, gone};
use crate::{NAME, claims, lifecycle, stream};

/// What the clones of a backend share.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) config: K8sConfig,
    pub(crate) cluster: Cluster,
    /// Without a guest, sandboxes can still be listed, connected to and destroyed.
    pub(crate) delivery: Result<Delivery>,
    pub(crate) guest_verified: OnceLock<()>,
    pub(crate) policy_enforced: OnceCell<bool>,
}

/// A Pod whose guest has answered.
///
/// Kubernetes' objects take kilobytes, and a debug build keeps many copies of each in a future and on the stack.
/// So they, and the futures that hold them, are boxed on the way here.
#[derive(Debug)]
pub(crate) struct Live {
    pub(crate) job: Box<Job>,
    pub(crate) record: Record,
    pub(crate) pod: Box<Pod>,
    pub(crate) client: Client,
}

/// Who attaches to a sandbox.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Caller<'a> {
    Maker,
    /// One who connects by its id, or who brings its key and a spec with this network.
    Visitor(Option<&'a Network>),
}

impl Caller<'_> {
    /// The network that this caller's proxy is to enforce, if the caller may attach at all.
    fn network(self, record: &Record) -> Result<Network> {
        let Self::Visitor(asked) = self else { return Ok(record.network.clone()) };
        if !record.detached {
            let message = "the sandbox belongs to the process that made it; only a detached one can be connected to";
            return Err(Error::new(ErrorKind::Forbidden, message));
        }
        match (&record.network, asked) {
            (Network::Open, Some(asked)) if *asked != Network::Open => Err(Error::new(
                ErrorKind::Mismatch,
                "the sandbox with this key has an open network and the spec does not; destroy it, or use another key",
            )),
            (Network::Allow(_), Some(asked @ Network::Allow(_))) => Ok(asked.clone()),
            (Network::Allow(_), Some(Network::None)) => Ok(Network::Allow(Vec::new())),
            (made_with, _) => Ok(made_with.clone()),
        }
    }
}

impl Live {
    /// Under cgroup v2 a kubelet by default has the kernel kill a whole container when one process runs out of memory.
    pub(crate) async fn survives_running_out_of_memory(&self) -> bool {
        let Ok(mut file) = self.client.read("/sys/fs/cgroup/memory.oom.group").await else { return true };
        !matches!(file.try_next().await, Ok(Some(text)) if text.starts_with(b"1"))
    }
}

impl Shared {
    pub(crate) fn image_of<'a>(&'a self, spec: &'a SandboxSpec) -> Result<&'a PinnedImage> {
        let image = spec.details().image.as_ref().or(self.config.image.as_ref()).ok_or_else(|| {
            Error::invalid("a sandbox on Kubernetes needs an image; give the spec one, or set the backend's `image`")
        })?;
        if image.repository().is_none() {
            let message = format!(
                "{image} is the id of a local image, which a cluster cannot find; \
                 push it with `sandbox profile push`, and use its registry digest"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(image)
    }

    fn record_of(&self, spec: &SandboxSpec) -> Result<Record> {
        let details = spec.details();
        let mut limits = details.limits.with_defaults(self.config.max_cpus.unwrap_or(Cpus::cores(4096)))?;
        limits.pids = None;
        let idle_limit = match details.detached {
            true => details.idle_limit,
            false => details.idle_limit.max(LEAST_OWNER_TIMEOUT).min(self.config.owner_timeout),
        };
        Ok(Record {
            format: FORMAT,
            network: details.network.clone(),
            limits,
            detached: details.detached,
            created_ms: record::now_ms(),
            idle_limit_ms: idle_limit.as_millis() as u64,
            max_lifetime_ms: details.max_lifetime.as_millis() as u64,
            image: self.image_of(spec)?.clone(),
            profile: details.profile.clone(),
            labels: details.labels.clone(),
        })
    }

    pub(crate) async fn launch(&self, spec: &SandboxSpec, probe: bool) -> Result<Live> {
        let (details, record) = (spec.details(), self.record_of(spec)?);
        let delivery = self.delivery.as_ref().map_err(Error::clone)?;
        let named = match &details.workspace {
            Workspace::Named(name) => Some(claims::workspace_name(name)),
            _ => None,
        };
        let ((), workspace, cache) = tokio::try_join!(
            Box::pin(delivery.ensure(&self.cluster, self.guest_verified.get().is_none())),
            Box::pin(claims::ensure(&self.cluster, &self.config, named)),
            Box::pin(claims::ensure(&self.cluster, &self.config, details.project.as_deref().map(claims::cache_name))),
        )?;
        let _ = self.guest_verified.set(());

        let name = record::job_name(details.key.as_deref());
        let (env, read_only) = (details.environment(CACHE), details.read_only);
        let plan = Plan { name, probe, record, env, read_only, workspace, cache };
        let manifest: Box<Job> = object(plan.job(&self.config, &delivery.parts, delivery.architecture));
        // A Job that holds the key may turn out to have just ended, and then its name can be taken over.
        for _ in 0..4 {
            if let Some(job) = Box::pin(self.submit(&manifest)).await? {
                let live = Box::pin(self.attach(job.clone(), Caller::Maker)).await;
                if live.is_err()
                    && let Err(error) = lifecycle::delete(&self.cluster, &job).await
                {
                    tracing::warn!(job = plan.name, %error, "a Job that did not start is left to its deadline");
                }
                return live;
            }
            let Some(job) = self.find(&plan.name).await? else { continue };
            match Box::pin(self.attach(job.clone(), Caller::Visitor(Some(&details.network)))).await {
                Err(error) if error.kind() == ErrorKind::SandboxGone => lifecycle::destroy(&self.cluster, &job).await?,
                other => return other,
            }
        }
        Err(Error::new(ErrorKind::Conflict, "sandboxes with this key keep coming and going; try again"))
    }

    /// `None` if the name is taken.
    async fn submit(&self, manifest: &Job) -> Result<Option<Box<Job>>> {
        let made = call("create the Job", self.cluster.api::<Job>().create(&PostParams::default(), manifest)).await;
        match unless(ErrorKind::Conflict, made) {
            // The request may have been carried out although its answer never came.
            Err(error) if error.kind() == ErrorKind::Unavailable => match self.find(&manifest.name_any()).await {
                Ok(Some(job)) if Record::read(&job) == Record::read(manifest) => Ok(Some(job)),
                _ => Err(error),
            },
            other => Ok(other?.map(Box::new)),
        }
    }

    /// The Job of this name, if it is a sandbox of ours.
    pub(crate) async fn find(&self, name: &str) -> Result<Option<Box<Job>>> {
        let job = unless(ErrorKind::NotFound, call("read the Job", self.cluster.api::<Job>().get(name)).await)?;
        Ok(job.filter(|job| job.labels().contains_key(record::ROLE)).map(Box::new))
    }

    /// Waits for the Job's Pod and connects to its guest.
    pub(crate) async fn attach(&self, job: Box<Job>, caller: Caller<'_>) -> Result<Live> {
        let record = Record::read(&job).ok_or_else(|| {
            Error::new(ErrorKind::Corrupt, "the sandbox was made by a later release; upgrade this program")
        })?;
        let state = record::state(&job);
        let network = if state == SandboxState::Stopped { Err(gone()) } else { caller.network(&record) }?;
        let pod = match state {
            SandboxState::Starting => Box::pin(lifecycle::started(&self.cluster, &self.config, &job)).await?,
            _ => lifecycle::pod_of(&self.cluster, &job).await?.filter(|pod| trouble::is_ready(pod)).ok_or_else(gone)?,
        };
        let connect = self.connect(&pod, &network, (!record.detached).then(|| record.idle_limit() / 5));
        let client = match state {
            SandboxState::Starting => tokio::try_join!(connect, self.mark_started(&job, &record))?.0,
            _ => connect.await?,
        };
        let failures = &client.report().failed_checks;
        if !failures.is_empty() && !self.config.allow_failed_self_test {
            let message = format!(
                "under this runtime commands could disturb the guest ({}); \
                 choose another `runtime_class`, or accept that with `allow_failed_self_test`",
                trouble::printable(&failures.join("; "))
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(Live { job, record, pod, client })
    }

    async fn mark_started(&self, job: &Job, record: &Record) -> Result<()> {
        let change = Patch::Merge(json!({
            "metadata": { "uid": job.uid(), "annotations": { STARTED: "" } },
            "spec": { "activeDeadlineSeconds": final_deadline(record, &self.config) },
        }));
        let (api, name, how) = (self.cluster.api::<Job>(), job.name_any(), PatchParams::default());
        let patched = call("lengthen the Job's deadline", api.patch(&name, &how, &change)).await;
        unless(ErrorKind::NotFound, patched)?.map(drop).ok_or_else(gone)
    }

    async fn connect(&self, pod: &Pod, network: &Network, heartbeat: Option<Duration>) -> Result<Client> {
        let witness = Witness { cluster: self.cluster.clone(), pod: pod.name_any() };
        let again = witness.clone();
        let mut settings = ClientConfig::new(NAME).network(network).redial(move || {
            let Witness { cluster, pod } = again.clone();
            async move { stream::dial(&cluster, &pod).await }
        });
        if let Some(every) = heartbeat {
            settings = settings.hold(every);
        }
        let connecting = async { Client::connect(stream::dial(&self.cluster, &witness.pod).await?, settings).await };
        match connecting.await {
            Ok(client) => Ok(client),
            Err(error) => Err(witness.explain(error).await),
        }
    }
}
