//! Finding and stopping a process tree without a PID namespace.
//!
//! Every process carries the limit `RLIMIT_LOCKS`, which Linux stores and passes to children but no longer uses. Its
//! hard value names the sandbox and its soft value the command, and the system-call filter keeps both from changing.
//! The mark therefore survives `setsid`, double forks and the owner's death, and needs no process to watch over it.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal};

/// The processes of one sandbox, or of one command in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub(crate) sandbox: u64,
    pub(crate) command: Option<u64>,
}

impl Mark {
    /// The soft and hard values of the limit. bubblewrap and janitors are trusted to keep their mark, so it is only
    /// the soft value, and a program inside bubblewrap can still mark processes of its own.
    pub(crate) fn limits(self) -> (u64, u64) {
        self.command.map_or((self.sandbox, libc::RLIM64_INFINITY), |command| (command, self.sandbox))
    }

    /// Sends `signal`, if any, to every living process with the mark. Returns whether there was one.
    pub(crate) fn signal(self, signal: Option<Signal>) -> bool {
        let mut newest = last_pid();
        let listed = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut found = pids.filter(|&pid| self.signal_one(pid, signal)).count() > 0;
        // A process that keeps forking and exiting is never where a listing saw it. Its children have newer ids, and
        // trying an id is far quicker than a fork, so following the counter catches up with it.
        while !found {
            let now = last_pid();
            if now <= newest {
                return now < newest;
            }
            found = (newest + 1..=now).filter(|&pid| self.signal_one(pid, signal)).count() > 0;
            newest = now;
        }
        true
    }

    /// Kills until nothing with the mark is left. Returns `false` if something still is after `patience`.
    pub(crate) fn kill(self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        let mut pause = Duration::from_micros(200);
        while self.signal(Some(Signal::KILL)) {
            if Instant::now() > deadline {
                return false;
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(20));
        }
        true
    }

    fn signal_one(self, pid: i32, signal: Option<Signal>) -> bool {
        let Some(pid) = Pid::from_raw(pid).filter(|&pid| self.is_on(pid)) else { return false };
        // The handle pins the process, so checking again rules out an id that was reused meanwhile.
        let handle = match rustix::process::pidfd_open(pid, PidfdFlags::empty()) {
            Ok(handle) => handle,
            Err(error) => return error != rustix::io::Errno::SRCH,
        };
        let exited =
            rustix::event::poll(&mut [PollFd::new(&handle, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        if exited || !self.is_on(pid) {
            return false;
        }
        signal.is_none_or(|signal| rustix::process::pidfd_send_signal(&handle, signal).is_ok())
    }

    fn is_on(self, pid: Pid) -> bool {
        let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: no limit is set, and the old one is written to a live local.
        unsafe { libc::prlimit64(pid.as_raw_pid(), libc::RLIMIT_LOCKS, std::ptr::null(), &mut limit) };
        match self.command {
            Some(_) => (limit.rlim_cur, limit.rlim_max) == self.limits(),
            None => [limit.rlim_cur, limit.rlim_max].contains(&self.sandbox),
        }
    }
}

/// The id most recently given to a process.
fn last_pid() -> i32 {
    let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
    load.split_whitespace().nth(4).and_then(|pid| pid.parse().ok()).unwrap_or(0)
}
