//! The Docker backend of sandbox-runner.
//!
//! Each sandbox is a hardened container, made through the Engine API. A small helper is its first process and serves
//! commands and files over one held stream.
//!
//! ```no_run
//! use sandbox_core::{Command, Runner, SandboxSpec};
//! use sandbox_docker::DockerBackend;
//!
//! # async fn example(image: sandbox_core::PinnedImage) -> sandbox_core::Result<()> {
//! let runner = Runner::new(DockerBackend::connect().await?);
//! let sandbox = runner.create(SandboxSpec::new().image(image)).await?;
//! let output = sandbox.exec(Command::shell("echo $((6 * 7))")).await?;
//! assert_eq!(output.stdout.text(), "42\n");
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

mod backend;
mod claim;
mod config;
mod container;
mod create;
mod daemon;
mod diagnose;
mod error;
mod exec;
mod folder;
mod guest;
mod images;
mod inventory;
mod kit;
mod names;
mod plan;
mod record;
mod remove;
mod snapshots;
mod socket;
mod sweep;
mod transport;
mod volumes;

pub use backend::DockerBackend;
pub use config::{DockerConfig, Transport};
