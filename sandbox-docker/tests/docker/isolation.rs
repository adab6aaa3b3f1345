//! Each promise of the hardened container, probed from inside, beside a plain container as the control.

use std::collections::BTreeSet;

use sandbox_core::{Command, Cpus, ErrorKind, Network, SandboxSpec, Size};
use sandbox_docker::{DockerConfig, Transport};

use crate::support::*;

/// Each script succeeds where its promise does not hold.
const PROBES: [(&str, &str); 12] = [
    ("read-only root", "grep -q '^[^ ]* / [^ ]* rw' /proc/mounts"),
    ("read-only /etc", "! grep -q '^[^ ]* /etc [^ ]* ro' /proc/mounts"),
    ("not root", "test $(id -u) != 10001"),
    ("no capabilities", "grep -q '^Cap.*:.*[1-9a-f]' /proc/self/status"),
    ("no new privileges", "grep -q 'NoNewPrivs:.0' /proc/self/status"),
    ("noexec /tmp", "cp /bin/busybox /tmp/true && /tmp/true"),
    ("no network device", "ls /sys/class/net | grep eth"),
    ("pids limit", "! cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max | grep -qx 100"),
    (
        "memory limit",
        "! cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes | grep -qx 268435456",
    ),
    (
        "no swap",
        "! grep -qx 0 /sys/fs/cgroup/memory.swap.max && ! grep -qx 268435456 /sys/fs/cgroup/memory/memory.memsw.limit_in_bytes",
    ),
    ("CPU limit", "! cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us | grep -qw 50000"),
    ("closed first process", "ls /proc/1/fd && readlink /proc/1/fd/0"),
];

#[tokio::test]
#[ignore = "needs Docker"]
async fn every_probe_that_succeeds_in_a_plain_container_fails_in_a_sandbox() {
    let script: String =
        PROBES.map(|(name, probe)| format!("if ({probe}) >/dev/null 2>&1; then echo '{name}'; fi\n")).concat();
    let control = docker(&["run", "--rm", "sandbox-runner-test:busybox", "sh", "-c", &script]).await;
    assert_eq!(control.lines().collect::<Vec<_>>(), PROBES.map(|(name, _)| name));

    for transport in [Transport::Guest, Transport::Exec] {
        let spec = small_spec().await.pids(100).memory(Size::mib(256)).cpus(Cpus::millis(500));
        let sandbox = runner(DockerConfig::new().transport(transport)).await.create(spec).await.unwrap();
        assert_eq!(stdout(&sandbox, &script).await, "", "{transport:?}");
        let find_writable = "for path in $(awk '{ print $2 }' /proc/mounts); do
            if mkdir $path/probe || touch $path/probe; then echo $path; fi 2>/dev/null
        done";
        let writable = stdout(&sandbox, find_writable).await;
        let expected = ["/cache", "/dev/mqueue", "/dev/shm", "/scratch", "/tmp", "/workspace"];
        assert_eq!(writable.lines().collect::<BTreeSet<_>>(), expected.into(), "{transport:?}");
        sandbox.destroy().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn an_open_network_has_a_device_and_either_kind_knows_its_own_name() {
    let runner = runner(DockerConfig::new()).await;
    for (network, devices) in [(Network::None, ""), (Network::Open, "eth0")] {
        let sandbox = runner.create(SandboxSpec::new().image(debian().await).network(network)).await.unwrap();
        assert_eq!(stdout(&sandbox, "echo $(ls /sys/class/net | grep eth)").await, devices);
        stdout(&sandbox, "getent -s files hosts localhost && getent -s files hosts $(hostname)").await;
        sandbox.destroy().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn the_socket_needs_consent_and_weakens_nothing_else() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    use tokio::io::AsyncWriteExt;

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("proxy.sock");
    let config = DockerConfig::new().docker_socket_path(&path);
    let spec = SandboxSpec::new().image(debian().await).network(Network::Open).docker_socket(true);
    assert_eq!(runner(config.clone()).await.create(spec.clone()).await.unwrap_err().kind(), ErrorKind::Forbidden);
    let runner = runner(config.allow_docker_socket(true)).await;
    let error = runner.create(spec.clone()).await.unwrap_err();
    assert!(error.kind() == ErrorKind::NotFound && error.to_string().contains("proxy.sock"), "{error}");

    let listener = tokio::net::UnixListener::bind(&path).unwrap();
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o660)).unwrap();
    tokio::spawn(async move {
        let (mut client, _) = listener.accept().await.unwrap();
        crate::relay::read_through(&mut client, b"\r\n\r\n").await.unwrap();
        client.write_all(b"HTTP/1.0 200 OK\r\n\r\nthe proxy").await.unwrap();
    });
    assert_eq!(runner.create(spec.clone().network(Network::None)).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    let sandbox = runner.create(spec.clone()).await.unwrap();
    assert_eq!(stdout(&sandbox, "curl -s --unix-socket ${DOCKER_HOST#unix://} http://localhost/").await, "the proxy");
    assert_eq!(stdout(&sandbox, "id -G").await, format!("10001 {}", path.metadata().unwrap().gid()));
    for (name, probe) in &PROBES[..5] {
        assert!(!succeeds(&sandbox, probe).await, "{name}");
    }
    sandbox.destroy().await.unwrap();

    let unasked = Command::shell("test -e /var/run/docker.sock -o -n \"$DOCKER_HOST\"");
    assert!(!runner.run(spec.docker_socket(false), unasked).await.unwrap().success());
}
