//! The router, served on loopback under a prefix and called by real HTTP and WebSocket clients.

mod access;
mod builds;
mod catalog;
mod docker;
#[cfg(target_os = "linux")]
mod e2b;
mod fake;
mod relays;
mod server;
mod wizard;
