//! A sandbox's network: a loopback device, and on it the sites that its policy lets it reach.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use tokio_util::sync::CancellationToken;

use super::check;
use crate::http;
use crate::policy::SITES;

pub(super) fn bring_up(sites: &[(&'static str, Ipv4Addr)], stop: &CancellationToken) -> io::Result<()> {
    // SAFETY: the pointer and the length describe one static string.
    check(unsafe { libc::sethostname(c"sandbox".as_ptr(), 7) })?;
    configure("lo", libc::SIOCSIFFLAGS, |request| request.ifr_ifru.ifru_flags = libc::IFF_UP as _)?;
    // An address on the loopback device makes its whole block local.
    configure("lo:1", libc::SIOCSIFADDR, |request| {
        let mut sa_data = [0; 14];
        sa_data[2..6].copy_from_slice(&SITES[0].1.octets().map(|octet| octet as _));
        request.ifr_ifru.ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as _, sa_data };
    })?;
    for &(name, address) in sites {
        let listener = TcpListener::bind((address, 80))?;
        tokio::spawn(http::serve(listener, stop.clone(), move |_, _| async move { Some(http::text(200, name)) }));
    }
    Ok(())
}

fn configure(device: &str, operation: libc::c_ulong, fill: impl FnOnce(&mut libc::ifreq)) -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: `ifreq` is plain data, for which all zeroes is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(device.bytes()) {
        *slot = byte as _;
    }
    fill(&mut request);
    // SAFETY: both operations read one `ifreq`, which lives through the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), operation as _, &request) })
}
