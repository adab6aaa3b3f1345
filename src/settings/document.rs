//! The shape of `sandbox.toml`, and how a text from a variable or a flag gets into it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use sandbox_core::backend::Env;
use sandbox_core::catalog::CatalogConfig;
use sandbox_core::util::{duration_text, excerpt};
use sandbox_core::{Cpus, Error, HostRule, PinnedImage, Problem, Result, Size};
use serde::{Deserialize, Deserializer};
use toml::{Table, Value};

use super::BackendKind;

/// The top-level keys that a variable can set, in the order in which they are applied.
const KEYS: &[&str] = &[
    "backend",
    "profile",
    "image",
    "workspace",
    "read_only",
    "allow_commits",
    "project",
    "network",
    "allow",
    "timeout",
    "memory",
    "cpus",
    "pids",
];
const TABLES: &[&str] = &["policy", "host", "docker", "e2b", "k8s", "catalog", "sessions", "http", "model"];

/// Setting one of a pair withdraws the other where it came from a weaker source.
const RIVALS: [(&str, &str); 4] =
    [("profile", "image"), ("image", "profile"), ("network", "allow"), ("allow", "network")];

/// A table whose feature is off is skipped, so that one file can serve differently built programs.
macro_rules! table {
    ($name:ident, $feature:literal, $config:ty) => {
        #[cfg(feature = $feature)]
        type $name = $config;
        #[cfg(not(feature = $feature))]
        type $name = serde::de::IgnoredAny;
    };
}
table!(Host, "host", sandbox_host::HostConfig);
table!(Docker, "docker", sandbox_docker::DockerConfig);
table!(E2b, "e2b", sandbox_e2b::E2bConfig);
table!(K8s, "k8s", sandbox_k8s::K8sConfig);
table!(Http, "http", sandbox_http::HttpConfig);
table!(Model, "http", sandbox_http::ModelConfig);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(dead_code, reason = "a table is not read when its feature is off")]
pub(super) struct Document {
    pub(super) backend: Option<BackendKind>,
    pub(super) profile: Option<String>,
    pub(super) image: Option<PinnedImage>,
    pub(super) workspace: Option<PathBuf>,
    pub(super) read_only: bool,
    pub(super) allow_commits: bool,
    pub(super) project: Option<String>,
    pub(super) network: Option<NetworkMode>,
    pub(super) allow: Option<Vec<HostRule>>,
    #[serde(deserialize_with = "some_duration")]
    pub(super) timeout: Option<Duration>,
    pub(super) memory: Option<Size>,
    pub(super) cpus: Option<Cpus>,
    pub(super) pids: Option<u32>,
    #[serde(deserialize_with = "environment")]
    pub(super) env: Env,
    pub(super) policy: Policy,
    pub(super) host: Host,
    pub(super) docker: Docker,
    pub(super) e2b: E2b,
    pub(super) k8s: K8s,
    pub(super) catalog: CatalogConfig,
    pub(super) sessions: Sessions,
    pub(super) http: Http,
    pub(super) model: Option<Model>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum NetworkMode {
    None,
    Open,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Policy {
    pub(super) open_network: bool,
    pub(super) create: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self { open_network: true, create: true }
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Sessions {
    pub(super) redis: Option<String>,
}

impl std::fmt::Debug for Sessions {
    /// The URL may hold a password.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sessions").field("redis", &self.redis.is_some()).finish()
    }
}

fn some_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    duration_text::deserialize(deserializer).map(Some)
}

fn environment<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Env, D::Error> {
    Ok(BTreeMap::<String, String>::deserialize(deserializer)?.into_iter().collect())
}

/// Reads a file's text, both as it stands and typed.
pub(super) fn parse(text: &str) -> Result<(Table, Document), Problem> {
    // The library's own message quotes the line, which may hold a key or a password.
    let locate = |error: toml::de::Error| {
        let problem = Problem::new(error.message());
        let Some(before) = error.span().and_then(|span| text.get(..span.start)) else { return problem };
        let problem = problem.at_line(before.matches('\n').count() + 1);
        match before.rsplit('\n').next().and_then(|line| line.split_once('=')) {
            Some((key, _)) => problem.in_field(key.trim_start_matches('\u{feff}').trim()),
            None => problem,
        }
    };
    let (table, document): (Table, Document) = (text.parse().map_err(locate)?, toml::from_str(text).map_err(locate)?);
    match contradiction(|key| table.contains_key(key)) {
        Some(message) => Err(Problem::new(message)),
        None => Ok((table, document)),
    }
}

/// What one source must not say at once.
fn contradiction(has: impl Fn(&str) -> bool) -> Option<&'static str> {
    if has("profile") && has("image") {
        return Some("both a profile and an image are set; keep one");
    }
    (has("network") && has("allow"))
        .then_some("an allow-list is neither a closed nor an open network; keep one of `network` and `allow`")
}

/// The settings among `variables`, as the variable's name, its key and its value. Empty ones count as unset.
///
/// Other programs use the prefix too, so a name that fits no key or table is not an error.
pub(super) fn from_variables(variables: &BTreeMap<String, String>) -> Result<Vec<(String, String, &str)>> {
    let name_of = |key: &str| format!("SANDBOX_{}", key.to_uppercase());
    let get = |key: &str| variables.get(&name_of(key)).map(String::as_str).filter(|value| !value.is_empty());
    if let Some(message) = contradiction(|key| get(key).is_some()) {
        return Err(Error::invalid(format!("in the SANDBOX_* variables, {message}")));
    }
    let mut found: Vec<_> = KEYS.iter().filter_map(|key| Some((name_of(key), (*key).to_owned(), get(key)?))).collect();
    for (name, value) in variables.iter().filter(|(_, value)| !value.is_empty()) {
        let key = TABLES.iter().find_map(|table| {
            let rest = name.strip_prefix(&name_of(table))?.strip_prefix('_')?;
            Some(format!("{table}.{}", rest.to_lowercase()))
        });
        found.extend(key.map(|key| (name.clone(), key, value.as_str())));
    }
    Ok(found)
}

/// `table` with `key` set to the first reading of `text` that suits the key's type.
pub(super) fn with_value(table: &Table, key: &str, text: &str) -> Result<(Table, Document), String> {
    let mut complaints = Vec::new();
    for value in readings(text) {
        let mut table = table.clone();
        table.retain(|other, _| !RIVALS.contains(&(key, other)));
        match key.split_once('.') {
            None => table.insert(key.to_owned(), value),
            Some((outer, inner)) => match table.entry(outer).or_insert_with(|| Table::new().into()) {
                Value::Table(section) => section.insert(inner.to_owned(), value),
                _ => return Err(format!("{} is not a table", excerpt(outer))),
            },
        };
        match table.clone().try_into::<Document>() {
            Ok(document) => return Ok((table, document)),
            Err(error) => complaints.push(error.message().to_owned()),
        }
    }
    // The reading that had the right type has the useful complaint.
    let best = complaints.iter().position(|complaint| !complaint.starts_with("invalid type")).unwrap_or(0);
    Err(complaints.swap_remove(best))
}

/// A text as a string, a TOML value, a switch and a list with commas.
fn readings(text: &str) -> impl Iterator<Item = Value> {
    let switch = match text.trim().to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    };
    let list: Vec<_> = text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect();
    [Some(text.into()), text.trim().parse().ok(), switch.map(Value::from), Some(list.into())].into_iter().flatten()
}
