//! The `sandbox` command, as its users run it.
#![cfg(unix)]

mod profile;
