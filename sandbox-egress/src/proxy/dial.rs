//! Connects to addresses that have been checked.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use async_trait::async_trait;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

/// How long one address gets before the next is tried beside it, as RFC 8305 advises.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

/// Opens connections. Tests supply their own, which records the address and connects to a local listener instead.
#[async_trait]
pub trait Dialler: fmt::Debug + Send + Sync + 'static {
    /// Connects to `address`, which has passed the rules.
    async fn dial(&self, address: SocketAddr) -> io::Result<TcpStream>;
}

/// Connects directly.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpDialler;

#[async_trait]
impl Dialler for TcpDialler {
    async fn dial(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

/// Returns the first of `addresses` to answer, so that a broken IPv6 route costs a moment and not a timeout.
pub(super) async fn race(
    dialler: &Arc<dyn Dialler>,
    mut addresses: Vec<SocketAddr>,
) -> io::Result<(TcpStream, SocketAddr)> {
    // The other family's best address goes second, however many the first family has.
    if let Some(other) = addresses.iter().position(|address| address.is_ipv4() != addresses[0].is_ipv4()) {
        addresses[1..=other].rotate_right(1);
    }
    let mut waiting = addresses.into_iter().take(MAX_ADDRESSES);
    let mut attempts = JoinSet::new();
    let mut last_error = io::Error::from(io::ErrorKind::AddrNotAvailable);
    loop {
        if let Some(address) = waiting.next() {
            let dialler = Arc::clone(dialler);
            attempts.spawn(async move { Ok((dialler.dial(address).await?, address)) });
        }
        tokio::select! {
            attempt = attempts.join_next() => match attempt {
                Some(Ok(Ok(connected))) => return Ok(connected),
                Some(Ok(Err(error))) => last_error = error,
                Some(Err(error)) => last_error = io::Error::other(error),
                None => return Err(last_error),
            },
            () = tokio::time::sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}
