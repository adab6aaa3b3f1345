//! Who may end a sandbox, and that nothing stays when it ends.

use std::time::Duration;

use futures::future::join_all;
use sandbox_core::{Command, ErrorKind, Filter, Network, SandboxId, SandboxSpec, SandboxState};
use sandbox_docker::{DockerConfig, Transport};

use crate::relay::{Action, Relay};
use crate::support::*;

async fn labelled(test: &str) -> SandboxSpec {
    small_spec().await.label("test", test)
}

fn hold_the_start() -> Relay {
    Relay::new(|line| if line.contains("/start") { Action::Hold } else { Action::Pass })
}

async fn only_container(test: &str) -> String {
    let [container] = &containers_of(test).await[..] else { panic!("not exactly one container") };
    container.clone()
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_killed_owner_takes_its_sandboxes_along_without_a_sweep() {
    if let Some(test) = child_argument() {
        let mut sandboxes = Vec::new();
        for transport in [Transport::Guest, Transport::Exec] {
            let runner = runner(DockerConfig::new().transport(transport)).await;
            sandboxes.push(runner.create(labelled(&test).await).await.unwrap());
        }
        std::fs::write(std::env::var("SANDBOX_TEST_READY").unwrap(), "").unwrap();
        return std::future::pending().await;
    }
    let (test, folder) = (unique(), tempfile::tempdir().unwrap());
    let ready = folder.path().join("ready");
    let mut owner = rerun_as_child(&test).env("SANDBOX_TEST_READY", &ready).spawn().unwrap();
    eventually("the owner has its sandboxes", async || ready.exists()).await;
    let volumes = join_all(containers_of(&test).await.iter().map(|id| own_volumes(id))).await.concat();
    assert_eq!(volumes.len(), 4);
    // Until it is reaped, no sweep of another test takes the owner for dead.
    owner.start_kill().unwrap();
    eventually("all is gone", async || containers_of(&test).await.is_empty() && !any_exists(&volumes).await).await;
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_sweep_spares_a_create_in_flight_and_clears_it_once_its_owner_is_dead() {
    if let Some(test) = child_argument() {
        runner(DockerConfig::new()).await.create(labelled(&test).await).await.unwrap();
        unreachable!("the start is held");
    }
    let (test, relay, sweeper) = (unique(), hold_the_start(), runner(DockerConfig::new()).await);
    let mut owner =
        rerun_as_child(&test).env("DOCKER_HOST", format!("unix://{}", relay.path().display())).spawn().unwrap();
    relay.wait_for("/start").await;
    let volumes = own_volumes(&only_container(&test).await).await;

    sweeper.sweep().await.unwrap();
    let listed = sweeper.list(&Filter::new().label("test", &test)).await.unwrap();
    assert_eq!(listed[0].state, SandboxState::Starting);
    assert!(any_exists(&volumes).await);

    owner.kill().await.unwrap();
    sweeper.sweep().await.unwrap();
    // Another test's sweep may have got there first, and not be through.
    eventually("all is gone", async || containers_of(&test).await.is_empty() && !any_exists(&volumes).await).await;
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_create_that_is_dropped_before_the_start_leaves_nothing() {
    for detached in [false, true] {
        let (test, relay) = (unique(), hold_the_start());
        let runner = runner(relay.config()).await;
        tokio::select! {
            created = runner.create(labelled(&test).await.detached(detached)) => panic!("{created:?}"),
            () = relay.wait_for("/start") => {}
        }
        let volumes = own_volumes(&only_container(&test).await).await;
        relay.release();
        eventually("all is gone", async || containers_of(&test).await.is_empty() && !any_exists(&volumes).await).await;
    }
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn creators_that_race_for_a_key_share_one_sandbox_and_the_next_has_another_id() {
    let test = unique();
    let spec = labelled(&test).await.detached(true).key(&test);
    let create = async || runner(DockerConfig::new()).await.create(spec.clone()).await.unwrap();
    let sandboxes = join_all((0..6).map(|_| create())).await;
    only_container(&test).await;
    sandboxes[0].write("shared", "yes").await.unwrap();
    for sandbox in &sandboxes {
        assert_eq!(sandbox.id(), sandboxes[0].id());
        assert_eq!(stdout(sandbox, "cat shared").await, "yes");
    }

    let (runner, old) = (runner(DockerConfig::new()).await, sandboxes[0].id().clone());
    runner.destroy(&old).await.unwrap();
    let next = create().await;
    assert_ne!(*next.id(), old);
    runner.destroy(&old).await.unwrap();
    assert_eq!(runner.connect(&old).await.unwrap_err().kind(), ErrorKind::SandboxGone);
    assert!(!succeeds(&next, "test -e shared").await);
    next.destroy().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_key_never_hands_over_more_than_the_spec_asks_for() {
    let runner = runner(DockerConfig::new()).await;
    let plain = small_spec().await.detached(true);
    for (made, asked) in [(plain.clone().network(Network::Open), plain.clone()), (plain.clone(), plain.read_only(true))]
    {
        let key = unique();
        let holder = runner.create(made.key(&key)).await.unwrap();
        let refused = runner.create(asked.key(&key)).await;
        holder.destroy().await.unwrap();
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Mismatch);
    }
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_detached_sandbox_outlives_its_maker_with_its_settings() {
    if let Some(test) = child_argument() {
        let spec = labelled(&test).await.detached(true).env("KEPT", "variable").pids(77);
        runner(DockerConfig::new()).await.create(spec).await.unwrap().write("file", "kept").await.unwrap();
        return;
    }
    let (test, runner) = (unique(), runner(DockerConfig::new()).await);
    assert!(rerun_as_child(&test).status().await.unwrap().success());
    runner.sweep().await.unwrap();
    let listed = runner.list(&Filter::new().label("test", &test)).await.unwrap();
    let sandbox = runner.connect(&listed[0].id).await.unwrap();
    assert_eq!(stdout(&sandbox, "echo $(cat file) $KEPT").await, "kept variable");
    assert_eq!(sandbox.limits().pids, Some(77));
    let volumes = own_volumes(&only_container(&test).await).await;
    sandbox.destroy().await.unwrap();
    eventually("the volumes are gone", async || !any_exists(&volumes).await).await;
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn an_id_reaches_only_our_own_containers_on_our_own_daemon() {
    let runner = runner(DockerConfig::new()).await;
    let sandbox = runner.create(small_spec().await).await.unwrap();
    let (daemon, container) = sandbox.id().name().split_once('-').unwrap();
    let foreign = docker(&["create", "--network=none", "sandbox-runner-test:busybox", "true"]).await;
    let destroyed = runner.destroy(&SandboxId::new("docker", &format!("{daemon}-{}", &foreign[..16])).unwrap()).await;
    // This fails if the container has gone.
    docker(&["rm", &foreign]).await;
    destroyed.unwrap();

    let other = if daemon == "000000" { "111111" } else { "000000" };
    let elsewhere = SandboxId::new("docker", &format!("{other}-{container}")).unwrap();
    assert_eq!(runner.connect(&elsewhere).await.unwrap_err().kind(), ErrorKind::Mismatch);
    assert_eq!(runner.destroy(&elsewhere).await.unwrap_err().kind(), ErrorKind::Mismatch);
    assert!(sandbox.exec(Command::new(["true"]).timeout(Duration::from_mins(2))).await.unwrap().success());
    sandbox.destroy().await.unwrap();
}
