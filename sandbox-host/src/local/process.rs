//! Waiting for a command, and acting on it while it runs.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use rustix::process::{Pid, Signal as Number, WaitId, WaitIdOptions};
use sandbox_core::backend::{Control, Exit, ExitStatus, RawProcess};
use sandbox_core::util::lock;
use sandbox_core::{Error, ErrorKind, Result, Signal, Size, TerminalSize};
use sandbox_egress::DeniedWatch;
use tokio::net::unix::pipe::Sender;
use tokio::sync::watch;

use super::confine::Tree;
use super::stdio::{self, Ends};
use super::{Local, output};
use crate::host::blocking;
use crate::launch;
use crate::state::KILL_PATIENCE;

/// The sandbox's counters as they were before a command.
pub(super) struct Watch {
    started: Instant,
    oom_kills: Option<u64>,
    denied: Option<DeniedWatch>,
}

impl Watch {
    pub(super) fn begin(local: &Local) -> Self {
        let denied = local.shared.egress.as_ref().map(|(proxy, _)| proxy.watch_denied());
        Self { started: Instant::now(), oom_kills: local.shared.confinement.oom_kills(), denied }
    }

    fn finish(self, local: &Local, mut exit: Exit) -> Result<Exit> {
        local.site.check_alive().map_err(Error::after_start)?;
        exit.duration = Some(self.started.elapsed());
        exit.oom_kills = local.shared.confinement.oom_kills().zip(self.oom_kills).map(|(now, before)| now - before);
        exit.denied_hosts = self.denied.map(|denied| denied.hosts());
        Ok(exit)
    }
}

/// The news of a command's end.
#[derive(Clone)]
pub(super) struct Ending(watch::Receiver<Option<Result<Exit>>>);

impl Ending {
    pub(super) fn has_come(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub(super) async fn wait(&self) -> Result<Exit> {
        let exit = self.0.clone().wait_for(Option::is_some).await.ok().and_then(|exit| exit.clone());
        exit.unwrap_or_else(|| Err(unknown_end()))
    }
}

struct Running {
    tree: Tree,
    /// Held while the leader's id is used, and set as that id is released.
    reaped: Mutex<bool>,
}

struct Controller {
    running: Arc<Running>,
    input: Mutex<Option<Arc<Sender>>>,
    ending: Ending,
}

/// Takes charge of a command that has just started. If that fails, the command is killed.
pub(super) fn supervise(local: Local, tree: Tree, ends: Ends, watch: Watch) -> Result<RawProcess> {
    let running = Arc::new(Running { tree, reaped: Mutex::new(false) });
    let (sender, receiver) = watch::channel(None);
    let ending = Ending(receiver);
    let failed = |error: Error| {
        running.kill();
        error.after_start()
    };
    let unwatched = |error| failed(Error::io("cannot follow the command", error));

    let (waited, sandbox) = (running.clone(), local.clone());
    let waiter = launch::in_background(move || {
        sender.send_replace(Some(waited.wait().and_then(|exit| watch.finish(&sandbox, exit))));
        drop(sandbox);
        waited.tree.forget_when_empty();
    });
    waiter.map_err(unwatched).inspect_err(|_| _ = launch::reap(running.tree.leader))?;
    // A `destroy` that looked for processes just before this one existed has removed the record by now.
    local.site.check_alive().map_err(failed)?;

    let input = ends
        .input
        .map(|input| Sender::from_owned_fd_unchecked(output::nonblocking(input)?))
        .transpose()
        .map_err(unwatched)?;
    let events = output::events(ends.stdout, ends.stderr, ending.clone()).map_err(unwatched)?;
    if local.shared.idle.is_some() {
        tokio::spawn(keep_active(local, ending.clone()));
    }
    Ok(RawProcess::new(events, Arc::new(Controller { running, input: Mutex::new(input.map(Arc::new)), ending })))
}

/// A running command counts as activity for as long as its caller lives.
async fn keep_active(local: Local, ending: Ending) {
    let Some(idle) = &local.shared.idle else { return };
    idle.touch();
    while tokio::time::timeout(idle.limit / 4, ending.wait()).await.is_err() {
        idle.touch();
    }
    idle.touch();
}

impl Running {
    /// Blocks until the leader ends.
    fn wait(&self) -> Result<Exit> {
        let leader = self.tree.leader;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        _ = rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(leader), options));
        let mut reaped = lock(&self.reaped);
        *reaped = true;
        reap_with_usage(leader).ok_or_else(unknown_end)
    }

    fn signal_group(&self, signal: Number) {
        let reaped = lock(&self.reaped);
        if !*reaped {
            _ = rustix::process::kill_process_group(self.tree.leader, signal);
        }
    }

    /// Blocks until the tree is gone or `patience` is over, sending `signal` again at each look.
    fn outlast(&self, signal: Option<Number>, patience: Duration) -> bool {
        let (began, mut pause) = (Instant::now(), Duration::from_micros(500));
        while self.tree.signal(signal) {
            let Some(left) = patience.checked_sub(began.elapsed()) else { return false };
            std::thread::sleep(pause.min(left));
            pause = (pause * 2).min(Duration::from_millis(25));
        }
        true
    }

    fn kill(&self) -> bool {
        // A signal to a group cannot be outrun by forking, which makes short work of the usual fork loop.
        self.signal_group(Number::KILL);
        self.outlast(Some(Number::KILL), KILL_PATIENCE)
    }
}

#[async_trait]
impl Control for Controller {
    async fn write(&self, mut data: Bytes) -> Result<()> {
        let Some(input) = lock(&self.input).clone() else { return Ok(()) };
        while !data.is_empty() {
            let written = tokio::select! {
                ready = input.writable() => ready.and_then(|()| input.try_write(&data)),
                _ = self.ending.wait() => break,
            };
            match written {
                Ok(count) => data = data.slice(count..),
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
                // The command has closed its input.
                Err(_) => break,
            }
        }
        Ok(())
    }

    async fn close_stdin(&self) -> Result<()> {
        lock(&self.input).take();
        Ok(())
    }

    async fn signal(&self, signal: Signal) -> Result<()> {
        self.running.signal_group(match signal {
            Signal::Hangup => Number::HUP,
            Signal::Interrupt => Number::INT,
            Signal::Quit => Number::QUIT,
            Signal::Kill => Number::KILL,
            Signal::User1 => Number::USR1,
            Signal::User2 => Number::USR2,
            Signal::Terminate => Number::TERM,
            Signal::Continue => Number::CONT,
            Signal::Stop => Number::STOP,
            _ => {
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    format!("the host backend cannot send {}", signal.name()),
                ));
            }
        });
        Ok(())
    }

    async fn stop(&self, grace: Duration) -> Result<bool> {
        if *lock(&self.running.reaped) {
            return Ok(false);
        }
        let running = self.running.clone();
        let stopped = blocking(move || {
            running.tree.signal(Some(Number::TERM));
            // A stopped process cannot act on the first signal until it gets the second.
            running.tree.signal(Some(Number::CONT));
            Ok(running.outlast(None, grace) || running.kill())
        });
        if !stopped.await? {
            return Err(Error::new(
                ErrorKind::Lost,
                "a process is stuck in the kernel and cannot be killed; destroy the sandbox",
            ));
        }
        _ = self.ending.wait().await;
        Ok(true)
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        let Some(terminal) = lock(&self.input).clone().filter(|_| !self.ending.has_come()) else { return Ok(()) };
        stdio::resize(&*terminal, size).map_err(|error| Error::io("cannot resize the terminal", error))
    }
}

fn reap_with_usage(leader: Pid) -> Option<Exit> {
    let mut status = 0;
    // SAFETY: a zeroed `rusage` is valid, and each call writes only to the locals that it is given.
    let (usage, own) = unsafe {
        let (mut usage, mut own) = std::mem::zeroed::<(libc::rusage, libc::rusage)>();
        (libc::wait4(leader.as_raw_pid(), &mut status, 0, &mut usage) > 0).then_some(())?;
        libc::getrusage(libc::RUSAGE_SELF, &mut own);
        (usage, own)
    };
    let signalled = libc::WIFSIGNALED(status);
    let mut exit = Exit::new(if signalled {
        ExitStatus::Signal(libc::WTERMSIG(status))
    } else {
        ExitStatus::Code(libc::WEXITSTATUS(status))
    });
    let duration = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    exit.cpu_time = Some(duration(usage.ru_utime) + duration(usage.ru_stime));
    // A child's peak starts at its parent's, so only a higher one is known to be the command's own.
    let unit = if cfg!(target_os = "macos") { Size::bytes } else { Size::kib };
    exit.peak_memory = (usage.ru_maxrss > own.ru_maxrss).then(|| unit(usage.ru_maxrss as u64));
    Some(exit)
}

fn unknown_end() -> Error {
    let message =
        "something else in this program collected the command's status; do not ignore SIGCHLD or wait for any child";
    Error::new(ErrorKind::Lost, message)
}
