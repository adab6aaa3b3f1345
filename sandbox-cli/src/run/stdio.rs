//! Joins a command's streams to this process's.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use sandbox_runner::{Error, Event, Process, ProcessHandle, Report, Result, Termination};

use crate::print;

const RETRY: Duration = Duration::from_millis(5);

/// How the command ended, or `None` if it was stopped because our own reader went away.
pub(super) type Ending = Option<(Termination, Box<Report>)>;

/// Whether stdin is worth forwarding.
///
/// `/dev/null` stays `/dev/null`, as some programs treat an empty pipe differently. A background job must not read
/// its terminal, which would stop it.
#[cfg(unix)]
pub(super) fn has_input() -> bool {
    use rustix::fs::{FileType, fstat, stat};
    let stdin = std::io::stdin();
    let is_null = fstat(&stdin).is_ok_and(|input| {
        FileType::from_raw_mode(input.st_mode) == FileType::CharacterDevice
            && stat("/dev/null").is_ok_and(|null| null.st_rdev == input.st_rdev)
    });
    !is_null && !rustix::termios::tcgetpgrp(&stdin).is_ok_and(|group| group != rustix::process::getpgrp())
}

#[cfg(not(unix))]
pub(super) fn has_input() -> bool {
    true
}

/// Copies stdin to the command. A read cannot be cancelled, so it has a thread that ends with the process.
pub(super) fn forward_input(process: ProcessHandle) {
    let (sender, mut chunks) = tokio::sync::mpsc::channel(2);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        loop {
            match std::io::stdin().read(&mut buffer) {
                Ok(length) if length > 0 && sender.blocking_send(buffer[..length].to_vec()).is_ok() => {}
                Ok(_) => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                // A parent may have left the descriptor non-blocking.
                Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(RETRY),
                Err(error) => return print::note(format!("cannot read stdin: {error}")),
            }
        }
    });
    // A failure of the sandbox reaches the reader of the events too, which reports it.
    tokio::spawn(async move {
        while let Some(chunk) = chunks.recv().await {
            process.write(chunk).await?;
        }
        process.close_stdin().await
    });
}

/// Copies the command's output to ours until it ends.
pub(super) async fn stream(mut process: Process) -> Result<Ending> {
    while let Some(event) = process.next().await? {
        let written = match event {
            Event::Stdout(bytes) => tokio::task::spawn_blocking(move || write(std::io::stdout(), &bytes)),
            Event::Stderr(bytes) => tokio::task::spawn_blocking(move || write(std::io::stderr(), &bytes)),
            Event::Ended(termination, report) => return Ok(Some((termination, report))),
            _ => continue,
        };
        match written.await.unwrap_or_else(|error| Err(error.into())) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            written => written.map_err(|error| Error::io("cannot write the command's output", error))?,
        }
    }
    process.kill().await.map(|()| None)
}

/// Like `write_all` and `flush`, and waits where a parent has left the descriptor non-blocking.
fn write(mut to: impl Write, mut bytes: &[u8]) -> std::io::Result<()> {
    loop {
        let step = if bytes.is_empty() { to.flush().map(|()| 0) } else { to.write(bytes) };
        match step {
            Ok(0) if bytes.is_empty() => return Ok(()),
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(length) => bytes = &bytes[length..],
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                std::thread::sleep(RETRY);
            }
            Err(error) => return Err(error),
        }
    }
}
