//! Registry credentials and build proxies, from where the Docker CLI keeps them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use sandbox_core::{Error, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::reference::{DEFAULT_REGISTRY, Reference};
use crate::error::invalid;

/// The key under which the CLI files the default registry.
const DEFAULT_SERVER: &str = "https://index.docker.io/v1/";

/// Long enough for someone to unlock a keychain.
const HELPER_TIMEOUT: Duration = Duration::from_secs(120);

/// The parts of `config.json` that concern images. It holds secrets, so it has no `Debug`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct CliConfig {
    auths: Option<BTreeMap<String, Value>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
    proxies: Value,
}

impl CliConfig {
    pub(super) async fn load(folder: Option<&Path>) -> Result<Self> {
        let Some(path) = folder.map(|folder| folder.join("config.json")) else { return Ok(Self::default()) };
        let text = match tokio::fs::read_to_string(&path).await {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            other => other.map_err(|error| unusable(format!("cannot read {}: {error}", path.display())))?,
        };
        match text.trim_start_matches('\u{feff}').trim() {
            "" => Ok(Self::default()),
            // The parser's own message can quote a secret.
            text => serde_json::from_str(text).map_err(|error| {
                unusable(format!("{} is malformed at line {}; mend it", path.display(), error.line()))
            }),
        }
    }

    /// The value of `X-Registry-Auth` for one registry.
    pub(super) async fn auth_header(&self, registry: &str) -> Result<String> {
        Ok(URL_SAFE.encode(self.login(registry).await?.unwrap_or_else(|| json!({})).to_string()))
    }

    /// The value of `X-Registry-Config`, with the logins of these images' registries and no others.
    pub(super) async fn config_header(&self, images: &[Reference]) -> Result<String> {
        let mut logins = serde_json::Map::new();
        for registry in images.iter().map(Reference::registry).collect::<BTreeSet<_>>() {
            logins.extend(self.login(registry).await?.map(|login| (server(registry).to_owned(), login)));
        }
        Ok(URL_SAFE.encode(Value::Object(logins).to_string()))
    }

    /// The proxy variables that `docker build` would pass. Builders keep them out of the image and its history.
    pub(super) fn proxy_arguments(&self) -> Value {
        let mut arguments = serde_json::Map::new();
        for scheme in ["http", "https", "ftp", "no", "all"] {
            if let Some(value) = self.proxies["default"][format!("{scheme}Proxy")].as_str() {
                arguments.insert(format!("{scheme}_proxy"), value.into());
                arguments.insert(format!("{}_PROXY", scheme.to_uppercase()), value.into());
            }
        }
        Value::Object(arguments)
    }

    async fn login(&self, registry: &str) -> Result<Option<Value>> {
        let own_helper = self.cred_helpers.iter().flatten().find(|(key, _)| registry_of(key) == registry);
        match own_helper.map(|(_, helper)| helper).or(self.creds_store.as_ref()).filter(|helper| !helper.is_empty()) {
            Some(helper) => ask_helper(helper, server(registry)).await,
            None => self.stored_login(registry),
        }
    }

    fn stored_login(&self, registry: &str) -> Result<Option<Value>> {
        let Some(auths) = &self.auths else { return Ok(None) };
        let by_host = || auths.iter().find(|(key, _)| registry_of(key) == registry).map(|(_, entry)| entry);
        let Some(entry) = auths.get(server(registry)).or_else(by_host) else { return Ok(None) };
        let mut login = json!({ "serveraddress": server(registry) });
        for key in ["username", "password", "identitytoken", "registrytoken"] {
            if let Some(value) = entry[key].as_str() {
                login[key] = value.into();
            }
        }
        if let Some(encoded) = entry["auth"].as_str().filter(|encoded| !encoded.is_empty()) {
            let decoded = STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            let Some((username, password)) = decoded.as_deref().and_then(|pair| pair.split_once(':')) else {
                return Err(unusable(format!("the login for {registry} is malformed; run `docker login {registry}`")));
            };
            (login["username"], login["password"]) = (username.into(), password.into());
        }
        Ok(Some(login))
    }
}

fn server(registry: &str) -> &str {
    if registry == DEFAULT_REGISTRY { DEFAULT_SERVER } else { registry }
}

/// Keys are written with and without a scheme and a path.
fn registry_of(key: &str) -> &str {
    let address = key.split_once("://").map_or(key, |(_, address)| address);
    match address.split_once('/').map_or(address, |(host, _)| host) {
        "index.docker.io" => DEFAULT_REGISTRY,
        host => host,
    }
}

async fn ask_helper(helper: &str, server: &str) -> Result<Option<Value>> {
    let program = format!("docker-credential-{helper}");
    let failed = |why: String| unusable(format!("{program}, which Docker's config.json names, {why}"));
    let asking = async {
        let mut command = tokio::process::Command::new(&program);
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // A helper that exits without reading says why on its output.
            stdin.write_all(server.as_bytes()).await.ok();
        }
        child.wait_with_output().await
    };
    let output = tokio::time::timeout(HELPER_TIMEOUT, asking)
        .await
        .map_err(|_| failed("did not answer; unlock its store".into()))?
        .map_err(|error| failed(format!("cannot be run: {error}; install it or remove the entry")))?;
    if !output.status.success() {
        let said =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).chars().take(300).collect::<String>();
        return match said.contains("credentials not found") {
            true => Ok(None),
            false => Err(failed(format!("failed for {server}: {}", said.trim()))),
        };
    }
    let answer: Value = serde_json::from_slice(&output.stdout).map_err(|_| failed("did not answer in JSON".into()))?;
    Ok(Some(match answer["Username"].as_str() {
        Some("<token>") => json!({ "serveraddress": server, "identitytoken": answer["Secret"] }),
        username => json!({ "serveraddress": server, "username": username, "password": answer["Secret"] }),
    }))
}

fn unusable(reason: String) -> Error {
    invalid("registry credentials", reason)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(value: Value) -> CliConfig {
        serde_json::from_value(value).unwrap()
    }

    #[tokio::test]
    async fn a_login_goes_only_to_its_own_registry() {
        let config = config(json!({ "auths": {
            "https://registry.example:5000/v2/": { "auth": STANDARD.encode("me:pass:word") },
            DEFAULT_SERVER: { "identitytoken": "token" },
        }}));
        let login = config.login("registry.example:5000").await.unwrap().unwrap();
        assert_eq!((&login["username"], &login["password"]), (&json!("me"), &json!("pass:word")));
        assert_eq!(config.login(DEFAULT_REGISTRY).await.unwrap().unwrap()["identitytoken"], "token");
        assert_eq!(config.login("registry.example").await.unwrap(), None);

        let header =
            URL_SAFE.decode(config.config_header(&[Reference::parse("node").unwrap()]).await.unwrap()).unwrap();
        assert!(!String::from_utf8(header).unwrap().contains("pass:word"));
    }

    #[tokio::test]
    async fn a_missing_helper_is_named() {
        let config = config(json!({ "credHelpers": { "registry.example": "not-installed" } }));
        let error = config.login("registry.example").await.unwrap_err();
        assert!(error.to_string().contains("docker-credential-not-installed"), "{error}");
    }

    #[test]
    fn proxies_become_build_arguments_in_both_cases() {
        let config = config(json!({ "proxies": { "default": { "noProxy": "a.example" } } }));
        assert_eq!(config.proxy_arguments(), json!({ "no_proxy": "a.example", "NO_PROXY": "a.example" }));
    }
}
