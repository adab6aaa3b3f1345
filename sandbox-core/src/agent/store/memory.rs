//! The store of a service that has one replica.

use std::collections::HashMap;
use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::SessionStore;
use crate::Result;
use crate::util::lock;

/// A [`SessionStore`] in this process's memory, for a service with one replica.
#[derive(Default)]
pub struct MemorySessionStore {
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    entries: HashMap<String, Entry>,
    /// Tickets that nobody redeems are never looked up again, so the table is swept each time it has doubled.
    sweep_at: usize,
}

struct Entry {
    value: String,
    stored: Instant,
    lifetime: Duration,
}

impl Entry {
    fn is_live(&self) -> bool {
        self.stored.elapsed() < self.lifetime
    }
}

impl Table {
    fn get(&self, key: &str) -> Option<&str> {
        self.entries.get(key).filter(|entry| entry.is_live()).map(|entry| entry.value.as_str())
    }
}

impl MemorySessionStore {
    /// Returns an empty store.
    pub fn new() -> Self {
        Self::default()
    }
}

impl fmt::Debug for MemorySessionStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("MemorySessionStore").finish_non_exhaustive()
    }
}

#[async_trait]
impl SessionStore for MemorySessionStore {
    async fn get(&self, key: &str) -> Result<Option<String>> {
        Ok(lock(&self.table).get(key).map(str::to_owned))
    }

    async fn put_if(&self, key: &str, expected: Option<&str>, value: &str, lifetime: Duration) -> Result<bool> {
        let mut table = lock(&self.table);
        if table.get(key) != expected {
            return Ok(false);
        }
        if table.entries.len() >= table.sweep_at {
            table.entries.retain(|_, entry| entry.is_live());
            table.sweep_at = 2 * table.entries.len() + 64;
        }
        table.entries.insert(key.to_owned(), Entry { value: value.to_owned(), stored: Instant::now(), lifetime });
        Ok(true)
    }

    async fn remove_if(&self, key: &str, expected: &str) -> Result<bool> {
        let mut table = lock(&self.table);
        Ok(table.get(key) == Some(expected) && table.entries.remove(key).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn values_that_nobody_reads_again_are_swept() {
        let store = MemorySessionStore::new();
        for number in 0..10_000 {
            assert!(store.put_if(&number.to_string(), None, "x", Duration::from_secs(10)).await.unwrap());
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        assert!(lock(&store.table).entries.len() < 100);
    }

    #[tokio::test]
    async fn an_endless_lifetime_is_accepted() {
        let store = MemorySessionStore::new();
        assert!(store.put_if("key", None, "x", Duration::MAX).await.unwrap());
        assert_eq!(store.get("key").await.unwrap().as_deref(), Some("x"));
    }
}
