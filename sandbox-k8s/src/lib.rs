//! The Kubernetes backend of sandbox-runner.
//!
//! A sandbox is a Job with one Pod that passes PodSecurity `restricted`. A small helper, delivered in a ConfigMap,
//! is its first process and serves every command over one held stream. Apply [`MANIFEST`] to the namespace first.
//!
//! ```no_run
//! use sandbox_core::{Command, Runner, SandboxSpec};
//! use sandbox_k8s::{K8sBackend, K8sConfig};
//!
//! # async fn example(image: sandbox_core::PinnedImage) -> sandbox_core::Result<()> {
//! let runner = Runner::new(K8sBackend::new(K8sConfig::new().namespace("sandboxes").pull_images(true)).await?);
//! let sandbox = runner.create(SandboxSpec::new().image(image)).await?;
//! println!("{}", sandbox.exec(Command::shell("uname -a")).await?.stdout.text());
//! sandbox.destroy().await
//! # }
//! ```

#![forbid(unsafe_code)]

mod backend;
mod claims;
mod cluster;
mod config;
mod delivery;
mod instance;
mod job;
mod launch;
mod lifecycle;
mod policy;
mod record;
mod rights;
mod stream;
mod trouble;

pub use self::backend::K8sBackend;
pub use self::config::{AccessMode, K8sConfig, Toleration};

/// The YAML of the service account, the least RBAC that works, and the network policies.
pub const MANIFEST: &str = include_str!("../manifest.yaml");

/// The first part of a sandbox's id.
const NAME: &str = "k8s";
