//! A running shell and its relay.

use std::pin::pin;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::time::{sleep, timeout};

use super::protocol::{self, Status, StatusReader, UntilMark};
use crate::output::Capture;
use crate::util::{excerpt, random_hex};
use crate::{
    Capability, Command, Error, ErrorKind, Event, Output, Process, Report, Result, Sandbox, Size, Termination,
};

/// How long our own steps may take, none of which waits for a command.
const PATIENCE: Duration = Duration::from_mins(2);

pub(super) enum Outcome {
    Finished(Output),
    EndedTheShell(Output),
    /// The shell had died before it read the script.
    NotStarted,
}

#[derive(Debug)]
pub(super) struct Live {
    sandbox: Sandbox,
    shell: Process,
    relay: Option<Process>,
    last: Status,
    /// Cleared once a report has shown that the sandbox has no allow-list, and so no refused host to ask about.
    may_deny_hosts: bool,
}

/// What has come back so far for one piece of input.
struct Answer<'a> {
    mark: &'a str,
    control: StatusReader<'a>,
    streams: [(UntilMark, Capture); 2],
    status: Option<Status>,
    shell_end: Option<Termination>,
}

impl<'a> Answer<'a> {
    fn new(mark: &'a str, limit: Size) -> Self {
        let streams = [(); 2].map(|()| (UntilMark::new(mark), Capture::new(limit)));
        Self { mark, control: StatusReader::new(mark), streams, status: None, shell_end: None }
    }

    fn is_complete(&self) -> bool {
        (self.status.is_some() || self.shell_end.is_some()) && self.streams.iter().all(|(stream, _)| stream.ended())
    }

    fn push(&mut self, stream: usize, bytes: &[u8]) {
        let (stream, capture) = &mut self.streams[stream];
        stream.feed(bytes, |bytes| capture.push(bytes));
    }

    /// Reads until the answer is complete. It may be cancelled and called again.
    async fn read(&mut self, shell: &mut Process, relay: &mut Process) -> Result<()> {
        let to_relay = relay.handle();
        let (shell_gone, gone) = tokio::sync::oneshot::channel::<()>();
        let mut shell_gone = Some(shell_gone);
        let mark = self.mark;
        // A shell that has died cannot mark the end of its output, so the relay does.
        let mut stand_in = pin!(gone.then(|_| to_relay.write(format!("{mark}\n"))).fuse());
        while !self.is_complete() {
            if self.shell_end.is_some() {
                drop(shell_gone.take());
            }
            tokio::select! {
                written = &mut stand_in => written?,
                event = shell.next(), if self.shell_end.is_none() => match event? {
                    Some(Event::Stdout(bytes)) if self.status.is_none() => self.status = self.control.feed(&bytes),
                    Some(Event::Ended(termination, _)) => self.shell_end = Some(termination),
                    None => return Err(lost("the shell has gone")),
                    Some(_) => {}
                },
                event = relay.next() => match event? {
                    Some(Event::Stdout(bytes)) => self.push(0, &bytes),
                    Some(Event::Stderr(bytes)) => self.push(1, &bytes),
                    _ => return Err(lost("the process that carries the shell's output was killed")),
                },
            }
        }
        Ok(())
    }

    /// Writes and reads at once, as a long script's first lines may fill the shell's output before its last is taken.
    async fn exchange(&mut self, input: String, shell: &mut Process, relay: &mut Process) -> Result<()> {
        let to_shell = shell.handle();
        tokio::try_join!(to_shell.write(input), self.read(shell, relay)).map(drop)
    }
}

impl Live {
    pub(super) async fn start(sandbox: &Sandbox, program: &[String]) -> Result<Self> {
        let shell = sandbox.spawn(Command::new(program).stdin_piped().no_timeout()).await?;
        shell.write(protocol::PREAMBLE).await?;
        let last = Status { code: 0, last_job: String::new() };
        let may_deny_hosts = sandbox.capabilities().contains(Capability::DeniedHosts);
        Ok(Self { sandbox: sandbox.clone(), shell, relay: None, last, may_deny_hosts })
    }

    pub(super) async fn run(&mut self, script: &str, deadline: Duration, limit: Size) -> Result<Outcome> {
        let Some(mut relay) = self.quiet_relay().await? else { return Ok(Outcome::NotStarted) };
        let (mark, started) = (random_hex(16), Instant::now());
        let mut answer = Answer::new(&mark, limit);
        let input = protocol::run(script, self.last.code, &mark);
        let timed_out = tokio::select! {
            biased;
            answered = answer.exchange(input, &mut self.shell, &mut relay) => answered.map(|()| false)?,
            () = sleep(deadline) => true,
        };
        if timed_out {
            let to_shell = self.shell.handle();
            patiently(async { tokio::try_join!(to_shell.kill(), answer.read(&mut self.shell, &mut relay)) }).await?;
        }

        let mut termination = match (&answer.status, answer.shell_end) {
            _ if timed_out => Termination::TimedOut,
            (Some(status), _) => Termination::Exited(status.code),
            (None, Some(end)) if answer.control.started() => end,
            (None, _) => return Ok(Outcome::NotStarted),
        };
        let ended = timed_out || answer.shell_end.is_some();
        let mut report = self.report(started.elapsed());
        let new_job = answer.status.as_ref().is_some_and(|status| status.last_job != self.last.last_job);
        if self.relay_may_explain(termination) {
            // The relay's own report covers the sandbox since it started, which was at the last such failure.
            let seen = retire(relay).await?;
            if termination == Termination::Exited(137) && seen.oom_kills > Some(0) {
                termination = Termination::OutOfMemory;
            }
            self.may_deny_hosts = seen.denied_hosts.is_some();
            (report.oom_kills, report.denied_hosts) = (seen.oom_kills, seen.denied_hosts);
        } else if ended || new_job || answer.streams.iter().any(|(stream, _)| stream.overrun()) {
            retire(relay).await?;
        } else {
            self.relay = Some(relay);
        }

        if let Some(status) = answer.status {
            self.last = status;
        }
        let [stdout, stderr] = answer.streams.map(|(_, capture)| capture.finish());
        let output = Output { termination, stdout, stderr, report };
        Ok(if ended { Outcome::EndedTheShell(output) } else { Outcome::Finished(output) })
    }

    fn relay_may_explain(&self, termination: Termination) -> bool {
        (!termination.success() && self.may_deny_hosts)
            || (termination == Termination::Exited(137) && self.sandbox.capabilities().contains(Capability::OomReport))
    }

    fn report(&self, duration: Duration) -> Report {
        let info = self.sandbox.info();
        let (backend, image, profile) = (info.id.backend().to_owned(), info.image.clone(), info.profile.clone());
        Report { duration, backend, image, profile, ..Report::default() }
    }

    /// A relay that only the shell writes to, or `None` if the shell turns out to be dead.
    async fn quiet_relay(&mut self) -> Result<Option<Process>> {
        if let Some(mut relay) = self.relay.take() {
            // Output between commands is from a job that left no trace in `$!`, such as `(server &)`.
            match relay.next().now_or_never() {
                None => return Ok(Some(relay)),
                Some(Ok(_)) => drop(retire(relay).await?),
                Some(Err(_)) => return Ok(None),
            }
        }
        patiently(self.attach_relay()).await
    }

    async fn attach_relay(&mut self) -> Result<Option<Process>> {
        let command = Command::new(["sh", "-c", protocol::RELAY, "sh", &random_hex(8)]);
        let mut relay = self.sandbox.spawn(command.stdin_piped().no_timeout()).await?;
        let folder = first_line(&mut relay).await?;
        let mark = random_hex(16);
        let mut answer = Answer::new(&mark, Size::bytes(0));
        answer.exchange(protocol::attach(&folder, &mark), &mut self.shell, &mut relay).await?;
        let (Some(status), None) = (answer.status, answer.shell_end) else { return Ok(None) };
        self.last.last_job = status.last_job;
        relay.write("\n").await?;
        Ok(Some(relay))
    }
}

/// Ends a relay's first process. Its `cat`s live on as background jobs do, until the last writer has gone.
async fn retire(relay: Process) -> Result<Report> {
    patiently(async {
        relay.close_stdin().await?;
        Ok(relay.wait().await?.report)
    })
    .await
}

async fn first_line(relay: &mut Process) -> Result<String> {
    let (mut line, mut complaint) = (Vec::new(), Capture::new(Size::kib(1)));
    while line.len() <= 4096 {
        match relay.next().await? {
            Some(Event::Stdout(bytes)) => line.extend_from_slice(&bytes),
            Some(Event::Stderr(bytes)) => complaint.push(&bytes),
            _ => break,
        }
        if let Some(folder) = line.strip_suffix(b"\n") {
            return Ok(String::from_utf8_lossy(folder).into_owned());
        }
    }
    let message = format!(
        "the shell needs `mkfifo`, `cat`, room in TMPDIR and three free processes: {}",
        excerpt(complaint.finish().text().trim())
    );
    Err(Error::new(ErrorKind::Other, message))
}

async fn patiently<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(PATIENCE, step).await.unwrap_or_else(|_| Err(lost("the shell does not answer")))
}

fn lost(cause: &str) -> Error {
    Error::new(ErrorKind::Lost, format!("{cause}, so the command's outcome is unknown; the next one gets a new shell"))
}
