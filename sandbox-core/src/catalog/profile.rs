//! A profile as the catalogue keeps it.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Base, field_error};
use crate::{Cpus, Error, Limits, PinnedImage, Result, Size, util::excerpt};

/// A profile's stable name: up to 63 lower-case letters and digits, with single hyphens between them.
///
/// `restricted`, `standard` and `privileged` do not parse, because a profile is never a level of privilege.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ProfileId(String);

impl ProfileId {
    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn of(base: Base) -> Self {
        Self(base.as_str().to_owned())
    }

    pub(super) fn refuse_reserved(text: &str) -> Result<()> {
        if ["restricted", "standard", "privileged"].contains(&text) {
            let message = format!("`{text}` is refused, as isolation is the same for all profiles; name a toolchain");
            return Err(field_error("id", message));
        }
        Ok(())
    }
}

pub(super) fn is_slug(text: &str) -> bool {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit());
    text.len() <= 63 && text.split('-').all(is_word)
}

impl FromStr for ProfileId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::refuse_reserved(text)?;
        if !is_slug(text) {
            let rule = "use up to 63 lower-case letters, digits and single hyphens, like `node-22`";
            return Err(field_error("id", format!("{} is not a profile id; {rule}", excerpt(text))));
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for ProfileId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

string_conversions!(ProfileId);

/// Where a profile's image comes from. In JSON its fields sit in the profile, beside `source`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "source", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Source {
    /// A known base and one layer of packages.
    #[non_exhaustive]
    Base {
        /// What the image starts from.
        base: Base,
        /// Sorted, and without repeats.
        packages: Vec<String>,
    },
    /// An operator's own Dockerfile.
    #[non_exhaustive]
    Dockerfile {
        /// The text. It is checked on saving, and again by the rules of the day at every build.
        dockerfile_override: String,
    },
    /// An image that was made elsewhere: the profile's [`image`](Profile::image).
    Image,
}

/// An environment that commands can run in. To change one, edit its [`to_form`](Self::to_form).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Profile {
    /// The name by which callers ask for it.
    pub id: ProfileId,
    /// A title for people.
    pub name: String,
    /// What it is for.
    pub description: String,
    /// Tags such as `node` or `browser`, for people and hints.
    pub toolchains: Vec<String>,
    /// Where the image comes from.
    #[serde(flatten)]
    pub source: Source,
    /// The memory limit. `None`, here and in the other limits, leaves it to the installation.
    pub memory: Option<Size>,
    /// The CPU limit.
    pub cpus: Option<Cpus>,
    /// The size of `/scratch`.
    pub scratch_size: Option<Size>,
    /// The size of `/tmp`.
    pub tmp_size: Option<Size>,
    /// The size of `/dev/shm`.
    pub shm_size: Option<Size>,
    /// Variables that point tools at folders under `/cache`.
    pub cache_env: BTreeMap<String, String>,
    /// Whether its sandboxes get the Docker socket, which is root on the host.
    pub docker_socket: bool,
    /// Whether it ships with the library. Then it cannot be deleted, and only its limits and `cache_env` change.
    pub builtin: bool,
    /// What runs. `None` until the current recipe has been built.
    pub image: Option<PinnedImage>,
    /// The same image in a registry, once it has been pushed.
    pub published: Option<PinnedImage>,
    /// The SHA-256 of the Dockerfile from which the image was built.
    pub built_from: Option<String>,
    /// The sequence number of the audit event that last changed it.
    pub revision: u64,
}

impl Profile {
    /// A profile with nothing set but its id and source.
    pub(super) fn bare(id: ProfileId, source: Source) -> Self {
        Self {
            name: id.to_string(),
            id,
            description: String::new(),
            toolchains: Vec::new(),
            source,
            memory: None,
            cpus: None,
            scratch_size: None,
            tmp_size: None,
            shm_size: None,
            cache_env: BTreeMap::new(),
            docker_socket: false,
            builtin: false,
            image: None,
            published: None,
            built_from: None,
            revision: 0,
        }
    }

    /// Its own limits, and the installation's where it sets none.
    pub(super) fn limits_over(&self, defaults: Limits) -> Limits {
        Limits {
            memory: self.memory.or(defaults.memory),
            cpus: self.cpus.or(defaults.cpus),
            scratch: self.scratch_size.or(defaults.scratch),
            tmp: self.tmp_size.or(defaults.tmp),
            shm: self.shm_size.or(defaults.shm),
            ..defaults
        }
    }
}
