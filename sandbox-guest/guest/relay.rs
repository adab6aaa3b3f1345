//! The two ways to the running guest from another process of its network namespace.

use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use crate::sys::{self, PollFd};

const PAUSE: Duration = Duration::from_millis(10);

pub(crate) fn address() -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name("sandbox-runner-guest")
}

/// Hands standard input and output to the guest, as one more client's stream.
///
/// The descriptors themselves are passed, so no byte is copied here. The process stays until the guest lets go of
/// them, because an exec's stream ends with its process.
pub(crate) fn run() -> Result<(), String> {
    let mut socket = connect(1000, || std::thread::sleep(PAUSE))?;
    introduce(&mut socket, &[0, 1])?;
    let _ = socket.read_exact(&mut [0]);
    Ok(())
}

/// Lasts as long as the guest does, or until SIGTERM: the main process of a sidecar in which relays are run.
pub(crate) fn accompany() -> Result<(), String> {
    let terminate = sys::signal_set(&[sys::SIGTERM]);
    sys::block_signals(terminate);
    let signals = sys::signal_descriptor(terminate).map_err(|error| format!("cannot watch for signals: {error}"))?;
    let wait = |other: RawFd, millis| {
        let mut watched = [signals.as_raw_fd(), other].map(|fd| PollFd { fd, events: sys::POLLIN, revents: 0 });
        sys::poll(&mut watched, millis);
        if watched.iter().any(|fd| fd.revents != 0) {
            sys::_exit(0);
        }
    };
    let mut socket = connect(6000, || wait(-1, PAUSE.as_millis() as i32))?;
    introduce(&mut socket, &[])?;
    loop {
        wait(socket.as_raw_fd(), -1);
    }
}

/// A sidecar may be up before the guest is.
fn connect(attempts: u32, pause: impl Fn()) -> Result<UnixStream, String> {
    let attempt = || UnixStream::connect_addr(&address()?);
    for _ in 1..attempts {
        match attempt() {
            Ok(socket) => return Ok(socket),
            Err(_) => pause(),
        }
    }
    attempt().map_err(|error| format!("no guest is listening: {error}"))
}

fn introduce(socket: &mut UnixStream, stream: &[RawFd]) -> Result<(), String> {
    let admitted = sys::send_with(socket, b"?", stream).and_then(|_| socket.read_exact(&mut [0]));
    admitted.map_err(|_| "the guest admits only the user that its --relay-uid names".into())
}
