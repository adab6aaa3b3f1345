//! Internal to `sandbox-runner`: the guest, a small program that is a sandbox's PID 1, and its client.
//!
//! A backend puts a [`Binary`] into the sandbox, starts it with the arguments of a [`Launch`], and gives its standard
//! input and output to [`Client::connect`]. The client is that sandbox's [`Instance`](sandbox_core::backend::Instance).
//!
//! This crate promises no stable API. Its wire format is versioned, because detached sandboxes outlive an upgrade.
#![forbid(unsafe_code)]

mod binary;
mod client;
mod launch;
#[doc(hidden)]
pub mod wire;

pub use binary::Binary;
pub use client::{Client, ClientConfig, Report, Transport};
pub use launch::{Launch, OomCounter};
