//! One long-lived sandbox for each conversation.

mod binding;
mod handles;
mod making;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use self::binding::{Binding, Name, Stored};
use self::handles::Handles;
use super::SessionStore;
use super::turns::Turns;
use crate::util::{excerpt, lock};
use crate::{Error, ErrorKind, Result, Runner, Sandbox, SandboxId, SandboxSpec};

/// When a changed spec reaches a session that already has a sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnChange {
    /// At its next [`open`](Sessions::open), which replaces the sandbox and carries the workspace over. The default.
    #[default]
    NextTurn,
    /// Only once its sandbox has expired. Until then it keeps the old image, limits, environment and network.
    NewSessions,
}

/// How a [`Session`] came by its sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// This call made the session's first sandbox.
    Created,
    /// The sandbox was there already, running or paused.
    Reused,
    /// The earlier sandbox had expired, so this call made another.
    #[non_exhaustive]
    Expired {
        /// Whether the workspace outlived it. If not, its files are gone.
        files_kept: bool,
    },
    /// The spec had changed, so this call replaced the sandbox.
    #[non_exhaustive]
    Changed {
        /// Whether the workspace's files are in the new one.
        files_kept: bool,
    },
}

impl Origin {
    /// Whether an earlier sandbox was replaced, so that its processes and all outside its workspace are gone.
    pub fn is_rebuilt(self) -> bool {
        matches!(self, Self::Expired { .. } | Self::Changed { .. })
    }

    /// Whether the files of an earlier sandbox are gone, which the user or the model should be told.
    pub fn lost_files(self) -> bool {
        matches!(self, Self::Expired { files_kept: false } | Self::Changed { files_kept: false })
    }
}

/// A conversation's sandbox.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Session {
    /// The sandbox. Dropping it ends nothing.
    pub sandbox: Sandbox,
    /// How this call came by it. A rebuild is reported to the one call that did it.
    pub origin: Origin,
}

/// What [`Sessions::find`] found.
#[derive(Clone, Debug)]
pub enum Lookup {
    /// The session's sandbox, ready for commands.
    Live(Session),
    /// The session's sandbox has gone. The next [`open`](Sessions::open) rebuilds it.
    Expired,
    /// The session has had no sandbox, or was ended.
    Unknown,
}

/// Settings of [`Sessions`]. All replicas of a service must use the same namespace.
#[derive(Clone, Debug)]
#[must_use]
pub struct SessionsConfig {
    namespace: String,
    on_change: OnChange,
    retention: Duration,
    lease: Duration,
}

impl Default for SessionsConfig {
    fn default() -> Self {
        Self {
            namespace: "default".into(),
            on_change: OnChange::default(),
            retention: Duration::from_hours(30 * 24),
            lease: Duration::from_secs(15),
        }
    }
}

impl SessionsConfig {
    /// The defaults named on each method.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps these sessions apart from those of other services that share the backend or the store.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// Chooses when a changed spec takes effect. The default is the next turn.
    pub fn on_change(self, on_change: OnChange) -> Self {
        Self { on_change, ..self }
    }

    /// Remembers an unused session this long, and so can tell that it expired. The default is 30 days.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention: retention.max(Duration::from_secs(1)), ..self }
    }

    /// How long others wait for a replica that died while making a sandbox. The default is 15 seconds.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: lease.max(Duration::from_millis(100)), ..self }
    }
}

/// Maps a conversation's key to one sandbox, made on first use and once, however many tasks or replicas ask.
///
/// Clones share everything. If the store is out of reach, calls fail rather than risk a second sandbox. If it has lost
/// its data, sandboxes are found again by their labels.
///
/// ```no_run
/// # use std::sync::Arc;
/// # use sandbox_core::{Command, Result, Runner, SandboxSpec, agent::{MemorySessionStore, Sessions}};
/// # async fn example(runner: Runner) -> Result<()> {
/// let sessions = Sessions::new(runner, Arc::new(MemorySessionStore::new()));
/// let session = sessions.open("chat-7", SandboxSpec::new()).await?;
/// if session.origin.lost_files() {
///     println!("The sandbox had expired, and its files are gone.");
/// }
/// session.sandbox.exec(Command::shell("date >> turns.log")).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Sessions(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    runner: Runner,
    store: Arc<dyn SessionStore>,
    config: SessionsConfig,
    handles: Handles,
    turns: Turns,
    /// Where the runner has made sandboxes, which is more than one place after a swap.
    locations: Mutex<HashSet<String>>,
}

impl Sessions {
    /// Sessions with the default settings.
    pub fn new(runner: Runner, store: Arc<dyn SessionStore>) -> Self {
        Self::with_config(runner, store, SessionsConfig::new())
    }

    /// Sessions with these settings.
    pub fn with_config(runner: Runner, store: Arc<dyn SessionStore>, config: SessionsConfig) -> Self {
        let locations = Mutex::new(HashSet::from([runner.backend().location()]));
        Self(Arc::new(Shared { runner, store, config, handles: Handles::default(), turns: Turns::new(), locations }))
    }

    /// The store, for [`Tickets`](super::Tickets) and [`Slot`](super::Slot)s.
    pub fn store(&self) -> Arc<dyn SessionStore> {
        self.0.store.clone()
    }

    /// Returns the session's sandbox, and makes it from `spec` if there is none. Call it at the start of each turn.
    ///
    /// A key is up to 1,024 bytes. The spec's idle limit and maximum lifetime say when the sandbox expires. A session
    /// whose sandbox is on another daemon or cluster is a [`Mismatch`](ErrorKind::Mismatch).
    pub async fn open(&self, key: &str, spec: SandboxSpec) -> Result<Session> {
        self.0.open(&self.name(key)?, spec).await
    }

    /// Returns the session's sandbox, resumed if it was paused, and never makes one.
    pub async fn find(&self, key: &str) -> Result<Lookup> {
        let (this, name) = (&self.0, self.name(key)?);
        let _turn = this.turns.take(name.as_str()).await;
        let mut stored = this.load(&name).await?;
        if stored.is_none() {
            this.rediscover(&name).await?;
            stored = this.load(&name).await?;
        }
        let Some(Stored { binding, .. }) = stored else { return Ok(Lookup::Unknown) };
        let sandbox = this.attach(&name, &binding).await?;
        Ok(sandbox.map_or(Lookup::Expired, |sandbox| Lookup::Live(Session { sandbox, origin: Origin::Reused })))
    }

    /// The sandbox that the store has for the session, alive or not. It changes when the session is rebuilt.
    pub async fn bound(&self, key: &str) -> Result<Option<SandboxId>> {
        Ok(self.0.load(&self.name(key)?).await?.map(|stored| stored.binding.sandbox))
    }

    /// Destroys the session's sandbox and the files that were kept for it. An unknown session is success.
    pub async fn end(&self, key: &str) -> Result<()> {
        let (this, name) = (&self.0, self.name(key)?);
        let _turn = this.turns.take(name.as_str()).await;
        let slot = this.wait_for_slot(&name).await?;
        let stored = this.load(&name).await?;
        if let Some(Stored { binding, .. }) = &stored {
            this.check_location(binding)?;
            this.destroy(&name, &binding.sandbox).await?;
        }
        for info in this.runner.list(&name.filter()).await? {
            this.destroy(&name, &info.id).await?;
        }
        if making::keeps_workspaces(this.runner.capabilities()) {
            this.runner.remove_workspace(name.as_str()).await?;
        }
        if let Some(stored) = stored {
            this.store.remove_if(name.as_str(), &stored.text).await?;
        }
        slot.release().await
    }

    /// Drops the session's binding and destroys nothing: the way out when its daemon or cluster has gone for good.
    pub async fn forget(&self, key: &str) -> Result<()> {
        let name = self.name(key)?;
        while let Some(text) = self.0.store.get(name.as_str()).await? {
            if self.0.store.remove_if(name.as_str(), &text).await? {
                break;
            }
        }
        Ok(())
    }

    fn name(&self, key: &str) -> Result<Name> {
        Name::of(&self.0.config.namespace, key)
    }
}

impl Shared {
    async fn load(&self, name: &Name) -> Result<Option<Stored>> {
        self.store.get(name.as_str()).await?.map(Stored::parse).transpose()
    }

    async fn save(&self, name: &Name, expected: Option<&str>, text: &str) -> Result<bool> {
        self.store.put_if(name.as_str(), expected, text, self.config.retention).await
    }

    /// Where new sandboxes are made.
    fn location(&self) -> String {
        let location = self.runner.backend().location();
        lock(&self.locations).insert(location.clone());
        location
    }

    /// From elsewhere a sandbox would look as if it had expired, and the session would get a second one.
    fn check_location(&self, binding: &Binding) -> Result<()> {
        let here = self.location();
        if lock(&self.locations).contains(&binding.location) {
            return Ok(());
        }
        let message = format!(
            "the session's sandbox {} is on {} and this runner uses {}; point every replica at the same one, \
             or drop the binding with `Sessions::forget`",
            binding.sandbox,
            excerpt(&binding.location),
            excerpt(&here),
        );
        Err(Error::new(ErrorKind::Mismatch, message))
    }

    /// The bound sandbox, proved alive, or `None` if it is known to be gone.
    async fn attach(&self, name: &Name, binding: &Binding) -> Result<Option<Sandbox>> {
        self.check_location(binding)?;
        let detached = binding.making.detached;
        if let Some(sandbox) = self.handles.get(name, &binding.sandbox) {
            match sandbox.keep_alive().await {
                Ok(()) => {
                    self.handles.keep(name, binding, &sandbox);
                    return Ok(Some(sandbox));
                }
                // A detached sandbox may only be paused, or the handle's connection broken.
                Err(error) if detached || is_gone(&error) || error.kind() == ErrorKind::Lost => {
                    self.handles.remove(name, &binding.sandbox);
                }
                Err(error) => return Err(error),
            }
        }
        if !detached {
            return Ok(None);
        }
        match self.runner.connect(&binding.sandbox).await {
            Ok(sandbox) => {
                self.handles.keep(name, binding, &sandbox);
                Ok(Some(sandbox))
            }
            Err(error) if is_gone(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn destroy(&self, name: &Name, id: &SandboxId) -> Result<()> {
        match self.handles.remove(name, id) {
            Some(sandbox) => sandbox.destroy().await,
            None => self.runner.destroy(id).await,
        }
    }
}

fn is_gone(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::SandboxGone | ErrorKind::Evicted | ErrorKind::OutOfMemory)
}
