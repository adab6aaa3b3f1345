//! The handles, backend traits, catalogue and agent tools of sandbox-runner.
//!
//! Most programs use this crate through `sandbox-runner`, which adds the backends. A [`Runner`] makes a
//! [`Sandbox`] from a [`SandboxSpec`], and the sandbox runs a [`Command`] to an [`Output`]. A command that fails is
//! a result; only a sandbox that fails is an [`Error`].
//!
//! This crate opens no socket and starts no process. Its futures need a Tokio runtime with timers.
#![forbid(unsafe_code)]

/// Lets serde reach a type's `FromStr` and `Display` through `try_from = "String"` and `into = "String"`.
macro_rules! string_conversions {
    ($type:ty) => {
        impl TryFrom<String> for $type {
            type Error = $crate::Error;

            fn try_from(text: String) -> $crate::Result<Self> {
                text.parse()
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.to_string()
            }
        }
    };
}

pub mod agent;
#[doc(hidden)]
pub mod archive;
pub mod backend;
mod capability;
pub mod catalog;
mod check;
mod command;
mod env;
mod error;
mod folder;
mod id;
mod image;
mod limits;
mod network;
mod output;
mod process;
mod runner;
mod sandbox;
mod size;
mod snapshot;
mod spec;
#[cfg(feature = "testing")]
pub mod testing;
#[doc(hidden)]
pub mod util;
#[doc(hidden)]
pub mod wrapper;

#[doc(inline)]
pub use self::backend::Swappable;
use self::env::Env;
pub use self::{
    archive::Copied,
    capability::{Capabilities, Capability},
    check::{Check, CheckStatus},
    command::{Command, Signal, TerminalSize},
    error::{Error, ErrorKind, Problem, Result},
    id::{Filter, SandboxId, SandboxInfo, SandboxState},
    image::PinnedImage,
    limits::Limits,
    network::{HostRule, Network},
    output::{Captured, Output, Report, Termination, TextDecoder},
    process::{Event, Process, ProcessHandle},
    runner::Runner,
    sandbox::{Entry, FileKind, Metadata, PortStream, Reader, Readiness, Sandbox},
    size::{Cpus, Size},
    snapshot::Snapshot,
    spec::{SandboxSpec, Workspace},
};
