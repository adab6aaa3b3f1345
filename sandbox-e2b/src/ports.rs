//! Byte streams and URLs for a sandbox's ports.

use std::{fmt, io, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, future, stream};
use reqwest::header::HeaderMap;
use sandbox_core::{
    Error, ErrorKind, PortStream, Result,
    backend::{Control, ExitStatus, Instance, Ports, Program, RawEvent, SpawnRequest},
    util::CHUNK,
    wrapper::compact,
};
use tokio::{io::DuplexStream, runtime::Handle};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::{desktop, envd::Envd, instance::Vm};

const RELAY: &str = include_str!("scripts/relay.pl");
const REFUSED: ExitStatus = ExitStatus::Code(7);
/// How long what was written may take to go out after the stream is dropped.
const LINGER: Duration = Duration::from_secs(30);

/// How any HTTP client reaches one port of a sandbox through the provider.
///
/// The headers hold the sandbox's traffic token. On Cube that token also runs commands, so keep it on the server.
#[derive(Clone)]
pub struct PortAccess {
    url: String,
    headers: HeaderMap,
}

impl PortAccess {
    pub(crate) fn new(envd: &Envd, port: u16) -> Self {
        let (url, headers) = envd.access(port);
        Self { url, headers }
    }

    /// The URL to send requests to, without a final slash. It is the gateway's, if there is one.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The headers that each request needs.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.headers.iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)))
    }
}

impl fmt::Debug for PortAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PortAccess").field("url", &self.url).finish_non_exhaustive()
    }
}

/// What the caller writes to a port.
pub(crate) type Outgoing = ReaderStream<DuplexStream>;

/// Joins what comes in with a task that sends what goes out. That task also gets to know when the stream is dropped.
pub(crate) fn join<F: Future<Output = ()> + Send + 'static>(
    incoming: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    send: impl FnOnce(Outgoing) -> F,
    afterwards: impl Future<Output = ()> + Send + 'static,
) -> PortStream {
    let (writer, written) = tokio::io::duplex(CHUNK);
    let (held, dropped) = tokio::sync::oneshot::channel::<()>();
    let mut sending = Box::pin(future::maybe_done(send(ReaderStream::with_capacity(written, CHUNK))));
    Handle::current().spawn(async move {
        if let future::Either::Left((_, dropped)) = future::select(&mut sending, dropped).await {
            let _ = dropped.await;
        }
        let _ = tokio::time::timeout(LINGER, sending).await;
        afterwards.await;
    });
    let incoming = incoming.inspect(move |_| {
        let _held = &held;
    });
    PortStream::new(tokio::io::join(StreamReader::new(incoming.fuse()), writer))
}

async fn feed(control: Arc<dyn Control>, mut outgoing: Outgoing) {
    while let Some(Ok(bytes)) = outgoing.next().await {
        if control.write(bytes).await.is_err() {
            return;
        }
    }
    let _ = control.close_stdin().await;
}

#[async_trait]
impl Ports for Vm {
    /// The provider's proxy carries only HTTP, so a small process relays the bytes.
    async fn open(&self, port: u16) -> Result<PortStream> {
        let argv = ["perl".into(), "-e".into(), compact(RELAY), port.to_string()];
        let mut request = SpawnRequest::new(Program::Argv(argv.into()));
        request.stdin = true;
        request.env.extend([("PATH", "/usr/bin:/bin:/usr/local/bin"), ("PERL5OPT", ""), ("PERL_UNICODE", "0")]);
        let mut relay = self.spawn(request).await?;
        let first = loop {
            match relay.events.try_next().await? {
                Some(RawEvent::Stdout(bytes)) if !bytes.is_empty() => break bytes.slice(1..),
                Some(RawEvent::Exit(exit)) if exit.status == REFUSED => {
                    let message = format!("nothing listens on port {port} of the sandbox; start the server first");
                    return Err(Error::new(ErrorKind::PortClosed, message));
                }
                Some(RawEvent::Exit(_)) | None => {
                    return Err(Error::new(ErrorKind::Other, "the port's relay failed; check the template's `perl`"));
                }
                Some(_) => {}
            }
        };
        let rest = relay.events.map_err(io::Error::from).try_filter_map(|event| {
            future::ready(match event {
                RawEvent::Stdout(bytes) => Ok(Some(bytes)),
                RawEvent::Exit(exit) if exit.status != ExitStatus::Code(0) => {
                    Err(io::ErrorKind::ConnectionReset.into())
                }
                _ => Ok(None),
            })
        });
        let (control, stopper) = (relay.control.clone(), relay.control);
        let stop = async move { drop(stopper.stop(Duration::ZERO).await) };
        Ok(join(stream::iter([Ok(first)]).chain(rest), |outgoing| feed(control, outgoing), stop))
    }

    fn url(&self, port: u16) -> Option<String> {
        Some(self.envd.public_url(port))
    }

    async fn desktop(&self) -> Result<PortStream> {
        desktop::open(self).await
    }
}
