//! The PersistentVolumeClaims behind named workspaces and project caches.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::{DeleteParams, ListParams, PostParams};
use sandbox_core::util::sha256_hex;
use sandbox_core::{Error, ErrorKind, Result, SandboxState};
use serde_json::json;

use crate::cluster::{Cluster, call, object, unless};
use crate::config::{AccessMode, K8sConfig, is_dns_label};
use crate::record::{ROLE, state};

/// A claim that exists.
#[derive(Clone, Debug)]
pub(crate) struct Claim {
    pub(crate) name: String,
    /// Whether all its users must be on one node.
    pub(crate) single_node: bool,
}

/// Readable where Kubernetes allows, so that an operator can make and fill the claim beforehand.
pub(crate) fn workspace_name(name: &str) -> String {
    // The dot keeps a hash apart from a workspace that is named like one.
    if is_dns_label(name) { format!("workspace-{name}") } else { format!("workspace.{}", &sha256_hex(name)[..32]) }
}

pub(crate) fn cache_name(project: &str) -> String {
    format!("cache-{}", &sha256_hex(project)[..32])
}

/// The label of every Job and Pod that mounts a claim.
pub(crate) fn user_label(claim: &str) -> String {
    format!("claim.sandbox-runner/{}", &sha256_hex(claim)[..32])
}

/// Takes the claim as it is, or makes it.
pub(crate) async fn ensure(cluster: &Cluster, config: &K8sConfig, name: Option<String>) -> Result<Option<Claim>> {
    let Some(name) = name else { return Ok(None) };
    let api = cluster.api::<PersistentVolumeClaim>();
    let read = || call("read the volume claim", api.get(&name));
    let claim = match unless(ErrorKind::NotFound, read().await)? {
        Some(claim) => claim,
        None => {
            let new = manifest(config, &name);
            let made = call("create the volume claim", api.create(&PostParams::default(), &new)).await;
            match unless(ErrorKind::Conflict, made)? {
                Some(claim) => claim,
                None => read().await?,
            }
        }
    };
    if claim.metadata.deletion_timestamp.is_some() {
        let message = format!("the volume claim {name} is being deleted; try again once it has gone");
        return Err(Error::new(ErrorKind::Conflict, message));
    }
    let modes = claim.spec.and_then(|spec| spec.access_modes).unwrap_or_default();
    Ok(Some(Claim { name, single_node: needs_one_node(&modes) }))
}

/// A claim that can be written is attached for writing, so `ReadOnlyMany` beside `ReadWriteOnce` does not spread it.
fn needs_one_node(modes: &[String]) -> bool {
    !modes.iter().any(|mode| mode == "ReadWriteMany") && modes.iter().any(|mode| mode.starts_with("ReadWriteOnce"))
}

fn manifest(config: &K8sConfig, name: &str) -> PersistentVolumeClaim {
    let mode = match config.access_mode {
        AccessMode::ReadWriteOnce => "ReadWriteOnce",
        AccessMode::ReadWriteMany => "ReadWriteMany",
    };
    object(json!({
        "metadata": { "name": name, "labels": { ROLE: "storage" } },
        "spec": {
            "accessModes": [mode],
            "storageClassName": config.storage_class,
            "resources": { "requests": { "storage": config.volume_size.as_bytes().to_string() } },
        },
    }))
}

/// Returns once the claim has gone, so that its name can be used again.
pub(crate) async fn remove(cluster: &Cluster, name: &str) -> Result<()> {
    // The cluster would accept the deletion, and carry it out when the last Pod lets go.
    let (jobs, users) = (cluster.api::<Job>(), ListParams::default().labels(&user_label(name)));
    if call("list the Jobs", jobs.list(&users)).await?.iter().any(|job| state(job) != SandboxState::Stopped) {
        return Err(Error::new(
            ErrorKind::Conflict,
            format!("a sandbox uses the volume claim {name}; destroy it first"),
        ));
    }
    let api = cluster.api::<PersistentVolumeClaim>();
    let deleted = call("delete the volume claim", api.delete(name, &DeleteParams::default())).await;
    let Some(uid) = unless(ErrorKind::NotFound, deleted)?.and_then(|answer| answer.left()?.metadata.uid) else {
        return Ok(());
    };
    let itself = ListParams::default().fields(&format!("metadata.name={name}"));
    let gone = cluster.watch(itself, |claims: &[PersistentVolumeClaim]| {
        claims.iter().all(|claim| claim.metadata.uid.as_ref() != Some(&uid)).then_some(())
    });
    tokio::time::timeout(crate::lifecycle::REMOVAL_LIMIT, gone).await.unwrap_or_else(|_| {
        let message = format!("the volume claim {name} is still held by a Pod; it goes when that Pod does");
        Err(Error::new(ErrorKind::DeadlineExceeded, message))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_that_one_node_writes_keeps_its_users_together() {
        let together = |modes: &str| needs_one_node(&modes.split(' ').map(String::from).collect::<Vec<_>>());
        assert!(together("ReadWriteOnce") && together("ReadWriteOnce ReadOnlyMany"));
        assert!(!together("ReadWriteOnce ReadWriteMany") && !together("ReadOnlyMany"));
    }

    #[test]
    fn names_that_differ_get_claims_that_differ() {
        assert_eq!(workspace_name("site-1"), "workspace-site-1");
        let odd = workspace_name("Site_1");
        assert!(odd.split('.').all(is_dns_label), "{odd}");
        assert_ne!(odd, workspace_name("site_1"));
        assert_ne!(odd, workspace_name(odd.trim_start_matches("workspace.")));
    }
}
