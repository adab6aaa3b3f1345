//! Choosing a mechanism, and saying why not.
#![cfg(target_os = "linux")]

use sandbox_core::{CheckStatus, Command, ErrorKind, Network, Runner, SandboxSpec, Swappable, Termination};
use sandbox_host::{HostBackend, HostConfig, Mechanism};

use crate::world::World;

/// Settings whose bubblewrap fails as it does on Ubuntu 24.04.
fn restricted(world: &World) -> HostConfig {
    // Another process writes it, because a descriptor that this one had open could make executing it fail.
    let script =
        "printf '#!/bin/sh\\necho bwrap: setting up uid map: Permission denied >&2; exit 1' >bwrap; chmod +x bwrap";
    assert!(std::process::Command::new("sh").args(["-c", script]).current_dir(&world.home).status().unwrap().success());
    HostConfig::new().state_dir(world.path("state")).bwrap(world.path("bwrap"))
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn bubblewrap_is_preferred_and_a_command_s_exit_1_is_a_result() {
    let world = World::new("bubblewrap");
    let backend = HostBackend::new(HostConfig::new().state_dir(world.path("state"))).await.unwrap();
    assert_eq!(backend.mechanism(), Mechanism::Bubblewrap);
    let command = Command::shell("echo bwrap: setting up uid map: Permission denied >&2; exit 1");
    assert_eq!(
        Runner::new(backend).run(SandboxSpec::new(), command).await.unwrap().termination,
        Termination::Exited(1)
    );
}

#[tokio::test]
#[ignore = "needs Landlock"]
async fn landlock_takes_over_and_the_diagnosis_says_why() {
    let world = World::new("landlock");
    for (config, remedy) in
        [(restricted(&world), "apparmor_parser"), (restricted(&world).bwrap(world.path("absent")), "`bwrap`")]
    {
        let backend = HostBackend::new(config).await.unwrap();
        assert_eq!(backend.mechanism(), Mechanism::Landlock);
        let check = backend.diagnose().await.remove(0);
        assert_eq!((check.name.as_str(), check.status), ("bubblewrap", CheckStatus::Limited));
        assert!(check.detail.contains(remedy), "{check:?}");
        let refused =
            Runner::new(backend).create(SandboxSpec::new().network(Network::allow(["example.com"]).unwrap())).await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    world.nothing_is_left().await;
}

#[tokio::test]
async fn with_no_working_mechanism_there_is_no_backend() {
    let world = World::new("bubblewrap");
    let broken = restricted(&world);
    for config in [
        broken.clone().mechanism(Mechanism::Bubblewrap),
        broken.clone().max_landlock_abi(2),
        broken.mechanism(Mechanism::Seatbelt),
    ] {
        assert_eq!(HostBackend::new(config).await.unwrap_err().kind(), ErrorKind::Unavailable);
    }
}
