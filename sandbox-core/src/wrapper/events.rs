//! Reads a transport's stream as one command's start, output and end.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use tokio::time::{sleep, timeout};

use super::{
    Raw,
    control::Handle,
    report::{Ended, Piece, Refusal, Scanner, Started},
    transport::{Head, cut},
};
use crate::{
    Error, ErrorKind, Result,
    backend::{Exit, ExitStatus, Program, RawEvent, SpawnRequest},
    util::excerpt,
};

const START_LIMIT: Duration = Duration::from_mins(2);
/// How long a stream may be silent after its command was stopped.
const END_LIMIT: Duration = Duration::from_mins(1);
/// A stream that is read to its end leaves its connection fit for the next command. One that a background job
/// holds open has no end, so the result waits only this long.
const DRAIN_BEFORE_RESULT: Duration = Duration::from_millis(200);
const DRAIN_AFTER_RESULT: Duration = Duration::from_secs(5);

pub(super) struct Events {
    raw: BoxStream<'static, Result<Raw>>,
    stdout: Scanner,
    stderr: Scanner,
    terminal: bool,
    ready: VecDeque<RawEvent>,
    stderr_closed: bool,
    ended: Option<Ended>,
}

impl Events {
    pub(super) fn new(raw: BoxStream<'static, Result<Raw>>, token: &str, terminal: bool) -> Self {
        let (stdout, stderr) = (Scanner::new(token), Scanner::new(token));
        let raw = raw.fuse().boxed();
        Self { raw, stdout, stderr, terminal, ready: VecDeque::new(), stderr_closed: terminal, ended: None }
    }

    /// Reads up to the report that the command has started.
    pub(super) async fn start(&mut self, request: &SpawnRequest) -> Result<Started> {
        let silent = || Error::new(ErrorKind::Lost, "the sandbox did not start the command in 2 minutes; destroy it");
        timeout(START_LIMIT, self.read_start(request)).await.map_err(|_| silent())?
    }

    async fn read_start(&mut self, request: &SpawnRequest) -> Result<Started> {
        let (mut noise, mut early) = (Head::default(), 0);
        loop {
            match self.stdout.next_piece() {
                Some(Piece::Started(started)) => return Ok(started),
                Some(Piece::Refused(refusal)) => {
                    let _ = timeout(DRAIN_BEFORE_RESULT, drain(&mut self.raw)).await;
                    return Err(refused(refusal, request));
                }
                Some(Piece::Output(bytes)) => noise.add(&bytes),
                // The wrapper's child was killed before it could say that it had started.
                Some(Piece::Closed | Piece::Ended(_)) => return Err(not_started(&noise)),
                None => match self.raw.next().await.ok_or_else(cut)?.map_err(Error::after_start)? {
                    Raw::Stdout(bytes) => self.stdout.feed(bytes),
                    // The two streams are not ordered, so this can already be the command's.
                    Raw::Stderr(bytes) => {
                        noise.add(&bytes);
                        early += bytes.len();
                        if early > 16 << 20 {
                            let message = "the sandbox sent 16 MiB before the command's start; destroy it";
                            return Err(Error::new(ErrorKind::Protocol, message).after_start());
                        }
                        self.stderr.feed(bytes);
                        self.sort_stderr();
                    }
                    Raw::End(_) => return Err(not_started(&noise)),
                },
            }
        }
    }

    fn sort_stderr(&mut self) {
        while let Some(piece) = self.stderr.next_piece() {
            match piece {
                Piece::Output(bytes) if !self.stderr_closed => self.ready.push_back(RawEvent::Stderr(bytes)),
                Piece::Closed => self.stderr_closed = true,
                _ => {}
            }
        }
    }

    fn sort_stdout(&mut self) {
        while let Some(piece) = self.stdout.next_piece() {
            match piece {
                _ if self.ended.is_some() => {}
                Piece::Output(bytes) => self.ready.push_back(RawEvent::Stdout(bytes)),
                Piece::Ended(ended) => self.ended = Some(ended),
                _ => {}
            }
        }
    }

    pub(super) fn into_stream(self, handle: Arc<Handle>, parked: bool) -> impl Stream<Item = Result<RawEvent>> {
        let release = parked.then_some(if self.terminal { "hang-up" } else { "release" });
        stream::unfold(Some(Running { events: self, handle, release, code: None }), |running| async {
            let mut running = running?;
            let event = running.next().await.map_err(Error::after_start);
            let more = matches!(event, Ok(RawEvent::Stdout(_) | RawEvent::Stderr(_)));
            Some((event, more.then_some(running)))
        })
    }
}

struct Running {
    events: Events,
    handle: Arc<Handle>,
    /// The verb that ends a parked wrapper, until it has been sent.
    release: Option<&'static str>,
    /// The wrapper's own exit code, once the transport has given it.
    code: Option<i32>,
}

impl Running {
    async fn next(&mut self) -> Result<RawEvent> {
        loop {
            self.events.sort_stdout();
            if let Some(event) = self.events.ready.pop_front() {
                return Ok(event);
            }
            match (self.events.ended, self.code) {
                (Some(ended), code) if self.events.stderr_closed || code.is_some() => {
                    return Ok(RawEvent::Exit(self.reported_end(ended).await));
                }
                (_, Some(code)) => return self.unreported_end(code).await.map(RawEvent::Exit),
                _ => self.read().await?,
            }
        }
    }

    async fn read(&mut self) -> Result<()> {
        let (events, mut stopped) = (&mut self.events, self.handle.stopped.subscribe());
        let overdue = async {
            let _ = stopped.wait_for(|stopped| *stopped).await;
            sleep(END_LIMIT).await;
        };
        let raw = tokio::select! {
            biased;
            raw = events.raw.next() => raw.ok_or_else(cut)??,
            () = overdue => {
                self.handle.order("kill").await?;
                let message = "the command was stopped but its end was never reported, so its outcome is unknown";
                return Err(Error::new(ErrorKind::Lost, message));
            }
        };
        match raw {
            Raw::Stdout(bytes) => events.stdout.feed(bytes),
            Raw::Stderr(bytes) => {
                events.stderr.feed(bytes);
                events.sort_stderr();
            }
            Raw::End(code) => {
                self.code = Some(code);
                events.ready.extend(events.stdout.take_rest().filter(|_| events.ended.is_none()).map(RawEvent::Stdout));
                events.ready.extend(events.stderr.take_rest().filter(|_| !events.stderr_closed).map(RawEvent::Stderr));
            }
        }
        Ok(())
    }

    async fn reported_end(&mut self, ended: Ended) -> Exit {
        self.handle.ended.send_replace(true);
        if let Some(verb) = self.release {
            // The result is known, whatever has become of the sandbox since.
            let _ = self.handle.order(verb).await;
            self.release = None;
        } else if timeout(DRAIN_BEFORE_RESULT, drain(&mut self.events.raw)).await.is_err() {
            let mut raw = std::mem::replace(&mut self.events.raw, stream::empty().boxed());
            tokio::spawn(async move { timeout(DRAIN_AFTER_RESULT, drain(&mut raw)).await });
        }
        let mut exit = Exit::new(ExitStatus::Code(ended.status.into()));
        (exit.cpu_time, exit.oom_kills) = (Some(ended.cpu_time), ended.oom_kills);
        exit
    }

    /// The wrapper was killed, or could not write its report and exited with the command's code instead.
    async fn unreported_end(&mut self, code: i32) -> Result<Exit> {
        self.release = None;
        match code {
            0..=128 => Ok(Exit::new(ExitStatus::Code(code))),
            // Nothing watches the command any more. Killing what is left of it makes this report true, and fails
            // if it was the whole sandbox that died.
            129..=192 => match self.handle.order("kill").await {
                Ok(_) => Ok(Exit::new(ExitStatus::Signal(code - 128))),
                Err(error) if error.kind() == ErrorKind::Lost => Err(error),
                Err(error) => Err(cut().with_source(error)),
            },
            _ => Err(cut()),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.handle.ended.send_replace(true);
        if let (Some(verb), Ok(runtime)) = (self.release, tokio::runtime::Handle::try_current()) {
            let handle = self.handle.clone();
            runtime.spawn(async move { handle.order(verb).await });
        }
    }
}

async fn drain(raw: &mut BoxStream<'static, Result<Raw>>) {
    while let Some(Ok(_)) = raw.next().await {}
}

fn refused(refusal: Refusal, request: &SpawnRequest) -> Error {
    let program = excerpt(match &request.program {
        Program::Argv(argv) => argv.first().map_or("", String::as_str),
        Program::Shell(_) => "sh",
    });
    let directory = excerpt(&request.directory);
    let (kind, message) = match refusal {
        Refusal::Missing => (
            ErrorKind::ProgramNotFound,
            format!("the sandbox has no program {program}; check the name and PATH, or use an image that has it"),
        ),
        Refusal::Denied => {
            (ErrorKind::NotExecutable, format!("{program} cannot be executed; check that it is a file with mode +x"))
        }
        Refusal::Directory => {
            (ErrorKind::DirectoryNotFound, format!("the sandbox has no directory {directory}; make it first"))
        }
        Refusal::DirectoryDenied => {
            (ErrorKind::PermissionDenied, format!("the commands' user may not enter {directory}; change its mode"))
        }
        Refusal::Script => {
            (ErrorKind::Other, "the script's temporary file was removed before it could run; run it again".into())
        }
        Refusal::Fork => {
            (ErrorKind::Busy, "the sandbox has reached its limit of processes; stop some, or raise the limit".into())
        }
    };
    Error::new(kind, message)
}

fn not_started(noise: &Head) -> Error {
    let text = String::from_utf8_lossy(&noise.0).to_lowercase();
    let said = noise.excerpt();
    if text.contains("/bin/sh") && (text.contains("no such file") || text.contains("not found")) {
        let message = format!("commands here need /bin/sh ({said}); use an image that has a shell");
        return Error::new(ErrorKind::Unsupported, message);
    }
    let message = format!("the sandbox could not start a shell ({said}); it may be out of processes or memory");
    Error::new(ErrorKind::Busy, message)
}
