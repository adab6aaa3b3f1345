//! From settings to a backend, a catalogue and a spec.

use std::fmt;
use std::sync::Arc;

use sandbox_core::agent::{MemorySessionStore, SessionStore};
use sandbox_core::catalog::Catalog;
use sandbox_core::{Error, ErrorKind, Result, Runner, SandboxSpec, Swappable};
use serde::Deserialize;

use super::Settings;

/// A backend that settings can name. Each needs the crate feature of the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum BackendKind {
    /// This machine's own isolation and toolchains.
    #[default]
    Host,
    /// A Docker daemon.
    Docker,
    /// E2B or CubeSandbox.
    E2b,
    /// A Kubernetes cluster.
    K8s,
}

impl BackendKind {
    /// Every backend that this release knows.
    pub const ALL: &[Self] = &[Self::Host, Self::Docker, Self::E2b, Self::K8s];

    /// The name in settings and in sandbox ids.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Docker => "docker",
            Self::E2b => "e2b",
            Self::K8s => "k8s",
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

fn not_compiled(feature: &str) -> Error {
    let message = format!("the settings need the `{feature}` feature of sandbox-runner; build this program with it");
    Error::new(ErrorKind::Unsupported, message)
}

impl Settings {
    /// Connects to the chosen backend, and applies the installation's `[policy]`. No other backend stands in for it.
    pub async fn runner(&self) -> Result<Runner> {
        let runner = Runner::from_shared(self.connect().await?);
        runner.allow_open_network(self.document.policy.open_network);
        runner.allow_creation(self.document.policy.create);
        Ok(runner)
    }

    #[allow(clippy::match_single_binding, reason = "it has one arm when no backend is compiled in")]
    async fn connect(&self) -> Result<Arc<dyn Swappable>> {
        match self.backend().unwrap_or_default() {
            #[cfg(feature = "host")]
            BackendKind::Host => Ok(Arc::new(crate::host::HostBackend::new(self.document.host.clone()).await?)),
            #[cfg(feature = "docker")]
            BackendKind::Docker => Ok(Arc::new(crate::docker::DockerBackend::new(self.document.docker.clone()).await?)),
            #[cfg(feature = "e2b")]
            BackendKind::E2b => Ok(Arc::new(crate::e2b::E2bBackend::new(self.document.e2b.clone()).await?)),
            #[cfg(feature = "k8s")]
            BackendKind::K8s => Ok(Arc::new(crate::k8s::K8sBackend::new(self.document.k8s.clone()).await?)),
            #[allow(unreachable_patterns, reason = "it is reached when a feature is off")]
            kind => Err(not_compiled(kind.as_str())),
        }
    }

    /// Opens the catalogue in the state folder, which needs the `sqlite` feature. To build, give it a runner.
    pub async fn catalog(&self) -> Result<Catalog> {
        #[cfg(feature = "sqlite")]
        {
            let store = crate::store::SqliteCatalogStore::open(crate::util::state_dir()?.join("catalog.db")).await?;
            Catalog::open(store, self.document.catalog.clone()).await
        }
        #[cfg(not(feature = "sqlite"))]
        Err(not_compiled("sqlite"))
    }

    /// The store for sessions and tickets: the Redis server that `sessions.redis` names, or else this process's memory.
    pub async fn session_store(&self) -> Result<Arc<dyn SessionStore>> {
        match &self.document.sessions.redis {
            None => Ok(Arc::new(MemorySessionStore::new())),
            #[cfg(feature = "redis")]
            Some(url) => Ok(Arc::new(crate::store::RedisSessionStore::connect(url).await?)),
            #[cfg(not(feature = "redis"))]
            Some(_) => Err(not_compiled("redis")),
        }
    }

    /// A router with the limits of `[http]` and the model of `[model]`, to which to add a catalogue and sessions.
    #[cfg(feature = "http")]
    pub fn router(&self, access: impl crate::http::Access) -> Result<crate::http::SandboxRouter> {
        let router = crate::http::SandboxRouter::new(access).config(self.document.http.clone());
        Ok(match &self.document.model {
            Some(config) => router.model(crate::http::ChatModel::new(config.clone())?),
            None => router,
        })
    }

    /// The spec that the settings describe: the profile or image, with the workspace, network and limits over it.
    ///
    /// With neither, it is the backend's own default if it has one, and otherwise the catalogue's.
    pub async fn spec(&self, runner: &Runner) -> Result<SandboxSpec> {
        self.apply(match self.profile() {
            Some(id) => self.catalog().await?.with_runner(runner.clone()).resolve(id).await?,
            None => SandboxSpec::new(),
        })
    }

    /// The profile to resolve. An empty id stands for the catalogue's default.
    fn profile(&self) -> Option<&str> {
        let kind = self.backend().unwrap_or_default();
        let has_default = self.is_set("image")
            || self.is_set(&format!("{kind}.image"))
            || self.is_set(&format!("{kind}.template"))
            || match kind {
                BackendKind::Host => true,
                BackendKind::E2b => !self.is_set("catalog.default_image"),
                BackendKind::Docker | BackendKind::K8s => false,
            };
        self.document.profile.as_deref().or((cfg!(feature = "sqlite") && !has_default).then_some(""))
    }
}
