//! What is stored about a session: in the store, and again in its sandbox's labels in case the store forgets.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::backend::SpecDetails;
use crate::util::sha256_hex;
use crate::{Error, ErrorKind, Filter, Limits, Result, SandboxId, SandboxInfo, SandboxSpec, Workspace};

const FORMAT: u32 = 1;
const SESSION_LABEL: &str = "session";
const BINDING_LABEL: &str = "session.binding";

/// A session's key as it is stored and labelled. Keys often name users, so only their hash leaves the process.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Name(String);

impl Name {
    pub(super) fn of(namespace: &str, key: &str) -> Result<Self> {
        if !(1..=1024).contains(&key.len()) {
            return Err(Error::invalid("a session's key must be 1 to 1,024 bytes; use the conversation's id"));
        }
        Ok(Self(format!("session-{}", &sha256_hex(json!([namespace, key]).to_string())[..40])))
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn filter(&self) -> Filter {
        Filter::new().label(SESSION_LABEL, &self.0)
    }
}

/// How one of a session's sandboxes was made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Making {
    format: u32,
    /// Counts the session's sandboxes, so that each has a key of its own that all replicas agree on.
    pub(super) generation: u64,
    pub(super) fingerprint: String,
    /// A hash of the workspace's name or path, if it outlives the sandbox.
    pub(super) workspace: Option<String>,
    pub(super) detached: bool,
    idle_seconds: u64,
}

impl Making {
    pub(super) fn new(generation: u64, spec: &SandboxSpec) -> Self {
        let details = spec.details();
        Self {
            format: FORMAT,
            generation,
            fingerprint: fingerprint(spec),
            workspace: lasting(&details.workspace).map(|place| sha256_hex(place.to_string())[..16].to_owned()),
            detached: details.detached,
            idle_seconds: details.idle_limit.as_secs(),
        }
    }

    pub(super) fn from_labels(info: &SandboxInfo) -> Option<Self> {
        serde_json::from_str::<Self>(info.labels.get(BINDING_LABEL)?).ok().filter(|making| making.format == FORMAT)
    }

    pub(super) fn shares_workspace_with(&self, other: &Self) -> bool {
        self.workspace.is_some() && self.workspace == other.workspace
    }

    pub(super) fn idle_limit(&self) -> Duration {
        Duration::from_secs(self.idle_seconds)
    }

    /// Labels the spec, and keys it so that replicas which both think that they must make it get the same sandbox.
    pub(super) fn mark(&self, name: &Name, spec: SandboxSpec) -> SandboxSpec {
        let spec = spec.label(SESSION_LABEL, name.as_str()).label(BINDING_LABEL, json!(self).to_string());
        if self.detached {
            spec.key(format!("{}-{}-{}", name.as_str(), self.generation, self.fingerprint))
        } else {
            spec
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Binding {
    pub(super) sandbox: SandboxId,
    pub(super) location: String,
    #[serde(flatten)]
    pub(super) making: Making,
}

impl Binding {
    pub(super) fn text(&self) -> String {
        json!(self).to_string()
    }
}

/// A binding with the exact text that a compare-and-swap needs.
#[derive(Debug)]
pub(super) struct Stored {
    pub(super) binding: Binding,
    pub(super) text: String,
}

impl Stored {
    pub(super) fn parse(text: String) -> Result<Self> {
        match serde_json::from_str::<Binding>(&text) {
            Ok(binding) if binding.making.format == FORMAT => Ok(Self { binding, text }),
            _ => Err(Error::new(
                ErrorKind::Corrupt,
                "the session's binding is damaged or was written by a later release; \
                 upgrade this replica, or drop the binding with `Sessions::forget`",
            )),
        }
    }
}

fn lasting(workspace: &Workspace) -> Option<Value> {
    match workspace {
        Workspace::Fresh => None,
        Workspace::Named(name) => Some(json!(["named", name])),
        Workspace::Folder(path) => Some(json!(["folder", path.to_string_lossy()])),
    }
}

/// Hashes what a running sandbox cannot take on. Unset parts are left out, so that a release which adds a part to
/// the spec does not rebuild every session.
fn fingerprint(spec: &SandboxSpec) -> String {
    let SpecDetails {
        image,
        snapshot,
        profile,
        limits: Limits { memory, cpus, pids, scratch, tmp, shm },
        network,
        workspace,
        read_only,
        allow_commits,
        project,
        cache_env,
        env,
        docker_socket,
        required,
        labels: _,
        detached: _,
        key: _,
        idle_limit: _,
        max_lifetime: _,
    } = spec.details();
    let mut parts = vec![
        ("image", json!(image)),
        ("snapshot", json!(snapshot.as_ref().map(|snapshot| &snapshot.id))),
        ("profile", json!(profile)),
        ("memory", json!(memory)),
        ("cpus", json!(cpus)),
        ("pids", json!(pids)),
        ("scratch", json!(scratch)),
        ("tmp", json!(tmp)),
        ("shm", json!(shm)),
        ("network", json!(network)),
        ("workspace", json!(lasting(workspace))),
        ("read_only", json!(read_only)),
        ("allow_commits", json!(allow_commits)),
        ("project", json!(project)),
        ("cache_env", json!(cache_env.iter().collect::<Vec<_>>())),
        ("env", json!(env.iter().collect::<Vec<_>>())),
        ("docker_socket", json!(docker_socket)),
        ("required", required.iter().map(|capability| capability.as_str()).collect()),
    ];
    parts.retain(|(_, value)| ![Value::Null, json!(false), json!([])].contains(value));
    sha256_hex(json!(parts).to_string())[..32].to_owned()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::{Capability, Cpus, Network, Size, Snapshot};

    #[test]
    fn every_change_that_matters_is_noticed() {
        let new = SandboxSpec::new;
        let specs = [
            new(),
            new().image(format!("sha256:{}", "a".repeat(64)).parse().unwrap()),
            new().image(format!("sha256:{}", "b".repeat(64)).parse().unwrap()),
            new().snapshot(Snapshot::new("one", "skills", "here")),
            new().snapshot(Snapshot::new("two", "skills", "here")),
            new().profile("node"),
            new().memory(Size::gib(1)),
            new().cpus(Cpus::cores(1)),
            new().pids(64),
            new().scratch(Size::gib(1)),
            new().tmp(Size::gib(1)),
            new().shm(Size::gib(1)),
            new().network(Network::Open),
            new().network(Network::allow(["a.example.com"]).unwrap()),
            new().network(Network::allow(["a.example.com:8080"]).unwrap()),
            new().workspace(Workspace::Named("a".into())),
            new().workspace(Workspace::Folder("a".into())),
            new().read_only(true),
            new().allow_commits(true),
            new().project("a"),
            new().cache_env("A", "/cache/a"),
            new().env("A", "/cache/a"),
            new().env("A", "other"),
            new().docker_socket(true),
            new().require(Capability::TreeKill),
        ];
        assert_eq!(specs.iter().map(fingerprint).collect::<BTreeSet<_>>().len(), specs.len());
        assert_eq!(fingerprint(&new().label("a", "b").idle_limit(Duration::from_secs(5))), fingerprint(&new()));
    }

    /// Bindings and labels outlive an upgrade, so none of these texts may change.
    #[test]
    fn the_stored_form_is_stable() {
        assert_eq!(Name::of("default", "chat-7").unwrap().as_str(), "session-bfd4cd2cd35fc38a1be1be056cfb47ac385ecfe8");
        let spec =
            SandboxSpec::new().memory(Size::gib(1)).env("A", "b").network(Network::allow(["example.com"]).unwrap());
        let text = r#"{"sandbox":"docker:a","location":"here","format":1,"generation":2,
            "fingerprint":"a38ab63bee16eab1a0e2f3cdf7df09cc","workspace":null,"detached":false,"idle_seconds":1800}"#;
        assert_eq!(Stored::parse(text.into()).unwrap().binding.making, Making::new(2, &spec));
        let later = text.replace(r#""format":1"#, r#""format":2"#);
        assert_eq!(Stored::parse(later).unwrap_err().kind(), ErrorKind::Corrupt);
    }
}
