//! Starting a process the way envd does, on pipes or a terminal.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use serde_json::Value;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};

use super::{Envd, User};
use crate::http::{pairs, strings};

/// Our end of a pipe or a terminal.
#[derive(Clone, Debug)]
pub(super) struct Channel(Arc<AsyncFd<OwnedFd>>);

impl Channel {
    fn new(descriptor: impl Into<OwnedFd>) -> io::Result<Self> {
        let descriptor = descriptor.into();
        rustix::io::ioctl_fionbio(&descriptor, true)?;
        // SAFETY: an `OwnedFd` stays open and the same for as long as the `AsyncFd` owns it.
        Ok(Self(Arc::new(unsafe { AsyncFd::register(descriptor) }?)))
    }

    /// Returns 0 at the end, which a terminal reports as an error.
    pub(super) async fn read(&self, buffer: &mut [u8]) -> usize {
        self.0.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut *buffer)?)).await.unwrap_or(0)
    }

    pub(super) async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.0.writable().await?;
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
                bytes = &bytes[written?..];
            }
        }
        Ok(())
    }

    pub(super) fn resize(&self, pty: &Value) -> io::Result<()> {
        let [ws_col, ws_row] = ["cols", "rows"].map(|name| pty["size"][name].as_u64().unwrap_or(0) as u16);
        Ok(tcsetwinsize(&*self.0, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?)
    }
}

pub(super) struct Started {
    pub(super) child: Child,
    /// The pid as the sandbox sees it.
    pub(super) pid: u32,
    pub(super) stdin: Option<Channel>,
    pub(super) terminal: Option<Channel>,
    pub(super) outputs: Vec<(&'static str, Channel)>,
}

pub(super) fn start(envd: &Envd, user: &User, request: &Value) -> io::Result<Started> {
    let config = &request["process"];
    // envd starts everything through `nice`, so a missing program is an ordinary exit with 127.
    let mut command = Command::new("/usr/bin/nice");
    command.args(["-n", "0", config["cmd"].as_str().unwrap_or("")]).args(strings(&config["args"]));
    command.env_clear().env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    command.env("HOME", &user.home).env("USER", &user.name).env("LOGNAME", &user.name);
    command.envs(envd.setup.variables.iter().cloned()).envs(pairs(&config["envs"]));
    command.current_dir(user.resolve(config["cwd"].as_str().unwrap_or(""))).uid(user.uid).gid(user.gid);

    let (mut stdin, mut terminal, mut outputs) = (None, None, Vec::new());
    let on_terminal = request["pty"].is_object();
    if on_terminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags)?;
        unlockpt(&master)?;
        let slave = ioctl_tiocgptpeer(&master, flags)?;
        command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
        let master = Channel::new(master)?;
        master.resize(&request["pty"])?;
        outputs.push(("pty", master.clone()));
        terminal = Some(master);
    } else {
        let (stdout, stderr) = (io::pipe()?, io::pipe()?);
        // Every such process shares one group, as they share envd's own.
        command.stdout(stdout.1).stderr(stderr.1).stdin(Stdio::null()).process_group(1);
        outputs = vec![("stdout", Channel::new(stdout.0)?), ("stderr", Channel::new(stderr.0)?)];
        if request["stdin"] != false {
            let (reader, writer) = io::pipe()?;
            command.stdin(reader);
            stdin = Some(Channel::new(writer)?);
        }
    }
    // SAFETY: `detach` makes only system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(move || detach(on_terminal)) };
    let child = command.spawn()?;
    let pid = inner_pid(envd, child.id().unwrap_or(0))?;
    Ok(Started { child, pid, stdin, terminal, outputs })
}

/// Sheds what the child would inherit from the tests: ignored signals and their terminal.
fn detach(on_terminal: bool) -> io::Result<()> {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
        // SAFETY: restoring a default disposition involves no handler and no memory.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    if on_terminal {
        rustix::process::setsid()?;
        rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
    } else if let Ok(terminal) = rustix::fs::open(c"/dev/tty", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) {
        // SAFETY: the descriptor is open, and TIOCNOTTY takes no argument.
        unsafe { libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(&terminal), libc::TIOCNOTTY) };
    }
    Ok(())
}

fn inner_pid(envd: &Envd, outer: u32) -> io::Result<u32> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let mut status = String::new();
    File::from(rustix::fs::openat(&envd.outer_processes, format!("{outer}/status"), flags, Mode::empty())?)
        .read_to_string(&mut status)?;
    let pids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    pids.and_then(|pids| pids.split_whitespace().last()?.parse().ok()).ok_or_else(|| io::Error::other("no NSpid"))
}
