//! What a backend gives the client: a stream, and settings.

use std::fmt;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use sandbox_core::backend::Env;
use sandbox_core::{Network, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::ReaderStream;

use crate::wire::WINDOW;

pub(super) type Incoming = BoxStream<'static, io::Result<Bytes>>;
pub(super) type Writer = Pin<Box<dyn AsyncWrite + Send>>;
type Redial = Arc<dyn Fn() -> BoxFuture<'static, Result<Transport>> + Send + Sync>;

/// A byte stream to a guest. When the client is done with it, the writer is shut down and both halves are dropped.
pub struct Transport {
    pub(super) incoming: Incoming,
    pub(super) writer: Writer,
}

impl Transport {
    /// From the guest's standard output and input.
    pub fn new(reader: impl AsyncRead + Send + 'static, writer: impl AsyncWrite + Send + 'static) -> Self {
        Self::from_stream(ReaderStream::with_capacity(reader, WINDOW), writer)
    }

    /// The same for output that already comes in pieces, which are passed on without a copy.
    pub fn from_stream(
        incoming: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
        writer: impl AsyncWrite + Send + 'static,
    ) -> Self {
        Self { incoming: incoming.boxed(), writer: Box::pin(writer) }
    }
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport").finish_non_exhaustive()
    }
}

/// A [`Client`](super::Client)'s settings.
#[derive(Clone)]
#[must_use]
pub struct ClientConfig {
    pub(super) backend: &'static str,
    pub(super) env: Env,
    pub(super) network: Network,
    pub(super) redial: Option<Redial>,
    pub(super) hold: Option<Duration>,
    pub(super) handshake_timeout: Duration,
    pub(super) silence_limit: Duration,
}

impl ClientConfig {
    /// The defaults, for the backend that errors are to name.
    pub fn new(backend: &'static str) -> Self {
        Self {
            backend,
            env: Env::default(),
            network: Network::None,
            redial: None,
            hold: None,
            handshake_timeout: Duration::from_mins(1),
            silence_limit: Duration::from_secs(45),
        }
    }

    /// Variables for every command, over the guest's own and under the command's.
    pub fn env(self, env: Env) -> Self {
        Self { env, ..self }
    }

    /// The network that the sandbox was made with. For an allow-list the client runs the proxy and sets its
    /// variables; that there is no other way out is the backend's business.
    pub fn network(self, network: &Network) -> Self {
        Self { network: network.clone(), ..self }
    }

    /// How the next call gets a new stream after one has broken. What was under way on the old one is lost.
    pub fn redial<F: Future<Output = Result<Transport>> + Send + 'static>(
        self,
        dial: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self {
        Self { redial: Some(Arc::new(move || dial().boxed())), ..self }
    }

    /// Keeps a detached guest from its idle limit for as long as this client lives, by a ping at this interval.
    pub fn hold(self, every: Duration) -> Self {
        Self { hold: Some(every), ..self }
    }

    /// How long the guest may take to answer at first. The default is a minute.
    pub fn handshake_timeout(self, handshake_timeout: Duration) -> Self {
        Self { handshake_timeout, ..self }
    }

    /// How long the guest may leave pings unanswered before what is under way is lost. The default is 45 seconds.
    pub fn silence_limit(self, silence_limit: Duration) -> Self {
        Self { silence_limit, ..self }
    }
}

impl fmt::Debug for ClientConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientConfig").field("backend", &self.backend).finish_non_exhaustive()
    }
}
