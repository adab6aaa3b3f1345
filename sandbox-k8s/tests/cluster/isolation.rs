//! What a Pod and the backend's account cannot do.

use sandbox_core::testing::Fixture;
use sandbox_core::{Capability, CheckStatus, Command, ErrorKind, Network, Readiness};
use serde_json::Value;

use crate::support::{ENFORCED, UNENFORCED, cluster, runner, stdout, succeeds};

pub(crate) async fn unenforced_policy_is_detected_and_refused(_: Fixture) {
    let cluster = cluster().await;
    let namespace = cluster.namespace().await;
    let runner = runner(cluster.config(&namespace)).await;
    let error = runner.create(cluster.spec().network(Network::None)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("does not enforce"), "{error}");

    assert!(!runner.capabilities().contains(Capability::ClosedNetwork));
    let listed = cluster.spec().network(Network::allow(["listed.invalid"]).unwrap());
    assert_eq!(runner.create(listed).await.unwrap_err().kind(), ErrorKind::Unsupported);
    let statuses: Vec<_> = runner.backend().diagnose().await.into_iter().map(|check| check.status).collect();
    assert_eq!(statuses, [CheckStatus::Passed, CheckStatus::Passed, CheckStatus::Passed, CheckStatus::Limited]);
    cluster.until_empty(&namespace).await;
}

pub(crate) async fn missing_policy_is_refused(_: Fixture) {
    let cluster = cluster().await;
    let namespace = cluster.namespace().await;
    cluster.kubectl(&namespace, "delete networkpolicy sandbox-runner-closed").await;
    let runner = runner(cluster.config(&namespace)).await;
    let error = runner.create(cluster.spec().network(Network::None)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("lacks the deny-all"), "{error}");
}

pub(crate) async fn pod_has_no_privileges_token_or_service_variables(fixture: Fixture) {
    let sandbox = fixture.create(fixture.spec().env("TEXT", "$(HOME) $$ $")).await;
    let status = stdout(&sandbox, "id -u; grep -E '^(CapEff|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status").await;
    let none = "0000000000000000";
    assert_eq!(status, format!("10001\nCapEff:\t{none}\nCapBnd:\t{none}\nNoNewPrivs:\t1\nSeccomp:\t2"));
    assert!(!succeeds(&sandbox, "[ -e /var/run/secrets ]").await);
    let env = stdout(&sandbox, "env").await;
    assert!(env.lines().any(|line| line == "TEXT=$(HOME) $$ $") && !env.contains("KUBERNETES_"), "{env}");
    assert!(!succeeds(&sandbox, "chmod u+w /.sandbox/guest || touch /.sandbox/file || echo >>/etc/passwd").await);
}

pub(crate) async fn commands_cannot_reach_the_guest(fixture: Fixture) {
    // This very command arrives through the same program, run as the relay's user.
    let output = fixture.sandbox().await.exec(Command::new(["/.sandbox/guest", "relay"])).await.unwrap();
    assert!(!output.success() && output.stderr.text().contains("--relay-uid"), "{output:?}");
}

pub(crate) async fn account_can_do_no_more_than_it_needs(_: Fixture) {
    let cluster = cluster().await;
    assert!(cluster.may(UNENFORCED, "create jobs").await);
    for action in ["get secrets", "create pods", "delete networkpolicies", "update configmaps", "create jobs -A"] {
        assert!(!cluster.may(UNENFORCED, action).await, "{action}");
    }
}

pub(crate) async fn closed_pod_cannot_reach_another(fixture: Fixture) {
    let open = || fixture.create(fixture.spec().network(Network::Open));
    let (server, control, closed) = tokio::join!(open(), open(), fixture.sandbox());
    stdout(&server, "echo served >index.html; httpd -p 8080").await;
    server.wait_ready(Readiness::Port(8080), std::time::Duration::from_mins(2)).await.unwrap();
    let pod: Value = cluster().await.pod_of(ENFORCED, &server).await;
    let fetch = format!("wget -qO- http://{}:8080/", pod["status"]["podIP"].as_str().unwrap());
    assert_eq!(stdout(&control, &fetch).await, "served");
    assert!(!succeeds(&closed, &fetch).await);
}

pub(crate) async fn another_replica_keeps_the_allow_list(fixture: Fixture) {
    let spec = fixture.spec().detached(true).key(fixture.unique_name());
    let made = fixture.create(spec.clone().network(Network::allow(["listed.invalid"]).unwrap())).await;
    let replica = runner(cluster().await.config(ENFORCED)).await.connect(made.id()).await.unwrap();
    let output = replica.exec(Command::shell("wget -qO- http://unlisted.invalid/")).await.unwrap();
    assert!(output.report.denied_hosts.is_some_and(|hosts| hosts[0].starts_with("unlisted.invalid")));

    // A key never hands an open sandbox to a spec that asked for a closed one.
    made.destroy().await.unwrap();
    fixture.create(spec.clone().network(Network::Open)).await;
    assert_eq!(fixture.runner().create(spec).await.unwrap_err().kind(), ErrorKind::Mismatch);
}
