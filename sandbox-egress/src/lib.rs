//! Internal to `sandbox-runner`: which addresses may be dialled and, with the `proxy` feature, the HTTP proxy that
//! enforces a sandbox's allow-list.
//!
//! This crate promises no stable API. Use `Network::Allow` from `sandbox-runner` instead.
#![forbid(unsafe_code)]

mod address;
#[cfg(feature = "proxy")]
mod proxy;
mod resolve;

pub use address::{Blocked, check_address, check_host};
#[cfg(feature = "proxy")]
pub use proxy::{DeniedWatch, Dialler, Listener, Proxy, ProxyBuilder, TcpDialler, parse_request};
pub use resolve::{ResolveError, Resolver, SystemResolver, resolve_checked};
