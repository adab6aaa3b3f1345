//! Tests against a real daemon, beyond what the conformance suite asks of every backend.

#![cfg(target_os = "linux")]
#![allow(dead_code, reason = "the tests that use the shared helpers are not all here yet")]

mod exec;
mod images;
mod support;
