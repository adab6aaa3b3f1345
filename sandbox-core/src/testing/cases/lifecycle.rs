//! Making, finding and ending sandboxes.

use std::time::Duration;

use crate::{
    Capability, Command, ErrorKind, SandboxId, SandboxState,
    testing::fixture::{Fixture, eventually, kind, read_until, stdout},
};

cases![
    one_shot_leaves_nothing,
    list_finds_by_label_and_destroy_is_idempotent,
    last_handle_or_process_takes_the_sandbox,
    dropped_create_leaves_nothing,
    destroy_in_mid_command_is_no_success,
    detached_sandbox_is_connected_to,
    key_makes_one_sandbox,
    idle_limit_needs_no_owner,
    max_lifetime_ends_a_busy_sandbox,
    paused_sandbox_keeps_its_files,
];

async fn live(fixture: &Fixture) -> Vec<SandboxId> {
    let listed = fixture.runner().list(&fixture.filter()).await.unwrap();
    listed.into_iter().filter(|info| info.state != SandboxState::Stopped).map(|info| info.id).collect()
}

async fn none_left(fixture: &Fixture) {
    eventually("no sandbox was left", || async { live(fixture).await.is_empty() }).await;
}

async fn one_shot_leaves_nothing(fixture: Fixture) {
    let output = fixture.runner().run(fixture.spec(), Command::shell("sleep 3000 & echo once")).await.unwrap();
    assert_eq!(output.stdout.text(), "once\n");
    assert_eq!(live(&fixture).await, []);
}

async fn list_finds_by_label_and_destroy_is_idempotent(fixture: Fixture) {
    let (runner, value) = (fixture.runner(), "a b=c&d,é/\"");
    let sandbox = fixture.create(fixture.spec().label("Odd.name", value)).await;
    let id = sandbox.id().clone();
    let listed = runner.list(&fixture.filter().label("Odd.name", value)).await.unwrap();
    assert_eq!(listed.iter().map(|info| (&info.id, info.detached)).collect::<Vec<_>>(), [(&id, false)]);
    assert_eq!(listed[0].labels, sandbox.info().labels);
    assert_eq!(runner.list(&fixture.filter().label("Odd.name", "other")).await.unwrap(), []);

    sandbox.clone().destroy().await.unwrap();
    assert_eq!(live(&fixture).await, []);
    runner.destroy(&id).await.unwrap();
    assert_eq!(kind(sandbox.exec(Command::new(["true"])).await), ErrorKind::SandboxGone);
    assert_eq!(kind(runner.connect(&id).await), ErrorKind::SandboxGone);
}

async fn last_handle_or_process_takes_the_sandbox(fixture: Fixture) {
    let mut process = fixture.sandbox().await.spawn(Command::new(["cat"]).stdin_piped()).await.unwrap();
    process.write("still here\n").await.unwrap();
    read_until(&mut process, "still here").await;
    assert_eq!(live(&fixture).await.len(), 1);
    drop(process);
    none_left(&fixture).await;
}

async fn dropped_create_leaves_nothing(fixture: Fixture) {
    for millis in [0, 3, 100] {
        tokio::time::timeout(Duration::from_millis(millis), fixture.runner().create(fixture.spec())).await.ok();
    }
    // By the time that a later create has ended, the dropped ones have had time to show.
    fixture.sandbox().await.destroy().await.unwrap();
    none_left(&fixture).await;
}

async fn destroy_in_mid_command_is_no_success(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let mut process = sandbox.spawn(Command::shell("echo ready; sleep 3000")).await.unwrap();
    read_until(&mut process, "ready").await;
    fixture.runner().destroy(sandbox.id()).await.unwrap();
    match process.wait().await {
        Ok(output) => assert!(matches!(output.termination.shell_status(), 137 | 143), "{output:?}"),
        Err(error) => {
            assert!(matches!(error.kind(), ErrorKind::Lost | ErrorKind::SandboxGone), "{error:?}");
            assert!(error.may_have_started());
        }
    }
    assert!(sandbox.keep_alive().await.is_err());
}

async fn detached_sandbox_is_connected_to(fixture: Fixture) {
    let spec = fixture.spec().detached(true).env("GIVEN", "at creation").profile("mine");
    let Some(made) = fixture.create_with(&[Capability::Detach], spec).await else { return };
    made.write("file", "kept").await.unwrap();
    let (id, limits, workspace) = (made.id().to_string(), made.limits(), made.workspace().to_owned());
    drop(made);

    let id = id.parse().unwrap();
    let (first, second) = tokio::try_join!(fixture.runner().connect(&id), fixture.runner().connect(&id)).unwrap();
    assert_eq!((first.limits(), first.workspace()), (limits, &*workspace));
    assert!(first.info().detached && first.info().profile.as_deref() == Some("mine"));
    assert_eq!(stdout(&first, r#"cat file; echo " $GIVEN""#).await, "kept at creation\n");
    drop(first);
    assert_eq!(second.read("file").await.unwrap(), b"kept");
    second.destroy().await.unwrap();
    assert_eq!(live(&fixture).await, []);
}

async fn key_makes_one_sandbox(fixture: Fixture) {
    let spec = fixture.spec().detached(true).key(format!("{} é/:", fixture.unique_name()));
    let create = || fixture.create_with(&[Capability::Detach], spec.clone());
    let (Some(first), Some(second)) = tokio::join!(create(), create()) else { return };
    assert_eq!(first.id(), second.id());
    first.write("file", "shared").await.unwrap();
    assert_eq!(create().await.unwrap().read("file").await.unwrap(), b"shared");
    assert_eq!(live(&fixture).await.len(), 1);

    first.destroy().await.unwrap();
    assert_eq!(kind(create().await.unwrap().read("file").await), ErrorKind::NotFound);
}

async fn idle_limit_needs_no_owner(fixture: Fixture) {
    if fixture.sandbox_with(&[Capability::Detach]).await.is_none() {
        return;
    }
    // A slow machine can let a short limit pass before the first command, or between two of a backend's renewals,
    // and is then given a longer one. A backend that does not count a command as activity fails with every limit.
    for seconds in [3, 12, 48] {
        let spec = fixture.spec().detached(true).idle_limit(Duration::from_secs(seconds));
        let Ok(sandbox) = fixture.runner().create(spec).await else { continue };
        let script = format!("(while :; do date >busy; sleep 0.2; done) & sleep {}", seconds + 2);
        if !sandbox.exec(Command::shell(script)).await.is_ok_and(|output| output.success()) {
            continue;
        }
        let id = sandbox.id().clone();
        drop(sandbox);
        return eventually("it ended, as nothing done from inside is activity", || async {
            let listed = fixture.runner().list(&fixture.filter()).await.unwrap();
            !listed.iter().any(|info| info.id == id && info.state == SandboxState::Running)
        })
        .await;
    }
    panic!("no sandbox lived to its command's end, though a caller's command is activity");
}

async fn max_lifetime_ends_a_busy_sandbox(fixture: Fixture) {
    if let Some(sandbox) = fixture.sandbox_with(&[Capability::Detach]).await {
        sandbox.destroy().await.unwrap();
    } else {
        return;
    }
    for seconds in [4, 16, 64] {
        let spec = fixture.spec().detached(true).max_lifetime(Duration::from_secs(seconds));
        let Ok(sandbox) = fixture.runner().create(spec).await else { continue };
        let Ok(process) = sandbox.spawn(Command::new(["sleep", "3000"]).no_timeout()).await else { continue };
        assert!(!process.wait().await.is_ok_and(|output| output.success()));
        return none_left(&fixture).await;
    }
    panic!("no sandbox lived to run a command");
}

async fn paused_sandbox_keeps_its_files(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    if !sandbox.capabilities().contains(Capability::Pause) {
        return assert_eq!(kind(sandbox.pause().await), ErrorKind::Unsupported);
    }
    sandbox.write("file", "kept").await.unwrap();
    sandbox.pause().await.unwrap();
    assert_eq!(fixture.runner().list(&fixture.filter()).await.unwrap()[0].state, SandboxState::Paused);
    sandbox.resume().await.unwrap();
    assert_eq!(stdout(&sandbox, "cat file").await, "kept");
}
