//! Finds the daemon: a setting, `DOCKER_HOST`, a Docker context, or one of the usual sockets.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use sandbox_core::Result;
use sandbox_core::util::sha256_hex;
use serde::Deserialize;
use url::{Host, Url};

use crate::config::DockerConfig;
use crate::error::{invalid, unreachable};

/// Where a daemon listens, and what told us so.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Endpoint {
    pub(crate) address: Address,
    pub(crate) origin: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Address {
    Unix(PathBuf),
    /// Without a folder of certificates, `host` is a loopback address.
    Tcp {
        host: String,
        port: u16,
        certificates: Option<PathBuf>,
    },
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.address {
            Address::Unix(path) => write!(f, "unix://{}", path.display()),
            Address::Tcp { host, port, .. } if host.contains(':') => write!(f, "tcp://[{host}]:{port}"),
            Address::Tcp { host, port, .. } => write!(f, "tcp://{host}:{port}"),
        }?;
        write!(f, " (from {})", self.origin)
    }
}

/// What discovery reads of the process's environment.
#[derive(Debug, Default)]
pub(crate) struct Environment {
    host: Option<String>,
    context: Option<String>,
    certificates: Option<PathBuf>,
    tls_verify: bool,
    config_dir: Option<PathBuf>,
    usual_sockets: Vec<PathBuf>,
}

impl Environment {
    pub(crate) fn of_this_process() -> Self {
        let rootless = variable("XDG_RUNTIME_DIR").map(|folder| Path::new(&folder).join("docker.sock"));
        let desktop = std::env::home_dir().map(|home| home.join(".docker/run/docker.sock"));
        Self {
            host: variable("DOCKER_HOST"),
            context: variable("DOCKER_CONTEXT"),
            certificates: variable("DOCKER_CERT_PATH").map(PathBuf::from),
            tls_verify: variable("DOCKER_TLS_VERIFY").is_some(),
            config_dir: docker_config_dir(),
            usual_sockets: [Some(DEFAULT_SOCKET.into()), rootless, desktop].into_iter().flatten().collect(),
        }
    }
}

pub(crate) const DEFAULT_SOCKET: &str = "/var/run/docker.sock";

/// The folder of the Docker CLI's `config.json` and contexts.
pub(crate) fn docker_config_dir() -> Option<PathBuf> {
    variable("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".docker")))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Takes the first source that names a daemon, in the Docker CLI's order.
///
/// A choice that turns out to be wrong is an error: going on to the next source would run the caller's commands on a
/// daemon that they did not mean.
pub(crate) fn discover(config: &DockerConfig, environment: &Environment) -> Result<Endpoint> {
    let certificates = || {
        let usual = environment.config_dir.clone().filter(|_| environment.tls_verify);
        environment.certificates.clone().or(usual)
    };
    if let Some(host) = &config.host {
        return parse(host, "the `host` setting", certificates(), config);
    }
    if let Some(host) = &environment.host {
        return parse(host, "DOCKER_HOST", certificates(), config);
    }
    let context = match &environment.context {
        Some(name) => Some(name.clone()),
        None => environment.config_dir.as_deref().map(current_context).transpose()?.flatten(),
    };
    match context.as_deref() {
        // Someone who names the default context means that one socket.
        Some("default") => parse(DEFAULT_SOCKET, "the Docker context `default`", None, config),
        Some(name) => from_context(name, environment, config),
        None => first_usual_socket(environment),
    }
}

fn first_usual_socket(environment: &Environment) -> Result<Endpoint> {
    if let Some(path) = environment.usual_sockets.iter().find(|path| path.exists()) {
        return Ok(Endpoint { address: Address::Unix(path.clone()), origin: "the usual places".into() });
    }
    let sockets: Vec<_> = environment.usual_sockets.iter().map(|path| path.display().to_string()).collect();
    Err(unreachable(format!(
        "no Docker daemon was found: the `host` setting, DOCKER_HOST and DOCKER_CONTEXT are unset, no Docker context \
         is current, and there is no socket at {}; start Docker, or name its address in DOCKER_HOST",
        sockets.join(" or ")
    )))
}

fn current_context(config_dir: &Path) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct File {
        #[serde(rename = "currentContext")]
        current_context: Option<String>,
    }
    let file: Option<File> = read_json(&config_dir.join("config.json"))?;
    Ok(file.and_then(|file| file.current_context).filter(|name| !name.is_empty()))
}

fn from_context(name: &str, environment: &Environment, config: &DockerConfig) -> Result<Endpoint> {
    let contexts = environment.config_dir.clone().unwrap_or_default().join("contexts");
    let hash = sha256_hex(name);
    let path = contexts.join("meta").join(&hash).join("meta.json");
    let meta: Option<serde_json::Value> = read_json(&path)?;
    let Some(host) = meta.as_ref().and_then(|meta| meta["Endpoints"]["docker"]["Host"].as_str()) else {
        return Err(invalid(
            "Docker context",
            format!("`{name}` names no daemon (looked in {}); pick another with `docker context use`", path.display()),
        ));
    };
    let certificates = Some(contexts.join("tls").join(&hash).join("docker")).filter(|folder| folder.exists());
    parse(host, &format!("the Docker context `{name}`"), certificates, config)
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let unreadable = |cause: &dyn fmt::Display| {
        let remedy = "mend the file, or name the daemon in DOCKER_HOST";
        invalid("Docker configuration", format!("cannot read {}: {cause}; {remedy}", path.display()))
    };
    match std::fs::read_to_string(path).as_deref().map(|text| text.trim_start_matches('\u{feff}').trim()) {
        Ok("") => Ok(None),
        Ok(text) => serde_json::from_str(text).map(Some).map_err(|error| unreadable(&error)),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unreadable(error)),
    }
}

fn parse(text: &str, origin: &str, certificates: Option<PathBuf>, config: &DockerConfig) -> Result<Endpoint> {
    let refuse = |reason: &str| invalid("Docker host", format!("`{text}` (from {origin}) {reason}"));
    let endpoint = |address| Ok(Endpoint { address, origin: origin.to_owned() });

    let path = text.strip_prefix("unix://").unwrap_or(text);
    if path.starts_with('/') {
        return endpoint(Address::Unix(path.into()));
    }
    if text.starts_with("ssh://") {
        return Err(refuse(
            "needs SSH, which is not supported; forward the socket (`ssh -L /tmp/docker.sock:/var/run/docker.sock`) \
             and name this end of it",
        ));
    }
    let url = Url::parse(text).ok().filter(|url| {
        url.scheme() == "tcp" && url.username().is_empty() && url.password().is_none() && url.path().len() <= 1
    });
    let Some((host, port)) = url.as_ref().and_then(|url| Some((url.host()?, url.port()))) else {
        return Err(refuse("is not an address of the form unix:///path or tcp://host:port"));
    };
    let host = match host {
        Host::Ipv6(address) => address.to_string(),
        other => other.to_string(),
    };
    let certificates = config.tls_dir.clone().or(certificates);
    if certificates.is_some() {
        return endpoint(Address::Tcp { host, port: port.unwrap_or(2376), certificates });
    }
    // The name is replaced so that no resolver gets a say in where unencrypted requests go.
    let host = if host == "localhost" { "127.0.0.1".to_owned() } else { host };
    let needs_tls = "needs TLS: set `tls_dir` or DOCKER_CERT_PATH to a folder with ca.pem, cert.pem and key.pem";
    if !host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()) {
        return Err(refuse(needs_tls));
    }
    if !config.allow_plain_tcp {
        return Err(refuse(&format!("{needs_tls}, or, for a socket proxy on loopback, set `allow_plain_tcp`")));
    }
    endpoint(Address::Tcp { host, port: port.unwrap_or(2375), certificates: None })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn with_context(folder: &Path, name: &str, host: &str) -> Environment {
        let meta = folder.join("contexts/meta").join(sha256_hex(name));
        fs::create_dir_all(&meta).unwrap();
        let text = serde_json::json!({"Name": name, "Endpoints": {"docker": {"Host": host, "SkipTLSVerify": false}}});
        fs::write(meta.join("meta.json"), text.to_string()).unwrap();
        fs::write(folder.join("config.json"), format!("\u{feff}{{\"currentContext\": \"{name}\"}}\r\n")).unwrap();
        Environment { config_dir: Some(folder.into()), usual_sockets: vec![folder.into()], ..Environment::default() }
    }

    fn found(config: &DockerConfig, environment: &Environment) -> String {
        discover(config, environment).map_or_else(|error| error.to_string(), |endpoint| endpoint.to_string())
    }

    #[test]
    fn the_context_folder_is_named_as_the_docker_cli_names_it() {
        assert_eq!(sha256_hex("desktop-linux"), "fe9c6bd7a66301f49ca9b6a70b217107cd1284598bfc254700c989b916da791e");
    }

    #[test]
    fn a_setting_beats_the_variable_which_beats_the_context() {
        let folder = tempfile::tempdir().unwrap();
        let mut environment = with_context(folder.path(), "colima", "unix:///context.sock");
        let config = DockerConfig::new();
        assert_eq!(found(&config, &environment), "unix:///context.sock (from the Docker context `colima`)");
        environment.host = Some("unix:///variable.sock".into());
        assert_eq!(found(&config, &environment), "unix:///variable.sock (from DOCKER_HOST)");
        assert_eq!(found(&config.host("/set.sock"), &environment), "unix:///set.sock (from the `host` setting)");
    }

    #[test]
    fn a_broken_choice_is_never_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let mut environment = with_context(folder.path(), "colima", "unix:///context.sock");
        environment.context = Some("gone".into());
        assert!(found(&DockerConfig::new(), &environment).contains("`gone` names no daemon"));
        environment.context = None;
        fs::write(folder.path().join("config.json"), "{").unwrap();
        assert!(found(&DockerConfig::new(), &environment).contains("config.json"));
    }

    #[test]
    fn a_context_brings_its_certificates() {
        let folder = tempfile::tempdir().unwrap();
        let environment = with_context(folder.path(), "far", "tcp://docker.example.com");
        let tls = folder.path().join("contexts/tls").join(sha256_hex("far")).join("docker");
        fs::create_dir_all(&tls).unwrap();
        let expected = Address::Tcp { host: "docker.example.com".into(), port: 2376, certificates: Some(tls) };
        assert_eq!(discover(&DockerConfig::new(), &environment).unwrap().address, expected);
    }

    #[test]
    fn finding_nothing_lists_what_was_tried() {
        let usual_sockets = vec!["/missing/a.sock".into(), "/missing/b.sock".into()];
        let message = found(&DockerConfig::new(), &Environment { usual_sockets, ..Environment::default() });
        for tried in ["DOCKER_HOST", "context", "/missing/a.sock", "/missing/b.sock"] {
            assert!(message.contains(tried), "{message}");
        }
    }

    #[test]
    fn plain_tcp_needs_both_loopback_and_the_opt_in() {
        for (host, opt_in, expected) in [
            ("tcp://127.0.0.1:9", false, "`allow_plain_tcp`"),
            ("tcp://localhost", true, "tcp://127.0.0.1:2375 (from"),
            ("tcp://[::1]:9/", true, "tcp://[::1]:9 (from"),
            ("tcp://docker.example.com:2375", true, "needs TLS"),
            ("tcp://127.0.0.1.example.com:2375", true, "needs TLS"),
            ("tcp://127.0.0.1:1@docker.example.com", true, "is not an address"),
            ("tcp://127.0.0.1:99999", true, "is not an address"),
            ("ssh://me@docker.example.com", true, "forward the socket"),
            ("unix://relative.sock", true, "is not an address"),
            ("", true, "is not an address"),
        ] {
            let message = found(&DockerConfig::new().host(host).allow_plain_tcp(opt_in), &Environment::default());
            assert!(message.contains(expected), "{host}: {message}");
        }
    }
}
