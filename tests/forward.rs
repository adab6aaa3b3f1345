//! A server inside a sandbox, reached through a loopback address.
#![cfg(all(feature = "host", target_os = "linux"))]

use std::time::Duration;

use sandbox_runner::host::{HostBackend, HostConfig, Mechanism};
use sandbox_runner::{Command, ErrorKind, PortForward, Readiness, Runner, SandboxSpec};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Sends back everything, but only once the client has closed its side. The port is in a network of the sandbox's own.
const SERVER: &str = "
import socketserver
class Echo(socketserver.StreamRequestHandler):
    def handle(self): self.wfile.write(self.rfile.read())
socketserver.ThreadingTCPServer.request_queue_size = 64
socketserver.ThreadingTCPServer(('127.0.0.1', 8000), Echo).serve_forever()
";

#[tokio::test]
#[ignore = "needs bubblewrap and python3"]
async fn a_forward_carries_bytes_with_the_network_closed_until_it_is_dropped() {
    let state = tempfile::tempdir().unwrap();
    let config = HostConfig::new().mechanism(Mechanism::Bubblewrap).state_dir(state.path());
    let sandbox = Runner::new(HostBackend::new(config).await.unwrap()).create(SandboxSpec::new()).await.unwrap();
    let forward = PortForward::open(&sandbox, 8000).await.unwrap();
    let address = forward.address();
    let is_closed = async |mut stream: TcpStream| !matches!(stream.read(&mut [0]).await, Ok(1));
    assert!(address.ip().is_loopback());
    assert!(is_closed(TcpStream::connect(address).await.unwrap()).await, "nothing listens inside yet");
    assert_eq!(PortForward::open(&sandbox, 0).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert!(PortForward::open_at(&sandbox, 8000, address.port()).await.is_err());

    let _server = sandbox.spawn(Command::new(["python3", "-c", SERVER])).await.unwrap();
    sandbox.wait_ready(Readiness::Port(8000), Duration::from_secs(120)).await.unwrap();
    let held = TcpStream::connect(address).await.unwrap();
    let mut clients = tokio::task::JoinSet::new();
    for byte in 0..8 {
        clients.spawn(async move {
            let (mut stream, sent, mut echoed) =
                (TcpStream::connect(address).await.unwrap(), vec![byte; 1 << 20], Vec::new());
            stream.write_all(&sent).await.unwrap();
            stream.shutdown().await.unwrap();
            stream.read_to_end(&mut echoed).await.unwrap();
            echoed == sent
        });
    }
    assert_eq!(clients.join_all().await, [true; 8]);

    drop(forward);
    assert!(is_closed(held).await);
    sandbox.destroy().await.unwrap();
}
