//! The small process that cleans up when the owner no longer can.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::process::Pid;

use super::{Name, State};
use crate::launch::{self, Launch};

/// The system's own tools. The caller's `PATH` may include a folder that commands can write.
pub(crate) const SYSTEM_PATH: &str = "/usr/bin:/bin:/run/current-system/sw/bin:/run/current-system/profile/bin";

/// What a janitor waits for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Until<'a> {
    /// The end of this pipe.
    Closed(BorrowedFd<'a>),
    /// This time, or the end of the idle limit.
    Time(SystemTime),
}

impl State {
    /// Starts a janitor for the sandboxes whose names begin with `prefix`.
    pub(super) fn watch_owned(&self, prefix: &str, pipe: BorrowedFd<'_>) -> io::Result<()> {
        let pid = self.start_janitor(prefix, Until::Closed(pipe), None)?;
        launch::in_background(move || _ = launch::reap(pid))
    }

    /// Starts a janitor for one detached sandbox. It takes over the lock on the record.
    pub(crate) fn watch_detached(&self, name: Name, until: Until<'_>, record: &File) -> io::Result<()> {
        let pid = self.start_janitor(&name.to_string(), until, Some((name, record)))?;
        launch::in_background(move || _ = launch::reap(pid))
    }

    /// Removes everything of one sandbox now, however deep or unwritable its folders are.
    pub(super) fn run_janitor(&self, name: Name) -> io::Result<()> {
        launch::reap(self.start_janitor(&name.to_string(), Until::Closed(launch::null()?.as_fd()), None)?);
        Ok(())
    }

    fn start_janitor(&self, prefix: &str, until: Until<'_>, detached: Option<(Name, &File)>) -> io::Result<Pid> {
        let null = launch::null()?;
        let (input, expires) = match until {
            Until::Closed(pipe) => (pipe, String::new()),
            Until::Time(time) => (null.as_fd(), whole_seconds(time).to_string()),
        };
        let mut arguments = ["sh", "-c", include_str!("janitor.sh"), "sandbox-janitor"].map(OsString::from).to_vec();
        arguments.extend([prefix.into(), expires.into()]);
        arguments.extend(self.cgroup_parents.iter().map(OsString::from));
        let launch = Launch::new(Path::new("/bin/sh"), arguments, [input, null.as_fd(), null.as_fd()])?;
        let launch = launch.directory(&self.run)?;
        let launch = launch.environment([("PATH", SYSTEM_PATH)])?.pass(detached.map(|(_, record)| record.as_fd()));
        #[cfg(target_os = "linux")]
        let launch = launch.mark(detached.map(|(name, _)| name.janitor_mark()));
        launch.start().map_err(|failure| failure.error)
    }
}

/// A time as the janitor reads it. It is rounded up, so that nothing ends early.
pub(crate) fn whole_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() + 1
}
