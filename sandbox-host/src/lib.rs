//! The host backend of sandbox-runner: commands run on this machine, with its own toolchains and no daemon.
//!
//! One policy says what a sandbox may read, write and reach. bubblewrap or Landlock enforces it on Linux, and
//! Seatbelt on macOS. A policy that the mechanism cannot enforce is refused, and nothing ever runs unconfined. On
//! other systems the crate compiles and [`HostBackend::detect`] reports that it is unavailable.
//!
//! ```no_run
//! use sandbox_core::{Command, Runner, SandboxSpec};
//! use sandbox_host::HostBackend;
//!
//! # async fn example() -> sandbox_core::Result<()> {
//! let backend = HostBackend::detect().await?;
//! println!("confined by {}", backend.mechanism());
//! let output = Runner::new(backend).run(SandboxSpec::new(), Command::shell("cargo --version")).await?;
//! print!("{}", output.stdout.text());
//! # Ok(())
//! # }
//! ```

#[cfg(any(target_os = "linux", target_os = "macos"))]
mod backend;
#[cfg(not(any(target_os = "linux", target_os = "macos")))]
#[path = "unavailable.rs"]
mod backend;
#[cfg(target_os = "linux")]
mod bubblewrap;
mod config;
#[cfg(any(target_os = "linux", target_os = "macos"))]
mod host;
#[cfg(any(target_os = "linux", target_os = "macos"))]
mod launch;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(any(target_os = "linux", target_os = "macos"))]
mod local;
#[cfg(any(target_os = "linux", target_os = "macos"))]
mod policy;
#[cfg(any(target_os = "macos", all(test, target_os = "linux")))]
mod seatbelt;
#[cfg(any(target_os = "linux", target_os = "macos"))]
mod state;

pub use backend::HostBackend;
pub use config::{HostConfig, Mechanism};

/// The first part of this backend's sandbox ids.
const NAME: &str = "host";
