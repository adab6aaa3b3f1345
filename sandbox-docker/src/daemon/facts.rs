//! What a daemon is and what it can enforce, read from `/version` and `/info`.

use std::fmt;

use sandbox_core::Result;
use serde_json::Value;

use crate::error::unreachable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ApiVersion(pub(crate) u16, pub(crate) u16);

impl ApiVersion {
    /// Docker 19.03. An older daemon would ignore options that isolation rests on, without a word.
    const OLDEST: Self = Self(1, 40);
    /// The version that bollard's models describe.
    const NEWEST: Self = Self(1, 53);

    /// Picks the version to speak from the daemon's answer to `/version`.
    pub(super) fn negotiate(version: &Value) -> Result<Self> {
        let read = |field: &str| {
            let (major, minor) = version[field].as_str()?.split_once('.')?;
            Some(Self(major.parse().ok()?, minor.parse().ok()?))
        };
        let Some(newest) = read("ApiVersion") else {
            return Err(unreachable("the server names no API version; check that it is a Docker daemon"));
        };
        if newest < Self::OLDEST {
            let oldest = Self::OLDEST;
            return Err(unreachable(format!(
                "the daemon speaks API {newest}; upgrade to {oldest} (Docker 19.03) or later"
            )));
        }
        // A daemon that has dropped our newest version is still tried, at the oldest that it has.
        Ok(newest.min(Self::NEWEST).max(read("MinAPIVersion").unwrap_or(Self::OLDEST)))
    }
}

impl fmt::Display for ApiVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Facts {
    pub(crate) api: ApiVersion,
    pub(crate) version: String,
    /// Tells this daemon from others, and survives its restarts.
    pub(crate) id: String,
    /// As `uname -m` spells it.
    pub(crate) arch: String,
    pub(crate) cpus: u32,
    pub(crate) memory: u64,
    pub(crate) podman: bool,
    pub(crate) rootless: bool,
    /// Whether container ids are shifted by `userns-remap`.
    pub(crate) remapped: bool,
    pub(crate) desktop: bool,
    /// Whether the kernel is WSL's, under which Docker Desktop shares folders with their real owners.
    pub(crate) wsl: bool,
    pub(crate) containerd_store: bool,
    pub(crate) cgroup_v2: bool,
    pub(crate) seccomp: bool,
    pub(crate) limits_memory: bool,
    pub(crate) limits_swap: bool,
    pub(crate) limits_cpus: bool,
    pub(crate) limits_pids: bool,
    pub(crate) runtimes: Vec<String>,
}

impl Facts {
    /// Fields are read one by one, so that a value which a newer daemon or Podman adds cannot fail the whole.
    pub(crate) fn read(version: &Value, info: &Value) -> Result<Self> {
        let text = |field: &str| info[field].as_str().unwrap_or_default();
        let flag = |field: &str| info[field].as_bool().unwrap_or(false);
        let mentions = |list: &Value, word: &str| list.to_string().contains(word);
        if text("OSType") != "linux" {
            return Err(unreachable(format!(
                "the daemon runs `{}` containers; switch it to Linux ones",
                text("OSType")
            )));
        }
        let security = &info["SecurityOptions"];
        let podman = mentions(&version["Components"], "Podman");
        // A rootless daemon with no cgroup of its own reports what the kernel has, and then applies none of it.
        let limits = |field: &str| text("CgroupDriver") != "none" && flag(field);
        let cgroup_v2 = text("CgroupVersion") == "2";
        // Podman looks for swap accounting only in cgroup v1. Since Linux 6.1 it cannot be switched off.
        let kernel = text("KernelVersion").split(['.', '-']).map(|part| part.parse::<u32>().unwrap_or(0));
        let swap_goes_with_memory = podman && cgroup_v2 && kernel.ge([6, 1]);
        Ok(Self {
            api: ApiVersion::negotiate(version)?,
            version: version["Version"].as_str().unwrap_or("unknown").to_owned(),
            // Podman makes up a new id for each answer.
            id: if podman { format!("{}:{}", text("Name"), text("DockerRootDir")) } else { text("ID").to_owned() },
            arch: uname_spelling(text("Architecture")).to_owned(),
            cpus: info["NCPU"].as_u64().and_then(|count| count.try_into().ok()).unwrap_or(1).max(1),
            memory: info["MemTotal"].as_u64().filter(|bytes| *bytes > 0).unwrap_or(u64::MAX),
            podman,
            rootless: mentions(security, "name=rootless"),
            remapped: mentions(security, "name=userns"),
            desktop: text("OperatingSystem").contains("Docker Desktop"),
            wsl: text("KernelVersion").contains("microsoft"),
            containerd_store: mentions(&info["DriverStatus"], "io.containerd.snapshotter"),
            cgroup_v2,
            seccomp: mentions(security, "name=seccomp") && !mentions(security, "profile=unconfined"),
            limits_memory: limits("MemoryLimit"),
            limits_swap: limits(if swap_goes_with_memory { "MemoryLimit" } else { "SwapLimit" }),
            limits_cpus: limits("CpuCfsQuota"),
            limits_pids: limits("PidsLimit"),
            runtimes: info["Runtimes"].as_object().map(|all| all.keys().cloned().collect()).unwrap_or_default(),
        })
    }
}

/// Docker names a machine as `uname` does; Podman, and every image, as Go does.
pub(crate) fn uname_spelling(arch: &str) -> &str {
    match arch {
        "amd64" => "x86_64",
        "arm64" => "aarch64",
        other => other,
    }
}
