//! A command as a backend sees it.

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{Stream, StreamExt, stream::BoxStream};

use crate::{Env, Error, ErrorKind, Result, Signal, Size, TerminalSize};

/// What a command runs. It has no NUL and is within the limits that [`Command`](crate::Command) states.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Program {
    /// A program, looked up in the command's `PATH`, and its arguments. Never empty.
    Argv(Vec<String>),
    /// A script for bash where present, else sh. Its text must be in no process's argv, and not on its stdin.
    Shell(String),
}

/// A checked command.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SpawnRequest {
    /// What to run.
    pub program: Program,
    /// The absolute working directory.
    pub directory: String,
    /// Variables to lay over the sandbox's.
    pub env: Env,
    /// Whether the caller will write input. If not, stdin is `/dev/null`.
    pub stdin: bool,
    /// The terminal to run in. Without one the command has no controlling terminal.
    pub terminal: Option<TerminalSize>,
    /// When the runner will call [`Control::stop`]. A backend needs it only to keep the sandbox alive that long.
    pub timeout: Option<Duration>,
}

impl SpawnRequest {
    /// A request to run in `/` with no input, terminal or deadline.
    pub fn new(program: Program) -> Self {
        Self { program, directory: "/".to_owned(), env: Env::default(), stdin: false, terminal: None, timeout: None }
    }
}

/// How a command's first process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitStatus {
    /// With this code. Without [`SignalReport`](crate::Capability::SignalReport), signal n is reported as 128 + n.
    Code(i32),
    /// By this signal.
    Signal(i32),
}

/// The facts of a command's end. The runner draws the verdict. Each is `None` where the backend cannot know.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exit {
    /// How it ended.
    pub status: ExitStatus,
    /// How long it ran. Without this the runner uses its own clock.
    pub duration: Option<Duration>,
    /// User and system time.
    pub cpu_time: Option<Duration>,
    /// The peak resident size of its largest process.
    pub peak_memory: Option<Size>,
    /// The rise of the sandbox's out-of-memory counter while it ran.
    pub oom_kills: Option<u64>,
    /// The hosts that the network policy refused while it ran.
    pub denied_hosts: Option<Vec<String>>,
}

impl Exit {
    /// An end of which only the status is known.
    pub fn new(status: ExitStatus) -> Self {
        Self { status, duration: None, cpu_time: None, peak_memory: None, oom_kills: None, denied_hosts: None }
    }
}

/// What a backend reports of a running command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RawEvent {
    /// Bytes from stdout, or from the terminal.
    Stdout(Bytes),
    /// Bytes from stderr.
    Stderr(Bytes),
    /// The first process has ended and its output is delivered. Background jobs live on, with theirs discarded.
    Exit(Exit),
}

/// A started command.
#[non_exhaustive]
pub struct RawProcess {
    /// Its output, ending in one [`RawEvent::Exit`] or an error.
    ///
    /// A reader that stalls must hold back this command alone, in bounded memory. A backend that goes silent must
    /// end the stream with [`Lost`](ErrorKind::Lost) in a bounded time.
    pub events: BoxStream<'static, Result<RawEvent>>,
    /// What acts on it.
    pub control: Arc<dyn Control>,
}

impl RawProcess {
    /// Joins the two halves.
    pub fn new(events: impl Stream<Item = Result<RawEvent>> + Send + 'static, control: Arc<dyn Control>) -> Self {
        Self { events: events.boxed(), control }
    }
}

impl fmt::Debug for RawProcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawProcess").finish_non_exhaustive()
    }
}

/// Acts on a started command. Every call must work while its events go unread, and succeeds once it has ended.
#[async_trait]
pub trait Control: Send + Sync + 'static {
    /// Writes at most 256 KiB to stdin, waiting while the command does not read. Input that it never takes is dropped.
    async fn write(&self, data: Bytes) -> Result<()>;

    /// Closes stdin, after what was written. Never called for a terminal.
    async fn close_stdin(&self) -> Result<()>;

    /// Sends a signal to the command's process group.
    async fn signal(&self, signal: Signal) -> Result<()>;

    /// Ends the command's whole tree: TERM, then KILL after `grace`. It returns once they are all gone.
    ///
    /// The result says whether the first process was still running. If it was not, nothing is touched, so that
    /// the background jobs of a finished command live on.
    async fn stop(&self, grace: Duration) -> Result<bool>;

    /// Resizes the command's terminal.
    async fn resize(&self, _size: TerminalSize) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this backend cannot resize a terminal; open it at the size needed"))
    }

    /// What [`Instance::reattach`](super::Instance::reattach) finds this command by.
    fn reattach_key(&self) -> Option<String> {
        None
    }
}
