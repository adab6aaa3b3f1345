//! The `sandbox` command, as its users run it.
#![cfg(unix)]

#[cfg(target_os = "linux")]
mod e2b;
mod manage;
mod profile;
mod run;
mod settings;
mod user;
