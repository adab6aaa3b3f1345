//! Tests against a real daemon, beyond what the conformance suite asks of every backend.

#![cfg(target_os = "linux")]

mod daemons;
mod exec;
mod folders;
mod images;
mod isolation;
mod lifetime;
mod odd_images;
mod relay;
mod site;
mod snapshots;
mod support;
mod work;
