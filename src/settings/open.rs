//! From settings to a backend, a catalogue and a spec.

use std::fmt;
use std::sync::Arc;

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
    let message = format!("this program was built without it; enable the `{feature}` feature of sandbox-runner");
    Error::new(ErrorKind::Unsupported, format!("the settings need {feature}, and {message}"))
}

impl Settings {
    /// Connects to the chosen backend, and applies the installation's `[policy]`. No other backend stands in for it.
    pub async fn runner(&self) -> Result<Runner> {
        let runner = Runner::from_shared(self.connect().await?);
        runner.allow_open_network(self.document.policy.open_network);
        runner.allow_creation(self.document.policy.create);
        Ok(runner)
    }

    async fn connect(&self) -> Result<Arc<dyn Swappable>> {
        let kind = self.backend().unwrap_or_default();
        Err(not_compiled(kind.as_str()))
    }

    /// The spec that the settings describe: the profile or image, with the workspace, network and limits over it.
    ///
    /// A profile is looked up in the catalogue, which needs the `sqlite` feature.
    pub async fn spec(&self, runner: &Runner) -> Result<SandboxSpec> {
        self.apply(self.environment(runner).await?)
    }

    async fn environment(&self, _runner: &Runner) -> Result<SandboxSpec> {
        match self.document.profile {
            Some(_) => Err(not_compiled("sqlite")),
            None => Ok(SandboxSpec::new()),
        }
    }
}
