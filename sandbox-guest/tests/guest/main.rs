//! The real guest behind the real client. What every backend must do is in the conformance suite; these are the
//! guest's own mechanisms.
#![cfg(target_os = "linux")]

mod commands;
mod confined;
mod files;
mod lifetime;
mod network;
mod protocol;
mod support;
