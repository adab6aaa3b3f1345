//! Set-up snapshots, as committed images.

use std::time::Duration;

use async_trait::async_trait;
use bollard::query_parameters::RemoveImageOptions;
use futures::future::try_join_all;
use sandbox_core::backend::{Attached, Snapshots};
use sandbox_core::util::random_hex;
use sandbox_core::{Error, ErrorKind, PinnedImage, Result, SandboxId, SandboxSpec, Size, Snapshot};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::backend::Engine;
use crate::daemon::with_query;
use crate::error::{failed, gone, is_missing};
use crate::inventory::{self, Image};
use crate::names::Role;
use crate::plan;

/// Each snapshot has a tag of its own here, which lists it and keeps it from being pruned.
const REPOSITORY: &str = "sandbox-runner-snapshot";
/// The daemon answers only when it has copied and hashed every changed file.
const COMMIT_DEADLINE: Duration = Duration::from_hours(1);
const FORMAT: u32 = 1;

/// Kept as the image's comment, which containers and derived images do not inherit as they would a label.
#[derive(Debug, Serialize, Deserialize)]
struct Origin {
    format: u32,
    name: String,
    location: String,
    base: Option<PinnedImage>,
    /// The id of the image that the set-up ran in: the base, or an earlier snapshot of it.
    parent: String,
}

fn origin(image: &Image) -> Option<Origin> {
    serde_json::from_str(&image.comment).ok().filter(|origin: &Origin| origin.format == FORMAT)
}

fn describe(image: &Image) -> Option<Snapshot> {
    let origin = origin(image)?;
    let mut snapshot = Snapshot::new(&image.id, origin.name, origin.location);
    snapshot.base = origin.base;
    snapshot.size = Some(Size::bytes(image.size));
    snapshot.layers = image.root_fs["Layers"].as_array().and_then(|layers| layers.len().try_into().ok());
    Some(snapshot)
}

/// The parent's configuration, with which the snapshot runs as its base did.
///
/// The daemon fills what is unset from the container, so an absent entrypoint has to be an empty one.
fn committed_config(parent: &Image) -> Value {
    let mut config = parent.config.as_object().cloned().unwrap_or_default();
    if config.get("Entrypoint").is_none_or(Value::is_null) {
        config.insert("Entrypoint".into(), json!([]));
    }
    config.into()
}

impl Engine {
    async fn snapshot_images(&self) -> Result<Vec<Image>> {
        let path = with_query("/images/json", &[("filters", &json!({"reference": [REPOSITORY]}).to_string())]);
        let listed: Vec<Value> = self.daemon.get(&path).await.map_err(|error| failed("list images", error))?;
        let ids = listed.iter().filter_map(|image| image["Id"].as_str());
        Ok(try_join_all(ids.map(|id| inventory::find_image(&self.daemon, id))).await?.into_iter().flatten().collect())
    }
}

#[async_trait]
impl Snapshots for Engine {
    async fn begin(&self, spec: &SandboxSpec) -> Result<Attached> {
        self.create(spec, true).await
    }

    async fn commit(&self, id: &SandboxId, name: &str, spec: &SandboxSpec) -> Result<Snapshot> {
        let container = self.find(id).await?.filter(|it| matches!(it.role, Role::Setup(_))).ok_or_else(|| gone(id))?;
        let spec = spec.details();
        let started_from = plan::image(spec, &self.config)?;
        let parent = inventory::image(&self.daemon, &started_from).await?;
        let origin = Origin {
            format: FORMAT,
            name: name.to_owned(),
            location: self.daemon.location(),
            base: spec.snapshot.as_ref().map_or(Some(started_from), |earlier| earlier.base.clone()),
            parent: parent.id.clone(),
        };
        let (tag, comment) = (format!("{name}-{}", random_hex(4)), json!(origin).to_string());
        let query = [("container", &*container.id), ("repo", REPOSITORY), ("tag", &tag), ("comment", &comment)];
        let config = committed_config(&parent).to_string().into_bytes();
        let committed = self.daemon.post(&with_query("/commit", &query), config, Some(COMMIT_DEADLINE)).await;
        committed.map_err(|error| failed("save the snapshot", error))?;
        let image = inventory::find_image(&self.daemon, &format!("{REPOSITORY}:{tag}")).await?;
        image.as_ref().and_then(describe).ok_or_else(|| {
            Error::new(ErrorKind::Protocol, "the daemon saved the snapshot without its comment, or removed it at once")
        })
    }

    async fn list(&self) -> Result<Vec<Snapshot>> {
        Ok(self.snapshot_images().await?.iter().filter_map(describe).collect())
    }

    async fn delete(&self, snapshot: &Snapshot) -> Result<()> {
        let all = self.snapshot_images().await?;
        let Some(image) = all.iter().find(|image| image.id == snapshot.id) else { return Ok(()) };
        let in_use = |by: &str| {
            Err(Error::new(ErrorKind::Conflict, format!("the snapshot `{}` is in use by {by} first", snapshot.name)))
        };
        // The daemon would take the tag off in both cases, and leave an image that nothing lists.
        if let Some(child) = all.iter().filter_map(origin).find(|origin| origin.parent == image.id) {
            return in_use(&format!("the snapshot `{}`; delete that", child.name));
        }
        if !inventory::listing(&self.daemon, &json!({"ancestor": [image.id]})).await?.is_empty() {
            return in_use("a sandbox or another container; destroy that");
        }
        // Pruning would also take a base that has no tag.
        let options = RemoveImageOptions { noprune: true, ..Default::default() };
        for tag in image.repo_tags.iter().filter(|tag| tag.contains(&format!("{REPOSITORY}:"))) {
            match self.daemon.api.remove_image(tag, Some(options.clone()), None).await {
                Err(error) if !is_missing(&error) => return Err(failed("delete the snapshot", error)),
                _ => {}
            }
        }
        crate::kit::remove_of_image(&self.daemon, &image.id).await
    }
}
