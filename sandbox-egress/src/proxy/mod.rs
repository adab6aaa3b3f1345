//! The allow-list proxy. It runs in the caller's process, so that the policy is out of the sandbox's reach.

mod connection;
mod denied;
mod dial;
mod listener;
mod relay;
mod request;

use std::sync::Arc;

use sandbox_core::HostRule;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Semaphore, watch};

use self::denied::DeniedLog;
pub use self::denied::DeniedWatch;
pub use self::dial::{Dialler, TcpDialler};
pub use self::listener::Listener;
pub use self::request::parse_request;
use crate::{Resolver, SystemResolver};

const DEFAULT_MAX_CONNECTIONS: usize = 256;

/// One sandbox's HTTP proxy: `CONNECT` and plain HTTP, to the hosts that its rules list.
///
/// Clones share the rules, the connection limit and the record of refusals.
#[derive(Clone, Debug)]
pub struct Proxy {
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    rules: watch::Sender<Vec<HostRule>>,
    resolver: Arc<dyn Resolver>,
    dialler: Arc<dyn Dialler>,
    max_connections: usize,
    slots: Semaphore,
    denied: DeniedLog,
}

/// Makes a [`Proxy`] with other than the default resolver, dialler or limit.
#[derive(Debug)]
#[must_use]
pub struct ProxyBuilder {
    rules: Vec<HostRule>,
    resolver: Arc<dyn Resolver>,
    dialler: Arc<dyn Dialler>,
    max_connections: usize,
}

impl ProxyBuilder {
    /// Replaces the system's resolver.
    pub fn resolver(self, resolver: impl Resolver) -> Self {
        Self { resolver: Arc::new(resolver), ..self }
    }

    /// Replaces the plain TCP dialler.
    pub fn dialler(self, dialler: impl Dialler) -> Self {
        Self { dialler: Arc::new(dialler), ..self }
    }

    /// How many connections may be open at once; further ones get status 503. The default is 256.
    pub fn max_connections(self, limit: u16) -> Self {
        Self { max_connections: limit.into(), ..self }
    }

    /// Makes the proxy.
    pub fn build(self) -> Proxy {
        let Self { rules, resolver, dialler, max_connections } = self;
        let (rules, slots) = (watch::Sender::new(rules), Semaphore::new(max_connections));
        let denied = DeniedLog::default();
        Proxy { shared: Arc::new(Shared { rules, resolver, dialler, max_connections, slots, denied }) }
    }
}

impl Proxy {
    /// A proxy that admits what `rules` list. With no rules it admits nothing.
    pub fn new(rules: Vec<HostRule>) -> Self {
        Self::builder(rules).build()
    }

    /// Like [`new`](Self::new), with further choices.
    pub fn builder(rules: Vec<HostRule>) -> ProxyBuilder {
        ProxyBuilder {
            rules,
            resolver: Arc::new(SystemResolver),
            dialler: Arc::new(TcpDialler),
            max_connections: DEFAULT_MAX_CONNECTIONS,
        }
    }

    /// Serves one client connection to its end, with no credential: the stream itself proves where it came from.
    ///
    /// Shutting the stream down must close only its sending half. Dropping the future closes the connection.
    pub async fn serve(&self, stream: impl AsyncRead + AsyncWrite + Unpin + Send) {
        connection::serve(&self.shared, stream, None).await;
    }

    /// Replaces the rules. Open connections that the new ones would not admit are closed; the others carry on.
    pub fn set_rules(&self, rules: Vec<HostRule>) {
        self.shared.rules.send_replace(rules);
    }

    /// Starts recording the hosts that are refused, until the result is dropped.
    ///
    /// The proxy cannot tell a sandbox's processes apart, so commands that overlap see each other's refusals.
    pub fn watch_denied(&self) -> DeniedWatch {
        self.shared.denied.watch()
    }

    /// The variables that send programs to this proxy, when they reach it at `url`.
    ///
    /// A loopback name bypasses the proxy, and so means the sandbox itself, unless a rule lists it.
    pub fn environment(&self, url: &str) -> Vec<(String, String)> {
        let rules = self.shared.rules.borrow();
        let listed = |host: &str| rules.iter().any(|rule| rule.host() == host);
        let direct = ["localhost", "127.0.0.1", "::1"].into_iter().filter(|host| !listed(host));
        let direct = direct.collect::<Vec<_>>().join(",");
        // Programs disagree on the case: curl reads only `http_proxy`, and others only `HTTP_PROXY`.
        [("HTTP_PROXY", url), ("HTTPS_PROXY", url), ("ALL_PROXY", url), ("NO_PROXY", &direct)]
            .into_iter()
            .flat_map(|(name, value)| [(name.to_owned(), value.to_owned()), (name.to_lowercase(), value.to_owned())])
            .chain([("NODE_USE_ENV_PROXY".to_owned(), "1".to_owned())])
            .collect()
    }
}
