//! The cluster's refusals: each a typed error with the cluster's reason, and nothing left behind.

use std::time::Duration;

use sandbox_core::testing::Fixture;
use sandbox_core::{CheckStatus, Command, ErrorKind, Runner, SandboxSpec, Size, Workspace};
use sandbox_guest::Binary;
use serde_json::json;

use crate::support::{UNENFORCED, cluster, eventually, long_command, runner, stdout};

async fn refused(runner: &Runner, spec: SandboxSpec, kind: ErrorKind, reason: &str) {
    let error = runner.create(spec).await.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(reason) && !error.may_have_started(), "{error:?}");
}

pub(crate) async fn missing_and_local_images_are_refused(_: Fixture) {
    let cluster = cluster().await;
    let namespace = cluster.namespace().await;
    let (runner, digest) = (runner(cluster.config(&namespace)).await, format!("sha256:{}", "0".repeat(64)));
    let spec = |image: &str| cluster.spec().image(image.parse().unwrap());
    refused(&runner, spec(&format!("localhost/absent@{digest}")), ErrorKind::ImageMissing, "is not present").await;
    refused(&runner, spec(&digest), ErrorKind::Unsupported, "push it").await;
    refused(&runner, SandboxSpec::new(), ErrorKind::InvalidInput, "needs an image").await;
    refused(&runner, cluster.spec().pids(64), ErrorKind::Unsupported, "pids_limit").await;
    cluster.until_empty(&namespace).await;
}

pub(crate) async fn unschedulable_has_the_schedulers_reason(_: Fixture) {
    let cluster = cluster().await;
    let namespace = cluster.namespace().await;
    let config = cluster.config(&namespace).scheduling_timeout(Duration::ZERO).memory_request_percent(100);
    let huge = cluster.spec().memory(Size::gib(60_000));
    refused(&runner(config.clone()).await, huge, ErrorKind::Unschedulable, "Insufficient memory").await;
    let elsewhere = runner(config.node_selector([("pool", "absent")])).await;
    refused(&elsewhere, cluster.spec(), ErrorKind::Unschedulable, "affinity/selector").await;
    cluster.until_empty(&namespace).await;
}

pub(crate) async fn claim_without_a_volume_is_explained(_: Fixture) {
    let cluster = cluster().await;
    let namespace = cluster.namespace().await;
    let spec = cluster.spec().workspace(Workspace::Named("files".into()));
    // A slow cluster can use up a short limit before its scheduler has spoken.
    for seconds in [3, 15, 75] {
        let config = cluster.config(&namespace).storage_class("absent").start_timeout(Duration::from_secs(seconds));
        let error = runner(config).await.create(spec.clone()).await.unwrap_err();
        if error.kind() == ErrorKind::Unschedulable {
            assert!(error.to_string().contains("storage_class"), "{error}");
            return cluster.until_empty(&namespace).await;
        }
    }
    panic!("the scheduler's reason never came");
}

pub(crate) async fn quota_and_admission_refusals_are_typed(_: Fixture) {
    let cluster = cluster().await;
    let namespace = cluster.namespace().await;
    let config = cluster.config(&namespace);
    refused(
        &runner(config.clone().runtime_class("absent")).await,
        cluster.spec(),
        ErrorKind::Forbidden,
        "RuntimeClass",
    )
    .await;
    cluster.kubectl(&namespace, "create quota small --hard=limits.memory=100Mi").await;
    let counted =
        || async { !cluster.kubectl(&namespace, "get quota small --output=jsonpath={.status.used}").await.is_empty() };
    eventually("the quota is in force", counted).await;
    refused(&runner(config).await, cluster.spec(), ErrorKind::QuotaExceeded, "exceeded quota: small").await;
    cluster.until_empty(&namespace).await;
}

pub(crate) async fn missing_rights_are_named(_: Fixture) {
    let cluster = cluster().await;
    let namespace = cluster.namespace().await;
    let runner = runner(cluster.config(&namespace)).await;
    // Without the right to exec, the failure comes last of all, when the Pod runs.
    let change = json!([{ "op": "replace", "path": "/rules/2/resources", "value": ["pods/none"] }]);
    cluster.kubectl(&namespace, &format!("patch role sandbox-runner --type=json --patch={change}")).await;
    cluster.until_allowed(&namespace, "get pods --subresource=exec", false).await;
    refused(&runner, cluster.spec(), ErrorKind::Forbidden, "pods/exec").await;
    let rights = &runner.backend().diagnose().await[1];
    assert!(rights.status == CheckStatus::Failed && rights.detail.contains("get pods/exec"), "{rights:?}");
    cluster.until_empty(&namespace).await;

    cluster.kubectl(&namespace, "delete rolebinding sandbox-runner").await;
    cluster.until_allowed(&namespace, "create jobs", false).await;
    refused(&runner, cluster.spec(), ErrorKind::Forbidden, "cannot get resource").await;
}

pub(crate) async fn eviction_in_mid_command_is_typed(fixture: Fixture) {
    let (cluster, sandbox) = (cluster().await, fixture.sandbox().await);
    let (process, pod) = (long_command(&sandbox).await, cluster.pod_of(UNENFORCED, &sandbox).await);
    let name = pod["metadata"]["name"].as_str().unwrap();
    // It keeps the Pod's record until it has been read, however slow this machine is.
    let finalizers = |names: &[&str]| {
        format!("patch pod {name} --type=merge --patch={}", json!({ "metadata": { "finalizers": names } }))
    };
    cluster.kubectl(UNENFORCED, &finalizers(&["example.com/test"])).await;
    let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": name } });
    let request = format!("create --raw=/api/v1/namespaces/{UNENFORCED}/pods/{name}/eviction --filename=-");
    cluster.kubectl_with(UNENFORCED, &request, eviction.to_string()).await;

    let error = process.wait().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Evicted && error.may_have_started(), "{error:?}");
    assert!(error.to_string().contains("Eviction API"), "{error}");
    assert_eq!(sandbox.exec(Command::new(["true"])).await.unwrap_err().kind(), ErrorKind::SandboxGone);
    cluster.kubectl(UNENFORCED, &finalizers(&[])).await;
}

fn guest() -> Binary {
    Binary::embedded(std::env::consts::ARCH).expect("a guest for this machine")
}

pub(crate) async fn tampered_guest_is_refused(_: Fixture) {
    let cluster = cluster().await;
    let namespace = cluster.namespace().await;
    let name = format!("sandbox-guest-{}-0", &guest().digest()[..32]);
    cluster.kubectl(&namespace, &format!("create configmap {name} --from-literal=guest=other")).await;
    refused(&runner(cluster.config(&namespace)).await, cluster.spec(), ErrorKind::Corrupt, &name).await;
}

pub(crate) async fn guest_of_several_config_maps_runs(_: Fixture) {
    let (cluster, file) = (cluster().await, tempfile::NamedTempFile::new().unwrap());
    let padded = [guest().bytes(), &vec![0; 1 << 20]].concat();
    std::fs::write(&file, &padded).unwrap();
    let sandbox = runner(cluster.config(UNENFORCED).guest(file.path())).await.create(cluster.spec()).await.unwrap();
    assert_eq!(stdout(&sandbox, "wc -c </.sandbox/guest; ! touch /.sandbox/guest").await, padded.len().to_string());
    sandbox.destroy().await.unwrap();
}
