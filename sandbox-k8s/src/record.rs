//! What a Job remembers of its sandbox, so that any replica can list it or connect to it.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;
use sandbox_core::util::{random_hex, sha256_hex};
use sandbox_core::{Limits, Network, PinnedImage, SandboxId, SandboxInfo, SandboxState};
use serde::{Deserialize, Serialize};

pub(crate) const RECORD: &str = "sandbox-runner/record";
/// Set on a Job once its guest has answered.
pub(crate) const STARTED: &str = "sandbox-runner/started";
/// `sandbox` or `probe`.
pub(crate) const ROLE: &str = "sandbox-runner/role";
/// What the network policies select by.
pub(crate) const NETWORK: &str = "sandbox-runner/network";
pub(crate) const FORMAT: u32 = 1;

/// The values of the [`NETWORK`] label. `PROBE` Pods reach only each other.
pub(crate) const CLOSED: &str = "closed";
pub(crate) const OPEN: &str = "open";
pub(crate) const PROBE: &str = "probe";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) format: u32,
    pub(crate) network: Network,
    pub(crate) limits: Limits,
    pub(crate) detached: bool,
    pub(crate) created_ms: u64,
    /// For an owned sandbox, how long its owner may be silent.
    pub(crate) idle_limit_ms: u64,
    pub(crate) max_lifetime_ms: u64,
    pub(crate) image: PinnedImage,
    pub(crate) profile: Option<String>,
    pub(crate) labels: BTreeMap<String, String>,
}

impl Record {
    /// `None` for a Job that is not ours, or that a later release made.
    pub(crate) fn read(job: &Job) -> Option<Self> {
        serde_json::from_str(job.annotations().get(RECORD)?).ok().filter(|record: &Self| record.format == FORMAT)
    }

    pub(crate) fn idle_limit(&self) -> Duration {
        Duration::from_millis(self.idle_limit_ms)
    }

    pub(crate) fn max_lifetime(&self) -> Duration {
        Duration::from_millis(self.max_lifetime_ms)
    }

    pub(crate) fn info(&self, job: &Job) -> Option<SandboxInfo> {
        let mut info = SandboxInfo::new(SandboxId::new(crate::NAME, &job.name_any()).ok()?);
        info.state = state(job);
        (info.detached, info.labels) = (self.detached, self.labels.clone());
        (info.image, info.profile) = (Some(self.image.clone()), self.profile.clone());
        info.created = UNIX_EPOCH.checked_add(Duration::from_millis(self.created_ms));
        info.expires = info.created.and_then(|created| created.checked_add(self.max_lifetime()));
        Some(info)
    }
}

pub(crate) fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

pub(crate) fn state(job: &Job) -> SandboxState {
    let ended = job.status.as_ref().is_some_and(|status| {
        let mut conditions = status.conditions.iter().flatten().filter(|condition| condition.status == "True");
        status.failed.unwrap_or(0) + status.succeeded.unwrap_or(0) > 0
            || conditions.any(|condition| matches!(&*condition.type_, "Complete" | "Failed" | "FailureTarget"))
    });
    if ended || job.metadata.deletion_timestamp.is_some() {
        SandboxState::Stopped
    } else if job.annotations().contains_key(STARTED) {
        SandboxState::Running
    } else {
        SandboxState::Starting
    }
}

/// A key gives the same name every time, so the API server lets only one creation through.
pub(crate) fn job_name(key: Option<&str>) -> String {
    format!("sandbox-{}", key.map_or_else(|| random_hex(8), |key| sha256_hex(key)[..32].to_owned()))
}

/// The name of a Kubernetes label that stands for one of the spec's, whose text Kubernetes might refuse.
pub(crate) fn searchable(name: &str, value: &str) -> String {
    format!("label.sandbox-runner/{}", &sha256_hex(format!("{name}={value}"))[..32])
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::object;

    /// Detached sandboxes outlive an upgrade, so every later release must read this text.
    const FIRST_FORMAT: &str = r#"{"format":1,"network":{"allow":["a.example"]},"detached":true,"created_ms":1700000000000,
        "limits":{"memory":"2g","cpus":2,"scratch":"512m","tmp":"128m","shm":"64m"},
        "idle_limit_ms":1800000,"max_lifetime_ms":86400000,"profile":"node","labels":{"team":"a b"},"image":
        "registry.example/node@sha256:0000000000000000000000000000000000000000000000000000000000000000"}"#;

    fn job(record: &str, status: Value) -> Job {
        object(json!({ "metadata": { "name": "sandbox-1", "annotations": { RECORD: record } }, "status": status }))
    }

    pub(crate) fn example() -> Record {
        Record::read(&job(FIRST_FORMAT, json!({}))).unwrap()
    }

    #[test]
    fn the_first_format_is_read_and_no_other_is_guessed_at() {
        let info = example().info(&job("", json!({}))).unwrap();
        assert_eq!((info.id.to_string(), info.state), ("k8s:sandbox-1".into(), SandboxState::Starting));
        assert_eq!(info.expires, Some(UNIX_EPOCH + Duration::from_secs(1_700_086_400)));
        assert_eq!(Record::read(&job(&FIRST_FORMAT.replace(r#""format":1"#, r#""format":2"#), json!({}))), None);
    }

    #[test]
    fn a_job_that_has_ended_in_any_way_is_stopped() {
        let late = json!({ "conditions": [{ "type": "FailureTarget", "status": "True" }] });
        for status in [json!({ "failed": 1 }), json!({ "succeeded": 1 }), late] {
            assert_eq!(state(&job("", status)), SandboxState::Stopped);
        }
    }
}
