//! Turns a name into addresses that have passed the rules.

use std::net::SocketAddr;
use std::{fmt, io};

use async_trait::async_trait;

use crate::address::{Blocked, check_address, check_host, literal};

/// Looks names up. Tests supply their own, so that no query leaves the machine.
#[async_trait]
pub trait Resolver: fmt::Debug + Send + Sync + 'static {
    /// The addresses of `host`, the most preferred first, each with `port`.
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>>;
}

/// The operating system's resolver.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemResolver;

#[async_trait]
impl Resolver for SystemResolver {
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok(tokio::net::lookup_host((host, port)).await?.collect())
    }
}

/// Why a host gave no address to dial.
#[derive(Debug)]
pub enum ResolveError {
    /// The rules refuse the name, or every address that it has.
    Blocked(Blocked),
    /// The lookup failed or found nothing.
    Lookup(io::Error),
}

impl fmt::Display for ResolveError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Blocked(blocked) => blocked.fmt(f),
            Self::Lookup(error) => write!(f, "the name cannot be resolved: {error}"),
        }
    }
}

impl std::error::Error for ResolveError {}

/// Resolves `host` and returns those of its addresses that pass the rules: at least one.
///
/// Dial these very addresses. A second lookup of the name could give others, which nobody has checked.
pub async fn resolve_checked(
    resolver: &dyn Resolver,
    host: &str,
    port: u16,
    allow_private: bool,
) -> Result<Vec<SocketAddr>, ResolveError> {
    check_host(host, allow_private).map_err(ResolveError::Blocked)?;
    if let Some(ip) = literal(host) {
        return Ok(vec![SocketAddr::new(ip, port)]);
    }
    let mut addresses = resolver.resolve(host, port).await.map_err(ResolveError::Lookup)?;
    let refusal = addresses.iter().find_map(|address| check_address(address.ip(), allow_private).err());
    addresses.retain(|address| check_address(address.ip(), allow_private).is_ok());
    match refusal {
        _ if !addresses.is_empty() => Ok(addresses),
        Some(blocked) => Err(ResolveError::Blocked(blocked)),
        None => Err(ResolveError::Lookup(io::Error::new(io::ErrorKind::NotFound, "it has no address"))),
    }
}
