//! Our volumes: their names and labels, which the daemon stores and so must not change, and their removal.

use std::collections::HashMap;

use bollard::models::{Mount, MountType, MountVolumeOptions};
use bollard::query_parameters::RemoveVolumeOptions;
use sandbox_core::util::sha256_hex;
use sandbox_core::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::claim::Claim;
use crate::daemon::{Daemon, or_empty, with_query};
use crate::error::{failed, status};
use crate::names::PREFIX;

const PURPOSE_LABEL: &str = "sandbox-runner.volume";
const CLAIM_LABEL: &str = "sandbox-runner.claim";

/// Why a volume exists, which decides when it may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Goes with its sandbox.
    Throwaway,
    /// A named workspace or a project's cache. Only its user removes it.
    Kept,
    /// Part of an image's [kit](crate::kit).
    Kit,
    /// Says that a kit is complete.
    KitMarker,
}

impl Purpose {
    fn as_str(self) -> &'static str {
        match self {
            Self::Throwaway => "throwaway",
            Self::Kept => "kept",
            Self::Kit => "kit",
            Self::KitMarker => "kit-marker",
        }
    }

    pub(crate) fn labels(self) -> HashMap<String, String> {
        HashMap::from([(PURPOSE_LABEL.into(), self.as_str().into()), (CLAIM_LABEL.into(), Claim::now().to_string())])
    }

    /// Mounts a volume, which the daemon makes if need be and, while it is empty, fills from the image.
    pub(crate) fn mount(self, name: Option<String>, target: &str) -> Mount {
        Mount {
            typ: Some(MountType::VOLUME),
            source: name,
            target: Some(target.to_owned()),
            volume_options: Some(MountVolumeOptions { labels: Some(self.labels()), ..Default::default() }),
            ..Default::default()
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Volume {
    pub(crate) name: String,
    #[serde(deserialize_with = "or_empty")]
    pub(crate) labels: HashMap<String, String>,
}

impl Volume {
    pub(crate) fn is(&self, purpose: Purpose) -> bool {
        self.label(PURPOSE_LABEL) == Some(purpose.as_str())
    }

    pub(crate) fn claim(&self) -> Option<Claim> {
        self.label(CLAIM_LABEL)?.parse().ok()
    }

    pub(crate) fn label(&self, name: &str) -> Option<&str> {
        self.labels.get(name).map(String::as_str)
    }
}

pub(crate) fn workspace_name(name: &str) -> String {
    format!("{PREFIX}workspace-{name}")
}

/// A project has a cache for each user that its commands run as, since one could not write to another's.
pub(crate) fn cache_name(project: &str, uid: u32) -> String {
    format!("{}{uid}", cache_prefix(project))
}

fn cache_prefix(project: &str) -> String {
    format!("{PREFIX}cache-{}-", &sha256_hex(project)[..32])
}

/// Makes a volume. One that exists stays as it is.
pub(crate) async fn create(daemon: &Daemon, name: &str, labels: HashMap<String, String>) -> Result<()> {
    let body = json!({"Name": name, "Labels": labels}).to_string().into_bytes();
    daemon.post("/volumes/create", body, None).await.map(drop).map_err(|error| failed("create a volume", error))
}

pub(crate) async fn find(daemon: &Daemon, name: &str) -> Result<Option<Volume>> {
    daemon.find(&format!("/volumes/{name}")).await.map_err(|error| failed("inspect a volume", error))
}

pub(crate) async fn all(daemon: &Daemon) -> Result<Vec<Volume>> {
    listing(daemon, &json!({"label": [PURPOSE_LABEL]})).await
}

/// The volumes, ours or not, that no container has.
pub(crate) async fn unused(daemon: &Daemon) -> Result<Vec<Volume>> {
    listing(daemon, &json!({"dangling": ["true"]})).await
}

async fn listing(daemon: &Daemon, filters: &Value) -> Result<Vec<Volume>> {
    #[derive(Deserialize)]
    struct Listing {
        #[serde(rename = "Volumes", default, deserialize_with = "or_empty")]
        volumes: Vec<Volume>,
    }
    let path = with_query("/volumes", &[("filters", &filters.to_string())]);
    Ok(daemon.get::<Listing>(&path).await.map_err(|error| failed("list volumes", error))?.volumes)
}

/// Removes a volume unless a container has it, and says whether it is gone.
pub(crate) async fn remove_unless_used(daemon: &Daemon, name: &str) -> Result<bool> {
    match daemon.api.remove_volume(name, None::<RemoveVolumeOptions>).await {
        Err(error) if status(&error) == Some(409) => Ok(false),
        Err(error) if status(&error) != Some(404) => Err(failed("remove a volume", error)),
        _ => Ok(true),
    }
}

pub(crate) async fn remove_workspace(daemon: &Daemon, name: &str) -> Result<()> {
    remove_kept(daemon, &format!("the workspace `{name}`"), |volume| volume == workspace_name(name)).await
}

pub(crate) async fn remove_cache(daemon: &Daemon, project: &str) -> Result<()> {
    let prefix = cache_prefix(project);
    remove_kept(daemon, "the project's cache", |volume| volume.starts_with(&prefix)).await
}

async fn remove_kept(daemon: &Daemon, what: &str, chosen: impl Fn(&str) -> bool) -> Result<()> {
    // They are known by name alone, as Podman drops the labels of a volume that a mount makes.
    for volume in listing(daemon, &json!({})).await? {
        if chosen(&volume.name) && !remove_unless_used(daemon, &volume.name).await? {
            return Err(Error::new(ErrorKind::Conflict, format!("{what} is in use; destroy its sandboxes first")));
        }
    }
    Ok(())
}
