//! One sandbox: a thread that has moved into new namespaces and serves envd there.
//!
//! Whatever that thread opens or starts belongs to the sandbox. The kernel lets such a thread make no other, so it
//! runs a single-threaded runtime and uses no blocking pool.

mod network;
mod root;

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;

pub(crate) use root::{copy_files, mount_storage};
use rustix::fs::{Dir, Mode, OFlags};
use rustix::process::Signal;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::envd::{self, Envd};

/// What a sandbox is made from.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) id: String,
    /// The stored files to start from.
    pub(crate) files: Option<String>,
    pub(crate) desktop: bool,
    pub(crate) envd: Option<envd::Setup>,
    pub(crate) sites: Vec<(&'static str, Ipv4Addr)>,
}

#[derive(Debug)]
pub(crate) struct Machine {
    runtime: Handle,
    /// The sandbox's own `/proc`.
    processes: OwnedFd,
    stop: CancellationToken,
    stopped: CancellationToken,
    /// Cancelled to cut the connections through the proxy.
    traffic: Mutex<CancellationToken>,
}

impl Machine {
    pub(crate) async fn boot(plan: Plan) -> io::Result<Self> {
        if let Some(files) = &plan.files {
            copy_files(files, &plan.id).await?;
        }
        let folder = root::folder(&plan.id);
        let (booted, machine) = oneshot::channel();
        let stopped = CancellationToken::new();
        let signal = stopped.clone();
        std::thread::spawn(move || {
            let _guard = signal.clone().drop_guard();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async {
                match enter(plan, signal) {
                    Err(error) => drop(booted.send(Err(error))),
                    Ok((machine, mut init)) => {
                        let stop = machine.stop.clone();
                        drop(booted.send(Ok(machine)));
                        stop.cancelled().await;
                        // The end of PID 1 takes every other process with it.
                        let _ = init.kill().await;
                    }
                }
            });
        });
        tokio::spawn(discard(folder, stopped));
        machine.await.map_err(io::Error::other)?
    }

    /// Connects to a port on the sandbox's loopback. The token is cancelled when the connection has to be cut.
    pub(crate) async fn dial(&self, port: u16) -> io::Result<(TcpStream, CancellationToken)> {
        let cut = self.traffic.lock().unwrap().clone();
        let inside =
            self.runtime.spawn(async move { TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?.into_std() });
        let stream = TcpStream::from_std(inside.await??)?;
        stream.set_nodelay(true)?;
        Ok((stream, cut))
    }

    /// Stops or continues every process. Parents stop first and continue last, so none sees a child stopped.
    pub(crate) fn freeze(&self, frozen: bool) {
        let Ok(entries) = Dir::read_from(&self.processes) else { return };
        let mut pids: Vec<u32> =
            entries.filter_map(|entry| entry.ok()?.file_name().to_str().ok()?.parse().ok()).collect();
        pids.sort_unstable();
        if frozen {
            std::mem::replace(&mut *self.traffic.lock().unwrap(), self.stop.child_token()).cancel();
        } else {
            pids.reverse();
        }
        for pid in pids.into_iter().filter(|pid| *pid != 1) {
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            if let Ok(process) = rustix::fs::openat(&self.processes, pid.to_string(), flags, Mode::empty()) {
                let _ = rustix::process::pidfd_send_signal(process, if frozen { Signal::STOP } else { Signal::CONT });
            }
        }
    }

    pub(crate) fn stop(&self) {
        self.stop.cancel();
    }

    pub(crate) async fn shut_down(&self) {
        self.stop();
        self.stopped.cancelled().await;
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.stop();
    }
}

async fn discard(folder: PathBuf, stopped: CancellationToken) {
    stopped.cancelled().await;
    tokio::task::spawn_blocking(move || std::fs::remove_dir_all(folder));
}

/// Turns the calling thread into the sandbox.
fn enter(plan: Plan, stopped: CancellationToken) -> io::Result<(Machine, Child)> {
    let outer_processes = File::open("/proc")?.into();
    root::unshare(libc::CLONE_NEWPID | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS)?;
    root::build(&plan)?;
    let init = start_init()?;
    root::replace_vmstat()?;
    let stop = CancellationToken::new();
    network::bring_up(&plan.sites, &stop)?;
    if let Some(setup) = plan.envd {
        Envd::serve(setup, outer_processes, stop.child_token())?;
    }
    let traffic = Mutex::new(stop.child_token());
    Ok((Machine { runtime: Handle::current(), processes: File::open("/proc")?.into(), stop, stopped, traffic }, init))
}

/// PID 1 is `cat` on a pipe from this process, so it ends when the tests do, however they end.
fn start_init() -> io::Result<Child> {
    let mut init = Command::new("/bin/cat");
    init.env_clear().stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    init.process_group(0).kill_on_drop(true);
    // SAFETY: the closure makes only system calls, on static strings, which is allowed between fork and exec.
    unsafe {
        init.pre_exec(|| {
            // With SIGCHLD ignored, the kernel reaps the orphans.
            libc::signal(libc::SIGCHLD, libc::SIG_IGN);
            check(libc::mount(c"proc".as_ptr(), c"/proc".as_ptr(), c"proc".as_ptr(), 0, std::ptr::null()))
        });
    }
    init.spawn()
}

pub(crate) fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
