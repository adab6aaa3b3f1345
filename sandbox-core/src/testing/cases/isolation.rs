//! What a command cannot reach, probed from inside and each with a control.

use crate::{
    Capability, ErrorKind, PinnedImage,
    testing::fixture::{Fixture, kind, run, stdout},
};

cases![
    callers_environment_stays_outside,
    callers_files_stay_outside,
    callers_files_keep_their_mode_and_time,
    root_rejects_writes,
    tmp_runs_no_programs,
    outside_processes_are_hidden,
    missing_capabilities_are_refused,
];

async fn callers_environment_stays_outside(fixture: Fixture) {
    let inside = stdout(&fixture.create(fixture.spec().env("CONTROL", "passed")).await, "env").await;
    assert!(inside.lines().any(|line| line == "CONTROL=passed"));
    // Cargo gives every test these.
    assert!(!inside.contains("CARGO_PKG_") && !inside.contains("CARGO_MANIFEST_"), "{inside}");
}

async fn callers_files_stay_outside(fixture: Fixture) {
    let outside = tempfile::tempdir().unwrap();
    let secret = outside.path().join("secret").display().to_string();
    std::fs::write(&secret, "hidden").unwrap();
    let sandbox = fixture.sandbox().await;
    assert_eq!(stdout(&sandbox, &format!("echo control >own; ln -s {secret} link; cat own")).await, "control\n");
    for path in [&secret, "link"] {
        assert!(!run(&sandbox, &format!("cat {path}")).await.success());
        assert!(matches!(kind(sandbox.read(path).await), ErrorKind::NotFound | ErrorKind::PermissionDenied));
        sandbox.write(path, "changed").await.ok();
        assert_eq!(std::fs::read(&secret).unwrap(), b"hidden");
        sandbox.remove(&secret).await.ok();
    }
}

async fn callers_files_keep_their_mode_and_time(fixture: Fixture) {
    let Some(sandbox) = fixture.sandbox_with(&[Capability::ProtectedMetadata]).await else { return };
    let outside = tempfile::NamedTempFile::new().unwrap();
    let state = || outside.path().metadata().map(|file| (file.permissions(), file.modified().unwrap())).unwrap();
    let before = state();
    for change in ["chmod 755", "touch -c -t 200001010000"] {
        stdout(&sandbox, &format!("touch own && {change} own")).await;
        run(&sandbox, &format!("{change} {}", outside.path().display())).await;
        assert_eq!(state(), before, "{change}");
    }
}

async fn root_rejects_writes(fixture: Fixture) {
    let Some(sandbox) = fixture.sandbox_with(&[Capability::ReadOnlyRoot]).await else { return };
    let name = fixture.unique_name();
    stdout(&sandbox, &format!("touch ./{name}")).await;
    for folder in ["", "/bin", "/etc"] {
        assert!(!run(&sandbox, &format!("touch {folder}/{name}")).await.success(), "{folder}/");
        assert_eq!(kind(sandbox.write(&format!("{folder}/{name}"), "x").await), ErrorKind::PermissionDenied);
    }
}

async fn tmp_runs_no_programs(fixture: Fixture) {
    let Some(sandbox) = fixture.sandbox_with(&[Capability::NoexecTmp]).await else { return };
    stdout(&sandbox, "echo '#!/bin/sh' >program; chmod +x program; cp program /tmp/; [ -e /tmp/program ] && ./program")
        .await;
    assert!(!run(&sandbox, "/tmp/program").await.success());
}

async fn outside_processes_are_hidden(fixture: Fixture) {
    let Some(sandbox) = fixture.sandbox_with(&[Capability::PrivateProcesses]).await else { return };
    let seen = stdout(&sandbox, "sh -c 'cat /proc/[0-9]*/cmdline; true' control-process 2>/dev/null").await;
    assert!(seen.contains("control-process"));
    let this_test = std::env::args().next().unwrap();
    assert!(!seen.split('\0').any(|word| word == this_test), "{seen}");
}

async fn missing_capabilities_are_refused(fixture: Fixture) {
    let (runner, offered) = (fixture.runner(), fixture.runner().capabilities());
    for capability in Capability::ALL.iter().filter(|capability| !offered.contains(**capability)) {
        let error = runner.create(fixture.spec().require(*capability)).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(capability.as_str()), "{error}");
    }
    if !offered.contains(Capability::Images) {
        let image: PinnedImage = format!("sha256:{}", "0".repeat(64)).parse().unwrap();
        assert_eq!(kind(runner.create(fixture.spec().image(image)).await), ErrorKind::Unsupported);
    }
    assert_eq!(runner.list(&fixture.filter()).await.unwrap(), []);
}
