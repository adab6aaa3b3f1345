//! Templates and set-up snapshots.

use std::sync::Mutex;

use sandbox_core::{Command, Cpus, ErrorKind, Limits, PinnedImage, Runner, SandboxSpec, Size, Swappable};
use sandbox_e2b::{E2bBackend, StandardTemplate, TemplateState};
use sandbox_e2b_testserver::Fault;
use serde_json::json;

use crate::{CREATE, Cluster, fails, runner, stdout};

in_both_dialects![
    an_image_runs_after_an_explicit_build_at_its_size,
    a_failed_build_gives_the_clusters_reason,
    a_build_that_is_under_way_is_waited_for,
    standard_templates_are_made_when_missing,
    a_set_up_is_saved_without_its_secrets,
    a_snapshot_whose_reply_is_lost_is_not_doubled,
];

fn image(name: &str) -> PinnedImage {
    format!("registry.example.test/{name}@sha256:{}", sandbox_core::util::sha256_hex(name)).parse().unwrap()
}

async fn an_image_runs_after_an_explicit_build_at_its_size(cluster: Cluster) {
    let (backend, runner) = (cluster.backend().await, cluster.runner().await);
    let spec = SandboxSpec::new().image(image("node")).memory(Size::gib(1)).cpus(Cpus::cores(4));
    fails(runner.create(spec.clone()).await, ErrorKind::ImageMissing, "build_template");
    let images = backend.images().unwrap();
    assert!(!images.has(&image("node")).await.unwrap());

    let log = Mutex::new(Vec::new());
    let built = backend.build_template(&spec, |line| log.lock().unwrap().push(line.to_owned())).await.unwrap();
    let log = log.into_inner().unwrap();
    assert!(log.len() == 2 && log[0].ends_with("Pulling the image") && log[1].ends_with("Starting envd"), "{log:?}");
    assert!(built.names[0].ends_with("-4c-1024m") && images.has(&image("node")).await.unwrap());
    assert_eq!(backend.build_template(&spec, |line| panic!("{line}")).await.unwrap().id, built.id);
    let sandbox = runner.create(spec.clone()).await.unwrap();
    assert_eq!((sandbox.limits().memory, &sandbox.info().image), (Some(Size::gib(1)), &Some(image("node"))));

    let larger = spec.clone().memory(Size::gib(4));
    fails(runner.create(larger.clone()).await, ErrorKind::ImageMissing, "at this size");
    images.pull_for(&image("node"), larger.details().limits, &|_| ()).await.unwrap();
    assert_ne!(runner.create(larger).await.unwrap().limits(), Limits::default());

    let creates = cluster.requests(CREATE).len();
    let local = SandboxSpec::new().image(image("node").digest().parse().unwrap());
    fails(runner.create(local).await, ErrorKind::Unsupported, "push it");
    fails(runner.create(spec.cpus(Cpus::millis(500))).await, ErrorKind::Unsupported, "whole CPUs");
    assert_eq!(cluster.requests(CREATE).len(), creates);
}

async fn a_failed_build_gives_the_clusters_reason(cluster: Cluster) {
    let backend = cluster.backend().await;
    let spec = SandboxSpec::new().image(image("missing"));
    for _ in 0..2 {
        fails(backend.build_template(&spec, |_| ()).await, ErrorKind::BuildFailed, "manifest unknown");
    }
    let listed = backend.templates().await.unwrap();
    assert_eq!(listed.iter().filter(|template| template.state == TemplateState::Failed).count(), 1);
    fails(cluster.runner().await.create(spec).await, ErrorKind::ImageMissing, "no template");
}

async fn a_build_that_is_under_way_is_waited_for(cluster: Cluster) {
    let backend = cluster.backend().await;
    let spec = SandboxSpec::new().image(image("node"));
    cluster.inject("GET /templates/*/status", 1, Fault::status(500, "restarting"));
    fails(backend.build_template(&spec, |_| ()).await, ErrorKind::Unavailable, "restarting");
    assert_eq!(backend.build_template(&spec, |_| ()).await.unwrap().state, TemplateState::Ready);
    assert_eq!(cluster.requests("POST */templates").len(), 1);
}

async fn standard_templates_are_made_when_missing(cluster: Cluster) {
    let backend = E2bBackend::new(cluster.config().registry_login("robot", "hunter2")).await.unwrap();
    for _ in 0..2 {
        backend.ensure_standard_template(StandardTemplate::Plain, &image("plain"), |_| ()).await.unwrap();
        backend.ensure_standard_template(StandardTemplate::Desktop, &image("desktop"), |_| ()).await.unwrap();
    }
    let made = &cluster.templates()[3..];
    assert!(made.iter().map(|template| &*template.name).eq(["sandbox-runner", "sandbox-runner-desktop"]));
    assert!(made[1].request.to_string().contains("hunter2"));
    if cluster.is_cube() {
        assert_eq!(made[1].request["exposedPorts"], json!([49983]));
    }
    for target in ["sandbox", "cube", "desktop", "desktop-cube"] {
        assert!(StandardTemplate::DOCKERFILE.contains(&format!(" AS {target}\n")));
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn name_servers_are_part_of_a_cube_templates_identity() {
    let cluster = Cluster::cube();
    let spec = SandboxSpec::new().image(image("node"));
    cluster.backend().await.build_template(&spec, |_| ()).await.unwrap();
    let backend = E2bBackend::new(cluster.config().dns(["192.0.2.53".parse().unwrap()])).await.unwrap();
    fails(Runner::new(backend.clone()).create(spec.clone()).await, ErrorKind::ImageMissing, "no template");
    backend.build_template(&spec, |_| ()).await.unwrap();
    assert_eq!(cluster.templates().pop().unwrap().request["dns"], json!(["192.0.2.53"]));
    let bare = SandboxSpec::new().image(image("no-envd"));
    fails(backend.build_template(&bare, |_| ()).await, ErrorKind::BuildFailed, ":49983/health");
}

async fn a_set_up_is_saved_without_its_secrets(cluster: Cluster) {
    let (backend, runner) = (cluster.backend().await, cluster.runner().await);
    runner.allow_set_up(true);
    let base = SandboxSpec::new().image(image("node"));
    backend.build_template(&base, |_| ()).await.unwrap();
    fails(runner.snapshot("broken", base.clone(), Command::shell("exit 3")).await, ErrorKind::BuildFailed, "3");

    let script = r#"[ "$TOKEN" = hunter2 ] && ! curl -fs http://other.test/ && touch scratch &&
        echo "echo installed by $(whoami)" >/usr/bin/skill && chmod +x /usr/bin/skill && (sleep 3000 &)"#;
    let secret = base.clone().env("TOKEN", "hunter2").label("team", "blue");
    let snapshot = runner.snapshot("My.skill_1", secret, Command::shell(script)).await.unwrap();
    assert!(cluster.sandboxes().is_empty());
    assert_eq!((&snapshot.base, snapshot.size.is_some()), (&Some(image("node")), !cluster.is_cube()));
    assert_eq!(cluster.runner().await.snapshots().await.unwrap(), std::slice::from_ref(&snapshot));
    assert!(cluster.requests("*").iter().all(|request| !request.body.to_string().contains("hunter2")));
    if !cluster.is_cube() {
        assert_eq!(cluster.requests("POST /sandboxes/*/pause")[0].body, json!({"memory": false}));
    }

    let sandbox = runner.create(base.snapshot(snapshot.clone())).await.unwrap();
    assert_eq!(stdout(&sandbox, "skill; whoami; ls -A; printf %s $TOKEN").await, "installed by root\nuser\n");
    assert!(sandbox.info().labels.is_empty());
    let root = crate::runner(cluster.config().user("root")).await;
    let search = Command::shell("grep -rl 'hunter[2]' /var /tmp /root /home /run");
    assert_eq!(root.run(SandboxSpec::new().snapshot(snapshot.clone()), search).await.unwrap().stdout.text(), "");

    let other_base = SandboxSpec::new().image(image("other")).snapshot(snapshot.clone());
    fails(runner.create(other_base).await, ErrorKind::Mismatch, "not made from");
    let elsewhere = Cluster::e2b();
    fails(
        elsewhere.runner().await.create(SandboxSpec::new().snapshot(snapshot.clone())).await,
        ErrorKind::Mismatch,
        "again here",
    );
    fails(runner.remove_snapshot(&snapshot).await, ErrorKind::Conflict, "in use");
    sandbox.destroy().await.unwrap();
    for _ in 0..2 {
        runner.remove_snapshot(&snapshot).await.unwrap();
    }
    assert_eq!(runner.snapshots().await.unwrap(), []);
    fails(runner.create(SandboxSpec::new().snapshot(snapshot)).await, ErrorKind::ImageMissing, "make it again");
}

async fn a_snapshot_whose_reply_is_lost_is_not_doubled(cluster: Cluster) {
    let maker = cluster.runner().await;
    maker.allow_set_up(true);
    cluster.inject("POST /sandboxes/*/snapshots", 1, Fault::CutAfter);
    let snapshot = maker.snapshot("skill", SandboxSpec::new(), Command::new(["true"])).await.unwrap();
    assert_eq!(cluster.templates().iter().filter(|template| template.snapshot).count(), 1);

    let elsewhere = tempfile::tempdir().unwrap();
    let listed = runner(cluster.config().state_dir(elsewhere.path())).await.snapshots().await.unwrap();
    assert!(listed.iter().map(|found| (&found.id, &*found.name)).eq([(&snapshot.id, "skill")]));
}
