//! A command's output as a stream. Nothing is read until it is asked for, so a stalled reader stalls the command.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use bytes::Bytes;
use futures::Stream;
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use sandbox_core::Result;
use sandbox_core::backend::RawEvent;
use tokio::net::unix::pipe::Receiver;

use super::process::Ending;
use crate::launch::{self, Launch};
use crate::state::janitor::SYSTEM_PATH;

const READ_SIZE: usize = 64 * 1024;

/// The most that a pipe can hold for an unprivileged writer. After the exit, more than this is a background job's.
const LARGEST_PIPE: usize = 1024 * 1024;

pub(super) fn events(
    stdout: OwnedFd,
    stderr: Option<OwnedFd>,
    ending: Ending,
) -> io::Result<impl Stream<Item = Result<RawEvent>> + use<>> {
    let reader = Reader { stdout: Source::new(Some(stdout))?, stderr: Source::new(stderr)?, ending };
    Ok(futures::stream::unfold(Some(reader), async |reader| {
        let mut reader = reader?;
        let event = reader.next().await;
        let more = matches!(event, Ok(RawEvent::Stdout(_) | RawEvent::Stderr(_)));
        Some((event, more.then_some(reader)))
    }))
}

struct Reader {
    stdout: Source,
    stderr: Source,
    ending: Ending,
}

impl Reader {
    async fn next(&mut self) -> Result<RawEvent> {
        if !self.ending.has_come() {
            tokio::select! {
                Some(bytes) = self.stdout.read() => return Ok(RawEvent::Stdout(bytes)),
                Some(bytes) = self.stderr.read() => return Ok(RawEvent::Stderr(bytes)),
                _ = self.ending.wait() => {}
            }
        }
        match self.stdout.leftover().map(RawEvent::Stdout).or_else(|| self.stderr.leftover().map(RawEvent::Stderr)) {
            Some(event) => Ok(event),
            None => self.ending.wait().await.map(RawEvent::Exit),
        }
    }
}

/// One pipe or terminal, which is `None` from its end.
struct Source {
    file: Option<Receiver>,
    allowance: usize,
}

impl Source {
    fn new(file: Option<OwnedFd>) -> io::Result<Self> {
        Ok(Self {
            file: file.map(|file| Receiver::from_owned_fd_unchecked(nonblocking(file)?)).transpose()?,
            allowance: LARGEST_PIPE,
        })
    }

    async fn read(&mut self) -> Option<Bytes> {
        let file = self.file.as_ref()?;
        loop {
            file.readable().await.ok()?;
            if let Ok(bytes) = file.try_io(|| Ok(read_now(file)?)) {
                return self.note(bytes);
            }
        }
    }

    /// What is waiting, now that the command has ended. It does not wait for an end that a background job may delay.
    fn leftover(&mut self) -> Option<Bytes> {
        let bytes = read_now(self.file.as_ref().filter(|_| self.allowance > 0)?);
        self.allowance = self.allowance.saturating_sub(bytes.as_ref().map_or(usize::MAX, Bytes::len));
        self.note(bytes.ok()?)
    }

    fn note(&mut self, bytes: Bytes) -> Option<Bytes> {
        if bytes.is_empty() {
            self.file = None;
        }
        self.file.is_some().then_some(bytes)
    }
}

impl Drop for Source {
    /// A background job still has the other end, and closing this one would kill it at its next write. A process
    /// takes over the reading, because the job may outlive the runtime, and in a detached sandbox the caller.
    fn drop(&mut self) {
        let Some(file) = self.file.take().and_then(|file| file.into_blocking_fd().ok()) else { return };
        let discard = || -> io::Result<()> {
            let null = launch::null()?;
            let cat = Launch::new(
                Path::new("/bin/sh"),
                ["sh", "-c", "exec cat"],
                [file.as_fd(), null.as_fd(), null.as_fd()],
            )?;
            let pid = cat.environment([("PATH", SYSTEM_PATH)])?.start().map_err(|failure| failure.error)?;
            launch::in_background(move || _ = launch::reap(pid))
        };
        // A terminal hangs up instead, as it does anywhere.
        if !rustix::termios::isatty(&file) {
            _ = discard();
        }
    }
}

pub(super) fn nonblocking(file: OwnedFd) -> io::Result<OwnedFd> {
    rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::NONBLOCK)?;
    Ok(file)
}

/// Empty at the end, which a terminal reports as an error.
fn read_now(file: impl AsFd) -> Result<Bytes, Errno> {
    let mut buffer = Vec::with_capacity(READ_SIZE);
    if rustix::io::retry_on_intr(|| rustix::io::read(&file, spare_capacity(&mut buffer))) == Err(Errno::AGAIN) {
        return Err(Errno::AGAIN);
    }
    buffer.shrink_to_fit();
    Ok(buffer.into())
}
