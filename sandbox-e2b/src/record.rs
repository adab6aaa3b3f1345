//! What we keep in a sandbox's metadata, by which any process can list it, attach to it and expire it.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use sandbox_core::{PinnedImage, SandboxId, SandboxInfo, SandboxSpec, SandboxState, util::sha256_hex};
use serde::{Deserialize, Serialize};

use crate::{NAME, api::Detail};

/// Marks a sandbox as ours. Its value is the format of the rest.
pub(crate) const OURS: (&str, &str) = ("sandbox-runner", "1");
/// Random for each create request, to find the sandbox if the reply is lost.
pub(crate) const ATTEMPT: &str = "sandbox-runner.attempt";
pub(crate) const KEY: &str = "sandbox-runner.key";
const RECORD: &str = "sandbox-runner.record";
/// Labels get a prefix because some keys are orders to the cluster: on Cube, `host-mount` mounts a node's folder.
const LABEL: &str = "sandbox-runner.label.";

/// Everyone with the API key can read this, so the spec's variables are not here.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub detached: bool,
    pub user: String,
    pub snapshot: Option<String>,
    image: Option<PinnedImage>,
    profile: Option<String>,
    created_ms: u64,
    /// The maker's, so that processes with different settings do not cut each other's renewals short.
    lease_ms: u32,
    idle_ms: u64,
    lifetime_ms: u64,
    #[serde(skip)]
    labels: BTreeMap<String, String>,
    #[serde(skip)]
    pub key: Option<String>,
}

impl Record {
    pub(crate) fn new(spec: &SandboxSpec, user: &str, lease: Duration) -> Self {
        let spec = spec.details();
        Self {
            detached: spec.detached,
            user: user.to_owned(),
            snapshot: spec.snapshot.as_ref().map(|snapshot| snapshot.id.clone()),
            image: spec.snapshot.as_ref().map_or(&spec.image, |snapshot| &snapshot.base).clone(),
            profile: spec.profile.clone(),
            created_ms: UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            lease_ms: lease.as_millis() as u32,
            idle_ms: spec.idle_limit.as_millis() as u64,
            lifetime_ms: spec.max_lifetime.as_millis() as u64,
            labels: spec.labels.clone(),
            key: spec.key.as_ref().map(|key| sha256_hex(key)[..40].to_owned()),
        }
    }

    /// `None` for a sandbox that this library did not make.
    pub(crate) fn of(detail: &Detail) -> Option<Self> {
        let metadata = detail.metadata.as_ref().filter(|all| all.get(OURS.0).is_some_and(|format| format == OURS.1))?;
        let label = |(name, value): (&String, &String)| Some((name.strip_prefix(LABEL)?.to_owned(), value.clone()));
        let record: Self = serde_json::from_str(metadata.get(RECORD)?).ok()?;
        let (labels, key) = (metadata.iter().filter_map(label).collect(), metadata.get(KEY).cloned());
        // Sums of these must fit a `SystemTime` on every platform.
        (record.created_ms.max(record.idle_ms).max(record.lifetime_ms) < 1 << 45).then_some(Self {
            labels,
            key,
            ..record
        })
    }

    pub(crate) fn metadata(&self, attempt: &str) -> BTreeMap<String, String> {
        let record = serde_json::to_string(self).unwrap_or_default();
        let fixed =
            [OURS, (ATTEMPT, attempt), (RECORD, &record)].into_iter().chain(self.key.as_deref().map(|key| (KEY, key)));
        let labels = self.labels.iter().map(|(name, value)| (format!("{LABEL}{name}"), value.clone()));
        fixed.map(|(name, value)| (name.to_owned(), value.to_owned())).chain(labels).collect()
    }

    pub(crate) fn created(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.created_ms)
    }

    pub(crate) fn expires(&self) -> SystemTime {
        self.created() + Duration::from_millis(self.lifetime_ms)
    }

    /// What is left of its maximum lifetime.
    pub(crate) fn time_left(&self) -> Duration {
        self.expires().duration_since(SystemTime::now()).unwrap_or_default()
    }

    pub(crate) fn lease(&self) -> Duration {
        Duration::from_millis(self.lease_ms.into())
    }

    pub(crate) fn idle_limit(&self) -> Duration {
        Duration::from_millis(self.idle_ms)
    }

    pub(crate) fn info(&self, id: &str, paused: bool) -> sandbox_core::Result<SandboxInfo> {
        let mut info = SandboxInfo::new(SandboxId::new(NAME, id)?);
        info.state = match paused {
            true if self.time_left().is_zero() => SandboxState::Stopped,
            true => SandboxState::Paused,
            false => SandboxState::Running,
        };
        (info.detached, info.labels) = (self.detached, self.labels.clone());
        (info.image, info.profile) = (self.image.clone(), self.profile.clone());
        (info.created, info.expires) = (Some(self.created()), Some(self.expires()));
        Ok(info)
    }
}
