//! Ports and the proxy. These guests share the test's loopback, so its own listeners stand for both sides' servers.

use std::net::SocketAddr;

use sandbox_core::backend::{Instance, Ports};
use sandbox_core::{ErrorKind, Network};
use sandbox_guest::{Client, Launch};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::process::Command;

use crate::lifetime::Detached;
use crate::support::*;

/// Sends each connection's bytes back, and ends when its input does.
pub(crate) async fn echo_server() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut reader, mut writer) = stream.split();
                tokio::io::copy(&mut reader, &mut writer).await
            });
        }
    });
    port
}

pub(crate) fn allow(ports: &[u16]) -> Network {
    Network::allow(ports.iter().map(|port| format!("127.0.0.1:{port}+private"))).unwrap()
}

async fn proxy_address(client: &Client) -> SocketAddr {
    finish(client.spawn(shell("echo -n ${https_proxy#http://}")).await.unwrap()).await.ok().parse().unwrap()
}

/// A tunnel through the proxy, or `None` if it is refused.
async fn tunnel(proxy: SocketAddr, port: u16) -> Option<TcpStream> {
    let mut stream = TcpStream::connect(proxy).await.unwrap();
    stream.write_all(format!("CONNECT 127.0.0.1:{port} HTTP/1.1\r\n\r\n").as_bytes()).await.ok()?;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(soon(stream.read_u8()).await.ok()?);
    }
    head.starts_with(b"HTTP/1.1 200").then_some(stream)
}

async fn echoes(stream: impl tokio::io::AsyncRead + tokio::io::AsyncWrite) {
    let sent: Vec<u8> = (0..5_000_000u32).map(|index| (index % 251) as u8).collect();
    let ((mut reader, mut writer), mut received) = (tokio::io::split(stream), Vec::new());
    let send = async { writer.write_all(&sent).await.and(writer.shutdown().await) };
    soon(async { tokio::try_join!(send, reader.read_to_end(&mut received)) }).await.unwrap();
    assert!(received == sent);
}

#[tokio::test]
async fn a_port_carries_bytes_both_ways_and_half_closes() {
    let guest = Guest::plain().await;
    echoes(guest.client.open(echo_server().await).await.unwrap()).await;

    // A socket that is bound and not listening refuses connections, and keeps others from taking the port.
    let reserved = TcpSocket::new_v4().unwrap();
    reserved.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let error = guest.client.open(reserved.local_addr().unwrap().port()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PortClosed);
}

#[tokio::test]
async fn the_proxy_admits_listed_hosts_and_reports_the_rest() {
    let (listed, unlisted) = (echo_server().await, echo_server().await);
    let config = config().network(&allow(&[listed]));
    let guest = Guest::start(Command::new(program()).args(Launch::new().arguments()), config).await;
    let proxy = proxy_address(&guest.client).await;
    echoes(tunnel(proxy, listed).await.unwrap()).await;

    let running = guest.spawn("until [ -e go ]; do sleep 0.02; done").await;
    assert!(tunnel(proxy, unlisted).await.is_none());
    guest.write("go", "").await.unwrap();
    assert_eq!(finish(running).await.exit.denied_hosts, Some(vec![format!("127.0.0.1:{unlisted}")]));
    assert_eq!(guest.sh("true").await.exit.denied_hosts, Some(Vec::new()));

    let mut open = tunnel(proxy, listed).await.unwrap();
    guest.client.set_network(&allow(&[unlisted])).await.unwrap();
    assert!(soon(open.read_u8()).await.is_err());
    assert!(tunnel(proxy, listed).await.is_none() && tunnel(proxy, unlisted).await.is_some());
}

#[tokio::test]
async fn a_narrowed_list_holds_for_every_client_and_no_client_means_no_network() {
    let (kept, dropped) = (echo_server().await, echo_server().await);
    let guest = Detached::start(PATIENCE * 10, PATIENCE * 10);
    let connect = async || guest.connect(config().network(&allow(&[kept, dropped]))).await;
    let (first, second) = (connect().await, connect().await);
    let proxy = proxy_address(&second).await;
    let mut open = tunnel(proxy, dropped).await.unwrap();
    first.set_network(&allow(&[kept])).await.unwrap();
    assert!(soon(open.read_u8()).await.is_err());

    first.close().await;
    second.close().await;
    assert!(tunnel(proxy, kept).await.is_none());

    let later = connect().await;
    assert_eq!(proxy_address(&later).await, proxy);
    assert!(tunnel(proxy, dropped).await.is_none() && tunnel(proxy, kept).await.is_some());
}

#[tokio::test]
async fn a_sandbox_without_a_list_cannot_be_given_one() {
    let guest = Guest::plain().await;
    guest.client.set_network(&Network::None).await.unwrap();
    assert_eq!(guest.client.set_network(&allow(&[1])).await.unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(guest.sh("echo -n $https_proxy").await.ok(), "");
}
