//! Who may change the catalogue, and the record of who did.

use std::{
    fmt,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use futures::{Stream, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Catalog, Profile, ProfileId};
use crate::{Error, ErrorKind, PinnedImage, Result, spec::check_key, util::excerpt};

/// The most events that one call returns.
const LARGEST_PAGE: usize = 1000;

/// How often a stream looks for what other processes have written.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// What an [`Actor`] may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// May read profiles, their history and the audit log.
    Reader,
    /// May also change and build profiles, which decides what commands can run.
    Writer,
}

/// Someone who acts on the catalogue. The embedding service vouches for the name and the role.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Actor {
    name: String,
    role: Role,
}

impl Actor {
    /// The name goes into the audit log, and must be 1 to 256 bytes without control characters.
    pub fn new(name: impl Into<String>, role: Role) -> Self {
        Self { name: name.into(), role }
    }

    /// A [`Role::Reader`].
    pub fn reader(name: impl Into<String>) -> Self {
        Self::new(name, Role::Reader)
    }

    /// A [`Role::Writer`].
    pub fn writer(name: impl Into<String>) -> Self {
        Self::new(name, Role::Writer)
    }

    /// Who it is.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What they may do.
    pub fn role(&self) -> Role {
        self.role
    }

    /// Refuses anyone but a writer, with [`Forbidden`](ErrorKind::Forbidden).
    pub fn require_writer(&self) -> Result<()> {
        if self.role != Role::Writer {
            let message = format!("{} may only read the catalogue; ask for the writer role", excerpt(&self.name));
            return Err(Error::new(ErrorKind::Forbidden, message));
        }
        check_key("actor's name", &self.name)
    }
}

/// What an [`AuditEvent`] records. It displays and serialises as the name given with each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum AuditKind {
    /// `sandbox.profile.created`
    #[serde(rename = "sandbox.profile.created")]
    Created,
    /// `sandbox.profile.updated`
    #[serde(rename = "sandbox.profile.updated")]
    Updated,
    /// `sandbox.profile.deleted`
    #[serde(rename = "sandbox.profile.deleted")]
    Deleted,
    /// `sandbox.profile.built`: a new image was pinned.
    #[serde(rename = "sandbox.profile.built")]
    Built,
    /// `sandbox.profile.build_failed`: a build ran and pinned nothing.
    #[serde(rename = "sandbox.profile.build_failed")]
    BuildFailed,
    /// `sandbox.profile.pulled`
    #[serde(rename = "sandbox.profile.pulled")]
    Pulled,
    /// `sandbox.profile.pushed`
    #[serde(rename = "sandbox.profile.pushed")]
    Pushed,
}

impl fmt::Display for AuditKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One entry of the audit log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AuditEvent {
    /// Its place in the log, counted from 1 without gaps.
    pub sequence: u64,
    /// What happened.
    pub kind: AuditKind,
    /// To which profile.
    pub profile: ProfileId,
    /// Who did it. Built-in profiles are added by `system`.
    pub actor: String,
    /// When, to the second. In JSON it is RFC 3339 text.
    #[serde(with = "rfc3339")]
    pub time: SystemTime,
    /// The fields that an update changed.
    pub changed: Vec<String>,
    /// The image that the profile had afterwards, or that was pulled or pushed.
    pub image: Option<PinnedImage>,
    /// How a build went.
    pub build: Option<BuildRecord>,
}

/// One build, as the history keeps it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BuildRecord {
    /// How it ended.
    pub outcome: BuildOutcome,
    /// How long it took, in milliseconds.
    pub duration_ms: u64,
    /// The text that was built.
    pub dockerfile: String,
    /// Why nothing was pinned.
    pub error: Option<String>,
    /// The last 16 KiB of its log.
    pub log: String,
}

/// How a build ended. Only a success changes what runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BuildOutcome {
    /// The image was verified and pinned.
    Succeeded,
    /// The build or its verification failed, or took too long.
    Failed,
    /// The profile's recipe changed, or the profile was deleted, while it ran.
    Superseded,
    /// Its caller stopped waiting.
    Cancelled,
}

impl fmt::Display for BuildOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl AuditEvent {
    pub(super) fn now(kind: AuditKind, actor: &Actor, profile: &Profile) -> Self {
        let seconds = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        Self {
            sequence: 0,
            kind,
            profile: profile.id.clone(),
            actor: actor.name.clone(),
            time: UNIX_EPOCH + Duration::from_secs(seconds),
            changed: Vec::new(),
            image: profile.image.clone(),
            build: None,
        }
    }
}

impl Catalog {
    /// Up to `limit` events, and at most 1000, that come after the sequence number `after`. Oldest first.
    pub async fn audit(&self, after: u64, limit: usize) -> Result<Vec<AuditEvent>> {
        self.store.events(after, limit.min(LARGEST_PAGE)).await
    }

    /// Every event after the sequence number `after`, in order: first the stored ones, then each as it happens.
    ///
    /// Events from other processes arrive within a second. The stream ends only after an error, and can be taken
    /// up again from the last sequence number seen.
    pub fn watch(&self, after: u64) -> impl Stream<Item = Result<AuditEvent>> + Send + use<> {
        stream::try_unfold((self.clone(), after), |(catalog, after)| async move {
            let mut changed = catalog.changed.subscribe();
            loop {
                let page = catalog.audit(after, LARGEST_PAGE).await?;
                if let Some(last) = page.last().map(|event| event.sequence) {
                    return Ok::<_, Error>(Some((stream::iter(page.into_iter().map(Ok)), (catalog, last))));
                }
                tokio::time::timeout(POLL_INTERVAL, changed.changed()).await.ok();
            }
        })
        .try_flatten()
    }

    /// Up to `limit` builds of a profile, and at most 1000, newest first. Each event has a [`BuildRecord`].
    ///
    /// A deleted profile keeps its history, so an id is [unknown](ErrorKind::UnknownProfile) only if it has none.
    pub async fn builds(&self, id: &str, limit: usize) -> Result<Vec<AuditEvent>> {
        let builds = match id.parse() {
            Ok(id) => self.store.builds(&id, limit.min(LARGEST_PAGE)).await?,
            Err(_) => Vec::new(),
        };
        if builds.is_empty() {
            self.get(id).await?;
        }
        Ok(builds)
    }
}

mod rfc3339 {
    use std::time::SystemTime;

    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub(super) fn serialize<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_rfc3339_seconds(*time))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SystemTime, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(deserializer)?).map_err(Error::custom)
    }
}
