//! The control plane's client, and its calls on sandboxes.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, SystemTime},
};

use reqwest::{Method, header::HeaderValue};
use sandbox_core::{Error, ErrorKind, Result};
use secrecy::SecretString;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use url::Url;

use crate::{
    Dialect, E2bConfig,
    http::{Http, NoReply, Repeat, Reply, backoff, secret_header},
    store::Store,
};

const MAX_PAGES: usize = 1000;
/// How often a call is made while the sandbox is between two states.
const TRANSITION_ATTEMPTS: u32 = 7;

/// One cluster, shared by a backend and its sandboxes.
#[derive(Debug)]
pub(crate) struct Cluster {
    pub config: E2bConfig,
    pub dialect: Dialect,
    pub http: Http,
    pub url: Url,
    pub gateway: Option<Url>,
    pub store: Store,
    key: Option<HeaderValue>,
}

/// What create and connect return.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Grant {
    #[serde(rename = "sandboxID")]
    pub id: String,
    pub envd_version: Option<String>,
    pub domain: Option<String>,
    envd_access_token: Option<String>,
    traffic_access_token: Option<String>,
}

impl Grant {
    /// The access token and the traffic token.
    pub(crate) fn tokens(&self) -> [Option<SecretString>; 2] {
        [&self.envd_access_token, &self.traffic_access_token]
            .map(|token| token.clone().filter(|token| !token.is_empty()).map(Into::into))
    }
}

/// A sandbox in a listing.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Detail {
    #[serde(rename = "sandboxID")]
    pub id: String,
    state: Option<String>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u64>,
    started_at: Option<String>,
    end_at: Option<String>,
}

impl Detail {
    pub(crate) fn is_paused(&self) -> bool {
        matches!(self.state.as_deref(), Some("paused" | "pausing"))
    }

    /// When it was made or last resumed, and when it expires, by the cluster's clock.
    pub(crate) fn times(&self) -> [Option<SystemTime>; 2] {
        [&self.started_at, &self.end_at].map(|time| humantime::parse_rfc3339(time.as_deref()?).ok())
    }
}

impl Cluster {
    pub(crate) async fn new(config: E2bConfig) -> Result<Self> {
        let (url, gateway) = config.endpoints()?;
        let http = Http::new(&config)?;
        gateway.iter().chain([&url]).try_for_each(|url| http.admit(url))?;
        let malformed = || Error::invalid("the E2B API key holds a control character; copy it again");
        let key = config.api_key.as_ref().map(|key| secret_header(key).ok_or_else(malformed)).transpose()?;
        let store = Store::new(config.state_dir.clone(), url.as_str());
        let known = config.dialect.or(config.api_url.is_none().then_some(Dialect::E2b));
        let mut cluster = Self { config, dialect: known.unwrap_or(Dialect::E2b), http, url, gateway, store, key };
        if known.is_none() {
            cluster.dialect = cluster.detect().await?;
        }
        Ok(cluster)
    }

    /// Tells the products apart by their health checks.
    pub(crate) async fn detect(&self) -> Result<Dialect> {
        let reply = self.call(Method::GET, self.route(&["health"]), None, Repeat::Safe).await?;
        if !reply.is_success() || reply.is_page() {
            return Err(self.failure("reach the control plane", &reply));
        }
        Ok(if reply.field("sandboxes").is_null() { Dialect::E2b } else { Dialect::Cube })
    }

    pub(crate) fn location(&self) -> String {
        self.url.as_str().trim_end_matches('/').to_owned()
    }

    /// Each segment is escaped, as a snapshot's id can hold a slash.
    pub(crate) fn route(&self, segments: &[&str]) -> Url {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    pub(crate) async fn call(
        &self,
        method: Method,
        url: Url,
        body: Option<&Value>,
        repeat: Repeat,
    ) -> Result<Reply, NoReply> {
        let moves_memory = ["/pause", "/connect", "/fork", "/snapshots"].iter().any(|end| url.path().ends_with(end));
        let limit = self.config.request_timeout * if moves_memory && method == Method::POST { 5 } else { 1 };
        let mut request = self.http.client.request(method, url);
        if let Some(key) = &self.key {
            request = request.header("x-api-key", key);
        }
        if let Some(body) = body {
            request = request.json(body);
        }
        self.http.read(self.http.send(request, repeat, Some(limit)).await?).await
    }

    /// The error for a reply that was not the expected one. `action` reads like "list sandboxes".
    pub(crate) fn failure(&self, action: &str, reply: &Reply) -> Error {
        const NOT_THE_API: &str = "check that `api_url` names the API and not a dashboard";
        let is_quota = self.dialect == Dialect::E2b && !reply.headers.contains_key("retry-after");
        let (kind, remedy) = match reply.status {
            300..400 => (ErrorKind::Protocol, "redirects are not followed, so set `api_url` to the API's own address"),
            408 | 500.. => (ErrorKind::Unavailable, "try again later"),
            429 if is_quota => (ErrorKind::QuotaExceeded, "destroy some sandboxes, or raise the account's limit"),
            429 => (ErrorKind::Busy, "try again later"),
            _ if reply.is_page() => (ErrorKind::Protocol, NOT_THE_API),
            401 | 403 => (ErrorKind::Forbidden, "check the API key"),
            409 => (ErrorKind::Conflict, "try again in a moment"),
            400 | 422 => (ErrorKind::InvalidInput, "correct that, and check the `dialect`"),
            200..300 => (ErrorKind::Protocol, "that is not the reply of E2B or CubeSandbox, so check `api_url`"),
            _ => (ErrorKind::Protocol, NOT_THE_API),
        };
        Error::new(kind, format!("cannot {action}: {} answered {reply}; {remedy}", self.location()))
    }

    pub(crate) fn expect<T: DeserializeOwned>(&self, action: &str, reply: &Reply) -> Result<T> {
        reply.is_success().then(|| reply.parse()).flatten().ok_or_else(|| self.failure(action, reply))
    }

    pub(crate) fn expect_done(&self, action: &str, reply: &Reply) -> Result<()> {
        if reply.is_success() && !reply.is_page() { Ok(()) } else { Err(self.failure(action, reply)) }
    }

    /// Every item of a listing. One that does not parse is someone else's oddity, and is left out.
    pub(crate) async fn pages<T: DeserializeOwned>(&self, action: &str, first: Url) -> Result<Vec<T>> {
        let (mut items, mut cursors, mut url) = (Vec::new(), HashSet::new(), first.clone());
        while cursors.len() < MAX_PAGES {
            let reply = self.call(Method::GET, url, None, Repeat::Safe).await?;
            let page: Option<Vec<Value>> = self.expect(action, &reply)?;
            items.extend(page.into_iter().flatten().filter_map(|item| serde_json::from_value(item).ok()));
            let cursor = reply.headers.get("x-next-token").and_then(|cursor| cursor.to_str().ok()).unwrap_or("");
            if cursor.is_empty() {
                return Ok(items);
            } else if !cursors.insert(cursor.to_owned()) {
                break;
            }
            url = first.clone();
            url.query_pairs_mut().append_pair("nextToken", cursor);
        }
        let message = format!("cannot {action}: the pages do not end; check what is at {}", self.location());
        Err(Error::new(ErrorKind::Protocol, message))
    }

    /// The sandboxes with this metadata. Both parts must need no escaping, which the dialects do differently.
    pub(crate) async fn find(&self, name: &str, value: &str) -> Result<Vec<Detail>> {
        let mut url = self.route(&["v2", "sandboxes"]);
        url.query_pairs_mut().append_pair("metadata", &format!("{name}={value}"));
        match self.dialect {
            Dialect::E2b => url.query_pairs_mut().append_pair("state", "running,paused"),
            // Cube has no pages, and its limit counts the nodes that are searched.
            Dialect::Cube => url.query_pairs_mut().append_pair("limit", "10000"),
        };
        let mut found: Vec<Detail> = self.pages("list sandboxes", url).await?;
        let mut seen = HashSet::new();
        found.retain(|detail| {
            let carried = detail.metadata.as_ref().and_then(|metadata| metadata.get(name));
            carried.is_some_and(|carried| carried == value) && seen.insert(detail.id.clone())
        });
        Ok(found)
    }

    /// A repeatable call on one sandbox, which waits out a change of state. `None` if there is no such sandbox.
    async fn act(&self, method: Method, path: &[&str], body: Option<Value>) -> Result<Option<Reply>> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            let reply = self.call(method.clone(), self.route(path), body.as_ref(), Repeat::Safe).await?;
            if reply.status != 409 || attempt == TRANSITION_ATTEMPTS {
                return Ok(Some(reply).filter(|reply| !is_missing(reply)));
            }
            tokio::time::sleep(backoff(attempt)).await;
        }
    }

    pub(crate) async fn detail(&self, id: &str) -> Result<Option<Detail>> {
        let reply = self.act(Method::GET, &["sandboxes", id], None).await?;
        reply.map(|reply| self.expect("look up the sandbox", &reply)).transpose()
    }

    /// Resumes a sandbox if it is paused, and gives it at least `time` to live.
    pub(crate) async fn connect(&self, id: &str, time: Duration) -> Result<Grant> {
        let reply =
            self.act(Method::POST, &["sandboxes", id, "connect"], Some(json!({"timeout": seconds(time)}))).await?;
        self.expect("connect to the sandbox", &reply.ok_or_else(|| gone(id))?)
    }

    /// Sets a running sandbox's time to live.
    pub(crate) async fn extend(&self, id: &str, time: Duration) -> Result<()> {
        match self.act(Method::POST, &["sandboxes", id, "timeout"], Some(json!({"timeout": seconds(time)}))).await? {
            Some(reply) => self.expect_done("extend the sandbox's life", &reply),
            None => Err(self.why_absent(id).await.unwrap_or_else(|| paused(id))),
        }
    }

    /// Without `memory`, E2B keeps only the disk and boots afresh on resuming.
    pub(crate) async fn pause(&self, id: &str, memory: bool) -> Result<()> {
        let body = if memory { json!({}) } else { json!({"memory": false}) };
        let mut attempt = 0;
        loop {
            attempt += 1;
            let reply =
                self.call(Method::POST, self.route(&["sandboxes", id, "pause"]), Some(&body), Repeat::Safe).await?;
            if !matches!(reply.status, 404 | 409) || attempt == TRANSITION_ATTEMPTS {
                return self.expect_done("pause the sandbox", &reply);
            }
            if self.detail(id).await?.ok_or_else(|| gone(id))?.is_paused() {
                return Ok(());
            }
            tokio::time::sleep(backoff(attempt)).await;
        }
    }

    pub(crate) async fn kill(&self, id: &str) -> Result<()> {
        if let Some(reply) = self.act(Method::DELETE, &["sandboxes", id], None).await? {
            self.expect_done("destroy the sandbox", &reply)?;
        }
        self.store.forget_token(id).await;
        Ok(())
    }

    /// Takes back a sandbox that nobody was given, where there is already an error to report.
    pub(crate) async fn withdraw(&self, id: &str) {
        if let Err(error) = self.kill(id).await {
            tracing::warn!(sandbox = id, "left to expire with its lease: {error:#}");
        }
    }

    /// Why a sandbox cannot be reached, or `None` if the control plane says that it runs.
    pub(crate) async fn why_absent(&self, id: &str) -> Option<Error> {
        match self.detail(id).await {
            Ok(None) => Some(gone(id)),
            Ok(Some(detail)) => detail.is_paused().then(|| paused(id)),
            Err(error) => Some(error),
        }
    }
}

/// A 404 without the API's error body comes from a wrong route or another server, and says nothing of the thing.
pub(crate) fn is_missing(reply: &Reply) -> bool {
    reply.status == 404 && !reply.field("code").is_null()
}

/// Rounded up and never 0, which would end a sandbox at once.
pub(crate) fn seconds(time: Duration) -> u64 {
    time.as_millis().div_ceil(1000).clamp(1, i32::MAX as u128) as u64
}

pub(crate) fn gone(id: &str) -> Error {
    Error::new(ErrorKind::SandboxGone, format!("the sandbox e2b:{id} was destroyed or has expired; make another"))
}

fn paused(id: &str) -> Error {
    Error::new(ErrorKind::Conflict, format!("the sandbox e2b:{id} is paused; resume it first"))
}
