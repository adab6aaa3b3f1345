//! The HTTP client: the endpoint guard, bounded replies, and the one place that decides on a retry.

use std::{fmt, sync::Arc, time::Duration};

use reqwest::{
    RequestBuilder, Response,
    dns::{Addrs, Name, Resolve, Resolving},
    header::{HeaderMap, HeaderValue},
};
use sandbox_core::{
    Error, ErrorKind, Result,
    util::{excerpt, random_hex},
};
use sandbox_egress::{Blocked, ResolveError, Resolver, SystemResolver, check_host, resolve_checked};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use crate::E2bConfig;

const MAX_REPLY: usize = 32 << 20;
const ATTEMPTS: u32 = 4;

/// Whether a call may be sent again when nobody knows if it was carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Repeat {
    Safe,
    Never,
}

/// A call that got no reply.
#[derive(Debug)]
pub(crate) struct NoReply {
    pub error: Error,
    /// Whether the server may have received it.
    pub sent: bool,
}

impl From<NoReply> for Error {
    fn from(failure: NoReply) -> Self {
        failure.error
    }
}

#[derive(Clone, Debug)]
struct Guard {
    resolver: Arc<dyn Resolver>,
    allow_private: bool,
}

/// The addresses that are checked are the ones that are dialled, so a name cannot change in between.
impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = self.clone();
        Box::pin(async move {
            let addresses = resolve_checked(&*guard.resolver, name.as_str(), 0, guard.allow_private).await?;
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

/// Names under `.localhost` are loopback by definition, though not every system's resolver knows it.
#[derive(Debug)]
struct DefaultResolver;

#[async_trait::async_trait]
impl Resolver for DefaultResolver {
    async fn resolve(&self, host: &str, port: u16) -> std::io::Result<Vec<std::net::SocketAddr>> {
        if host.ends_with(".localhost") {
            return Ok(vec![([127, 0, 0, 1], port).into()]);
        }
        SystemResolver.resolve(host, port).await
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Http {
    pub client: reqwest::Client,
    allow_private: bool,
    /// What is removed from any text that a server sends.
    secrets: Vec<SecretString>,
    patience: Duration,
}

impl Http {
    pub(crate) fn new(config: &E2bConfig) -> Result<Self> {
        // reqwest panics unless the program has chosen a provider. A choice that it has made stays.
        #[allow(deprecated, reason = "ring is the provider that the other backends link")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let resolver = config.resolver.clone().unwrap_or_else(|| Arc::new(DefaultResolver));
        // A redirect would carry the key elsewhere, and a proxy would dial addresses that we cannot check.
        let client = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .dns_resolver(Guard { resolver, allow_private: config.allow_private })
            .connect_timeout(config.request_timeout / 4)
            .pool_idle_timeout(Duration::from_secs(50))
            .user_agent(concat!("sandbox-runner/", env!("CARGO_PKG_VERSION")))
            .build()
            .map_err(|error| {
                Error::new(ErrorKind::Other, "cannot set up HTTPS; install the system's CA certificates")
                    .with_source(error)
            })?;
        let secrets = config.api_key.iter().chain(&config.registry_password).cloned().collect();
        Ok(Self { client, allow_private: config.allow_private, secrets, patience: config.request_timeout })
    }

    pub(crate) fn hiding(&self, more: impl IntoIterator<Item = SecretString>) -> Self {
        let mut http = self.clone();
        http.secrets.extend(more);
        http
    }

    /// Checks what needs no lookup. An address in a URL never reaches the resolver.
    pub(crate) fn admit(&self, url: &Url) -> Result<()> {
        let host = url.host_str().unwrap_or_default();
        check_host(host, self.allow_private).map_err(|blocked| refused(host, blocked))
    }

    /// A server's text without our secrets, which it may echo.
    pub(crate) fn scrub(&self, text: &str) -> String {
        let secrets = self.secrets.iter().map(ExposeSecret::expose_secret).filter(|secret| !secret.is_empty());
        secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "[redacted]"))
    }

    /// Sends a request until a reply's head comes that is not worth a retry. `limit` bounds each wait for one.
    pub(crate) async fn send(
        &self,
        request: RequestBuilder,
        repeat: Repeat,
        limit: Option<Duration>,
    ) -> Result<Response, NoReply> {
        let unsendable = || NoReply { error: Error::invalid("the request cannot be written as HTTP"), sent: false };
        let request = request.build().map_err(|_| unsendable())?;
        let url = request.url();
        self.admit(url).map_err(|error| NoReply { error, sent: false })?;
        let mut attempt = 0;
        loop {
            attempt += 1;
            let sending = self.client.execute(request.try_clone().ok_or_else(unsendable)?);
            let outcome = match tokio::time::timeout(limit.unwrap_or(Duration::MAX), sending).await {
                Ok(outcome) => outcome.map_err(|error| no_reply(url, error)),
                Err(_) => return Err(NoReply { error: too_slow(url), sent: true }),
            };
            let pause = match &outcome {
                Ok(response) => retry_pause(response.status().as_u16(), response.headers(), repeat, attempt),
                Err(failure) if failure.error.kind() == ErrorKind::Forbidden => None,
                Err(failure) => (!failure.sent || repeat == Repeat::Safe).then(|| backoff(attempt)),
            };
            match pause.filter(|pause| attempt < ATTEMPTS && *pause <= self.patience) {
                Some(pause) => {
                    tracing::debug!(path = url.path(), attempt, ?pause, "trying a request again");
                    drop(outcome);
                    tokio::time::sleep(pause).await;
                }
                None => return outcome,
            }
        }
    }

    /// Reads a whole reply, within a time and a size.
    pub(crate) async fn read(&self, mut response: Response) -> Result<Reply, NoReply> {
        let url = response.url().clone();
        let mut body = Vec::new();
        let reading = async {
            while let Some(chunk) = response.chunk().await.map_err(|error| no_reply(&url, error).error)? {
                if body.len() + chunk.len() > MAX_REPLY {
                    let message = format!("{} sent a reply of over 32 MiB; check its address", origin(&url));
                    return Err(Error::new(ErrorKind::Protocol, message));
                }
                body.extend_from_slice(&chunk);
            }
            Ok(())
        };
        let read = tokio::time::timeout(self.patience, reading).await.unwrap_or_else(|_| Err(too_slow(&url)));
        read.map_err(|error| NoReply { error, sent: true })?;
        let status = response.status().as_u16();
        Ok(Reply { status, headers: std::mem::take(response.headers_mut()), body, http: self.clone() })
    }
}

fn retry_pause(status: u16, headers: &HeaderMap, repeat: Repeat, attempt: u32) -> Option<Duration> {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let worth_it = match (header("should-retry"), repeat) {
        _ if status < 400 => false,
        (Some("false"), _) => false,
        (_, Repeat::Never) => status == 429,
        (Some("true"), Repeat::Safe) => true,
        (_, Repeat::Safe) => matches!(status, 408 | 429 | 502..=504),
    };
    let asked = header("retry-after").and_then(|seconds| seconds.trim().parse().ok()).map(Duration::from_secs);
    worth_it.then(|| asked.unwrap_or_default().max(backoff(attempt)))
}

/// 0.1 to 0.2 seconds after the first attempt, and twice as long after each of the next five.
pub(crate) fn backoff(attempt: u32) -> Duration {
    let jitter = u64::from_str_radix(&random_hex(2), 16).unwrap_or_default() % 100;
    Duration::from_millis((100 + jitter) << attempt.saturating_sub(1).min(5))
}

fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

fn refused(host: &str, blocked: Blocked) -> Error {
    let remedy = match blocked {
        Blocked::Private(_) => "set `allow_private` if the cluster is really there",
        _ => "check the cluster's addresses",
    };
    Error::new(ErrorKind::Forbidden, format!("{} is not contacted: {blocked}; {remedy}", excerpt(host)))
}

fn too_slow(url: &Url) -> Error {
    let message = format!("{} did not answer in time; try again, or raise `request_timeout`", origin(url));
    Error::new(ErrorKind::Unavailable, message)
}

fn no_reply(url: &Url, error: reqwest::Error) -> NoReply {
    let sent = !error.is_connect();
    let causes = || std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    if let Some(ResolveError::Blocked(blocked)) = causes().find_map(|cause| cause.downcast_ref()) {
        return NoReply { error: refused(url.host_str().unwrap_or_default(), *blocked), sent };
    }
    let (origin, cause) = (origin(url), causes().last().map(ToString::to_string).unwrap_or_default());
    let message = match sent {
        true => format!("the connection to {origin} broke ({cause})"),
        false => format!("cannot connect to {origin} ({cause}); check its address, scheme and certificate"),
    };
    NoReply { error: Error::new(ErrorKind::Unavailable, message), sent }
}

/// A header that no `Debug` output shows.
pub(crate) fn secret_header(secret: &SecretString) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(secret.expose_secret()).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// A whole reply. Its body can hold tokens, so it has no `Debug`.
pub(crate) struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    body: Vec<u8>,
    http: Http,
}

impl Reply {
    pub(crate) fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    pub(crate) fn is_page(&self) -> bool {
        self.body.trim_ascii_start().starts_with(b"<")
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.body).ok()
    }

    /// A field of an error's JSON body, or null.
    pub(crate) fn field(&self, name: &str) -> Value {
        self.parse::<Value>().and_then(|mut body| body.get_mut(name).map(Value::take)).unwrap_or_default()
    }

    /// The server's own words for a failure.
    pub(crate) fn message(&self) -> String {
        match (self.field("message"), self.field("error")) {
            (Value::String(text), _) | (_, Value::String(text)) => self.http.scrub(&text),
            _ => self.http.scrub(String::from_utf8_lossy(&self.body).trim()),
        }
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HTTP {}", self.status)?;
        if self.is_page() {
            f.write_str(" with a web page")
        } else if self.is_success() || self.body.is_empty() {
            Ok(())
        } else {
            write!(f, ", {}", excerpt(&self.message()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_is_not_safe_is_repeated_only_after_429() {
        let encouraged = HeaderMap::from_iter([("should-retry".parse().unwrap(), "true".parse().unwrap())]);
        for status in 100..600 {
            assert_eq!(retry_pause(status, &encouraged, Repeat::Never, 1).is_some(), status == 429, "{status}");
        }
    }

    #[test]
    fn the_server_can_delay_or_forbid_a_retry() {
        let pause = |name: &str, value: &str| {
            retry_pause(503, &HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]), Repeat::Safe, 1)
        };
        assert_eq!(pause("retry-after", "7"), Some(Duration::from_secs(7)));
        assert!(pause("retry-after", "soon").is_some_and(|pause| pause < Duration::from_secs(1)));
        assert_eq!(pause("should-retry", "false"), None);
    }
}
