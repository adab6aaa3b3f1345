//! The router, served on loopback under a prefix and called by real HTTP and WebSocket clients.

mod access;
mod builds;
mod catalog;
mod docker;
mod fake;
mod relays;
mod server;
mod wizard;
