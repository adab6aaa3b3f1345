//! The `sandbox` command, as its users run it.
#![cfg(unix)]

mod manage;
mod profile;
mod run;
mod settings;
mod user;
