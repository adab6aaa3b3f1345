//! The backend's settings.

use std::{net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use sandbox_core::{
    Error, Result, Size,
    util::{duration_text, excerpt},
};
use sandbox_egress::Resolver;
use secrecy::SecretString;
use serde::{Deserialize, Deserializer};
use url::Url;

/// Which product a cluster runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Dialect {
    /// E2B, hosted or on your own machines.
    E2b,
    /// CubeSandbox.
    Cube,
}

/// The settings of an [`E2bBackend`](crate::E2bBackend), which are also the `[e2b]` table of `sandbox.toml`.
///
/// What is not set comes from `E2B_API_KEY`, `E2B_API_URL`, `E2B_DOMAIN`, `E2B_SANDBOX_URL` and `E2B_TEMPLATE_ID`.
/// With [`api_url`](Self::api_url) set, only the key is taken from there.
///
/// ```
/// # use sandbox_e2b::{Dialect, E2bConfig};
/// let config = E2bConfig::new()
///     .dialect(Dialect::Cube)
///     .api_url("http://cube.internal:3000")
///     .proxy_url("http://cube.internal")
///     .allow_private(true);
/// ```
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct E2bConfig {
    pub(crate) dialect: Option<Dialect>,
    pub(crate) api_url: Option<String>,
    #[serde(deserialize_with = "secret")]
    pub(crate) api_key: Option<SecretString>,
    pub(crate) domain: Option<String>,
    pub(crate) proxy_url: Option<String>,
    pub(crate) template: Option<String>,
    pub(crate) user: String,
    pub(crate) allow_private: bool,
    #[serde(with = "duration_text")]
    pub(crate) lease: Duration,
    #[serde(with = "duration_text")]
    pub(crate) request_timeout: Duration,
    #[serde(with = "duration_text")]
    pub(crate) silence_limit: Duration,
    #[serde(with = "duration_text")]
    pub(crate) build_timeout: Duration,
    pub(crate) dns: Vec<IpAddr>,
    pub(crate) disk: Size,
    pub(crate) registry_username: Option<String>,
    #[serde(deserialize_with = "secret")]
    pub(crate) registry_password: Option<SecretString>,
    pub(crate) state_dir: Option<PathBuf>,
    #[serde(skip)]
    pub(crate) resolver: Option<Arc<dyn Resolver>>,
}

fn secret<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SecretString>, D::Error> {
    String::deserialize(deserializer).map(|text| Some(text.into()))
}

impl Default for E2bConfig {
    fn default() -> Self {
        Self {
            dialect: None,
            api_url: None,
            api_key: None,
            domain: None,
            proxy_url: None,
            template: None,
            user: "user".into(),
            allow_private: false,
            lease: Duration::from_mins(1),
            request_timeout: Duration::from_mins(1),
            silence_limit: Duration::from_secs(45),
            build_timeout: Duration::from_mins(30),
            dns: Vec::new(),
            disk: Size::gib(4),
            registry_username: None,
            registry_password: None,
            state_dir: None,
            resolver: None,
        }
    }
}

impl E2bConfig {
    /// The defaults: hosted E2B, or the cluster that the environment names.
    pub fn new() -> Self {
        Self::default()
    }

    /// Says which product the cluster runs. By default the control plane is asked.
    pub fn dialect(self, dialect: Dialect) -> Self {
        Self { dialect: Some(dialect), ..self }
    }

    /// The control plane. The default is `https://api.` and the domain.
    pub fn api_url(self, url: impl Into<String>) -> Self {
        Self { api_url: Some(url.into()), ..self }
    }

    /// The API key. It appears in no log, error or `Debug` output.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(key.into().into()), ..self }
    }

    /// The domain under which sandboxes are reached, where the cluster names none: `e2b.app`, or on Cube `cube.app`.
    pub fn domain(self, domain: impl Into<String>) -> Self {
        Self { domain: Some(domain.into()), ..self }
    }

    /// A gateway that takes all traffic to sandboxes and routes it by `Host`, for a cluster without wildcard DNS.
    pub fn proxy_url(self, url: impl Into<String>) -> Self {
        Self { proxy_url: Some(url.into()), ..self }
    }

    /// The template for a spec that names no image: by default `base`, or on Cube the plain standard template.
    pub fn template(self, template: impl Into<String>) -> Self {
        Self { template: Some(template.into()), ..self }
    }

    /// The account that runs commands and file operations. The default is `user`.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: user.into(), ..self }
    }

    /// Lets the cluster be at private and loopback addresses. Link-local and metadata addresses stay refused.
    pub fn allow_private(self, allow: bool) -> Self {
        Self { allow_private: allow, ..self }
    }

    /// How long an owned sandbox outlives an owner that was killed: 4 seconds to 1 hour, by default 1 minute.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// The limit for one request, by default 1 minute. Pausing, resuming and snapshots get five times as long.
    pub fn request_timeout(self, limit: Duration) -> Self {
        Self { request_timeout: limit, ..self }
    }

    /// How long a command's stream may carry not even a keepalive before it is lost. The default is 45 seconds.
    pub fn silence_limit(self, limit: Duration) -> Self {
        Self { silence_limit: limit, ..self }
    }

    /// How long to wait for a template's build. The default is 30 minutes.
    pub fn build_timeout(self, limit: Duration) -> Self {
        Self { build_timeout: limit, ..self }
    }

    /// The name servers of sandboxes on Cube. They are built into a template, and so are part of its name.
    pub fn dns(self, servers: impl IntoIterator<Item = IpAddr>) -> Self {
        Self { dns: servers.into_iter().collect(), ..self }
    }

    /// The writable layer of templates built on Cube. The default is 4 GiB.
    pub fn disk(self, size: Size) -> Self {
        Self { disk: size, ..self }
    }

    /// The login with which the cluster fetches images: `registry_username` and `registry_password` in TOML.
    pub fn registry_login(self, username: impl Into<String>, password: impl Into<String>) -> Self {
        Self { registry_username: Some(username.into()), registry_password: Some(password.into().into()), ..self }
    }

    /// Where Cube's traffic tokens and the records of snapshots are kept. Replicas must share it.
    ///
    /// The default is `e2b` in the library's state folder.
    pub fn state_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { state_dir: Some(folder.into()), ..self }
    }

    /// Replaces name lookup, for tests.
    #[doc(hidden)]
    pub fn resolver(self, resolver: Arc<dyn Resolver>) -> Self {
        Self { resolver: Some(resolver), ..self }
    }

    pub(crate) fn with_environment(mut self, variable: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        self.api_key = self.api_key.or_else(|| variable("E2B_API_KEY").map(Into::into));
        if self.api_url.is_none() {
            self.api_url = variable("E2B_API_URL");
            self.domain = self.domain.or_else(|| variable("E2B_DOMAIN"));
            self.proxy_url = self.proxy_url.or_else(|| variable("E2B_SANDBOX_URL"));
            self.template = self.template.or_else(|| variable("E2B_TEMPLATE_ID"));
        }
        self
    }

    /// Checks the settings, and returns the URLs of the control plane and the gateway.
    pub(crate) fn endpoints(&self) -> Result<(Url, Option<Url>)> {
        for (name, value, least, most) in [
            ("lease", self.lease, 4, 3600),
            ("request_timeout", self.request_timeout, 1, 3600),
            ("silence_limit", self.silence_limit, 2, 600),
            ("build_timeout", self.build_timeout, 1, 86_400),
        ] {
            if !(Duration::from_secs(least)..=Duration::from_secs(most)).contains(&value) {
                return Err(Error::invalid(format!("the E2B setting `{name}` must be {least} to {most} seconds")));
            }
        }
        if !is_word(&self.user, "-_.") {
            return Err(Error::invalid(format!("{} is no account name; correct `user`", excerpt(&self.user))));
        }
        if self.registry_username.is_some() != self.registry_password.is_some() {
            return Err(Error::invalid("`registry_username` and `registry_password` go together; set both or neither"));
        }
        let domain = self.domain.as_deref().unwrap_or("e2b.app");
        if !is_domain(domain) {
            return Err(Error::invalid(format!("{} is no domain; give one like `e2b.example.com`", excerpt(domain))));
        }
        let api = match &self.api_url {
            Some(url) => endpoint("api_url", url)?,
            None if self.dialect == Some(Dialect::Cube) => {
                return Err(Error::invalid("CubeSandbox has no default address; set `api_url` or E2B_API_URL"));
            }
            None if self.api_key.is_none() => {
                return Err(Error::invalid("E2B needs an API key; set E2B_API_KEY, or `api_key` in the [e2b] table"));
            }
            None => endpoint("domain", &format!("https://api.{domain}"))?,
        };
        Ok((api, self.proxy_url.as_deref().map(|url| endpoint("proxy_url", url)).transpose()?))
    }
}

/// Whether `text` is a letter or digit, followed by more of them and of the characters in `marks`.
pub(crate) fn is_word(text: &str, marks: &str) -> bool {
    text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

/// Whether `text` is a name with an optional port, and so cannot change what kind of URL it is put in.
pub(crate) fn is_domain(text: &str) -> bool {
    let (name, port) = text.split_once(':').unwrap_or((text, "1"));
    is_word(name, "-_.") && port.parse::<u16>().is_ok()
}

/// The text is not quoted in the error, as a mistaken one may hold a password.
fn endpoint(setting: &str, text: &str) -> Result<Url> {
    let plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().or(url.query()).or(url.fragment()).is_none()
    };
    Url::parse(text.trim()).ok().filter(plain).ok_or_else(|| {
        let remedy = "give one like `https://api.example.com`, without a login or query";
        Error::invalid(format!("the E2B setting `{setting}` is no HTTP or HTTPS URL; {remedy}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn environment(name: &str) -> Option<String> {
        let variables = [("E2B_API_KEY", "key"), ("E2B_DOMAIN", "a.test"), ("E2B_SANDBOX_URL", "http://gateway.test")];
        variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
    }

    #[test]
    fn the_usual_variables_name_the_cluster() {
        let (api, gateway) = E2bConfig::new().with_environment(environment).endpoints().unwrap();
        assert_eq!((api.as_str(), gateway.unwrap().as_str()), ("https://api.a.test/", "http://gateway.test/"));
    }

    #[test]
    fn a_named_cluster_takes_only_the_key_from_the_environment() {
        let config = E2bConfig::new().api_url("http://b.test").with_environment(environment);
        assert!(config.api_key.is_some() && config.domain.is_none() && config.proxy_url.is_none());
    }

    #[test]
    fn bad_settings_are_named() {
        let good = || E2bConfig::new().api_key("key");
        for (config, named) in [
            (E2bConfig::new(), "E2B_API_KEY"),
            (good().dialect(Dialect::Cube), "api_url"),
            (good().api_url("a.test:3000"), "api_url"),
            (good().api_url("https://me:hunter2@a.test"), "api_url"),
            (good().proxy_url("ftp://a.test"), "proxy_url"),
            (good().domain("a.test/x"), "domain"),
            (good().user("root:x"), "user"),
            (good().lease(Duration::ZERO), "lease"),
            (good().silence_limit(Duration::MAX), "silence_limit"),
        ] {
            let message = config.endpoints().unwrap_err().to_string();
            assert!(message.contains(named) && !message.contains("hunter2"), "{message}");
        }
    }
}
