//! Sandboxes on the microVMs of [E2B](https://e2b.dev) or a CubeSandbox cluster.
//!
//! ```no_run
//! use sandbox_core::{Command, Runner, SandboxSpec};
//! use sandbox_e2b::E2bBackend;
//!
//! # async fn example() -> sandbox_core::Result<()> {
//! let runner = Runner::new(E2bBackend::connect().await?); // Reads E2B_API_KEY.
//! let output = runner.run(SandboxSpec::new(), Command::shell("uname -r")).await?;
//! println!("{}", output.stdout);
//! # Ok(()) }
//! ```
//!
//! [`E2bConfig`] names another cluster. This backend is tested against a server that imitates both products, and
//! has not yet been run on a live cluster.
#![forbid(unsafe_code)]

mod api;
mod backend;
mod check;
mod config;
mod create;
mod desktop;
mod envd;
mod http;
mod instance;
mod lease;
mod network;
mod ports;
mod record;
mod snapshots;
mod store;
mod templates;

pub use backend::E2bBackend;
pub use config::{Dialect, E2bConfig};
#[doc(hidden)]
pub use envd::envelope;
pub use ports::PortAccess;
pub use templates::{StandardTemplate, Template, TemplateState};

/// The first part of every sandbox's id, in both dialects.
const NAME: &str = "e2b";
