//! What a backend implements. A program that only runs commands needs nothing from here.
//!
//! A backend is a [`Swappable`] that makes [`Instance`]s, and an instance must provide only
//! [`spawn`](Instance::spawn). Checks of input and capabilities, deadlines, output limits and clean-up after a
//! dropped future are done before and around these calls, once for every backend. The `testing` feature has the
//! conformance suite that proves an implementation.

mod images;
mod instance;
mod process;
mod sealed_folders;
mod shell_files;

use std::{any::Any, fmt::Debug, time::SystemTime};

pub use async_trait::async_trait;

pub use self::{
    images::{BuildRequest, Images, Progress},
    instance::{ByteStream, Instance, Pausing, Ports, Upload},
    process::{Control, Exit, ExitStatus, Program, RawEvent, RawProcess, SpawnRequest},
};
use crate::{
    Capabilities, Capability, Check, Filter, Limits, Result, SandboxId, SandboxInfo, SandboxSpec, SandboxState,
    Snapshot,
};
pub use crate::{env::Env, spec::SpecDetails};

/// A backend: the thing that makes and removes sandboxes.
#[async_trait]
pub trait Swappable: Debug + Send + Sync + 'static {
    /// The first part of its sandboxes' ids, such as `docker`.
    fn name(&self) -> &str;

    /// Names the daemon or cluster, alike in every process that uses it and unlike any other's.
    fn location(&self) -> String {
        self.name().to_owned()
    }

    /// What its sandboxes can be expected to do.
    fn capabilities(&self) -> Capabilities;

    /// Makes a sandbox, or leaves nothing behind.
    ///
    /// The spec is valid and needs only what [`capabilities`](Self::capabilities) offers. The future is always
    /// driven to its end while the runtime lives. Every command gets [`SpecDetails::environment`].
    async fn create(&self, spec: &SandboxSpec) -> Result<Attached>;

    /// Attaches to a live sandbox, resuming it if it is paused. One that is gone is
    /// [`SandboxGone`](crate::ErrorKind::SandboxGone).
    async fn connect(&self, id: &SandboxId) -> Result<Attached>;

    /// The sandboxes that this library made. It may return more than the filter chooses.
    async fn list(&self, filter: &Filter) -> Result<Vec<SandboxInfo>>;

    /// Ends a sandbox and removes what it alone used. One that is already gone is success.
    async fn destroy(&self, id: &SandboxId) -> Result<()>;

    /// Removes what has expired or lost its owner, and returns the sandboxes removed.
    ///
    /// It goes on past one that it cannot remove, and reports that failure at the end.
    async fn sweep(&self) -> Result<Vec<SandboxId>> {
        let (mut removed, mut failure) = (Vec::new(), None);
        for info in self.list(&Filter::new()).await? {
            if info.state == SandboxState::Stopped || info.expires.is_some_and(|end| end <= SystemTime::now()) {
                match self.destroy(&info.id).await {
                    Ok(()) => removed.push(info.id),
                    Err(error) => failure = Some(error),
                }
            }
        }
        failure.map_or(Ok(removed), Err)
    }

    /// Deletes a named workspace and its files. One that does not exist is success.
    async fn remove_workspace(&self, _name: &str) -> Result<()> {
        Err(Capability::NamedWorkspace.refused_by(self.name()))
    }

    /// Deletes a project's cache. One that does not exist is success.
    async fn remove_cache(&self, _project: &str) -> Result<()> {
        Err(Capability::ProjectCache.refused_by(self.name()))
    }

    /// Says what works and how to mend what does not, without making a sandbox.
    async fn diagnose(&self) -> Vec<Check> {
        Vec::new()
    }

    /// Like [`diagnose`](Self::diagnose), and also what shows only in a sandbox, which is made and deleted for it.
    async fn diagnose_fully(&self) -> Vec<Check> {
        self.diagnose().await
    }

    /// Its images, where it can build or pin them.
    fn images(&self) -> Option<&dyn Images> {
        None
    }

    /// Its set-up snapshots, where it has [`Capability::Snapshots`].
    fn snapshots(&self) -> Option<&dyn Snapshots> {
        None
    }
}

/// A live sandbox, as a backend hands it over.
#[derive(Debug)]
#[non_exhaustive]
pub struct Attached {
    /// What the backend knows of it.
    pub info: SandboxInfo,
    /// What this sandbox got, which may be less than the backend expected.
    pub capabilities: Capabilities,
    /// The limits in force. None by default.
    pub limits: Limits,
    /// The absolute path at which commands see the workspace. `/workspace` by default.
    pub workspace: String,
    /// Whether the workspace is a user's own folder. Not by default.
    pub host_folder: bool,
    /// What runs its commands.
    pub instance: Box<dyn Instance>,
    /// Anything that must live as long as the sandbox's handles, and be dropped with the last.
    pub held: Vec<Box<dyn Any + Send + Sync>>,
}

impl Attached {
    /// A sandbox with the defaults named on each field.
    pub fn new(info: SandboxInfo, capabilities: Capabilities, instance: impl Instance) -> Self {
        Self {
            info,
            capabilities,
            limits: Limits::default(),
            workspace: "/workspace".to_owned(),
            host_folder: false,
            instance: Box::new(instance),
            held: Vec::new(),
        }
    }
}

/// Set-up snapshots. The runner calls `begin`, runs the script, calls `commit` and destroys the sandbox.
#[async_trait]
pub trait Snapshots: Send + Sync {
    /// Makes an owned sandbox whose commands are root on a writable root, under the spec's network policy.
    async fn begin(&self, spec: &SandboxSpec) -> Result<Attached>;

    /// Saves that sandbox's root. The spec's variables and labels must not be in the result.
    async fn commit(&self, id: &SandboxId, name: &str, spec: &SandboxSpec) -> Result<Snapshot>;

    /// The snapshots that this library made.
    async fn list(&self) -> Result<Vec<Snapshot>>;

    /// Deletes one. One in use is a [`Conflict`](crate::ErrorKind::Conflict), and one already gone is success.
    async fn delete(&self, snapshot: &Snapshot) -> Result<()>;
}
