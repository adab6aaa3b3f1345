//! What a backend supplies.

use std::{
    fmt::{self, Debug},
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream::BoxStream};

use super::launch;
use crate::{Error, ErrorKind, Result, TerminalSize, backend::Env, util::excerpt};

/// A process to start, in any directory that exists.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// The program, by its absolute path, and its arguments.
    pub argv: Vec<String>,
    /// Variables to lay over the sandbox's own.
    pub env: Env,
    /// Whether input will be written.
    pub stdin: bool,
    /// The terminal to run in, whose session the process must lead.
    pub terminal: Option<TerminalSize>,
    /// Whether it only signals other processes. As root it also reaches those that `sudo` started.
    pub housekeeping: bool,
}

/// What a transport reports of a process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Raw {
    /// Bytes from stdout, or from the terminal.
    Stdout(Bytes),
    /// Bytes from stderr.
    Stderr(Bytes),
    /// The exit code, or 128 + n for signal n. It may wait for background jobs to close the pipes.
    End(i32),
}

/// A started process.
pub struct Channel {
    /// Its output. One that is cut or silent yields an error. Dropping it discards further output.
    pub events: BoxStream<'static, Result<Raw>>,
    /// Its input.
    pub input: Arc<dyn Input>,
}

impl Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel").finish_non_exhaustive()
    }
}

/// The input of a process. Each call succeeds if the process has gone or has closed its input.
#[async_trait]
pub trait Input: Send + Sync + 'static {
    /// Writes to stdin, or to the terminal.
    async fn write(&self, data: Bytes) -> Result<()>;

    /// Closes stdin. Never called for a terminal.
    async fn close(&self) -> Result<()>;

    /// Resizes the terminal.
    async fn resize(&self, size: TerminalSize) -> Result<()>;

    /// What [`Transport::reattach`] finds the process by.
    fn reattach_key(&self) -> Option<String> {
        None
    }
}

/// The arguments of the shell function `obey` in [`SWEEP`](super::SWEEP): words of letters, digits and `-`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Order(String);

impl Order {
    pub(super) fn new(words: String) -> Self {
        Self(words)
    }

    /// The words, with a space between them.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Runs processes in one sandbox.
#[async_trait]
pub trait Transport: Debug + Send + Sync + 'static {
    /// Starts a process, once.
    async fn start(&self, launch: Launch) -> Result<Channel>;

    /// Calls `obey` inside and returns its status. By default that takes a new process.
    async fn obey(&self, order: Order) -> Result<i32> {
        Ok(finish(self.start(launch::sweep(&order)).await?.events).await?.code)
    }

    /// Attaches again to a terminal, by its [`Input::reattach_key`].
    async fn reattach(&self, _key: &str) -> Result<Channel> {
        Err(Error::new(ErrorKind::Unsupported, "this backend cannot attach again to a terminal; open a new one"))
    }
}

/// The start of a stream, enough to explain a failure.
#[derive(Debug, Default)]
pub(super) struct Head(pub Vec<u8>);

impl Head {
    pub(super) fn add(&mut self, bytes: &[u8]) {
        self.0.extend(bytes.iter().take(4096 - self.0.len()));
    }

    pub(super) fn excerpt(&self) -> String {
        excerpt(String::from_utf8_lossy(&self.0).trim())
    }
}

/// How a short process of our own went.
#[derive(Debug, Default)]
pub(super) struct Finished {
    pub code: i32,
    pub stdout: Head,
    pub stderr: Head,
}

pub(super) async fn finish(mut events: BoxStream<'static, Result<Raw>>) -> Result<Finished> {
    let mut finished = Finished::default();
    loop {
        match events.next().await.ok_or_else(cut)?? {
            Raw::Stdout(bytes) => finished.stdout.add(&bytes),
            Raw::Stderr(bytes) => finished.stderr.add(&bytes),
            Raw::End(code) => return Ok(Finished { code, ..finished }),
        }
    }
}

pub(super) fn cut() -> Error {
    Error::new(ErrorKind::Lost, "the command's stream was cut, so its outcome is unknown; check the sandbox")
}
