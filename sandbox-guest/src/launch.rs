//! The guest's command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

/// Where the guest reads the sandbox's count of out-of-memory kills.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OomCounter {
    /// In its own cgroup under `/sys/fs/cgroup`, as a container runtime mounts it.
    OwnCgroup,
    /// In this `memory.events` or `memory.oom_control`, as the guest sees it.
    File(PathBuf),
    /// In such a file that it inherits open.
    Fd(i32),
}

/// How to start a guest. It must be PID 1 of its own namespace, with its own `/proc`.
///
/// By default it serves one client on its standard input and output, and exits when that input closes.
///
/// ```
/// # use {sandbox_guest::Launch, std::time::Duration};
/// let launch = Launch::new().lifetime(Duration::from_secs(60));
/// assert_eq!(launch.arguments(), ["serve", "--lifetime-ms=60000"]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Launch {
    flags: Vec<String>,
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

impl Launch {
    /// An owned guest with no limits.
    pub fn new() -> Self {
        Self::default()
    }

    fn flag(mut self, flag: String) -> Self {
        self.flags.push(flag);
        self
    }

    /// Lets commands report out-of-memory kills.
    pub fn oom_counter(self, counter: OomCounter) -> Self {
        self.flag(match counter {
            OomCounter::OwnCgroup => "--oom-cgroup".to_owned(),
            OomCounter::File(path) => format!("--oom-file={}", path.display()),
            OomCounter::Fd(fd) => format!("--oom-fd={fd}"),
        })
    }

    /// Outlives its clients, and exits by itself after `idle` without a caller's activity, or after `lifetime`.
    pub fn detached(self, idle: Duration, lifetime: Duration) -> Self {
        self.flag(format!("--idle-ms={}", millis(idle))).lifetime(lifetime)
    }

    /// Exits this long after its start, whatever is running.
    pub fn lifetime(self, lifetime: Duration) -> Self {
        self.flag(format!("--lifetime-ms={}", millis(lifetime)))
    }

    /// Starts the idle clock only with the first client, or after this long.
    pub fn first_contact(self, wait: Duration) -> Self {
        self.flag(format!("--first-contact-ms={}", millis(wait)))
    }

    /// Keeps one of the guest's own variables from the commands.
    pub fn hide_variable(self, name: &str) -> Self {
        self.flag(format!("--hide={name}"))
    }

    /// Admits relays and companions that run as this user, who must not be the commands'.
    pub fn relay_uid(self, uid: u32) -> Self {
        self.flag(format!("--relay-uid={uid}"))
    }

    /// Serves each connection from outside to this inherited, listening Unix socket.
    pub fn listen_fd(self, fd: i32) -> Self {
        self.flag(format!("--listen-fd={fd}"))
    }

    /// Has no client on its standard input and output. Only a detached guest can.
    pub fn without_stdio(self) -> Self {
        self.flag("--no-stdio".to_owned())
    }

    /// Leaves out the self-test's three forks, for a guest started just as one that has passed on this kernel.
    pub fn proven(self) -> Self {
        self.flag("--proven".to_owned())
    }

    /// Sets `RLIMIT_NPROC` for itself and every command.
    pub fn process_limit(self, limit: u32) -> Self {
        self.flag(format!("--process-limit={limit}"))
    }

    /// What follows the program's path.
    pub fn arguments(&self) -> Vec<String> {
        std::iter::once("serve".to_owned()).chain(self.flags.iter().cloned()).collect()
    }

    /// For a process whose standard input and output become a stream to the guest of its network namespace.
    pub fn relay_arguments() -> Vec<String> {
        vec!["relay".to_owned()]
    }

    /// For a process that does nothing until the guest of its network namespace ends, or until SIGTERM.
    pub fn companion_arguments() -> Vec<String> {
        vec!["companion".to_owned()]
    }

    /// For a process that prints `listening on PORT`, then accepts and closes connections on every address.
    pub fn listen_arguments(port: u16) -> Vec<String> {
        vec!["listen".to_owned(), port.to_string()]
    }

    /// For a process that exits with 0 if it can connect within three seconds, else with 1.
    pub fn dial_arguments(address: SocketAddr) -> Vec<String> {
        vec!["dial".to_owned(), address.to_string()]
    }
}
