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

#[cfg(all(test, feature = "host", target_os = "linux"))]
mod tests {
    use sandbox_core::{Command, ErrorKind, Readiness, Runner, SandboxSpec};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::host::{HostBackend, HostConfig, Mechanism};

    /// The sandbox has a loopback of its own, so no other test can have this port.
    const PORT: u16 = 8000;
    const PATIENCE: Duration = Duration::from_mins(3);

    /// Echoes until the client has closed its side, and then has the last word.
    const SERVER: &str = "import socketserver, sys
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536): self.request.sendall(data)
        self.request.sendall(b'end')
socketserver.ThreadingTCPServer(('127.0.0.1', int(sys.argv[1])), Echo).serve_forever()";

    async fn sandbox(mechanism: Mechanism, state: &tempfile::TempDir) -> Sandbox {
        let backend = HostBackend::new(HostConfig::new().mechanism(mechanism).state_dir(state.path())).await.unwrap();
        Runner::new(backend).create(SandboxSpec::new()).await.unwrap()
    }

    async fn has_ended(stream: &mut TcpStream) -> bool {
        matches!(tokio::time::timeout(PATIENCE, stream.read(&mut [0])).await, Ok(Ok(0) | Err(_)))
    }

    #[tokio::test]
    #[ignore = "needs bubblewrap and Python"]
    async fn a_forward_carries_bytes_and_half_closes_until_it_is_dropped() {
        let state = tempfile::tempdir().unwrap();
        let sandbox = sandbox(Mechanism::Bubblewrap, &state).await;
        let forward = PortForward::open(&sandbox, PORT).await.unwrap();
        let address = forward.address();
        assert!(address.ip().is_loopback());
        assert!(has_ended(&mut TcpStream::connect(address).await.unwrap()).await);
        assert_eq!(PortForward::open(&sandbox, 0).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        let taken = PortForward::open_at(&sandbox, PORT, address.port()).await.unwrap_err();
        assert!(taken.to_string().contains(&address.to_string()), "{taken}");

        let _server = sandbox.spawn(Command::new(["python3", "-c", SERVER, &PORT.to_string()])).await.unwrap();
        sandbox.wait_ready(Readiness::Port(PORT), PATIENCE).await.unwrap();
        let mut held = TcpStream::connect(address).await.unwrap();
        held.write_u8(7).await.unwrap();
        assert_eq!(held.read_u8().await.unwrap(), 7);

        let data: Vec<u8> = (0..=250).cycle().take(4 << 20).collect();
        let ((mut from, mut to), mut echoed) = (TcpStream::connect(address).await.unwrap().into_split(), Vec::new());
        let send = async { to.write_all(&data).await.and(to.shutdown().await) };
        let exchange = async { tokio::try_join!(send, from.read_to_end(&mut echoed)) };
        tokio::time::timeout(PATIENCE, exchange).await.unwrap().unwrap();
        assert!(echoed.strip_suffix(b"end") == Some(&data));

        drop(forward);
        assert!(has_ended(&mut held).await);
        sandbox.destroy().await.unwrap();
    }

    #[tokio::test]
    #[ignore = "needs Landlock"]
    async fn a_sandbox_without_ports_is_refused() {
        let state = tempfile::tempdir().unwrap();
        let sandbox = sandbox(Mechanism::Landlock, &state).await;
        assert_eq!(PortForward::open(&sandbox, PORT).await.unwrap_err().kind(), ErrorKind::Unsupported);
    }
}
