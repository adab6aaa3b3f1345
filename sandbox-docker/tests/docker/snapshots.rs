//! Set-up snapshots.

use std::time::Duration;

use sandbox_core::{Command, ErrorKind, Runner, SandboxSpec};
use sandbox_docker::{DockerConfig, Transport};

use crate::site::Site;
use crate::support::*;

async fn administrator(config: DockerConfig) -> Runner {
    let runner = runner(config).await;
    runner.allow_set_up(true);
    runner
}

const REPOSITORY: &str = r#"
    mkdir -p greeter/DEBIAN greeter/usr/bin
    printf 'Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: Test <test@example.com>\nDescription: test\n' \
        >greeter/DEBIAN/control
    printf '#!/bin/sh\nuseradd --system greeter && install -d -o greeter -m 700 /var/lib/greeter\n' >greeter/DEBIAN/postinst
    printf '#!/bin/sh\necho installed\n' >greeter/usr/bin/greet
    chmod 755 greeter/DEBIAN/postinst greeter/usr/bin/greet
    dpkg-deb --root-owner-group --build greeter site/greeter.deb
    cd site
    { cat ../greeter/DEBIAN/control; echo "Filename: greeter.deb"; echo "Size: $(stat -c %s greeter.deb)"
      echo "SHA256: $(sha256sum greeter.deb | cut -d' ' -f1)"; } >Packages
"#;

#[tokio::test]
#[ignore = "needs Docker"]
async fn apt_installs_through_the_allow_list_and_the_result_runs_hardened() {
    let runner = administrator(DockerConfig::new()).await;
    let site = Site::made_by(&runner, REPOSITORY).await;
    let base = SandboxSpec::new().image(debian().await);
    let script = format!(
        "set -e; rm -f /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/*
        echo 'deb [trusted=yes] {} ./' >/etc/apt/sources.list
        apt-get update && apt-get install -y greeter
        grep CapEff /proc/self/status >/capabilities",
        site.url()
    );
    let snapshot = runner.snapshot(&unique(), base.clone().network(site.only()), Command::shell(script)).await.unwrap();

    let sandbox = runner.create(base.snapshot(snapshot.clone())).await.unwrap();
    assert_eq!(
        stdout(&sandbox, "echo $(greet) $(id -u) $(stat -c %U /var/lib/greeter)").await,
        "installed 10001 greeter"
    );
    assert_eq!(stdout(&sandbox, "cat /capabilities").await, "CapEff:\t00000000000000eb");
    assert!(!succeeds(&sandbox, "touch /var/tmp/new || env | grep -i proxy").await);
    stdout(&sandbox, "touch file /cache/file /scratch/file /tmp/file").await;
    assert_eq!(runner.remove_snapshot(&snapshot).await.unwrap_err().kind(), ErrorKind::Conflict);
    sandbox.destroy().await.unwrap();
    runner.remove_snapshot(&snapshot).await.unwrap();
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_snapshot_holds_no_secret_and_nothing_of_ours() {
    for transport in [Transport::Guest, Transport::Exec] {
        let runner = administrator(DockerConfig::new().transport(transport)).await;
        let spec = small_spec().await.env("SPEC_TOKEN", "hush-1").label("owner", "hush-2");
        let script =
            Command::shell("test $SPEC_TOKEN$TOKEN = hush-1hush-3 && echo hush-4 >~/.netrc").env("TOKEN", "hush-3");
        let snapshot = runner.snapshot(&unique(), spec, script).await.unwrap();
        // The archive has the configuration, the history and every layer.
        let saved = tokio::process::Command::new("docker").args(["save", &snapshot.id]).output().await.unwrap();
        let config = api().inspect_image(&snapshot.id).await.unwrap().config.unwrap();
        runner.remove_snapshot(&snapshot).await.unwrap();

        let saved = String::from_utf8_lossy(&saved.stdout);
        assert!(saved.contains(&snapshot.name));
        assert!(
            ["hush-1", "hush-2", "hush-3", "hush-4", "sandbox-runner.record"].iter().all(|text| !saved.contains(text))
        );
        let base = api().inspect_image(busybox().await.as_str()).await.unwrap().config.unwrap();
        assert_eq!(config.env, base.env, "{transport:?}");
        assert!(config.labels.unwrap_or_default().is_empty() && config.volumes.unwrap_or_default().is_empty());
        assert!(config.entrypoint.unwrap_or_default().is_empty() && config.cmd.unwrap_or_default().is_empty());
    }
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn snapshots_stack_are_listed_and_go_in_order() {
    let (runner, name) = (administrator(DockerConfig::new()).await, unique());
    let listed =
        async || runner.snapshots().await.unwrap().into_iter().filter(|it| it.name == name).collect::<Vec<_>>();
    let failed =
        runner.snapshot(&name, small_spec().await, Command::shell("exit 3").timeout(Duration::from_mins(2))).await;
    assert_eq!(failed.unwrap_err().kind(), ErrorKind::BuildFailed);
    assert!(listed().await.is_empty());

    let first = runner.snapshot(&name, small_spec().await, Command::shell("echo 1 >/one")).await.unwrap();
    let on = |snapshot: &sandbox_core::Snapshot| SandboxSpec::new().snapshot(snapshot.clone());
    let second = runner.snapshot(&name, on(&first), Command::shell("echo 2 >/two")).await.unwrap();
    assert_eq!((first.layers, second.layers, &second.base), (Some(2), Some(3), &Some(busybox().await)));
    assert!(first.size.unwrap().as_bytes() > 0);
    assert!(listed().await.contains(&first) && listed().await.contains(&second));
    assert_eq!(runner.run(on(&second), Command::shell("cat /one /two")).await.unwrap().stdout.text(), "1\n2\n");
    assert_eq!(runner.create(on(&second).image(debian().await)).await.unwrap_err().kind(), ErrorKind::Mismatch);

    assert_eq!(runner.remove_snapshot(&first).await.unwrap_err().kind(), ErrorKind::Conflict);
    for snapshot in [&second, &first, &first] {
        runner.remove_snapshot(snapshot).await.unwrap();
    }
    assert!(listed().await.is_empty());
    assert_eq!(runner.create(on(&first)).await.unwrap_err().kind(), ErrorKind::ImageMissing);
}
