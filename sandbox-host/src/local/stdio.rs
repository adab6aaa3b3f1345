//! The pipes or the terminal between a command and its caller.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use sandbox_core::TerminalSize;
use sandbox_core::backend::SpawnRequest;

use crate::host::Site;
use crate::launch::{null, pipe};

/// The command's side.
pub(super) struct Stdio {
    streams: [OwnedFd; 3],
    pub(super) terminal: bool,
    pub(super) script: Option<File>,
}

/// The caller's side. A terminal is both `input` and `stdout`.
pub(super) struct Ends {
    pub(super) input: Option<OwnedFd>,
    pub(super) stdout: OwnedFd,
    pub(super) stderr: Option<OwnedFd>,
}

impl Stdio {
    pub(super) fn new(site: &Site, request: &SpawnRequest, script: Option<&str>) -> io::Result<(Self, Ends)> {
        let script = script.map(|text| script_file(site, text)).transpose()?;
        let (streams, ends) = match request.terminal {
            Some(size) => terminal(size)?,
            None => {
                let (stdin, input) = if request.stdin {
                    pipe().map(|(read, write)| (read, Some(write)))?
                } else {
                    (null()?.into(), None)
                };
                let (out, err) = (pipe()?, pipe()?);
                ([stdin, out.1, err.1], Ends { input, stdout: out.0, stderr: Some(err.0) })
            }
        };
        Ok((Self { streams, terminal: request.terminal.is_some(), script }, ends))
    }

    pub(super) fn streams(&self) -> [BorrowedFd<'_>; 3] {
        self.streams.each_ref().map(AsFd::as_fd)
    }
}

pub(super) fn resize(terminal: impl AsFd, size: TerminalSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}

fn terminal(size: TerminalSize) -> io::Result<([OwnedFd; 3], Ends)> {
    #[cfg(target_os = "linux")]
    let master = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    #[cfg(not(target_os = "linux"))]
    let master = rustix::io::fcntl_dupfd_cloexec(rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?, 0)?;
    rustix::pty::grantpt(&master)?;
    rustix::pty::unlockpt(&master)?;
    let name = rustix::pty::ptsname(&master, Vec::new())?;
    let slave = rustix::fs::open(name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    resize(&slave, size)?;
    let ends = Ends { input: Some(master.try_clone()?), stdout: master, stderr: None };
    Ok(([slave.try_clone()?, slave.try_clone()?, slave], ends))
}

#[cfg(target_os = "linux")]
fn script_file(_site: &Site, text: &str) -> io::Result<File> {
    crate::linux::sealed_file("script", text.as_bytes())
}

/// A file beside the record, where commands cannot write, that loses its name before it gets its content.
#[cfg(not(target_os = "linux"))]
fn script_file(site: &Site, text: &str) -> io::Result<File> {
    use std::io::Write;

    let path = site.host.state.file(site.name, &format!("script-{}", crate::state::random_number()));
    let mut writer = File::create_new(&path)?;
    let reader = File::open(&path);
    std::fs::remove_file(path)?;
    writer.write_all(text.as_bytes())?;
    reader
}
