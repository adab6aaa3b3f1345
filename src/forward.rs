//! A port inside a sandbox, as an address on this machine.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use sandbox_core::{Capability, Error, Result, Sandbox};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

const MAX_CONNECTIONS: usize = 256;
const BUFFER: usize = 64 << 10;

/// A loopback address that leads to a server inside a sandbox, even with the sandbox's network closed.
///
/// Any process on this machine can connect to it. It carries 256 connections at once, and further ones wait.
/// It holds a handle to the sandbox, and dropping it closes the address and its connections.
///
/// ```no_run
/// # use std::time::Duration;
/// # use sandbox_runner::{Command, PortForward, Readiness, Result, Sandbox};
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// sandbox.exec(Command::shell("python3 -m http.server 8000 &")).await?;
/// sandbox.wait_ready(Readiness::Port(8000), Duration::from_secs(30)).await?;
///
/// let forward = PortForward::open(&sandbox, 8000).await?;
/// println!("http://{}/", forward.address());
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "dropping a forward closes it"]
pub struct PortForward {
    address: SocketAddr,
    task: JoinHandle<()>,
}

impl PortForward {
    /// Listens on a free port of `127.0.0.1`. While nothing listens on `port` inside, connections are closed at once.
    pub async fn open(sandbox: &Sandbox, port: u16) -> Result<Self> {
        Self::open_at(sandbox, port, 0).await
    }

    /// Like [`open`](Self::open), on a local port of the caller's choice.
    pub async fn open_at(sandbox: &Sandbox, port: u16, local_port: u16) -> Result<Self> {
        if !sandbox.capabilities().contains(Capability::Ports) {
            return Err(Capability::Ports.refused_by(sandbox.id().backend()));
        }
        if port == 0 {
            return Err(Error::invalid("port 0 cannot be forwarded; give the one that the server chose"));
        }
        let failed = |error| Error::io(format!("cannot listen on 127.0.0.1:{local_port}"), error);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local_port)).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        Ok(Self { address, task: tokio::spawn(accept(listener, sandbox.clone(), port)) })
    }

    /// Where to connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for PortForward {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn accept(listener: TcpListener, sandbox: Sandbox, port: u16) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(ended) = connections.join_next() => if let Ok(Err(error)) = ended {
                tracing::debug!(sandbox = %sandbox.id(), port, "a forwarded connection failed: {error}");
            },
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((outside, _)) => drop(connections.spawn(carry(outside, sandbox.clone(), port))),
                // Descriptors have probably run out, and retrying at once would only spin.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
        }
    }
}

async fn carry(mut outside: TcpStream, sandbox: Sandbox, port: u16) -> std::io::Result<()> {
    outside.set_nodelay(true)?;
    let mut inside = sandbox.open_port(port).await?;
    tokio::io::copy_bidirectional_with_sizes(&mut outside, &mut inside, BUFFER, BUFFER).await.map(drop)
}
