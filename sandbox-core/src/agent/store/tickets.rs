//! Secrets that work once.

use std::sync::Arc;
use std::time::Duration;

use super::SessionStore;
use crate::Result;
use crate::util::{random_hex, sha256_hex};

/// Issues tickets that any replica can redeem, once, within their lifetime.
///
/// The store holds only a ticket's hash, so reading the store does not yield one that works.
///
/// ```
/// # use std::{sync::Arc, time::Duration};
/// # use sandbox_core::agent::{MemorySessionStore, Tickets};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> sandbox_core::Result<()> {
/// let tickets = Tickets::new(Arc::new(MemorySessionStore::new()));
/// let ticket = tickets.issue("terminal of chat-7", Duration::from_secs(120)).await?;
/// assert_eq!(tickets.redeem(&ticket).await?.as_deref(), Some("terminal of chat-7"));
/// assert_eq!(tickets.redeem(&ticket).await?, None);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Tickets {
    store: Arc<dyn SessionStore>,
}

impl Tickets {
    /// Keeps tickets in `store`.
    pub fn new(store: Arc<dyn SessionStore>) -> Self {
        Self { store }
    }

    /// Returns a new ticket, 64 hexadecimal digits, that stands for `claims`.
    pub async fn issue(&self, claims: &str, lifetime: Duration) -> Result<String> {
        loop {
            let ticket = random_hex(32);
            if self.store.put_if(&key(&ticket), None, claims, lifetime).await? {
                return Ok(ticket);
            }
        }
    }

    /// Uses up a ticket and returns its claims, or `None` if it is unknown, used or expired.
    pub async fn redeem(&self, ticket: &str) -> Result<Option<String>> {
        let key = key(ticket);
        let Some(claims) = self.store.get(&key).await? else { return Ok(None) };
        Ok(self.store.remove_if(&key, &claims).await?.then_some(claims))
    }
}

fn key(ticket: &str) -> String {
    format!("ticket:{}", sha256_hex(ticket))
}
