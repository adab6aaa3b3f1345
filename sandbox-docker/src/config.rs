//! The installation's settings.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use sandbox_core::util::duration_text;
use sandbox_core::{PinnedImage, Result};
use serde::{Deserialize, Serialize};

use crate::error::invalid;

/// How commands reach a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Transport {
    /// Over one held stream to a helper inside, at about a millisecond a command.
    Guest,
    /// By an Engine API exec for each command. It is far slower, needs `sh` in the image, and has fewer capabilities.
    Exec,
}

/// Settings of a [`DockerBackend`](crate::DockerBackend). The defaults suit a local daemon.
///
/// It deserialises from the `[docker]` table of `sandbox.toml`, whose keys are the names of these methods.
///
/// ```
/// # use sandbox_docker::DockerConfig;
/// let config = DockerConfig::new().host("tcp://docker.example.com:2376").tls_dir("/etc/sandbox/tls").runtime("runsc");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct DockerConfig {
    pub(crate) host: Option<String>,
    pub(crate) tls_dir: Option<PathBuf>,
    pub(crate) allow_plain_tcp: bool,
    #[serde(with = "duration_text")]
    pub(crate) request_timeout: Duration,
    pub(crate) image: Option<PinnedImage>,
    pub(crate) runtime: Option<String>,
    pub(crate) transport: Option<Transport>,
    pub(crate) guest: Option<PathBuf>,
    pub(crate) daemon_paths: BTreeMap<PathBuf, PathBuf>,
    pub(crate) allow_root_folders: bool,
    pub(crate) allow_missing_limits: bool,
    pub(crate) allow_docker_socket: bool,
    pub(crate) docker_socket_path: Option<PathBuf>,
    pub(crate) docker_socket_group: Option<u32>,
}

impl Default for DockerConfig {
    fn default() -> Self {
        Self {
            host: None,
            tls_dir: None,
            allow_plain_tcp: false,
            request_timeout: Duration::from_mins(2),
            image: None,
            runtime: None,
            transport: None,
            guest: None,
            daemon_paths: BTreeMap::new(),
            allow_root_folders: false,
            allow_missing_limits: false,
            allow_docker_socket: false,
            docker_socket_path: None,
            docker_socket_group: None,
        }
    }
}

impl DockerConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the daemon, as `unix:///path` or `tcp://host:port`.
    ///
    /// Without it, the first of `DOCKER_HOST`, `DOCKER_CONTEXT`, the current context and the usual sockets is taken.
    pub fn host(self, address: impl Into<String>) -> Self {
        Self { host: Some(address.into()), ..self }
    }

    /// Names the folder of `ca.pem`, `cert.pem` and `key.pem` for a TCP daemon, in place of `DOCKER_CERT_PATH`.
    pub fn tls_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { tls_dir: Some(folder.into()), ..self }
    }

    /// Allows TCP without TLS to a loopback address, for a socket proxy.
    pub fn allow_plain_tcp(self, allow: bool) -> Self {
        Self { allow_plain_tcp: allow, ..self }
    }

    /// Limits the wait for each answer of the daemon: 1 second to 1 hour, and 2 minutes by default.
    pub fn request_timeout(self, limit: Duration) -> Self {
        Self { request_timeout: limit, ..self }
    }

    /// Chooses the image for a spec that names none.
    pub fn image(self, image: PinnedImage) -> Self {
        Self { image: Some(image), ..self }
    }

    /// Chooses one of the daemon's OCI runtimes, such as `runsc`.
    pub fn runtime(self, name: impl Into<String>) -> Self {
        Self { runtime: Some(name.into()), ..self }
    }

    /// Insists on one transport. By default it is the guest, unless none fits the daemon or its self-test fails.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport: Some(transport), ..self }
    }

    /// Names a static guest that was built elsewhere, in place of the embedded one.
    pub fn guest(self, path: impl Into<PathBuf>) -> Self {
        Self { guest: Some(path.into()), ..self }
    }

    /// Says where the daemon finds folders of this process, for a caller that is itself in a container.
    ///
    /// Each pair is a folder here and the same folder there. It covers what is under it, and the longest match wins.
    pub fn daemon_paths<P: Into<PathBuf>>(self, pairs: impl IntoIterator<Item = (P, P)>) -> Self {
        Self { daemon_paths: pairs.into_iter().map(|(here, there)| (here.into(), there.into())).collect(), ..self }
    }

    /// Allows a workspace folder that belongs to root. Commands then run as root, though with no capabilities.
    pub fn allow_root_folders(self, allow: bool) -> Self {
        Self { allow_root_folders: allow, ..self }
    }

    /// Runs on a daemon that cannot limit memory, swap, CPU or processes, without those limits.
    ///
    /// A spec that asks for one of them is still refused.
    pub fn allow_missing_limits(self, allow: bool) -> Self {
        Self { allow_missing_limits: allow, ..self }
    }

    /// Allows specs that ask for the Docker socket. Such a sandbox is as good as root on the daemon's machine.
    pub fn allow_docker_socket(self, allow: bool) -> Self {
        Self { allow_docker_socket: allow, ..self }
    }

    /// Names the socket to hand over, such as a filtering proxy's. The default is the daemon's own.
    pub fn docker_socket_path(self, path: impl Into<PathBuf>) -> Self {
        Self { docker_socket_path: Some(path.into()), ..self }
    }

    /// Gives that socket's group as a container sees it, where this process cannot look it up.
    pub fn docker_socket_group(self, gid: u32) -> Self {
        Self { docker_socket_group: Some(gid), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !(Duration::from_secs(1)..=Duration::from_hours(1)).contains(&self.request_timeout) {
            return Err(invalid("request_timeout", "give 1 second to 1 hour"));
        }
        let mapped = self.daemon_paths.iter().flat_map(|(here, there)| [here, there]);
        match mapped.chain(&self.docker_socket_path).find(|path| !path.has_root()) {
            Some(path) => Err(invalid("Docker settings", format!("{} must be an absolute path", path.display()))),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_reads_as_the_methods_build() {
        let text = "host = '/a.sock'\nrequest_timeout = '5s'\ntransport = 'exec'\n[daemon_paths]\n'/app' = '/srv/app'";
        let built = DockerConfig::new()
            .host("/a.sock")
            .request_timeout(Duration::from_secs(5))
            .transport(Transport::Exec)
            .daemon_paths([("/app", "/srv/app")]);
        assert_eq!(toml::from_str::<DockerConfig>(text).unwrap(), built);
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["hots = 'x'", "image = 'node:22'", "transport = 'ssh'", "request_timeout = 'soon'"] {
            assert!(toml::from_str::<DockerConfig>(text).is_err(), "{text}");
        }
        assert!(DockerConfig::new().request_timeout(Duration::ZERO).check().is_err());
        assert!(DockerConfig::new().daemon_paths([("/app", "app")]).check().is_err());
    }
}
