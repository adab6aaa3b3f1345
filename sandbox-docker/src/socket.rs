//! The Docker socket that a sandbox may be handed.

use std::path::{Path, PathBuf};

use sandbox_core::{Error, ErrorKind, Result};

use crate::config::DockerConfig;
use crate::daemon::endpoint::{Address, DEFAULT_SOCKET};
use crate::daemon::facts::Facts;
use crate::daemon::group_of;
use crate::error::needs_consent;
use crate::folder::daemon_path;

/// Where a sandbox finds it. `/var/run` is a link to `/run` in most images, but not in all.
pub(crate) const INSIDE: &str = "/var/run/docker.sock";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Socket {
    /// Its path for the daemon.
    pub(crate) source: String,
    /// The group that commands join to use it.
    pub(crate) group: u32,
}

impl Socket {
    pub(crate) fn find(config: &DockerConfig, facts: &Facts, address: &Address) -> Result<Self> {
        if !config.allow_docker_socket {
            return Err(needs_consent("the Docker socket is root on the daemon's machine", "allow_docker_socket"));
        }
        let (path, usual_group) = match (&config.docker_socket_path, address) {
            (Some(path), _) => (path.clone(), None),
            // Docker Desktop stands its own socket in for this path, and shows it as root's.
            (None, _) if facts.desktop => (PathBuf::from(DEFAULT_SOCKET), Some(0)),
            (None, Address::Unix(path)) => (path.clone(), None),
            (None, Address::Tcp { .. }) => (PathBuf::from(DEFAULT_SOCKET), None),
        };
        let group = match config.docker_socket_group.or(usual_group) {
            Some(group) => group,
            // This process's view of the socket's group says nothing about a container's.
            None if facts.rootless || facts.remapped || matches!(address, Address::Tcp { .. }) => {
                let message =
                    "the Docker socket's group cannot be looked up for this daemon; set `docker_socket_group`";
                return Err(Error::invalid(message));
            }
            None => local_group(&path)?,
        };
        Ok(Self { source: daemon_path(&path, config)?, group })
    }
}

fn local_group(path: &Path) -> Result<u32> {
    #[cfg(unix)]
    let is_socket = |metadata: std::fs::Metadata| std::os::unix::fs::FileTypeExt::is_socket(&metadata.file_type());
    #[cfg(not(unix))]
    let is_socket = |_| false;
    group_of(path).filter(|_| path.metadata().is_ok_and(is_socket)).ok_or_else(|| {
        let message = format!(
            "there is no socket at {} to hand to the sandbox; start what serves it, or correct `docker_socket_path`",
            path.display()
        );
        Error::new(ErrorKind::NotFound, message)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::recorded;

    #[test]
    fn the_group_is_never_guessed() {
        let config = DockerConfig::new().allow_docker_socket(true);
        let address = Address::Unix("/home/me/docker.sock".into());
        let on_desktop = Socket::find(&config, &recorded::desktop(), &address).unwrap();
        assert_eq!(on_desktop, Socket { source: DEFAULT_SOCKET.into(), group: 0 });
        let error = Socket::find(&config, &recorded::rootless(), &address).unwrap_err();
        assert!(error.to_string().contains("`docker_socket_group`"));
        let told = Socket::find(&config.docker_socket_group(7), &recorded::rootless(), &address).unwrap();
        assert_eq!(told, Socket { source: "/home/me/docker.sock".into(), group: 7 });
    }
}
