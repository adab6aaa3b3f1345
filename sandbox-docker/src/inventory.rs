//! Reads what the daemon holds, and picks out what is ours.

use std::collections::HashMap;
use std::time::Duration;

use sandbox_core::{Error, ErrorKind, Filter, PinnedImage, Result, SandboxInfo, SandboxState};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::daemon::{Daemon, or_empty, with_query};
use crate::error::{failed, status};
use crate::names::{self, PREFIX, Role};
use crate::record::{Record, docker_label};

/// A container whose name is one of ours.
#[derive(Clone, Debug)]
pub(crate) struct Container {
    pub(crate) id: String,
    pub(crate) role: Role,
    pub(crate) state: SandboxState,
    pub(crate) record: Option<Record>,
}

impl Container {
    /// Reads an entry of a listing or the answer to an inspection, which name the same things differently.
    fn read(entry: &Value) -> Option<Self> {
        let mut names = entry["Names"].as_array().into_iter().flatten().chain([&entry["Name"]]);
        let labels = [&entry["Labels"], &entry["Config"]["Labels"]].into_iter().find(|labels| labels.is_object());
        let labels = labels.and_then(|labels| HashMap::deserialize(labels).ok()).unwrap_or_default();
        Some(Self {
            id: entry["Id"].as_str()?.to_owned(),
            role: names.find_map(|name| Role::of(name.as_str()?))?,
            state: state(entry["State"].as_str().or(entry["State"]["Status"].as_str()).unwrap_or_default()),
            record: Record::read(&labels),
        })
    }

    /// The record, if this is a sandbox by both name and label.
    pub(crate) fn sandbox(&self) -> Option<&Record> {
        self.record.as_ref().filter(|_| self.role == Role::Sandbox)
    }
}

/// A state that we do not know counts as running, which is the one that nothing is removed for.
fn state(name: &str) -> SandboxState {
    match name {
        "created" | "configured" | "initialized" => SandboxState::Starting,
        "paused" => SandboxState::Paused,
        "exited" | "dead" | "removing" | "stopping" | "stopped" => SandboxState::Stopped,
        _ => SandboxState::Running,
    }
}

/// Looks up a container by its name or id. One that is not ours counts as absent.
pub(crate) async fn container(daemon: &Daemon, reference: &str) -> Result<Option<Container>> {
    let entry = inspect::<Value>(daemon, &format!("/containers/{reference}/json"), "inspect the container").await?;
    Ok(entry.as_ref().and_then(Container::read))
}

/// Podman, and Docker with a layer half removed, fail on what is on its way out. A little later it is simply absent.
async fn inspect<T: DeserializeOwned>(daemon: &Daemon, path: &str, action: &str) -> Result<Option<T>> {
    let mut tries_left = 5;
    loop {
        match daemon.find(path).await {
            Err(error) if status(&error) == Some(500) && tries_left > 0 => tries_left -= 1,
            found => return found.map_err(|error| failed(action, error)),
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// Whether a failure to reach a container is explained by its end, which the daemon notices a moment late.
pub(crate) async fn has_ended(daemon: &Daemon, id: &str) -> bool {
    for pause in [0, 20, 100, 400, 1500, 6000] {
        tokio::time::sleep(Duration::from_millis(pause)).await;
        match container(daemon, id).await {
            Ok(Some(found)) if found.state != SandboxState::Stopped => {}
            found => return found.is_ok(),
        }
    }
    false
}

pub(crate) async fn containers(daemon: &Daemon, filter: &Filter) -> Result<Vec<Container>> {
    let labels = filter.labels().iter().map(|(name, value)| format!("{}={value}", docker_label(name)));
    let mut filters = json!({"name": [PREFIX]});
    if !filter.labels().is_empty() {
        filters["label"] = labels.collect();
    }
    Ok(listing(daemon, &filters).await?.iter().filter_map(Container::read).collect())
}

/// Every container that the Engine API's `filters` choose, ours or not.
pub(crate) async fn listing(daemon: &Daemon, filters: &Value) -> Result<Vec<Value>> {
    let path = with_query("/containers/json", &[("all", "true"), ("filters", &filters.to_string())]);
    daemon.get(&path).await.map_err(|error| failed("list containers", error))
}

pub(crate) async fn sandboxes(daemon: &Daemon, filter: &Filter) -> Result<Vec<SandboxInfo>> {
    let info = |container: &Container| {
        Some(container.sandbox()?.info(names::sandbox_id(&daemon.facts, &container.id).ok()?, container.state))
    };
    Ok(containers(daemon, filter).await?.iter().filter_map(info).collect())
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Image {
    pub(crate) id: String,
    #[serde(deserialize_with = "or_empty")]
    pub(crate) repo_tags: Vec<String>,
    pub(crate) comment: String,
    pub(crate) size: u64,
    pub(crate) config: Value,
    #[serde(rename = "RootFS")]
    pub(crate) root_fs: Value,
}

impl Image {
    /// The paths of its `VOLUME` instructions.
    pub(crate) fn volumes(&self) -> impl Iterator<Item = &str> {
        self.config["Volumes"].as_object().into_iter().flat_map(|volumes| volumes.keys().map(String::as_str))
    }
}

pub(crate) async fn find_image(daemon: &Daemon, reference: &str) -> Result<Option<Image>> {
    inspect(daemon, &format!("/images/{reference}/json"), "inspect the image").await
}

pub(crate) async fn image(daemon: &Daemon, pinned: &PinnedImage) -> Result<Image> {
    find_image(daemon, pinned.as_str()).await?.ok_or_else(|| {
        let message = format!("the daemon has no image {pinned}; build or pull it first, since running never pulls");
        Error::new(ErrorKind::ImageMissing, message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::tests::example;

    #[test]
    fn odd_entries_are_read_or_passed_over() {
        let labels = example().to_labels();
        let entry = |name: &str, state: &str| json!({"Id": "1", "Names": [name], "State": state, "Labels": labels});
        let state_of = |state| Container::read(&entry("/sandbox-runner-box-1", state)).unwrap().state;
        assert_eq!(state_of("configured"), SandboxState::Starting);
        assert_eq!(state_of("stopping"), SandboxState::Stopped);
        assert_eq!(state_of("hibernating"), SandboxState::Running);
        for foreign in [json!(null), json!({"Id": "1", "Names": null}), entry("/postgres", "running")] {
            assert!(Container::read(&foreign).is_none(), "{foreign}");
        }
        let unlabelled = json!({"Id": "1", "Name": "/sandbox-runner-box-1", "Config": {"Labels": null}});
        assert!(Container::read(&unlabelled).unwrap().sandbox().is_none());
    }
}
