//! One live sandbox.

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

use async_trait::async_trait;
use futures::StreamExt;
use sandbox_core::{
    Capabilities, Capability, Cpus, Error, ErrorKind, Limits, Result, Size,
    backend::{Attached, Env, Instance, Pausing, Ports, RawEvent, RawProcess, SpawnRequest},
    wrapper::Wrapper,
};
use serde::{Deserialize, Serialize};
use serde_json::Map;

use crate::{
    api::Detail,
    backend::CAPABILITIES,
    envd::Envd,
    lease::{Activity, Lease},
    record::Record,
};

const PREPARE: &str = include_str!("scripts/prepare.sh");
const INSPECT: &str = include_str!("scripts/inspect.sh");
/// Linux takes 128 KiB in one variable.
const MAX_VARIABLE: usize = 96 << 10;

/// A background task that ends with its handle.
#[derive(Debug)]
pub(crate) struct Task(tokio::task::AbortHandle);

impl Task {
    pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The spec's variables are kept inside the sandbox. The create request's `envVars` would outlive it in a snapshot,
/// and Cube refuses `PATH` and newlines there.
#[derive(Serialize, Deserialize)]
struct Settings {
    format: u32,
    env: BTreeMap<String, String>,
}

/// What is learnt from inside a sandbox that is ready.
pub(crate) struct Interior {
    capabilities: Capabilities,
    pub env: Env,
}

impl Interior {
    /// Makes a new sandbox ready. Doing it twice does no harm.
    pub(crate) async fn prepare(envd: &Envd, user: &str, env: &Env) -> Result<Self> {
        let env = env.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let settings = serde_json::to_string(&Settings { format: 1, env }).unwrap_or_default();
        let (mut variables, mut joined, mut rest) = (Map::new(), String::new(), settings.as_str());
        while !rest.is_empty() {
            let (name, piece) = (format!("piece{}", variables.len()), &rest[..rest.floor_char_boundary(MAX_VARIABLE)]);
            joined += &format!("${name}");
            variables.insert(name, piece.into());
            rest = &rest[piece.len()..];
        }
        variables.insert("account".into(), user.into());
        let script = format!("settings={joined}\n{PREPARE}\n{INSPECT}");
        Self::parse(&envd.script("prepare the sandbox", &script, variables).await?)?.ok_or_else(damaged)
    }

    /// `None` while its maker has not prepared it.
    pub(crate) async fn inspect(envd: &Envd) -> Result<Option<Self>> {
        Self::parse(&envd.script("inspect the sandbox", INSPECT, Map::new()).await?)
    }

    fn parse(output: &[u8]) -> Result<Option<Self>> {
        let output = String::from_utf8_lossy(output);
        let (powers, settings) = output.split_once('\n').ok_or_else(damaged)?;
        if settings.is_empty() {
            return Ok(None);
        }
        let Ok(Settings { format: 1, env }) = serde_json::from_str(settings) else { return Err(damaged()) };
        let missing =
            [Capability::Ports, Capability::Desktop].into_iter().filter(|power| !powers.contains(power.as_str()));
        Ok(Some(Self {
            capabilities: missing.fold(CAPABILITIES, Capabilities::without),
            env: env.into_iter().collect(),
        }))
    }
}

fn damaged() -> Error {
    let message =
        "the sandbox's /var/lib/sandbox-runner/settings is damaged or from a later release; make another sandbox";
    Error::new(ErrorKind::Corrupt, message)
}

/// A microVM's limits are its size.
pub(crate) fn limits(detail: &Detail) -> Limits {
    let mut limits = Limits::default();
    limits.cpus = detail.cpu_count.filter(|count| *count > 0).map(Cpus::cores);
    limits.memory = detail.memory_mib.filter(|mib| *mib > 0).map(Size::mib);
    limits
}

#[derive(Debug)]
pub(crate) struct Vm {
    pub envd: Envd,
    pub wrapper: Wrapper,
    pub lease: Arc<Lease>,
    keeper: Task,
}

impl Vm {
    /// Takes up the lease. The owner of an owned sandbox renews it even while nothing runs.
    pub(crate) async fn attach(
        envd: Envd,
        detail: &Detail,
        record: Record,
        interior: Interior,
        owner: bool,
    ) -> Result<Attached> {
        let info = record.info(&envd.id, false)?;
        let started = detail.times()[0].unwrap_or_else(SystemTime::now);
        let lease = Lease::new(envd.cluster.clone(), &envd.id, record, owner, started);
        lease.renew().await?;
        // The whole microVM is the sandbox, so the kernel's own counter is the sandbox's.
        let wrapper = Wrapper::new(Arc::new(envd.clone()), WRAPPER_SCOPE, interior.env).oom_counters(&["/proc/vmstat"]);
        let keeper = Task::spawn(lease.clone().keep());
        let mut attached = Attached::new(info, interior.capabilities, Self { envd, wrapper, lease, keeper });
        attached.limits = limits(detail);
        Ok(attached)
    }
}

/// No two sandboxes share a kernel, and a fork inherits its parent's processes, so all use one name.
pub(crate) const WRAPPER_SCOPE: &str = "e2b";

/// Holds `activity` until the process has ended.
fn while_running(process: RawProcess, activity: Activity) -> RawProcess {
    let mut activity = Some(activity);
    let events = process.events.inspect(move |event| {
        activity.take_if(|_| matches!(event, Ok(RawEvent::Exit(_)) | Err(_)));
    });
    RawProcess::new(events, process.control)
}

#[async_trait]
impl Instance for Vm {
    async fn spawn(&self, request: SpawnRequest) -> Result<RawProcess> {
        let activity = self.lease.begin().await?;
        if let Some(timeout) = request.timeout {
            self.lease.admit(timeout).await?;
        }
        Ok(while_running(self.wrapper.spawn(request).await?, activity))
    }

    async fn keep_alive(&self) -> Result<()> {
        self.lease.renew().await
    }

    async fn stop_all(&self) -> Result<()> {
        self.wrapper.stop_all().await
    }

    async fn reattach(&self, key: &str) -> Result<RawProcess> {
        let activity = self.lease.begin().await?;
        Ok(while_running(self.wrapper.reattach(key).await?, activity))
    }

    async fn close(&self) {
        self.keeper.0.abort();
    }

    fn ports(&self) -> Option<&dyn Ports> {
        Some(self)
    }

    fn pausing(&self) -> Option<&dyn Pausing> {
        Some(self)
    }
}

#[async_trait]
impl Pausing for Vm {
    async fn pause(&self) -> Result<()> {
        self.envd.cluster.pause(&self.envd.id, true).await
    }

    async fn resume(&self) -> Result<()> {
        let (cluster, id) = (&self.envd.cluster, &self.envd.id);
        cluster.connect(id, self.lease.length()).await?;
        if let Some([Some(started), _]) = cluster.detail(id).await?.as_ref().map(Detail::times) {
            self.lease.restarted(started);
        }
        self.lease.renew().await
    }
}
