//! The connection to an API server, and what its failures mean.

use std::fmt::{self, Debug};
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use k8s_openapi::NamespaceResourceScope;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::client::{ConfigExt, UpgradeConnectionError};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource};
use sandbox_core::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use tower::{BoxError, ServiceBuilder};

use crate::config::{K8sConfig, is_dns_label};
use crate::trouble::printable;

/// The API server gives up on a request after as long.
const REQUEST_LIMIT: Duration = Duration::from_mins(1);
/// Keeps a server that ends every watch at once from being asked in a tight loop.
const REWATCH_PAUSE: Duration = Duration::from_millis(250);

/// One namespace of one cluster. Cheap to clone.
#[derive(Clone)]
pub(crate) struct Cluster {
    client: Client,
    /// For the streams to guests.
    pub(crate) streams: Client,
    pub(crate) namespace: String,
    pub(crate) server: String,
}

impl Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").field("server", &self.server).field("namespace", &self.namespace).finish()
    }
}

impl Cluster {
    pub(crate) async fn connect(settings: &K8sConfig) -> Result<Self> {
        // rustls panics where two providers are compiled in and the program has chosen neither.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it builds without CMake")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let config = load(settings).await?;
        let namespace = settings.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        if !is_dns_label(&namespace) {
            return Err(Error::invalid("the kubeconfig's namespace is not a valid name; set `namespace`"));
        }
        let url = &config.cluster_url;
        let port = url.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
        let server = format!("{}{port}{}", url.host().unwrap_or_default(), url.path().trim_end_matches('/'));
        let unusable = |error| Error::invalid(format!("cannot use the cluster's credentials: {error}; mend them"));
        let client = Client::try_from(config.clone()).map_err(unusable)?;
        let streams = if config.proxy_url.is_some() { client.clone() } else { undelayed(&config).map_err(unusable)? };
        Ok(Self { client, streams, namespace, server })
    }

    pub(crate) fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub(crate) fn global<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub(crate) async fn version(&self) -> Result<String> {
        Ok(call("reach the cluster", self.client.apiserver_version()).await?.git_version)
    }

    /// Watches the objects that `choice` selects, until `decide` has an answer for them. It has no deadline.
    pub(crate) fn watch<'a, K, T>(
        &'a self,
        choice: ListParams,
        decide: impl FnMut(&[K]) -> Option<T> + Send + 'a,
    ) -> BoxFuture<'a, Result<T>>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + Debug
            + DeserializeOwned
            + Send
            + Sync
            + 'a,
        T: Send + 'a,
    {
        Box::pin(self.watch_unboxed(choice, decide))
    }

    async fn watch_unboxed<K, T>(&self, choice: ListParams, mut decide: impl FnMut(&[K]) -> Option<T>) -> Result<T>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let (api, action) = (self.api::<K>(), format!("watch {}", K::plural(&())));
        let selectors = WatchParams {
            label_selector: choice.label_selector.clone(),
            field_selector: choice.field_selector.clone(),
            ..WatchParams::default()
        };
        loop {
            let list = call(&action, api.list(&choice)).await?;
            let (mut objects, version) = (list.items, list.metadata.resource_version.unwrap_or_default());
            if let Some(answer) = decide(&objects) {
                return Ok(answer);
            }
            let mut changes = std::pin::pin!(call(&action, api.watch(&selectors, &version)).await?);
            // A watch that fails or ends has only fallen behind, and a new listing catches up.
            while let Some(Ok(change)) = changes.next().await {
                let (object, exists) = match change {
                    WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, true),
                    WatchEvent::Deleted(object) => (object, false),
                    WatchEvent::Bookmark(_) => continue,
                    WatchEvent::Error(_) => break,
                };
                objects.retain(|known| known.meta().uid != object.meta().uid);
                objects.push(object);
                // The last state of a deleted object can say why it went, so that is shown first.
                let mut answer = decide(&objects);
                if !exists && answer.is_none() {
                    objects.pop();
                    answer = decide(&objects);
                }
                if let Some(answer) = answer {
                    return Ok(answer);
                }
            }
            tokio::time::sleep(REWATCH_PAUSE).await;
        }
    }
}

/// An explicit choice is never passed over for another cluster.
async fn load(settings: &K8sConfig) -> Result<Config> {
    let unusable = |error: &dyn fmt::Display| {
        Error::invalid(format!("cannot use the kubeconfig: {error}; mend it, or name another in `kubeconfig`"))
    };
    let named = std::env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty()) || settings.context.is_some();
    let at_home = std::env::home_dir().is_some_and(|home| home.join(".kube/config").exists());
    let file = match &settings.kubeconfig {
        Some(path) => Kubeconfig::read_from(path),
        None if named || at_home => Kubeconfig::read(),
        None => {
            return Config::incluster().map_err(|error| {
                let message = "found no cluster in KUBECONFIG or ~/.kube/config, and this is not a Pod with a \
                               service account; set KUBECONFIG";
                Error::new(ErrorKind::Unavailable, message).with_source(error)
            });
        }
    };
    let options = KubeConfigOptions { context: settings.context.clone(), ..KubeConfigOptions::default() };
    Config::from_custom_kubeconfig(file.map_err(|e| unusable(&e))?, &options).await.map_err(|e| unusable(&e))
}

/// kube's own client leaves Nagle's algorithm on, which holds the second of two small frames back for 40 ms.
fn undelayed(config: &Config) -> kube::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}

/// Awaits one request. `action` reads like "create the Job".
///
/// A missing object is [`NotFound`](ErrorKind::NotFound), and one that exists or has changed is a
/// [`Conflict`](ErrorKind::Conflict).
pub(crate) async fn call<T>(action: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let error = match tokio::time::timeout(REQUEST_LIMIT, request).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(error)) => error,
        Err(_) => return Err(refusal(action, 504, "no answer in a minute")),
    };
    Err(match &error {
        kube::Error::Api(status) => refusal(action, status.code, &status.message),
        kube::Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(code)) => {
            refusal(action, code.as_u16(), &format!("pods/exec was answered with {code}"))
        }
        kube::Error::Auth(cause) => refusal(action, 401, &cause.to_string()),
        kube::Error::SerdeError(_) => {
            Error::new(ErrorKind::Protocol, format!("cannot {action}: the answer is not that of an API server"))
        }
        _ => refusal(action, 503, &error.to_string()).with_source(error),
    })
}

fn refusal(action: &str, code: u16, reason: &str) -> Error {
    let (kind, remedy) = match code {
        401 => (ErrorKind::Forbidden, "renew the credentials"),
        403 if reason.contains("quota") => (ErrorKind::QuotaExceeded, "destroy sandboxes, or raise the quota"),
        403 => (ErrorKind::Forbidden, "apply the backend's manifest.yaml to the namespace, and use its account"),
        404 => (ErrorKind::NotFound, "check the namespace"),
        409 => (ErrorKind::Conflict, "try again"),
        413 => (ErrorKind::TooLarge, "pass large values in files"),
        400 | 422 => (ErrorKind::InvalidInput, "check the backend's settings"),
        429 => (ErrorKind::Busy, "try again later"),
        _ => (ErrorKind::Unavailable, "check that the API server is up and can be reached"),
    };
    Error::new(kind, format!("cannot {action}: {}; {remedy}", printable(reason)))
}

/// Turns an error of this kind into `None`.
pub(crate) fn unless<T>(kind: ErrorKind, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == kind => Ok(None),
        other => other.map(Some),
    }
}

/// An object from JSON that this crate wrote.
pub(crate) fn object<K: DeserializeOwned>(json: serde_json::Value) -> K {
    serde_json::from_value(json).expect("our own manifests have the shape of their kind")
}
