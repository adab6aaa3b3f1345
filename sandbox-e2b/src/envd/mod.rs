//! The data plane: reaching a sandbox's ports, and running processes through envd.

pub mod envelope;
mod input;
mod stream;

use std::sync::Arc;

use async_trait::async_trait;
use futures::TryStreamExt;
use reqwest::{
    Method, RequestBuilder,
    header::{HeaderMap, HeaderValue},
};
use sandbox_core::{
    Error, ErrorKind, Result, TerminalSize,
    util::excerpt,
    wrapper::{Channel, Launch, Raw, Transport, compact},
};
use secrecy::SecretString;
use serde_json::{Map, Value, json};
use url::Url;

use self::stream::Events;
use crate::{
    Dialect,
    api::{Cluster, Grant},
    config::{is_domain, is_word},
    http::{Http, Reply, secret_header},
};

const PORT: u16 = 49983;
/// The first version that can close a process's stdin.
const OLDEST: [u32; 3] = [0, 5, 2];
const MAX_SCRIPT_OUTPUT: usize = 8 << 20;

/// The way into one sandbox.
#[derive(Clone, Debug)]
pub(crate) struct Envd(Arc<Inner>);

#[derive(Debug)]
pub(crate) struct Inner {
    pub cluster: Arc<Cluster>,
    pub http: Http,
    pub id: String,
    user: String,
    domain: String,
    access_token: Option<HeaderValue>,
    traffic_token: HeaderValue,
}

impl std::ops::Deref for Envd {
    type Target = Inner;

    fn deref(&self) -> &Inner {
        &self.0
    }
}

impl Envd {
    /// Refuses a sandbox that anyone who knows its name could use. `kept` is a traffic token from an earlier grant.
    pub(crate) fn new(cluster: &Arc<Cluster>, grant: &Grant, kept: Option<SecretString>, user: &str) -> Result<Self> {
        let [access, traffic] = grant.tokens();
        let traffic = traffic.or(kept);
        let http = cluster.http.hiding(access.iter().chain(&traffic).cloned());
        let [access_token, traffic_token] = [access, traffic].map(|token| secret_header(&token?));
        let is_cube = cluster.dialect == Dialect::Cube;
        let Some(traffic_token) = traffic_token.filter(|_| is_cube || access_token.is_some()) else {
            let message = "the cluster did not secure the sandbox with tokens, so anyone could use it; \
                           check the `dialect`, or upgrade the cluster";
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        // Cube says 0.2.0 when it does not know.
        let version = grant.envd_version.as_deref().filter(|_| !is_cube).unwrap_or_default();
        if version.split('.').map(str::parse).collect::<Result<Vec<u32>, _>>().is_ok_and(|parts| parts[..] < OLDEST[..])
        {
            let message = format!("the template has envd {} and 0.5.2 is needed; build it again", excerpt(version));
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let named = grant.domain.as_deref().filter(|domain| !domain.is_empty()).or(cluster.config.domain.as_deref());
        let domain = named.unwrap_or(if is_cube { "cube.app" } else { "e2b.app" }).to_owned();
        if !is_word(&grant.id, "-") || !is_domain(&domain) {
            let host = excerpt(&http.scrub(&format!("{}.{domain}", grant.id)));
            return Err(Error::new(
                ErrorKind::Protocol,
                format!("the cluster named the sandbox {host}, which is no host"),
            ));
        }
        let (cluster, id, user) = (cluster.clone(), grant.id.clone(), user.to_owned());
        Ok(Self(Arc::new(Inner { cluster, http, id, user, domain, access_token, traffic_token })))
    }

    fn host(&self, port: u16) -> String {
        format!("{port}-{}.{}", self.id, self.domain)
    }

    /// A cluster whose API has TLS never gets a sandbox's tokens without it, unless a gateway says so.
    pub(crate) fn public_url(&self, port: u16) -> String {
        format!("{}://{}", self.cluster.url.scheme(), self.host(port))
    }

    /// What to dial for a port, and the headers that get a request through. envd's own token is not among them.
    pub(crate) fn access(&self, port: u16) -> (String, HeaderMap) {
        let mut headers = HeaderMap::new();
        headers.insert("e2b-traffic-access-token", self.traffic_token.clone());
        let Some(gateway) = self.cluster.gateway.as_ref().map(Url::as_str) else {
            return (self.public_url(port), headers);
        };
        let routing =
            [("host", self.host(port)), ("e2b-sandbox-id", self.id.clone()), ("e2b-sandbox-port", port.to_string())];
        for (name, value) in routing {
            headers.extend(name.parse().ok().zip(value.parse().ok()) as Option<(reqwest::header::HeaderName, HeaderValue)>);
        }
        (gateway.trim_end_matches('/').to_owned(), headers)
    }

    pub(crate) fn request(&self, method: Method, port: u16, path: &str) -> RequestBuilder {
        let (url, headers) = self.access(port);
        self.http.client.request(method, format!("{url}/{path}")).headers(headers)
    }

    fn rpc(&self, method: &str, user: &str) -> RequestBuilder {
        let request = self.request(Method::POST, PORT, &format!("process.Process/{method}"));
        let request = request.header("connect-protocol-version", "1").basic_auth(user, Some(""));
        self.access_token.iter().fold(request, |request, token| request.header("x-access-token", token))
    }

    /// Explains a reply that came from the proxy in place of the sandbox, or that refuses us.
    pub(crate) async fn refusal(&self, port: u16, reply: &Reply) -> Error {
        let unknown = match reply.status {
            502 => !reply.field("sandboxId").is_null() && reply.field("port").is_null(),
            404 | 410 => reply.field("code").is_null(),
            _ => false,
        };
        // Any other failure of a proxy may have come after it passed the request on.
        let mark =
            |error: Error| if unknown || (300..500).contains(&reply.status) { error } else { error.after_start() };
        if unknown || reply.status >= 500 {
            let absent = self.cluster.why_absent(&self.id).await;
            if let Some(error) =
                absent.filter(|error| matches!(error.kind(), ErrorKind::SandboxGone | ErrorKind::Conflict))
            {
                return mark(error);
            }
        }
        let (kind, cause) = match reply.status {
            401 if reply.field("code") == "unauthenticated" => {
                (ErrorKind::InvalidInput, "the template has no such account; add it, or change `user`")
            }
            401 | 403 => (ErrorKind::Forbidden, "its token was refused; check that the gateway passes headers on"),
            409 | 429 | 503 => (ErrorKind::Busy, "it is busy or changing state; try again"),
            502 if !unknown && port == PORT => (
                ErrorKind::Unavailable,
                "envd does not answer there; the image may lack envd, or the gateway is failing",
            ),
            502 if !unknown => (ErrorKind::PortClosed, "nothing listens on that port"),
            _ => (ErrorKind::Unavailable, "the gateway does not route to it; check `proxy_url` and `domain`"),
        };
        mark(Error::new(kind, format!("the sandbox at {} gave {reply}: {cause}", self.host(port))))
    }

    /// Runs a short script of ours as root, and returns its stdout. Its stderr explains a failure to `action`.
    pub(crate) async fn script(&self, action: &str, script: &str, env: Map<String, Value>) -> Result<Vec<u8>> {
        let process = json!({"cmd": "/bin/sh", "args": ["-c", compact(script)], "envs": env, "cwd": "/"});
        let running = async {
            let (_, events) = Events::open(self, "Start", "root", &json!({"process": process, "stdin": false})).await?;
            let (mut events, mut stdout, mut stderr) = (std::pin::pin!(events.into_stream()), Vec::new(), Vec::new());
            let mut status = None;
            while let Some(event) = events.try_next().await?.filter(|_| stdout.len() + stderr.len() < MAX_SCRIPT_OUTPUT)
            {
                match event {
                    Raw::Stdout(bytes) => stdout.extend(bytes),
                    Raw::Stderr(bytes) => stderr.extend(bytes),
                    Raw::End(code) => status = Some(code),
                }
            }
            if status == Some(0) {
                return Ok(stdout);
            }
            let said = excerpt(String::from_utf8_lossy(&stderr).trim());
            Err(Error::new(ErrorKind::Unsupported, format!("cannot {action}: {said}; check the template")))
        };
        tokio::time::timeout(self.cluster.config.request_timeout, running).await.unwrap_or_else(|_| {
            Err(Error::new(ErrorKind::DeadlineExceeded, format!("cannot {action} in time; check the sandbox's load")))
        })
    }

    async fn channel(&self, method: &str, user: &str, request: &Value, terminal: bool) -> Result<Channel> {
        let (pid, events) = Events::open(self, method, user, request).await?;
        Ok(input::channel(self, pid, terminal, events))
    }
}

fn pty(size: TerminalSize) -> Value {
    json!({"size": {"cols": size.columns, "rows": size.rows}})
}

#[async_trait]
impl Transport for Envd {
    async fn start(&self, launch: Launch) -> Result<Channel> {
        let env: Map<_, _> = launch.env.iter().map(|(name, value)| (name.to_owned(), value.into())).collect();
        let process = json!({"cmd": launch.argv.first(), "args": launch.argv.get(1..), "envs": env, "cwd": "/"});
        // An omitted `stdin` means true.
        let mut request = json!({"process": process, "stdin": launch.stdin});
        if let Some(size) = launch.terminal {
            request["pty"] = pty(size);
        }
        let user = if launch.housekeeping { "root" } else { &self.user };
        self.channel("Start", user, &request, launch.terminal.is_some()).await
    }

    /// Processes are selected by pid, because envd's lookup by tag misses most of them.
    async fn reattach(&self, key: &str) -> Result<Channel> {
        let pid: u32 =
            key.parse().map_err(|_| Error::invalid("that key names no terminal; pass the one that it gave"))?;
        self.channel("Connect", &self.user, &json!({"process": {"pid": pid}}), true).await
    }
}
