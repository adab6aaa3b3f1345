//! The request log and the injected faults, which sit in front of both ports.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::Body;
use bytes::Bytes;
use futures::{StreamExt, stream};

use crate::cluster::Cluster;
use crate::http::{self, Request, Response};

/// Something that goes wrong with one request.
#[derive(Clone, Debug)]
pub enum Fault {
    /// This reply is sent, and the request is not carried out.
    Reply {
        /// The HTTP status.
        status: u16,
        /// The headers.
        headers: Vec<(&'static str, String)>,
        /// The body.
        body: Vec<u8>,
    },
    /// The connection is cut, and the request is not carried out.
    CutBefore,
    /// The request is carried out, and the connection is cut in place of the reply.
    CutAfter,
    /// The request is carried out, and this status is sent in place of the reply.
    StatusAfter(u16),
    /// The connection is cut at once, and the request is carried out this much later.
    CutThenLate(Duration),
    /// The request is carried out, and no reply ever comes.
    HangAfter,
    /// Each byte of the reply's body comes in a chunk of its own.
    SplitBytes,
    /// The reply's body is cut after this many bytes.
    CutBody(usize),
    /// The reply's body goes silent after this many bytes.
    StallBody(usize),
}

impl Fault {
    /// A reply with the control plane's error body.
    pub fn status(status: u16, message: &str) -> Self {
        Self::reply(status, "application/json", serde_json::json!({"code": status, "message": message}).to_string())
    }

    /// A reply with any body.
    pub fn reply(status: u16, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        Self::Reply { status, headers: vec![("content-type", content_type.to_owned())], body: body.into() }
    }

    /// Adds a header to a [`Fault::Reply`].
    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        if let Self::Reply { headers, .. } = &mut self {
            headers.push((name, value.to_owned()));
        }
        self
    }
}

/// A request that arrived.
#[derive(Clone, Debug)]
pub struct Seen {
    /// `METHOD /path`.
    pub line: String,
    /// Its headers.
    pub headers: hyper::HeaderMap,
    /// Its body, if that is JSON of up to 16 KiB.
    pub body: serde_json::Value,
    /// The number of its TCP connection on its port.
    pub connection: usize,
    /// When it came.
    pub at: Instant,
}

#[derive(Debug, Default)]
pub(crate) struct Faults {
    rules: Mutex<Vec<(String, usize, Fault)>>,
    log: Mutex<Vec<Seen>>,
}

impl Faults {
    pub(crate) fn add(&self, pattern: &str, times: usize, fault: Fault) {
        self.rules.lock().unwrap().push((pattern.to_owned(), times, fault));
    }

    pub(crate) fn clear(&self) {
        self.rules.lock().unwrap().clear();
    }

    pub(crate) fn seen(&self, pattern: &str) -> Vec<Seen> {
        self.log.lock().unwrap().iter().filter(|seen| matches(pattern, &seen.line)).cloned().collect()
    }

    fn take(&self, line: &str) -> Option<Fault> {
        let mut rules = self.rules.lock().unwrap();
        let (_, times, fault) = rules.iter_mut().find(|(pattern, times, _)| *times > 0 && matches(pattern, line))?;
        *times -= 1;
        Some(fault.clone())
    }
}

fn matches(pattern: &str, line: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => line.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == line,
    }
}

pub(crate) async fn intercept<F>(
    cluster: Arc<Cluster>,
    request: Request,
    connection: usize,
    handler: fn(Arc<Cluster>, Request) -> F,
) -> Option<Response>
where
    F: Future<Output = Response> + Send + 'static,
{
    let line = format!("{} {}", request.method(), request.uri().path());
    let fault = cluster.faults.take(&line);
    let (parts, body) = request.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX).await.ok()?;
    let body = (bytes.len() <= 16 << 10).then(|| serde_json::from_slice(&bytes).ok()).flatten().unwrap_or_default();
    let seen = Seen { line, headers: parts.headers.clone(), body, connection, at: Instant::now() };
    let request = Request::from_parts(parts, bytes.into());
    cluster.faults.log.lock().unwrap().push(seen);
    // In a task of its own, the work goes on when the client hangs up, as it does on a real cluster.
    let carry_out = move |request| async move { tokio::spawn(handler(cluster, request)).await.ok() };
    let Some(fault) = fault else { return carry_out(request).await };
    match fault {
        Fault::Reply { status, headers, body } => {
            let mut reply = Response::builder().status(status);
            for (name, value) in headers {
                reply = reply.header(name, value);
            }
            Some(reply.body(body.into()).unwrap())
        }
        Fault::CutBefore => None,
        Fault::CutAfter => carry_out(request).await.and(None),
        Fault::StatusAfter(status) => carry_out(request).await.map(|_| http::empty(status)),
        Fault::CutThenLate(delay) => {
            tokio::spawn(async move {
                tokio::time::sleep(delay).await;
                carry_out(request).await
            });
            None
        }
        Fault::HangAfter => {
            let _reply = carry_out(request).await;
            std::future::pending().await
        }
        Fault::SplitBytes => Some(carry_out(request).await?.map(|body| Body::from_stream(bytewise(body)))),
        Fault::CutBody(length) => Some(carry_out(request).await?.map(|body| {
            Body::from_stream(bytewise(body).take(length).chain(stream::once(async {
                // This lets the server flush what came before.
                tokio::task::yield_now().await;
                Err(io::Error::other("cut"))
            })))
        })),
        Fault::StallBody(length) => {
            let stall = |body| Body::from_stream(bytewise(body).take(length).chain(stream::pending()));
            Some(carry_out(request).await?.map(stall))
        }
    }
}

fn bytewise(body: Body) -> impl futures::Stream<Item = io::Result<Bytes>> {
    body.into_data_stream().flat_map(|chunk| {
        stream::iter(match chunk {
            Ok(chunk) => (0..chunk.len()).map(|index| Ok(chunk.slice(index..=index))).collect(),
            Err(error) => vec![Err(io::Error::other(error))],
        })
    })
}
