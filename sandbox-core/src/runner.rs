//! Making, finding and removing sandboxes.

use std::sync::{Arc, Mutex};

use crate::{
    Capabilities, Capability, Command, Error, ErrorKind, Filter, Network, Output, Result, Sandbox, SandboxId,
    SandboxInfo, SandboxSpec, Size, Snapshot, Swappable, Workspace,
    backend::Snapshots,
    folder::checked_workspace,
    spec::{check_key, check_name},
    util::{finish_even_if_dropped, lock},
};

/// Makes sandboxes on one backend. Clones share the backend and the installation's switches.
///
/// ```no_run
/// # use sandbox_core::{Command, Result, Runner, SandboxSpec, Swappable};
/// # async fn example(backend: impl Swappable) -> Result<()> {
/// let runner = Runner::new(backend);
/// let output = runner.run(SandboxSpec::new(), Command::shell("echo $((6 * 7))")).await?;
/// assert_eq!(output.stdout.text(), "42\n");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Runner(Arc<Mutex<State>>);

#[derive(Debug)]
struct State {
    current: Arc<dyn Swappable>,
    /// Backends that were swapped out, the latest first, so that their sandboxes' ids keep working.
    retired: Vec<Arc<dyn Swappable>>,
    open_network: bool,
    creation: bool,
    set_up: bool,
}

impl Runner {
    /// A runner on this backend.
    pub fn new(backend: impl Swappable) -> Self {
        Self::from_shared(Arc::new(backend))
    }

    /// A runner on a backend that was chosen at run time, or that others use too.
    pub fn from_shared(backend: Arc<dyn Swappable>) -> Self {
        let state = State { current: backend, retired: Vec::new(), open_network: true, creation: true, set_up: false };
        Self(Arc::new(Mutex::new(state)))
    }

    /// Makes later sandboxes on another backend. Existing ones stay with the one that made them.
    pub fn swap(&self, backend: Arc<dyn Swappable>) {
        let state = &mut *lock(&self.0);
        state.retired.insert(0, std::mem::replace(&mut state.current, backend));
        let mut seen = std::collections::HashSet::from([identity(&*state.current)]);
        state.retired.retain(|backend| seen.insert(identity(&**backend)));
    }

    /// The backend that makes new sandboxes.
    pub fn backend(&self) -> Arc<dyn Swappable> {
        lock(&self.0).current.clone()
    }

    /// What new sandboxes can be expected to do.
    pub fn capabilities(&self) -> Capabilities {
        self.backend().capabilities()
    }

    /// Whether a spec may ask for [`Network::Open`]. It may by default.
    pub fn allow_open_network(&self, allow: bool) {
        lock(&self.0).open_network = allow;
    }

    /// Whether sandboxes may be made. Connecting, listing and destroying work either way.
    pub fn allow_creation(&self, allow: bool) {
        lock(&self.0).creation = allow;
    }

    /// Whether [`snapshot`](Self::snapshot) may run a script as root. It may not by default.
    pub fn allow_set_up(&self, allow: bool) {
        lock(&self.0).set_up = allow;
    }

    /// Makes a sandbox. Dropping the future leaves no owned sandbox behind.
    ///
    /// A spec that the backend cannot honour in full is refused as [`Unsupported`](ErrorKind::Unsupported).
    pub async fn create(&self, spec: SandboxSpec) -> Result<Sandbox> {
        let backend = self.backend();
        let spec = self.admit(&*backend, spec)?;
        let sandbox = finish_even_if_dropped(async move {
            let attached = backend.create(&spec).await?;
            let verdict = attached.capabilities.check(spec.requirements().iter(), backend.name());
            // A key may have found a sandbox that others use, so only one without is ours to take back.
            let sandbox = Sandbox::new(backend, attached, spec.details().key.is_none());
            if verdict.is_err() && spec.details().key.is_none() {
                sandbox.clone().destroy().await?;
            }
            verdict.map(|()| sandbox)
        })
        .await?;
        if sandbox.info().detached {
            sandbox.disown();
        }
        tracing::debug!(sandbox = %sandbox.id(), "sandbox created");
        Ok(sandbox)
    }

    /// Runs one command in a fresh sandbox, which is gone when this returns.
    pub async fn run(&self, spec: SandboxSpec, command: Command) -> Result<Output> {
        if spec.details().detached {
            return Err(Error::invalid("a one-shot sandbox cannot be detached; use `create` to keep one"));
        }
        let sandbox = self.create(spec).await?;
        let output = sandbox.exec(command).await;
        sandbox.discard().await;
        output
    }

    /// Attaches to a detached sandbox, from any process, and resumes it if it is paused.
    pub async fn connect(&self, id: &SandboxId) -> Result<Sandbox> {
        let mut failure = None;
        for backend in self.backends_of(id)? {
            match backend.connect(id).await {
                Ok(attached) => return Ok(Sandbox::new(backend, attached, false)),
                // Only if every candidate says that it is gone is it known to be.
                Err(error) if failure.is_some() && error.kind() == ErrorKind::SandboxGone => {}
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.unwrap_or_else(|| gone(id)))
    }

    /// The current backend's sandboxes that the filter chooses, the oldest first.
    pub async fn list(&self, filter: &Filter) -> Result<Vec<SandboxInfo>> {
        let mut found = self.backend().list(filter).await?;
        found.retain(|info| filter.matches(info));
        found.sort_by(|a, b| (a.created, &a.id).cmp(&(b.created, &b.id)));
        Ok(found)
    }

    /// Ends a sandbox by its id. One that is already gone is success.
    pub async fn destroy(&self, id: &SandboxId) -> Result<()> {
        let destroyed = self.backends_of(id)?.into_iter().map(|backend| async move { backend.destroy(id).await });
        futures::future::join_all(destroyed).await.into_iter().collect()
    }

    /// Removes the current backend's sandboxes that have expired or lost their owner, and what they left.
    pub async fn sweep(&self) -> Result<Vec<SandboxId>> {
        self.backend().sweep().await
    }

    /// Deletes a [named workspace](Workspace::Named) and its files. One that does not exist is success.
    pub async fn remove_workspace(&self, name: &str) -> Result<()> {
        check_name("workspace name", name, 63)?;
        self.backend().remove_workspace(name).await
    }

    /// Deletes a [project's](SandboxSpec::project) cache. One that does not exist is success.
    pub async fn remove_cache(&self, project: &str) -> Result<()> {
        check_key("project key", project)?;
        self.backend().remove_cache(project).await
    }

    /// Runs a set-up script as root on a writable root, and saves the result for later sandboxes to start from.
    ///
    /// This is for administrators, and off until [`allow_set_up`](Self::allow_set_up). The script has the spec's
    /// network policy, and its variables are not saved. One that does not exit with 0 saves nothing, and is a
    /// [`BuildFailed`](ErrorKind::BuildFailed) with the end of its output.
    pub async fn snapshot(&self, name: &str, spec: SandboxSpec, script: Command) -> Result<Snapshot> {
        if !lock(&self.0).set_up {
            return Err(forbidden("set-up scripts run as root and are off; enable them with `allow_set_up`"));
        }
        check_name("snapshot name", name, 63)?;
        let asked = spec.details();
        if asked.detached || asked.docker_socket || asked.workspace != Workspace::Fresh || asked.project.is_some() {
            return Err(Error::invalid(
                "a set-up script is root, so its spec cannot be detached or have a project, \
                 a kept workspace, a host folder or the Docker socket",
            ));
        }
        let backend = self.backend();
        let spec = self.admit(&*backend, spec)?;
        let sandbox = finish_even_if_dropped({
            let (backend, spec) = (backend.clone(), spec.clone());
            async move {
                let attached = snapshots_of(&*backend)?.begin(&spec).await?;
                Ok::<_, Error>(Sandbox::new(backend, attached, true))
            }
        })
        .await?;
        let snapshot = async {
            let output = sandbox.exec(script.output_limit(Size::kib(4))).await?;
            if !output.success() {
                let Output { termination, stdout, stderr, .. } = output;
                let message = format!("the set-up script {termination}, so nothing was saved:\n{stdout}{stderr}");
                return Err(Error::new(ErrorKind::BuildFailed, message.trim_end()).after_start());
            }
            snapshots_of(&*backend)?.commit(sandbox.id(), name, &spec).await.map_err(Error::after_start)
        }
        .await;
        sandbox.discard().await;
        snapshot
    }

    /// The current backend's set-up snapshots.
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>> {
        snapshots_of(&*self.backend())?.list().await
    }

    /// Deletes a snapshot. One that a sandbox uses is a [`Conflict`](ErrorKind::Conflict).
    pub async fn remove_snapshot(&self, snapshot: &Snapshot) -> Result<()> {
        let backend = self.backend();
        let snapshots = snapshots_of(&*backend)?;
        check_location(snapshot, &*backend)?;
        snapshots.delete(snapshot).await
    }

    /// Applies every check that comes before the backend is called.
    pub(crate) fn admit(&self, backend: &dyn Swappable, mut spec: SandboxSpec) -> Result<SandboxSpec> {
        {
            let state = lock(&self.0);
            if !state.creation {
                return Err(forbidden("this installation has switched creation off; ask its administrator"));
            }
            if !state.open_network && spec.details().network == Network::Open {
                return Err(forbidden("this installation forbids an open network; list the hosts that are needed"));
            }
        }
        spec.check()?;
        backend.capabilities().check(spec.requirements().iter(), backend.name())?;
        let asked = spec.details();
        if let Some(snapshot) = &asked.snapshot {
            check_location(snapshot, backend)?;
            if let Some(image) = asked.image.as_ref().filter(|image| snapshot.base.as_ref() != Some(image)) {
                let message = format!("the snapshot `{}` was not made from {image}; make it again", snapshot.name);
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
        }
        if let Workspace::Folder(folder) = &asked.workspace {
            let folder = checked_workspace(folder)?;
            let guards_git = !asked.allow_commits && !asked.read_only && folder.join(".git").symlink_metadata().is_ok();
            if guards_git && !backend.capabilities().contains(Capability::ProtectedGit) {
                let message = format!(
                    "the {} backend cannot keep `.git` read-only here; allow commits, make the workspace read-only, \
                     or run `sandbox doctor` to see how to get the capability `protected_git`",
                    backend.name()
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            spec = spec.workspace(Workspace::Folder(folder));
        }
        Ok(spec)
    }

    fn backends_of(&self, id: &SandboxId) -> Result<Vec<Arc<dyn Swappable>>> {
        let state = lock(&self.0);
        let all = std::iter::once(&state.current).chain(&state.retired);
        let named: Vec<_> = all.filter(|backend| backend.name() == id.backend()).cloned().collect();
        if named.is_empty() {
            let (theirs, ours) = (id.backend(), state.current.name());
            let message = format!("{id} belongs to the {theirs} backend and this runner uses {ours}; choose {theirs}");
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        Ok(named)
    }
}

fn identity(backend: &dyn Swappable) -> (String, String) {
    (backend.name().to_owned(), backend.location())
}

fn snapshots_of(backend: &dyn Swappable) -> Result<&dyn Snapshots> {
    backend.snapshots().ok_or_else(|| Capability::Snapshots.refused_by(backend.name()))
}

fn check_location(snapshot: &Snapshot, backend: &dyn Swappable) -> Result<()> {
    let (name, theirs, ours) = (&snapshot.name, &snapshot.location, backend.location());
    if *theirs == ours {
        return Ok(());
    }
    let message = format!("the snapshot `{name}` is on {theirs} and this runner uses {ours}; make it again here");
    Err(Error::new(ErrorKind::Mismatch, message))
}

fn forbidden(message: &str) -> Error {
    Error::new(ErrorKind::Forbidden, message)
}

pub(crate) fn gone(id: &SandboxId) -> Error {
    Error::new(ErrorKind::SandboxGone, format!("the sandbox {id} has been destroyed; make another"))
}
