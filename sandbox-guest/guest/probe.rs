//! The two ends of a check that a network policy is enforced, for images that have no tools.

use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

/// Accepts and closes connections on every address, after printing the port.
pub(crate) fn listen(port: &str) -> Result<(), String> {
    let port: u16 = port.parse().map_err(|_| "`listen` needs a port")?;
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
        .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))
        .map_err(|error| format!("cannot listen: {error}"))?;
    let port = listener.local_addr().map_or(port, |address| address.port());
    let _ = std::io::stdout().write_all(format!("listening on {port}\n").as_bytes());
    loop {
        drop(listener.accept());
    }
}

/// Succeeds if a connection is made within three seconds.
pub(crate) fn dial(address: &str) -> Result<(), String> {
    let address: SocketAddr = address.parse().map_err(|_| "`dial` needs an IP address and a port")?;
    let connected = TcpStream::connect_timeout(&address, Duration::from_secs(3));
    connected.map(drop).map_err(|error| format!("cannot connect: {error}"))
}
