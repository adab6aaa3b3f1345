//! The hardened container that a plan becomes. Nothing here talks to the daemon.

use std::collections::HashMap;

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigCgroupnsModeEnum, HostConfigLogConfig, Mount,
    MountBindOptions, MountType, ResourcesUlimits,
};
use sandbox_core::{Error, ErrorKind, Network, Result, Size, Workspace};

use crate::daemon::facts::Facts;
use crate::kit::{ETC, GUEST_FILE, Kit};
use crate::plan::Plan;
use crate::socket;
use crate::volumes::{self, Purpose};

pub(crate) const WORKSPACE: &str = "/workspace";
pub(crate) const CACHE: &str = "/cache";
/// Both `HOME` and `TMPDIR`, so that no command can remove either.
pub(crate) const SCRATCH: &str = "/scratch";
const TMP: &str = "/tmp";
const SHM: &str = "/dev/shm";
pub(crate) const OWN_MOUNTS: [&str; 5] = [WORKSPACE, CACHE, SCRATCH, TMP, SHM];
pub(crate) const HOSTNAME: &str = "sandbox";

/// Where a set-up run has the kit, since its `/etc` must be the image's own.
const SET_UP_KIT: &str = "/.sandbox-runner";
/// What dpkg needs to own files and apt to drop to its download user, and what it takes to stop that user's processes.
const SET_UP_CAPABILITIES: [&str; 6] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "SETGID", "SETUID", "KILL"];
/// Under `userns-remap` the daemon mounts the cgroup writable and runc gives it to the container's user, so a command
/// could freeze the first process. A list displaces the daemon's own, which is the rest of this one.
const READ_ONLY_WHEN_REMAPPED: [&str; 6] =
    ["/sys/fs/cgroup", "/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

/// An inode takes about 1 KiB of memory that a tmpfs does not count against its size.
const BYTES_PER_INODE: u64 = 8 << 10;

fn kit_path(set_up: bool) -> &'static str {
    if set_up { SET_UP_KIT } else { ETC }
}

pub(crate) fn guest_path(set_up: bool) -> String {
    format!("{}/{GUEST_FILE}", kit_path(set_up))
}

/// The volumes that must belong to the commands' user.
pub(crate) fn own_volumes(plan: &Plan<'_>) -> Vec<Mount> {
    let cache = match &plan.spec.project {
        Some(project) => Purpose::Kept.mount(Some(volumes::cache_name(project, plan.record.user.uid)), CACHE),
        None => Purpose::Throwaway.mount(None, CACHE),
    };
    let workspace = match &plan.spec.workspace {
        Workspace::Named(name) => Some(Purpose::Kept.mount(Some(volumes::workspace_name(name)), WORKSPACE)),
        Workspace::Fresh if !plan.spec.read_only => Some(Purpose::Throwaway.mount(None, WORKSPACE)),
        _ => None,
    };
    let workspace = workspace.map(|mount| Mount { read_only: Some(plan.spec.read_only), ..mount });
    [cache].into_iter().chain(workspace).collect()
}

/// All but the first process, which the transport adds. `seed` is the container that holds [`own_volumes`], if one does.
pub(crate) fn body(plan: &Plan<'_>, facts: &Facts, image: &str, kit: &Kit, seed: Option<&str>) -> ContainerCreateBody {
    let limits = plan.record.limits;
    let open = plan.record.network == Network::Open;
    let bytes = |size: Size| i64::try_from(size.as_bytes()).unwrap_or(i64::MAX);
    let strings = |texts: &[&str]| Some(texts.iter().map(|text| (*text).to_owned()).collect());
    let unseeded = if seed.is_some() { Vec::new() } else { own_volumes(plan) };
    let no_core_dumps = ResourcesUlimits { name: Some("core".into()), soft: Some(0), hard: Some(0) };
    // Each default that a daemon's configuration can change is spelled out.
    let host = HostConfig {
        readonly_rootfs: Some(!plan.set_up),
        cap_drop: strings(&["ALL"]),
        cap_add: strings(&SET_UP_CAPABILITIES).filter(|_| plan.set_up),
        security_opt: strings(&["no-new-privileges"]),
        init: Some(false),
        ipc_mode: Some("private".into()),
        // The out-of-memory counter is read at the root of the container's own cgroup.
        cgroupns_mode: facts.cgroup_v2.then_some(HostConfigCgroupnsModeEnum::PRIVATE),
        readonly_paths: strings(&READ_ONLY_WHEN_REMAPPED).filter(|_| facts.remapped),
        network_mode: Some(if open { "bridge" } else { "none" }.into()),
        runtime: plan.runtime.clone(),
        memory: limits.memory.map(bytes),
        // This is memory and swap together.
        memory_swap: limits.memory.map(bytes),
        nano_cpus: limits.cpus.map(|cpus| i64::from(cpus.as_millis()) * 1_000_000),
        pids_limit: limits.pids.map(i64::from),
        // On Podman one ulimit in a request displaces all that its configuration has.
        ulimits: (!facts.podman).then(|| vec![no_core_dumps]),
        // A shared memory segment would otherwise keep its pages after its last user is killed.
        sysctls: Some(HashMap::from([("kernel.shm_rmid_forced".into(), "1".into())])),
        tmpfs: Some(tmpfs(plan, facts)),
        mounts: Some(kit.mounts(kit_path(plan.set_up)).chain(binds(plan)).chain(unseeded).collect()),
        volumes_from: seed.map(|seed| vec![seed.to_owned()]),
        group_add: plan.socket.as_ref().map(|socket| vec![socket.group.to_string()]),
        log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
        auto_remove: Some(true),
        ..Default::default()
    };
    let env = plan.environment().iter().map(|(name, value)| format!("{name}={value}")).collect();
    ContainerCreateBody {
        image: Some(image.to_owned()),
        hostname: Some(HOSTNAME.into()),
        user: Some(plan.record.user.to_string()),
        working_dir: Some("/".into()),
        healthcheck: Some(HealthConfig { test: strings(&["NONE"]), ..Default::default() }),
        // `commit` would copy a set-up run's variables and labels into the snapshot.
        env: (!plan.set_up).then_some(env),
        labels: (!plan.set_up).then(|| plan.record.to_labels()),
        // The container still has a namespace with only loopback, but the daemon skips its network set-up, which is
        // half of a start. It then writes no /etc/hosts, so this needs the kit's.
        network_disabled: Some(!open && !plan.set_up),
        // The daemon closes stdin when its one client goes, the first process ends, and the container is removed.
        open_stdin: Some(true),
        stdin_once: Some(true),
        host_config: Some(host),
        ..Default::default()
    }
}

fn tmpfs(plan: &Plan<'_>, facts: &Facts) -> HashMap<String, String> {
    let (limits, user) = (plan.record.limits, plan.record.user);
    let options = |access: &str, size: Option<Size>| {
        let bytes = size.unwrap_or(Size::kib(64)).as_bytes();
        // An image's own folder overrides the mode, so only owning a tmpfs makes it writable for certain.
        let rest = if facts.podman {
            // Podman has words of its own for that, and none for the number of inodes.
            "U,notmpcopyup".to_owned()
        } else {
            format!("uid={},gid={},nr_inodes={}", user.uid, user.gid, (bytes / BYTES_PER_INODE).max(256))
        };
        format!("{access},nosuid,nodev,size={bytes},{rest}")
    };
    let empty_workspace = plan.spec.read_only && plan.spec.workspace == Workspace::Fresh;
    [
        Some((SCRATCH, options(if plan.set_up { "rw,exec,mode=1777" } else { "rw,exec,mode=755" }, limits.scratch))),
        // Installers run what they unpack there.
        Some((TMP, options(if plan.set_up { "rw,exec,mode=1777" } else { "rw,noexec,mode=1777" }, limits.tmp))),
        Some((SHM, options("rw,noexec,mode=1777", limits.shm))),
        empty_workspace.then(|| (WORKSPACE, options("ro,noexec,mode=755", None))),
    ]
    .into_iter()
    .flatten()
    .map(|(path, options)| (path.to_owned(), options))
    .collect()
}

fn binds(plan: &Plan<'_>) -> Vec<Mount> {
    let bind = |source: String, target: String, read_only: bool| Mount {
        typ: Some(MountType::BIND),
        source: Some(source),
        target: Some(target),
        read_only: Some(read_only),
        // Before Docker 25, what is mounted below a read-only bind stays writable. So it is left out.
        bind_options: read_only.then(|| MountBindOptions { non_recursive: Some(true), ..Default::default() }),
        ..Default::default()
    };
    let mut mounts = Vec::new();
    if let Some(folder) = &plan.folder {
        mounts.push(bind(folder.source.clone(), WORKSPACE.into(), plan.spec.read_only));
        let protect = |path| bind(format!("{}/{path}", folder.source), format!("{WORKSPACE}/{path}"), true);
        mounts.extend(folder.protected.iter().map(protect));
    }
    mounts.extend(plan.socket.as_ref().map(|socket| bind(socket.source.clone(), socket::INSIDE.into(), false)));
    mounts
}

/// Fails if the daemon says that it accepted a setting and will not apply it.
///
/// The phrases are those of moby's `verifyPlatformContainerResources` and `verifyPlatformContainerSettings`.
pub(crate) fn check_warnings(warnings: &[String]) -> Result<()> {
    const DROPPED: [&str; 4] = ["discarded", "does not support", "without swap", "will not work"];
    match warnings.iter().find(|warning| DROPPED.iter().any(|phrase| warning.contains(phrase))) {
        Some(warning) => {
            let warning = sandbox_core::util::excerpt(warning);
            let message = format!("the daemon would not apply a setting: {warning}; mend that on its machine");
            Err(Error::new(ErrorKind::Unsupported, message))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use sandbox_core::SandboxSpec;
    use serde_json::{Value, json};

    use super::*;
    use crate::config::DockerConfig;
    use crate::daemon::endpoint::Address;
    use crate::daemon::recorded;

    fn request(spec: SandboxSpec, set_up: bool, facts: &Facts) -> Value {
        let config = DockerConfig::new().image(crate::record::tests::example().image);
        let plan = Plan::new(spec.details(), set_up, &config, facts, &Address::Unix("/a".into())).unwrap();
        serde_json::to_value(body(&plan, facts, "image", &crate::kit::tests::example(), Some("seed"))).unwrap()
    }

    #[test]
    fn the_default_is_hardened_on_every_kind_of_daemon() {
        for facts in [recorded::docker_20(), recorded::desktop(), recorded::rootless()] {
            let request = request(SandboxSpec::new(), false, &facts);
            let host = &request["HostConfig"];
            let expected = json!({
                "ReadonlyRootfs": true, "CapDrop": ["ALL"], "CapAdd": null, "SecurityOpt": ["no-new-privileges"],
                "NetworkMode": "none", "PidsLimit": 512, "MemorySwap": host["Memory"], "Privileged": null,
                "CgroupnsMode": facts.cgroup_v2.then_some("private"),
            });
            for (field, value) in expected.as_object().unwrap() {
                assert_eq!(&host[field], value, "{field}");
            }
            assert_eq!(request["User"], "10001:10001");
            assert!(host["Tmpfs"]["/tmp"].as_str().unwrap().contains("noexec"));
        }
    }

    #[test]
    fn the_cgroup_is_read_only_where_the_daemon_would_leave_it_writable() {
        let paths = |facts| request(SandboxSpec::new(), false, &facts)["HostConfig"]["ReadonlyPaths"].clone();
        assert_eq!(paths(recorded::docker_20()), Value::Null);
        let remapped = paths(recorded::remapped());
        assert!(["/sys/fs/cgroup", "/proc/sys"].iter().all(|path| remapped.as_array().unwrap().contains(&json!(path))));
    }

    #[test]
    fn only_an_open_network_has_a_device() {
        let mode = |network| {
            request(SandboxSpec::new().network(network), false, &recorded::docker_20())["HostConfig"]["NetworkMode"]
                .take()
        };
        assert_eq!(mode(Network::allow(["example.com"]).unwrap()), "none");
        assert_eq!(mode(Network::Open), "bridge");
    }

    #[test]
    fn a_set_up_run_has_nothing_for_commit_to_copy() {
        let request = request(SandboxSpec::new().env("TOKEN", "t").label("a", "b"), true, &recorded::docker_20());
        assert_eq!((&request["Env"], &request["Labels"]), (&Value::Null, &Value::Null));
    }

    #[test]
    fn a_dropped_limit_is_an_error_and_a_remark_is_not() {
        for dropped in [
            "Your kernel does not support memory limit capabilities or the cgroup is not mounted. Limitation discarded.",
            "Your kernel does not support swap limit capabilities or the cgroup is not mounted. Memory limited without swap.",
            "Your kernel does not support PIDs limit capabilities or the cgroup is not mounted. PIDs limit discarded.",
            "IPv4 forwarding is disabled. Networking will not work.",
        ] {
            assert_eq!(check_warnings(&[dropped.into()]).unwrap_err().kind(), ErrorKind::Unsupported);
        }
        let remark = "The requested image's platform (linux/amd64) does not match the detected host platform";
        assert!(check_warnings(&[remark.into()]).is_ok());
    }
}
