use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use sandbox_core::HostRule;
use sandbox_egress::{Dialler, Proxy, ProxyBuilder, Resolver};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{TcpListener, TcpStream};

/// A made-up network in which every address leads to one listener on loopback.
#[derive(Clone, Debug)]
pub(crate) struct Net {
    server: Arc<TcpListener>,
    pub(crate) lookups: Arc<Mutex<Vec<String>>>,
    pub(crate) dialled: Arc<Mutex<Vec<SocketAddr>>>,
}

const SILENT: &str = "2600::dead";
const REFUSING: &str = "11.0.0.99";

#[async_trait]
impl Resolver for Net {
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let mut lookups = self.lookups.lock().unwrap();
        let again = lookups.iter().any(|name| name == host);
        lookups.push(host.to_owned());
        let addresses: &[&str] = match host {
            "missing.test" => return Err(io::ErrorKind::NotFound.into()),
            "inner.test" => &["10.0.0.5"],
            "metadata.test" => &["169.254.169.254"],
            "mixed.test" => &["127.0.0.1", "169.254.169.254", "11.0.0.2"],
            "rebind.test" if again => &["127.0.0.1"],
            "patchy.test" => &[SILENT, SILENT, REFUSING, "11.0.0.3"],
            "silent.test" => &[SILENT],
            "down.test" => &[REFUSING],
            _ => &["11.0.0.1"],
        };
        Ok(addresses.iter().map(|ip| SocketAddr::new(ip.parse::<IpAddr>().unwrap(), port)).collect())
    }
}

#[async_trait]
impl Dialler for Net {
    async fn dial(&self, address: SocketAddr) -> io::Result<TcpStream> {
        self.dialled.lock().unwrap().push(address);
        match address.ip().to_string().as_str() {
            SILENT => std::future::pending().await,
            REFUSING => Err(io::ErrorKind::ConnectionRefused.into()),
            _ => TcpStream::connect(self.server.local_addr()?).await,
        }
    }
}

impl Net {
    pub(crate) async fn new() -> Self {
        let server = Arc::new(TcpListener::bind("127.0.0.1:0").await.unwrap());
        Self { server, lookups: Arc::default(), dialled: Arc::default() }
    }

    pub(crate) fn builder(&self, rules: Vec<HostRule>) -> ProxyBuilder {
        Proxy::builder(rules).resolver(self.clone()).dialler(self.clone())
    }

    pub(crate) fn proxy(&self, hosts: &str) -> Proxy {
        self.builder(rules(hosts)).build()
    }

    pub(crate) async fn accept(&self) -> TcpStream {
        self.server.accept().await.unwrap().0
    }

    pub(crate) fn dialled(&self) -> Vec<String> {
        self.dialled.lock().unwrap().iter().map(ToString::to_string).collect()
    }

    /// Both ends of an open tunnel.
    pub(crate) async fn tunnel(&self, proxy: &Proxy, target: &str) -> (DuplexStream, TcpStream) {
        let mut client = send(proxy, &connect(target)).await;
        assert_eq!(read_head(&mut client).await, "HTTP/1.1 200 Connection established\r\n\r\n");
        (client, self.accept().await)
    }
}

/// Rules from words; one that starts with `+` admits private addresses.
pub(crate) fn rules(hosts: &str) -> Vec<HostRule> {
    let rule = |word: &str| match word.strip_prefix('+') {
        Some(host) => host.parse::<HostRule>().unwrap().allow_private(),
        None => word.parse().unwrap(),
    };
    hosts.split_whitespace().map(rule).collect()
}

pub(crate) fn connect(target: &str) -> String {
    format!("CONNECT {target} HTTP/1.1\r\n\r\n")
}

pub(crate) async fn send(proxy: &Proxy, request: &str) -> DuplexStream {
    let (mut client, stream) = tokio::io::duplex(256 * 1024);
    let proxy = proxy.clone();
    tokio::spawn(async move { proxy.serve(stream).await });
    client.write_all(request.as_bytes()).await.unwrap();
    client
}

pub(crate) async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap());
    }
    String::from_utf8(head).unwrap()
}

pub(crate) async fn read_rest(mut stream: impl AsyncRead + Unpin) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).await.unwrap();
    text
}

pub(crate) async fn status(proxy: &Proxy, request: &str) -> u16 {
    read_head(&mut send(proxy, request).await).await[9..12].parse().unwrap()
}
