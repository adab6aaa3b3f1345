//! A running command.

#[cfg(all(test, feature = "testing"))]
mod tests;
mod watchdog;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};

pub(crate) use self::watchdog::{EndedBy, GRACE};
use self::watchdog::{PATIENCE, Watched, silent};
use crate::{
    Error, Output, Report, Result, Sandbox, Signal, Size, TerminalSize, Termination,
    backend::{Exit, RawEvent, RawProcess},
    command::Input,
    output::Capture,
    util::finish_even_if_dropped,
};

/// Something that a running command did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// It wrote to stdout or its terminal. A [`TextDecoder`](crate::TextDecoder) turns chunks into text.
    Stdout(Bytes),
    /// It wrote to stderr.
    Stderr(Bytes),
    /// It ended. This is the last event.
    Ended(Termination, Box<Report>),
}

/// How a process was asked to run.
pub(crate) struct Supervision {
    pub(crate) started: Instant,
    pub(crate) timeout: Option<Duration>,
    pub(crate) input: Input,
    pub(crate) terminal: bool,
    pub(crate) output_limit: Size,
}

/// A running command. Dropping it ends the command's whole tree.
///
/// Output that is not read holds back this command and no other. The deadline applies all the same.
///
/// ```no_run
/// # use sandbox_core::{Command, Event, Result, Sandbox};
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// let mut process = sandbox.spawn(Command::shell("make test")).await?;
/// while let Some(event) = process.next().await? {
///     match event {
///         Event::Stdout(bytes) | Event::Stderr(bytes) => println!("{} bytes", bytes.len()),
///         Event::Ended(termination, _) => println!("{termination}"),
///         _ => {}
///     }
/// }
/// # Ok(()) }
/// ```
#[must_use = "dropping a process ends it"]
pub struct Process {
    // The mutex is never contended: it only makes the process `Sync`, so that `&self` futures are `Send`.
    events: tokio::sync::Mutex<BoxStream<'static, Result<RawEvent>>>,
    handle: ProcessHandle,
    sandbox: Sandbox,
    started: Instant,
    output_limit: Size,
    /// The end as the backend gave it, kept here while the watchdog's verdict is awaited.
    exit: Option<Exit>,
    end: Option<Result<(Termination, Box<Report>)>>,
}

impl Process {
    pub(crate) fn supervise(sandbox: Sandbox, raw: RawProcess, how: Supervision) -> Self {
        let (fixed, piped) = match how.input {
            Input::Null => (None, false),
            Input::Fixed(bytes) => (Some(bytes), false),
            Input::Piped => (None, true),
        };
        let watched = Watched::start(sandbox.clone(), raw.control, how.timeout, fixed, !how.terminal);
        let writable = Arc::new(AtomicBool::new(piped || how.terminal));
        Self {
            events: raw.events.into(),
            handle: ProcessHandle { watched, writable, terminal: how.terminal },
            sandbox,
            started: how.started,
            output_limit: how.output_limit,
            exit: None,
            end: None,
        }
    }

    /// The next event, or `None` after the last. It is cancel-safe, so it may stand in a `select!`.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        if let Some(end) = &self.end {
            return end.as_ref().map(|_| None).map_err(Error::clone);
        }
        let event = self.advance().await.map_err(Error::after_start);
        match &event {
            Ok(Event::Ended(termination, report)) => self.end = Some(Ok((*termination, report.clone()))),
            Err(error) => self.end = Some(Err(error.clone())),
            Ok(_) => {}
        }
        event.map(Some)
    }

    async fn advance(&mut self) -> Result<Event> {
        let watched = &self.handle.watched;
        let exit = loop {
            if let Some(exit) = &self.exit {
                break exit;
            }
            let overdue = async {
                watched.settled().await?;
                tokio::time::sleep(PATIENCE).await;
                Err(silent())
            };
            let event = tokio::select! {
                biased;
                event = self.events.get_mut().next() => event.unwrap_or_else(|| Err(silent())),
                error = overdue => error,
            };
            match event? {
                RawEvent::Stdout(bytes) => return Ok(Event::Stdout(bytes)),
                RawEvent::Stderr(bytes) => return Ok(Event::Stderr(bytes)),
                RawEvent::Exit(exit) => self.exit = Some(exit),
            }
        };
        watched.dismiss();
        let termination = Termination::judge(exit, watched.settled().await?);
        let info = self.sandbox.info();
        let report = Report {
            duration: exit.duration.unwrap_or_else(|| self.started.elapsed()),
            cpu_time: exit.cpu_time,
            peak_memory: exit.peak_memory,
            oom_kills: exit.oom_kills,
            denied_hosts: exit.denied_hosts.clone(),
            backend: info.id.backend().to_owned(),
            image: info.image.clone(),
            profile: info.profile.clone(),
        };
        tracing::debug!(sandbox = %info.id, %termination, duration = ?report.duration, "command ended");
        Ok(Event::Ended(termination, Box::new(report)))
    }

    /// Collects the output that has not been read yet, within the command's limit, and waits for the end.
    ///
    /// A piped stdin stays open: [`close_stdin`](Self::close_stdin) first if the command reads to its end.
    pub async fn wait(mut self) -> Result<Output> {
        let (mut stdout, mut stderr) = (Capture::new(self.output_limit), Capture::new(self.output_limit));
        let (termination, report) = loop {
            if let Some(end) = self.end.take() {
                break end?;
            }
            match self.next().await? {
                Some(Event::Stdout(bytes)) => stdout.push(&bytes),
                Some(Event::Stderr(bytes)) => stderr.push(&bytes),
                Some(Event::Ended(..)) | None => {}
            }
        };
        Ok(Output { termination, stdout: stdout.finish(), stderr: stderr.finish(), report: *report })
    }

    /// The events as a stream, which ends after the last one or an error.
    pub fn into_stream(self) -> impl Stream<Item = Result<Event>> + Send + Unpin + 'static {
        stream::try_unfold(self, |mut process| async { Ok(process.next().await?.map(|event| (event, process))) })
            .boxed()
    }

    /// A handle with which another task writes to the command or stops it while this one reads.
    pub fn handle(&self) -> ProcessHandle {
        self.handle.clone()
    }

    /// See [`ProcessHandle::write`].
    pub async fn write(&self, data: impl AsRef<[u8]>) -> Result<()> {
        self.handle.write(data).await
    }

    /// See [`ProcessHandle::close_stdin`].
    pub async fn close_stdin(&self) -> Result<()> {
        self.handle.close_stdin().await
    }

    /// See [`ProcessHandle::signal`].
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        self.handle.signal(signal).await
    }

    /// See [`ProcessHandle::resize`].
    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.handle.resize(size).await
    }

    /// See [`ProcessHandle::kill`].
    pub async fn kill(&self) -> Result<()> {
        self.handle.kill().await
    }

    /// What [`Sandbox::reattach`] finds this terminal by, where the backend can.
    pub fn reattach_key(&self) -> Option<String> {
        self.handle.watched.control.reattach_key()
    }

    /// Lets go without stopping the command, so that it can be attached to again. Its deadline is lifted, and
    /// its handles no longer kill it.
    ///
    /// A command without a [`reattach_key`](Self::reattach_key) could never be found again, so it is ended instead.
    pub fn release(self) {
        if self.reattach_key().is_some() {
            self.handle.watched.dismiss();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.handle.watched.request_stop();
    }
}

impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Process").field("sandbox", self.sandbox.id()).field("end", &self.end).finish_non_exhaustive()
    }
}

/// Acts on a running command from any task. It keeps neither the command nor its sandbox alive.
///
/// Once the command has ended, signals, kills and input do nothing and succeed.
#[derive(Clone)]
pub struct ProcessHandle {
    watched: Arc<Watched>,
    writable: Arc<AtomicBool>,
    terminal: bool,
}

impl ProcessHandle {
    /// Writes to a piped stdin or a terminal, waiting while the command does not read.
    ///
    /// A command that answers as it reads stalls unless its output is read meanwhile. If the future is dropped,
    /// part of the data may have been written.
    pub async fn write(&self, data: impl AsRef<[u8]>) -> Result<()> {
        if !self.writable.load(Ordering::Relaxed) {
            return Err(Error::invalid("the command's stdin is closed; spawn it with `Command::stdin_piped`"));
        }
        self.watched.write(Bytes::copy_from_slice(data.as_ref())).await.map_err(Error::after_start)
    }

    /// Closes a piped stdin, even if the future is then dropped. In a terminal it types Ctrl-D.
    pub async fn close_stdin(&self) -> Result<()> {
        if self.terminal {
            self.write([4]).await
        } else if self.writable.swap(false, Ordering::Relaxed) {
            // A second call does nothing, so this one must go through even if it is dropped behind a slow write.
            let control = self.watched.control.clone();
            finish_even_if_dropped(async move { control.close_stdin().await }).await.map_err(Error::after_start)
        } else {
            Ok(())
        }
    }

    /// Sends a signal to the command's process group.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        self.watched.control.signal(signal).await.map_err(Error::after_start)
    }

    /// Resizes the command's terminal.
    pub async fn resize(&self, size: TerminalSize) -> Result<()> {
        if !self.terminal {
            return Err(Error::invalid("the command has no terminal; spawn it with `Command::terminal`"));
        }
        size.check()?;
        self.watched.control.resize(size).await.map_err(Error::after_start)
    }

    /// Ends the command's whole tree with TERM and, half a second later, KILL. It returns once they are gone.
    pub async fn kill(&self) -> Result<()> {
        self.watched.request_stop();
        self.watched.settled().await.map(drop)
    }
}

impl fmt::Debug for ProcessHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessHandle").field("terminal", &self.terminal).finish_non_exhaustive()
    }
}
