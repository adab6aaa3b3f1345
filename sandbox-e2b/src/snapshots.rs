//! Set-up snapshots, kept by the provider.

use std::sync::Arc;

use async_trait::async_trait;
use reqwest::Method;
use sandbox_core::{
    Error, ErrorKind, Result, SandboxId, SandboxSpec, Size, Snapshot,
    backend::{Attached, Env, Snapshots},
    util::{finish_even_if_dropped, random_hex},
    wrapper::Wrapper,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{
    Dialect, E2bBackend,
    api::{Cluster, is_missing},
    create::{self, Plan},
    http::{NoReply, Repeat},
    instance::WRAPPER_SCOPE,
    record::{OURS, Record},
};

/// The provider's name for a snapshot of ours is this, a form of its own name, and random digits.
const PREFIX: &str = "sr-snapshot-";
/// Later sandboxes start with a fresh workspace and cache, and are prepared anew.
const TIDY: &str = "rm -rf /workspace /cache /var/lib/sandbox-runner && sync";

#[derive(Deserialize)]
struct Listed {
    #[serde(rename = "snapshotID")]
    id: String,
    names: Option<Vec<String>>,
}

impl Listed {
    /// The name after the prefix, without E2B's team and tag. `None` if it is not ours.
    fn own_name(&self) -> Option<&str> {
        let mut names = self.names.iter().flatten().chain([&self.id]);
        names.find_map(|name| name.rsplit('/').next()?.strip_prefix(PREFIX)?.split(':').next())
    }
}

impl Cluster {
    async fn snapshots(&self) -> Result<Vec<Listed>> {
        self.pages("list snapshots", self.route(&["snapshots"])).await
    }

    /// The name is unique, so it finds a snapshot whose reply was lost.
    async fn take_snapshot(&self, id: &str, name: &str) -> Result<String> {
        let slug = name.to_ascii_lowercase().replace(['_', '.'], "-");
        let unique = format!("{}-{}", &slug[..slug.floor_char_boundary(40)], random_hex(4));
        let (url, body) = (self.route(&["sandboxes", id, "snapshots"]), json!({"name": format!("{PREFIX}{unique}")}));
        let doubt = match self.call(Method::POST, url, Some(&body), Repeat::Never).await {
            Ok(reply) => match self.expect::<Listed>("take the snapshot", &reply) {
                Ok(taken) => return Ok(taken.id),
                Err(error) => error,
            },
            Err(NoReply { error, .. }) => error,
        };
        let listed = self.snapshots().await.unwrap_or_default();
        listed
            .into_iter()
            .find(|snapshot| snapshot.own_name() == Some(&unique))
            .map(|snapshot| snapshot.id)
            .ok_or(doubt)
    }

    /// Only E2B tells it.
    async fn disk_size(&self, id: &str) -> Option<Size> {
        let reply = self.call(Method::GET, self.route(&["templates", id]), None, Repeat::Safe).await.ok()?;
        reply.parse::<Value>()?.pointer("/builds/0/diskSizeMB")?.as_u64().map(Size::mib)
    }
}

#[async_trait]
impl Snapshots for E2bBackend {
    async fn begin(&self, spec: &SandboxSpec) -> Result<Attached> {
        Plan::new(&self.cluster, spec, true).await?.carry_out().await
    }

    async fn commit(&self, id: &SandboxId, name: &str, _spec: &SandboxSpec) -> Result<Snapshot> {
        let cluster = self.cluster.clone();
        let (envd, record) = create::reach(&cluster, &self.detail(id).await?).await?;
        // A snapshot holds memory too. What the script left running has its variables, and would run on as root.
        Wrapper::new(Arc::new(envd.clone()), WRAPPER_SCOPE, Env::default()).stop_all().await?;
        envd.script("tidy up before the snapshot", TIDY, Map::new()).await?;
        let mut snapshot = Snapshot::new("", name, cluster.location());
        snapshot.base = record.info(id.name(), false)?.image;
        finish_even_if_dropped(async move {
            if cluster.dialect == Dialect::E2b {
                // Booting afresh from the disk also drops the variables from freed pages and from envd's memory.
                cluster.pause(&envd.id, false).await?;
                cluster.connect(&envd.id, cluster.config.lease).await?;
            }
            snapshot.id = cluster.take_snapshot(&envd.id, &snapshot.name).await?;
            snapshot.size = cluster.disk_size(&snapshot.id).await;
            if let Err(error) = cluster.store.keep_snapshot(&snapshot).await {
                tracing::warn!("the snapshot will be listed without its base: {error}");
            }
            Ok(snapshot)
        })
        .await
    }

    async fn list(&self) -> Result<Vec<Snapshot>> {
        let mut snapshots = Vec::new();
        for listed in self.cluster.snapshots().await? {
            let bare = listed.own_name().and_then(|name| name.rsplit_once('-'));
            let bare = bare.map(|(name, _)| Snapshot::new(&listed.id, name, self.cluster.location()));
            snapshots.extend(self.cluster.store.snapshot(&listed.id).await.ok().flatten().or(bare));
        }
        Ok(snapshots)
    }

    async fn delete(&self, snapshot: &Snapshot) -> Result<()> {
        let cluster = &self.cluster;
        let in_use = || {
            let message =
                format!("the snapshot `{}` is in use; destroy the sandboxes that started from it", snapshot.name);
            Error::new(ErrorKind::Conflict, message)
        };
        // The route deletes templates too, so the id must be a snapshot's.
        if cluster.snapshots().await?.iter().any(|listed| listed.id == snapshot.id) {
            let sandboxes = cluster.find(OURS.0, OURS.1).await?;
            if sandboxes.iter().filter_map(Record::of).any(|record| record.snapshot.as_ref() == Some(&snapshot.id)) {
                return Err(in_use());
            }
            let reply =
                cluster.call(Method::DELETE, cluster.route(&["templates", &snapshot.id]), None, Repeat::Safe).await?;
            match reply.status {
                400 | 409 => return Err(in_use()),
                _ if is_missing(&reply) => {}
                _ => cluster.expect_done("delete the snapshot", &reply)?,
            }
        }
        cluster.store.forget_snapshot(&snapshot.id).await;
        Ok(())
    }
}
