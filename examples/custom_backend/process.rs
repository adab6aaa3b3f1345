//! One command: its start, its events and what acts on it.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::stream;
use rustix::process::{Pid, Signal as OsSignal, kill_process};
use sandbox_runner::backend::{Control, Exit, ExitStatus, RawEvent, RawProcess, async_trait};
use sandbox_runner::{Error, ErrorKind, Result, Signal};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{ChildStdin, Command};
use tokio::sync::{Mutex, mpsc, watch};

/// A variable that a command's descendants inherit. One could shed it, so this backend does not offer `TreeKill`.
pub(crate) const MARK: &str = "JAIL_MARK";

/// Says in one letter whether the command can start, as that must be an error and not an exit code.
pub(crate) const LAUNCHER: &str = r#"cd "$1" 2>/dev/null || { printf D; exit; }; shift
case $1 in */*) program=$1 ;; *) program=$(command -v "$1") ;; esac
case $program in
  '') printf P; exit ;;
  */*) [ -e "$program" ] || { printf P; exit; }; [ -f "$program" ] && [ -x "$program" ] || { printf X; exit; } ;;
esac
printf S; exec "$@""#;

const POLL: Duration = Duration::from_millis(10);

struct Running {
    mark: String,
    /// Bubblewrap's own process, which must be spared so that it can report the command's status.
    monitor: Option<u32>,
    stdin: Mutex<Option<ChildStdin>>,
    ended: watch::Receiver<bool>,
}

pub(crate) async fn start(mut command: Command, stdin: bool, mark: String) -> Result<RawProcess> {
    command.stdin(if stdin { Stdio::piped() } else { Stdio::null() }).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| Error::io("cannot start setsid", error))?;
    let (mut stdout, stderr) = (child.stdout.take().expect("piped"), child.stderr.take().expect("piped"));
    match stdout.read_u8().await {
        Ok(b'S') => {}
        Ok(b'D') => return Err(Error::new(ErrorKind::DirectoryNotFound, "the directory does not exist")),
        Ok(b'P') => return Err(Error::new(ErrorKind::ProgramNotFound, "the program does not exist")),
        Ok(b'X') => return Err(Error::new(ErrorKind::NotExecutable, "the program cannot be executed")),
        _ => return Err(Error::new(ErrorKind::Unavailable, "bubblewrap does not work here; see `sandbox doctor`")),
    }

    // The channel is short, so a caller that stops reading holds the command back in bounded memory.
    let ((sender, mut events), (end, ended)) = (mpsc::channel(4), watch::channel(false));
    let control = Running { mark, monitor: child.id(), stdin: Mutex::new(child.stdin.take()), ended: ended.clone() };
    tokio::spawn(async move {
        let wait = async {
            let status = child.wait().await;
            end.send_replace(true);
            status
        };
        let (status, (), ()) = tokio::join!(
            wait,
            forward(stdout, RawEvent::Stdout, &sender, ended.clone()),
            forward(stderr, RawEvent::Stderr, &sender, ended),
        );
        let code = status.map(|status| status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()));
        let exit = code.map(|code| RawEvent::Exit(Exit::new(ExitStatus::Code(code))));
        sender.send(exit.map_err(|error| Error::io("cannot wait for the command", error))).await.ok();
    });
    Ok(RawProcess::new(stream::poll_fn(move |context| events.poll_recv(context)), Arc::new(control)))
}

/// Passes on what the command wrote before its end, and discards what its background jobs write later.
async fn forward(
    mut pipe: impl AsyncRead + std::os::fd::AsFd + Unpin + Send + 'static,
    event: fn(Bytes) -> RawEvent,
    events: &mpsc::Sender<Result<RawEvent>>,
    mut ended: watch::Receiver<bool>,
) {
    loop {
        let mut chunk = Vec::with_capacity(64 << 10);
        let last = tokio::select! {
            biased;
            () = async { drop(ended.wait_for(|ended| *ended).await) } => true,
            read = pipe.read_buf(&mut chunk) => !matches!(read, Ok(1..)),
        };
        if last {
            let waiting = rustix::io::ioctl_fionread(&pipe).unwrap_or_default();
            (&mut pipe).take(waiting).read_to_end(&mut chunk).await.ok();
        }
        if !chunk.is_empty() {
            events.send(Ok(event(chunk.into()))).await.ok();
        }
        if last {
            tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
            return;
        }
    }
}

/// The processes whose mark starts with `mark`.
fn marked(mark: &str) -> Vec<Pid> {
    let wanted = format!("{MARK}={mark}");
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let variables = std::fs::read(entry.path().join("environ")).ok()?;
            variables.split(|byte| *byte == 0).any(|variable| variable.starts_with(wanted.as_bytes())).then_some(pid)
        })
        .collect()
}

/// Sends a signal to the marked processes other than `spared`, and says whether there were any.
fn send(mark: &str, signal: OsSignal, spared: Option<u32>) -> bool {
    let mut targets = marked(mark);
    targets.retain(|pid| Some(pid.as_raw_nonzero().get().cast_unsigned()) != spared);
    for pid in &targets {
        kill_process(*pid, signal).ok();
    }
    !targets.is_empty()
}

pub(crate) async fn kill_marked(mark: &str) {
    // A process shows no variables while it is in `exec`, so one quiet look is not enough.
    let mut quiet_looks = 0;
    while quiet_looks < 3 {
        quiet_looks = if send(mark, OsSignal::KILL, None) { 0 } else { quiet_looks + 1 };
        tokio::time::sleep(POLL).await;
    }
}

#[async_trait]
impl Control for Running {
    async fn write(&self, data: Bytes) -> Result<()> {
        if let Some(stdin) = &mut *self.stdin.lock().await {
            let mut ended = self.ended.clone();
            tokio::select! {
                _ = stdin.write_all(&data) => {}
                _ = ended.wait_for(|ended| *ended) => {}
            }
        }
        Ok(())
    }

    async fn close_stdin(&self) -> Result<()> {
        self.stdin.lock().await.take();
        Ok(())
    }

    async fn signal(&self, signal: Signal) -> Result<()> {
        if let Some(signal) = OsSignal::from_named_raw(signal.linux_number()).filter(|_| !*self.ended.borrow()) {
            send(&self.mark, signal, self.monitor);
        }
        Ok(())
    }

    async fn stop(&self, grace: Duration) -> Result<bool> {
        if *self.ended.borrow() {
            return Ok(false);
        }
        let asked = Instant::now();
        send(&self.mark, OsSignal::TERM, self.monitor);
        while asked.elapsed() < grace && !marked(&self.mark).is_empty() {
            tokio::time::sleep(POLL).await;
        }
        kill_marked(&self.mark).await;
        Ok(true)
    }
}
