//! Run untrusted commands on Docker, E2B, Kubernetes or the host, through one API.
//!
//! ```no_run
//! use sandbox_runner::{Command, Settings};
//!
//! # async fn example() -> sandbox_runner::Result<()> {
//! // The backend and the limits come from `sandbox.toml` and `SANDBOX_*` variables. With neither, it is the host.
//! let settings = Settings::load()?;
//! let runner = settings.runner().await?;
//! let sandbox = runner.create(settings.spec(&runner).await?).await?;
//!
//! sandbox.write("answer.sh", "echo $((6 * 7))").await?;
//! let output = sandbox.exec(Command::shell("sh answer.sh")).await?;
//! assert_eq!(output.stdout.text(), "42\n");
//! sandbox.destroy().await
//! # }
//! ```
//!
//! A program that knows its backend needs no [`Settings`]: it passes one to [`Runner::new`].
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `host` (default) | `host`: bubblewrap or Landlock on Linux and Seatbelt on macOS, with no TLS or C code |
//! | `docker` | `docker`: the Docker Engine API |
//! | `e2b` | `e2b`: E2B and CubeSandbox |
//! | `k8s` | `k8s`: a Kubernetes Job for each sandbox |
//! | `sqlite` | `store`: the profile catalogue in SQLite |
//! | `redis` | `store`: sessions, tickets and leases in Redis |
//! | `http` | `http`: an axum router with the catalogue API, the admin page, terminals and desktops |
//! | `testing` | `testing`: the conformance suite and a scripted backend |
#![forbid(unsafe_code)]

#[cfg(all(doctest, feature = "host"))]
#[doc = include_str!("../README.md")]
struct Readme;

mod forward;
mod settings;

pub use sandbox_core::*;
#[cfg(feature = "docker")]
pub use sandbox_docker as docker;
#[cfg(feature = "e2b")]
pub use sandbox_e2b as e2b;
#[cfg(feature = "host")]
pub use sandbox_host as host;
#[cfg(feature = "http")]
pub use sandbox_http as http;
#[cfg(feature = "k8s")]
pub use sandbox_k8s as k8s;
#[cfg(any(feature = "sqlite", feature = "redis"))]
pub use sandbox_store as store;

pub use self::{
    forward::PortForward,
    settings::{BackendKind, Settings},
};
