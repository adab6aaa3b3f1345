//! Names and descriptions of sandboxes.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Error, PinnedImage, Result, util::excerpt};

/// Names one sandbox as `backend:name`. Store it to [`connect`](crate::Runner::connect) later.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SandboxId(Arc<str>);

impl SandboxId {
    /// Joins a backend's name and its own name for the sandbox.
    ///
    /// Each part is 1 to 128 letters, digits, `-`, `_` or `.` and starts with a letter or digit, so it is safe
    /// in a path or URL.
    pub fn new(backend: &str, name: &str) -> Result<Self> {
        format!("{backend}:{name}").parse()
    }

    /// The backend that made the sandbox.
    pub fn backend(&self) -> &str {
        self.0.split_once(':').map_or("", |(backend, _)| backend)
    }

    /// The backend's own name for the sandbox.
    pub fn name(&self) -> &str {
        self.0.split_once(':').map_or("", |(_, name)| name)
    }
}

/// Whether `text` is 1 to `limit` letters, digits, `-`, `_` or `.`, starting with a letter or digit.
pub(crate) fn is_plain_name(text: &str, limit: usize) -> bool {
    text.len() <= limit
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
}

impl FromStr for SandboxId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once(':') {
            Some((backend, name)) if is_plain_name(backend, 128) && is_plain_name(name, 128) => Ok(Self(text.into())),
            _ => Err(Error::invalid(format!(
                "{} is not a sandbox id: one reads `backend:name`, as `sandbox ps` shows",
                excerpt(text)
            ))),
        }
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

string_conversions!(SandboxId);

/// Where a sandbox is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SandboxState {
    /// Being made.
    Starting,
    /// Ready for commands.
    Running,
    /// Keeping its files and running nothing.
    Paused,
    /// Ended, and not yet removed.
    Stopped,
}

/// What a backend knows of one sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Its name.
    pub id: SandboxId,
    /// Where it is in its life.
    pub state: SandboxState,
    /// Whether it outlives its maker.
    pub detached: bool,
    /// The labels of its spec.
    pub labels: BTreeMap<String, String>,
    /// The image that it runs, on a backend that has images.
    pub image: Option<PinnedImage>,
    /// The profile that it was made from.
    pub profile: Option<String>,
    /// When it was made.
    pub created: Option<SystemTime>,
    /// When it ends at the latest.
    pub expires: Option<SystemTime>,
}

impl SandboxInfo {
    /// A running, owned sandbox of which nothing else is known.
    pub fn new(id: SandboxId) -> Self {
        Self {
            id,
            state: SandboxState::Running,
            detached: false,
            labels: BTreeMap::new(),
            image: None,
            profile: None,
            created: None,
            expires: None,
        }
    }

    /// The sandbox that has just been made from `spec`.
    pub fn created_from(id: SandboxId, spec: &crate::SandboxSpec) -> Self {
        let (spec, now) = (spec.details(), SystemTime::now());
        Self {
            detached: spec.detached,
            labels: spec.labels.clone(),
            image: spec.image.clone(),
            profile: spec.profile.clone(),
            created: Some(now),
            expires: now.checked_add(spec.max_lifetime),
            ..Self::new(id)
        }
    }
}

/// Chooses sandboxes by label. The default chooses all of ours.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    labels: BTreeMap<String, String>,
}

impl Filter {
    /// Chooses every sandbox.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps only the sandboxes that have this label.
    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(name.into(), value.into());
        self
    }

    /// The labels asked for, for a backend that can filter on its server.
    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.labels
    }

    /// Whether the sandbox is chosen.
    pub fn matches(&self, info: &SandboxInfo) -> bool {
        self.labels.iter().all(|(name, value)| info.labels.get(name) == Some(value))
    }
}
