//! What the replicas of a service share: bindings, tickets and slots, all built on one compare-and-swap.

mod memory;
mod slot;
mod tickets;

use std::fmt::Debug;
use std::time::Duration;

use async_trait::async_trait;

pub use self::memory::MemorySessionStore;
pub use self::slot::Slot;
pub use self::tickets::Tickets;
use crate::Result;

/// Short texts under keys, each with a lifetime, shared by the replicas of a service.
///
/// [`Sessions`](super::Sessions), [`Tickets`] and [`Slot`] are written on these three calls, so a store on another
/// database needs nothing more. Each call must be atomic across replicas, and must fail, not wait without end or
/// answer from a cache, when the database is out of reach. A value past its lifetime counts as absent.
#[async_trait]
pub trait SessionStore: Debug + Send + Sync + 'static {
    /// Returns the value under `key`.
    async fn get(&self, key: &str) -> Result<Option<String>>;

    /// Stores `value` for `lifetime` if the key now holds `expected` (`None`: nothing), and says whether it did.
    async fn put_if(&self, key: &str, expected: Option<&str>, value: &str, lifetime: Duration) -> Result<bool>;

    /// Removes the key if it now holds `expected`, and says whether it did.
    async fn remove_if(&self, key: &str, expected: &str) -> Result<bool>;
}
