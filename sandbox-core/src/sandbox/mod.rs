//! The handle of one sandbox.

mod files;
mod network;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use tokio::runtime::Handle;

pub(crate) use self::files::absolute_path;
pub use self::{
    files::{Entry, FileKind, Metadata, Reader},
    network::{PortStream, Readiness},
};
use crate::{
    Capabilities, Capability, Command, Error, ErrorKind, Limits, Output, Process, Result, SandboxId, SandboxInfo, Size,
    Swappable,
    backend::{Attached, Instance, Pausing},
    command::Input,
    process::Supervision,
    runner::gone,
    util::finish_even_if_dropped,
};

/// How long a backend may take to start a command.
const START_LIMIT: Duration = Duration::from_mins(2);

/// A live sandbox. Clones are handles to the same one, and any number of commands may run in it at once.
///
/// Unless it is detached, it is destroyed when its last handle and last [`Process`] are dropped, or when its owner is
/// killed. [`destroy`](Self::destroy) does it sooner, and waits.
///
/// ```no_run
/// # use sandbox_core::{Command, Result, Runner, SandboxSpec};
/// # async fn example(runner: Runner) -> Result<()> {
/// let sandbox = runner.create(SandboxSpec::new()).await?;
/// sandbox.write("main.py", "print(6 * 7)").await?;
/// let output = sandbox.exec(Command::new(["python3", "main.py"])).await?;
/// println!("{}: {}", output.termination, output.stdout);
/// sandbox.destroy().await
/// # }
/// ```
#[derive(Clone)]
pub struct Sandbox(Arc<Shared>);

struct Shared {
    live: Arc<Live>,
    /// Whether the last handle takes the sandbox with it.
    owned: AtomicBool,
    destroyed: AtomicBool,
    runtime: Handle,
}

struct Live {
    attached: Attached,
    backend: Arc<dyn Swappable>,
}

impl Live {
    async fn destroy(&self) -> Result<()> {
        self.attached.instance.close().await;
        self.backend.destroy(&self.attached.info.id).await
    }

    /// For where nobody waits for the result.
    fn report(&self, destroyed: Result<()>) {
        if let Err(error) = destroyed {
            tracing::warn!(sandbox = %self.attached.info.id, "left for the next sweep: {error:#}");
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if *self.owned.get_mut() {
            let live = self.live.clone();
            self.runtime.spawn(async move { live.report(live.destroy().await) });
        }
    }
}

impl Sandbox {
    pub(crate) fn new(backend: Arc<dyn Swappable>, attached: Attached, owned: bool) -> Self {
        let live = Arc::new(Live { attached, backend });
        Self(Arc::new(Shared { live, owned: owned.into(), destroyed: false.into(), runtime: Handle::current() }))
    }

    pub(crate) fn disown(&self) {
        self.0.owned.store(false, Ordering::Relaxed);
    }

    /// Its name, for [`Runner::connect`](crate::Runner::connect) and [`Runner::destroy`](crate::Runner::destroy).
    pub fn id(&self) -> &SandboxId {
        &self.info().id
    }

    /// What the backend knew of it when this handle was made.
    pub fn info(&self) -> &SandboxInfo {
        &self.0.live.attached.info
    }

    /// What this sandbox got, which may be less than its backend expected.
    pub fn capabilities(&self) -> Capabilities {
        self.0.live.attached.capabilities
    }

    /// The limits in force.
    pub fn limits(&self) -> Limits {
        self.0.live.attached.limits
    }

    /// The absolute path at which commands see the workspace.
    pub fn workspace(&self) -> &str {
        &self.0.live.attached.workspace
    }

    /// Whether the workspace is a [folder of this machine](crate::Workspace::Folder).
    pub fn has_host_folder(&self) -> bool {
        self.0.live.attached.host_folder
    }

    /// Runs a command to its end. Dropping the future ends the command's whole tree.
    ///
    /// However the command ends, that is an [`Output`]. An error means that it could not start, or that the sandbox
    /// failed; [`Error::may_have_started`] says which.
    pub async fn exec(&self, mut command: Command) -> Result<Output> {
        if matches!(command.input, Input::Piped) {
            // Nobody could write to the pipe, so the command would wait on it until its deadline.
            command.input = Input::Null;
        }
        self.spawn(command).await?.wait().await
    }

    /// Starts a command, to stream its output, write to it or signal it.
    pub async fn spawn(&self, command: Command) -> Result<Process> {
        let (input, output_limit) = (command.input.clone(), command.output_limit);
        let request = command.into_request(self.workspace())?;
        let terminal = request.terminal.is_some();
        if terminal {
            self.require(Capability::Terminal)?;
        }
        let how = Supervision { started: Instant::now(), timeout: request.timeout, input, terminal, output_limit };
        let sandbox = self.clone();
        let started = finish_even_if_dropped(async move {
            let raw = sandbox.instance()?.spawn(request).await?;
            Ok(Process::supervise(sandbox, raw, how))
        });
        tokio::time::timeout(START_LIMIT, started).await.unwrap_or_else(|_| {
            let message = "the sandbox did not confirm the command's start; destroy it and make another";
            Err(Error::new(ErrorKind::Lost, message))
        })
    }

    /// Attaches again to a terminal whose stream was cut, by its [`Process::reattach_key`].
    pub async fn reattach(&self, key: &str) -> Result<Process> {
        self.require(Capability::Reattach)?;
        let raw = self.instance()?.reattach(key).await?;
        let (started, output_limit) = (Instant::now(), Size::mib(1));
        let how = Supervision { started, timeout: None, input: Input::Piped, terminal: true, output_limit };
        Ok(Process::supervise(self.clone(), raw, how))
    }

    /// Counts as activity against a detached sandbox's idle limit, and fails if the sandbox is gone.
    pub async fn keep_alive(&self) -> Result<()> {
        self.instance()?.keep_alive().await
    }

    /// Stops the sandbox and keeps its files, until [`resume`](Self::resume) or a `connect`.
    pub async fn pause(&self) -> Result<()> {
        self.pausing()?.pause().await
    }

    /// Makes a paused sandbox ready for commands again.
    pub async fn resume(&self) -> Result<()> {
        self.pausing()?.resume().await
    }

    /// Ends the sandbox, for every handle, and waits until it is gone. One that is already gone is success.
    pub async fn destroy(self) -> Result<()> {
        self.0.destroyed.store(true, Ordering::Relaxed);
        self.disown();
        let live = self.0.live.clone();
        finish_even_if_dropped(async move { live.destroy().await }).await
    }

    /// Destroys a sandbox whose result is in hand, and must not be lost to a failed clean-up.
    pub(crate) async fn discard(self) {
        let live = self.0.live.clone();
        live.report(self.destroy().await);
    }

    fn instance(&self) -> Result<&dyn Instance> {
        if self.0.destroyed.load(Ordering::Relaxed) {
            Err(gone(self.id()))
        } else {
            Ok(&*self.0.live.attached.instance)
        }
    }

    fn require(&self, capability: Capability) -> Result<()> {
        self.capabilities().check([capability], self.id().backend())
    }

    fn pausing(&self) -> Result<&dyn Pausing> {
        self.require(Capability::Pause)?;
        self.instance()?.pausing().ok_or_else(|| Capability::Pause.refused_by(self.id().backend()))
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sandbox").field(&format_args!("{}", self.id())).finish()
    }
}
