//! A command that runs under the guest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream;
use sandbox_core::backend::{Control, Env, Exit, ExitStatus, Program, RawEvent, RawProcess, SpawnRequest};
use sandbox_core::util::excerpt;
use sandbox_core::{Error, ErrorKind, Result, Signal, Size, TerminalSize};
use sandbox_egress::DeniedWatch;

use super::channel::Channel;
use super::connection::Connection;
use super::errors::{describe, failed};
use super::slot::{Arrival, Last};
use crate::wire::{self, MAX_SPAWN, Message, Spawn, Step, Winsize};

struct Running {
    channel: Channel,
    connection: Arc<Connection>,
    /// Whether stdin is still open. The lock also keeps two writers' bytes apart.
    stdin: tokio::sync::Mutex<bool>,
    started: Instant,
    denied: Option<DeniedWatch>,
}

fn winsize(size: TerminalSize) -> Winsize {
    Winsize { rows: size.rows, columns: size.columns }
}

/// `layers` are the variables under the request's own, the lowest first.
pub(super) async fn spawn(
    connection: &Arc<Connection>,
    request: &SpawnRequest,
    layers: [&Env; 2],
    denied: Option<DeniedWatch>,
) -> Result<RawProcess> {
    let variables = layers.into_iter().chain([&request.env]).flat_map(Env::iter);
    let variables: Vec<String> = variables.map(|(name, value)| [name, "=", value].concat()).collect();
    let (argv, script) = match &request.program {
        Program::Argv(argv) => (argv.iter().map(String::as_bytes).collect(), None),
        Program::Shell(script) => (Vec::new(), Some(script.as_bytes())),
    };
    let command = Spawn {
        argv,
        script,
        env: variables.iter().map(String::as_bytes).collect(),
        directory: request.directory.as_bytes(),
        stdin: request.stdin,
        terminal: request.terminal.map(winsize),
    };
    let texts = command.argv.iter().chain(&command.env).chain(&command.script).chain([&command.directory]);
    if texts.map(|text| text.len() + 4).sum::<usize>() > MAX_SPAWN - 64 {
        return Err(Error::new(ErrorKind::TooLarge, "the command takes over 32 MiB; write the data to a file"));
    }
    let started = Instant::now();
    let channel = connection.request(&[Message::Spawn { command }])?;
    match channel.receive().await? {
        Arrival::Started => {}
        Arrival::Last(Last::Failed { step, errno, .. }) => return Err(not_started(request, &step, errno)),
        _ => return Err(channel.unexpected()),
    }
    let stdin = (request.stdin || request.terminal.is_some()).into();
    let running = Arc::new(Running { channel, connection: connection.clone(), stdin, started, denied });
    let events = stream::unfold(Some(running.clone()), |running| async {
        let running = running?;
        let event = running.next_event().await;
        let goes_on = matches!(event, Ok(RawEvent::Stdout(_) | RawEvent::Stderr(_)));
        Some((event, goes_on.then_some(running)))
    });
    Ok(RawProcess::new(events, running))
}

fn not_started(request: &SpawnRequest, step: &Step, errno: i32) -> Error {
    let program = match &request.program {
        Program::Argv(argv) => excerpt(argv.first().map_or("", String::as_str)),
        Program::Shell(_) => "the shell".to_owned(),
    };
    let (kind, cause) = describe(errno);
    let (kind, message) = match (step, kind) {
        (Step::Shell, _) => (
            ErrorKind::ProgramNotFound,
            "the sandbox has no shell, neither bash nor sh; give the program and its arguments instead".to_owned(),
        ),
        (Step::Directory, _) => (
            if kind == ErrorKind::PermissionDenied { kind } else { ErrorKind::DirectoryNotFound },
            format!("cannot run in the directory {}: {cause}; make it, or choose another", excerpt(&request.directory)),
        ),
        (Step::Program, ErrorKind::NotFound | ErrorKind::InvalidInput) => (
            ErrorKind::ProgramNotFound,
            format!("{program}, or its interpreter, is not in the sandbox; install it, or check the name and PATH"),
        ),
        (Step::Program, ErrorKind::PermissionDenied) => (
            ErrorKind::NotExecutable,
            format!(
                "cannot execute {program}: permission denied; it must be a file with the execute bit, outside /tmp"
            ),
        ),
        (Step::Program, ErrorKind::TooLarge | ErrorKind::Busy) => (kind, format!("cannot execute {program}: {cause}")),
        (Step::Program, _) => (ErrorKind::NotExecutable, format!("cannot execute {program}: {cause}")),
        _ => return failed(&format!("start {program}"), step, errno, ""),
    };
    Error::new(kind, message)
}

impl Running {
    async fn next_event(&self) -> Result<RawEvent> {
        match self.channel.receive().await? {
            Arrival::Data { stderr: false, bytes } => Ok(RawEvent::Stdout(bytes)),
            Arrival::Data { stderr: true, bytes } => Ok(RawEvent::Stderr(bytes)),
            Arrival::Last(Last::Exited(exit, at)) => Ok(RawEvent::Exit(self.report(&exit, at))),
            _ => Err(self.channel.unexpected()),
        }
    }

    fn report(&self, facts: &wire::Exit, at: Instant) -> Exit {
        let mut exit = Exit::new(match facts.status & 0x7f {
            0 => ExitStatus::Code(facts.status >> 8 & 0xff),
            signal => ExitStatus::Signal(signal),
        });
        exit.duration = Some(at.saturating_duration_since(self.started));
        exit.cpu_time = Some(Duration::from_micros(facts.cpu_micros));
        exit.peak_memory = Some(Size::bytes(facts.peak_memory));
        exit.oom_kills = facts.oom_kills;
        exit.denied_hosts = self.denied.as_ref().map(DeniedWatch::hosts);
        exit
    }
}

#[async_trait]
impl Control for Running {
    async fn write(&self, data: Bytes) -> Result<()> {
        let open = self.stdin.lock().await;
        if *open { self.channel.send(&data).await } else { Ok(()) }
    }

    async fn close_stdin(&self) -> Result<()> {
        if std::mem::take(&mut *self.stdin.lock().await) { self.channel.notify(Message::Eof) } else { Ok(()) }
    }

    async fn signal(&self, signal: Signal) -> Result<()> {
        self.channel.notify(Message::Signal { number: signal.linux_number() as u8 })
    }

    async fn stop(&self, grace: Duration) -> Result<bool> {
        if !self.channel.is_open()? {
            return Ok(false);
        }
        stop(&self.connection, Some(self.channel.id), grace).await
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.channel.notify(Message::Resize { size: winsize(size) })
    }
}

/// Ends one command's tree, or every process, and says whether there was anything to end.
pub(super) async fn stop(connection: &Arc<Connection>, target: Option<u32>, grace: Duration) -> Result<bool> {
    let grace_millis = grace.as_millis().try_into().unwrap_or(u32::MAX);
    let channel = connection.request(&[Message::Stop { target, grace_millis }])?;
    match channel.answer().await? {
        Last::Stopped(was_running) => Ok(was_running),
        _ => Err(channel.unexpected()),
    }
}
