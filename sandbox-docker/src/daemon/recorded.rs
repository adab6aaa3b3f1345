//! Answers of daemons, cut down to the fields that are read.
//!
//! The first is a recording. The others are that recording with what moby's `daemon/info.go` and
//! `daemon/info_unix.go` give in those set-ups.

use serde_json::{Value, json};

use super::facts::{ApiVersion, Facts};

fn daemon(version_changes: Value, info_changes: Value) -> sandbox_core::Result<Facts> {
    let mut version = json!({
        "Version": "20.10.24+dfsg1", "ApiVersion": "1.41", "MinAPIVersion": "1.12", "Components": [{"Name": "Engine"}],
    });
    let mut info = json!({
        "ID": "DX7K:X4HE", "Driver": "fuse-overlayfs", "DriverStatus": null, "MemoryLimit": true, "SwapLimit": true,
        "CpuCfsQuota": true, "PidsLimit": true, "CgroupDriver": "cgroupfs", "CgroupVersion": "1",
        "OperatingSystem": "Debian GNU/Linux 12 (bookworm)", "OSType": "linux", "Architecture": "x86_64", "NCPU": 2,
        "MemTotal": 25_273_536_512_u64, "Runtimes": {"runc": {"path": "runc"}},
        "SecurityOptions": ["name=seccomp,profile=default"],
    });
    for (answer, changes) in [(&mut version, version_changes), (&mut info, info_changes)] {
        answer.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    }
    Facts::read(&version, &info)
}

fn newer(mut info_changes: Value) -> Facts {
    info_changes["CgroupVersion"] = json!("2");
    daemon(json!({"Version": "29.3.1", "ApiVersion": "1.54", "MinAPIVersion": "1.44"}), info_changes).unwrap()
}

pub(crate) fn docker_20() -> Facts {
    daemon(json!({}), json!({})).unwrap()
}

pub(crate) fn desktop() -> Facts {
    newer(json!({
        "OperatingSystem": "Docker Desktop", "KernelVersion": "6.10.14-linuxkit", "Architecture": "aarch64",
        "DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]], "NCPU": 1, "MemTotal": 1 << 30,
        "SecurityOptions": ["name=seccomp,profile=unconfined", "name=cgroupns"],
    }))
}

pub(crate) fn rootless() -> Facts {
    let security = ["name=seccomp,profile=builtin", "name=rootless", "name=cgroupns"];
    newer(json!({"ID": "0b5f", "CgroupDriver": "systemd", "CpuCfsQuota": false, "SecurityOptions": security}))
}

pub(crate) fn rootless_without_cgroups() -> Facts {
    newer(json!({"CgroupDriver": "none", "SecurityOptions": ["name=seccomp,profile=builtin", "name=rootless"]}))
}

pub(crate) fn remapped() -> Facts {
    newer(json!({"SecurityOptions": ["name=seccomp,profile=builtin", "name=userns"]}))
}

#[test]
fn the_version_is_the_newest_that_both_speak() {
    let spoken = |newest: &str, oldest: &str| {
        daemon(json!({"ApiVersion": newest, "MinAPIVersion": oldest}), json!({})).map(|facts| facts.api)
    };
    assert_eq!(spoken("1.41", "1.12").unwrap(), ApiVersion(1, 41));
    assert_eq!(spoken("1.100", "1.44").unwrap(), ApiVersion(1, 53));
    assert_eq!(spoken("1.70", "1.60").unwrap(), ApiVersion(1, 60));
    assert!(spoken("1.39", "1.12").unwrap_err().to_string().contains("upgrade"));
    assert!(spoken("new", "").unwrap_err().to_string().contains("no API version"));
}

#[test]
fn each_kind_of_daemon_is_recognised() {
    let kind = |facts: Facts| (facts.desktop, facts.rootless, facts.remapped, facts.containerd_store, facts.cgroup_v2);
    assert_eq!(kind(docker_20()), (false, false, false, false, false));
    assert_eq!(kind(desktop()), (true, false, false, true, true));
    assert_eq!(kind(rootless()), (false, true, false, false, true));
    assert_eq!(kind(remapped()), (false, false, true, false, true));
    assert!(!desktop().seccomp && !rootless_without_cgroups().limits_pids);
    assert!(daemon(json!({}), json!({"OSType": "windows"})).unwrap_err().to_string().contains("Linux"));
}

#[test]
fn podman_limits_swap_on_cgroup_v2_where_the_kernel_leaves_no_doubt() {
    let limits_swap = |engine: &str, cgroup: &str, kernel: &str| {
        let info = json!({"SwapLimit": false, "CgroupVersion": cgroup, "KernelVersion": kernel});
        daemon(json!({"Components": [{"Name": engine}]}), info).unwrap().limits_swap
    };
    assert!(limits_swap("Podman Engine", "2", "6.12.117+deb13-amd64") && limits_swap("Podman Engine", "2", "7.0.1"));
    assert!(!limits_swap("Podman Engine", "2", "5.14.0-503.el9") && !limits_swap("Podman Engine", "2", "6.0.9"));
    assert!(!limits_swap("Podman Engine", "1", "6.12.0") && !limits_swap("Engine", "2", "6.12.0"));
}
