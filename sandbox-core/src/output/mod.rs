//! The result of a command.

mod captured;
mod text;

use std::{fmt, time::Duration};

pub(crate) use self::captured::Capture;
pub use self::{captured::Captured, text::TextDecoder};
use crate::{
    PinnedImage, Size,
    backend::{Exit, ExitStatus},
    process::EndedBy,
};

/// What ended a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Termination {
    /// It exited with this code. 124 and 137 mean no more than any other.
    Exited(i32),
    /// This signal killed it. Without [`SignalReport`](crate::Capability::SignalReport) that reads `Exited(128 + n)`.
    Signalled(i32),
    /// Its deadline passed, and its whole tree was ended.
    TimedOut,
    /// It died by `SIGKILL`, or a shell's 137, while the sandbox's out-of-memory counter rose, and not by a `kill`.
    OutOfMemory,
}

impl Termination {
    /// Whether it exited with 0.
    pub fn success(self) -> bool {
        self == Self::Exited(0)
    }

    /// The status that a shell would show: the code, 128 + n for a signal, 124 on a timeout, 137 out of memory.
    pub fn shell_status(self) -> i32 {
        match self {
            Self::Exited(code) => code,
            Self::Signalled(signal) => signal.saturating_add(128),
            Self::TimedOut => 124,
            Self::OutOfMemory => 137,
        }
    }

    pub(crate) fn judge(exit: &Exit, ended_by: EndedBy) -> Self {
        // The counter is sandbox-wide, so a rise says nothing about a SIGKILL that the caller asked for.
        let starved = matches!(ended_by, EndedBy::Itself) && exit.oom_kills > Some(0);
        match exit.status {
            _ if matches!(ended_by, EndedBy::Deadline) => Self::TimedOut,
            ExitStatus::Signal(9) | ExitStatus::Code(137) if starved => Self::OutOfMemory,
            ExitStatus::Signal(signal) => Self::Signalled(signal),
            ExitStatus::Code(code) => Self::Exited(code),
        }
    }
}

impl fmt::Display for Termination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(code) => write!(f, "exited with {code}"),
            Self::Signalled(signal) => write!(f, "killed by signal {signal}"),
            Self::TimedOut => f.write_str("timed out"),
            Self::OutOfMemory => f.write_str("ran out of memory"),
        }
    }
}

/// What a command cost and where it ran. A field is `None` where the backend cannot know.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// From its start to its end.
    pub duration: Duration,
    /// User and system time of the command and the children that it waited for.
    pub cpu_time: Option<Duration>,
    /// The peak resident size of its largest process.
    pub peak_memory: Option<Size>,
    /// How many processes, anywhere in the sandbox, were killed for lack of memory while it ran.
    pub oom_kills: Option<u64>,
    /// The hosts that the network policy refused, to any process of the sandbox, while it ran.
    pub denied_hosts: Option<Vec<String>>,
    /// The backend that it ran on.
    pub backend: String,
    /// The image that it ran in.
    pub image: Option<PinnedImage>,
    /// The profile that the sandbox was made from.
    pub profile: Option<String>,
}

/// The result of a command, however it ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// What ended it.
    pub termination: Termination,
    /// What it wrote to stdout, or to its terminal.
    pub stdout: Captured,
    /// What it wrote to stderr.
    pub stderr: Captured,
    /// What it cost and where it ran.
    pub report: Report,
}

impl Output {
    /// An output with an empty report, for tests.
    pub fn new(termination: Termination, stdout: impl Into<Vec<u8>>, stderr: impl Into<Vec<u8>>) -> Self {
        let (stdout, stderr) = (Captured::whole(stdout.into()), Captured::whole(stderr.into()));
        Self { termination, stdout, stderr, report: Report::default() }
    }

    /// Whether the command exited with 0.
    pub fn success(&self) -> bool {
        self.termination.success()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn out_of_memory_needs_both_a_rise_and_a_kill() {
        use ExitStatus::{Code, Signal};
        for (status, oom_kills, verdict) in [
            (Signal(9), Some(1), Termination::OutOfMemory),
            (Code(137), Some(2), Termination::OutOfMemory),
            (Signal(9), Some(0), Termination::Signalled(9)),
            (Code(137), None, Termination::Exited(137)),
            (Code(0), Some(1), Termination::Exited(0)),
            (Signal(15), Some(1), Termination::Signalled(15)),
        ] {
            assert_eq!(Termination::judge(&Exit { oom_kills, ..Exit::new(status) }, EndedBy::Itself), verdict);
        }
    }
}
