//! The quick and the full check name the stage that fails, and its likely cause.

use std::time::Duration;

use sandbox_core::{Check, CheckStatus, ErrorKind, Swappable};
use sandbox_e2b::{Dialect, E2bBackend, E2bConfig};
use sandbox_e2b_testserver::Fault;

use crate::{CREATE, Cluster, fails};

in_both_dialects![a_sound_cluster_passes, the_quick_check_finds_a_wrong_setting, the_full_check_finds_the_rest];

fn passed(checks: &[Check]) -> Vec<&str> {
    checks.iter().filter(|check| check.status == CheckStatus::Passed).map(|check| &*check.name).collect()
}

#[track_caller]
fn stops_at(checks: Vec<Check>, stage: &str, cause: &str) {
    let last = checks.last().unwrap();
    assert!(last.status == CheckStatus::Failed && last.name == stage && last.detail.contains(cause), "{checks:#?}");
}

async fn backend(config: E2bConfig) -> E2bBackend {
    E2bBackend::new(config).await.unwrap()
}

async fn a_sound_cluster_passes(cluster: Cluster) {
    let backend = cluster.backend().await;
    assert_eq!(backend.dialect() == Dialect::Cube, cluster.is_cube());
    assert_eq!(passed(&backend.diagnose().await), ["control plane", "credentials", "template"]);
    assert!(cluster.requests(CREATE).is_empty());
    assert_eq!(passed(&backend.diagnose_fully().await)[3..], ["create", "data plane", "command and files", "delete"]);
    assert!(cluster.sandboxes().is_empty());
}

async fn the_quick_check_finds_a_wrong_setting(cluster: Cluster) {
    stops_at(backend(cluster.config().api_key("wrong")).await.diagnose().await, "credentials", "API key");
    let other = if cluster.is_cube() { Dialect::E2b } else { Dialect::Cube };
    stops_at(backend(cluster.config().dialect(other)).await.diagnose().await, "control plane", "`dialect`");

    let sound = cluster.backend().await;
    cluster.inject("*", usize::MAX, Fault::reply(200, "text/html", "<!doctype html><title>Dashboard</title>"));
    stops_at(sound.diagnose().await, "control plane", "not a dashboard");
    fails(E2bBackend::new(cluster.config()).await, ErrorKind::Protocol, "not a dashboard");
}

async fn the_full_check_finds_the_rest(cluster: Cluster) {
    let stage = if cluster.is_cube() { "template" } else { "create" };
    stops_at(backend(cluster.config().template("absent")).await.diagnose_fully().await, stage, "`absent`");
    // A sixth of the lease is how long a new sandbox's proxy may take.
    let config = || cluster.config().lease(Duration::from_secs(4));
    let (bare, sound) = (backend(config().template("no-envd")).await, backend(config()).await);
    stops_at(bare.diagnose_fully().await, "data plane", "may lack envd");
    cluster.inject("POST /process.Process/*", usize::MAX, Fault::reply(404, "text/plain", "no route"));
    stops_at(sound.diagnose_fully().await, "data plane", "gateway does not route");
    assert!(cluster.sandboxes().is_empty());
}
