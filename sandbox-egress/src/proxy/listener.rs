//! The proxy on a loopback port, for sandboxes that share the host's network stack.

use std::net::Ipv4Addr;
use std::time::Duration;
use std::{fmt, io};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandbox_core::util::random_hex;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, JoinSet};

use super::{Proxy, connection};

const USER: &str = "sandbox";

/// A proxy's port on `127.0.0.1`. Dropping it closes the port and every connection that came through it.
///
/// Every local process can connect to such a port, so clients must present the credential in [`url`](Self::url).
pub struct Listener {
    proxy: Proxy,
    port: u16,
    password: String,
    task: JoinHandle<()>,
}

impl Proxy {
    /// Listens on a free loopback port, with a new random credential.
    pub async fn listen(&self) -> io::Result<Listener> {
        let password = random_hex(24);
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = socket.local_addr()?.port();
        let task = tokio::spawn(accept(self.clone(), socket, BASE64_STANDARD.encode(format!("{USER}:{password}"))));
        Ok(Listener { proxy: self.clone(), port, password, task })
    }
}

async fn accept(proxy: Proxy, socket: TcpListener, credential: String) {
    let mut connections = JoinSet::new();
    // Refusing a connection takes a descriptor too, so those past the limit are bounded in turn.
    let most = proxy.shared.max_connections + 32;
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = socket.accept(), if connections.len() < most => match accepted {
                Ok((stream, _)) => {
                    let (proxy, credential) = (proxy.clone(), credential.clone());
                    stream.set_nodelay(true).ok();
                    connections.spawn(async move { connection::serve(&proxy.shared, stream, Some(&credential)).await });
                }
                Err(error) => {
                    // The usual cause is a lack of descriptors, which an immediate retry would not mend.
                    tracing::warn!(%error, "the proxy cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            },
        }
    }
}

impl Listener {
    /// The port on `127.0.0.1`.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The proxy's URL, credential included.
    pub fn url(&self) -> String {
        format!("http://{USER}:{}@127.0.0.1:{}", self.password, self.port)
    }

    /// The variables that send programs to this port; see [`Proxy::environment`].
    pub fn environment(&self) -> Vec<(String, String)> {
        self.proxy.environment(&self.url())
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("port", &self.port).finish_non_exhaustive()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}
