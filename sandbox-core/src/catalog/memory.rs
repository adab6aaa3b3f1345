//! A catalogue store that lasts as long as the process.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;

use super::{AuditEvent, CatalogStore, Change, Profile, ProfileId, Write};
use crate::{Result, util::lock};

/// Keeps a catalogue in memory, for tests and for services that fill it at start. Clones share their contents.
#[derive(Clone, Debug, Default)]
pub struct MemoryCatalogStore(Arc<Mutex<Contents>>);

#[derive(Debug, Default)]
struct Contents {
    profiles: BTreeMap<ProfileId, Profile>,
    events: Vec<AuditEvent>,
}

impl MemoryCatalogStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }
}

#[async_trait]
impl CatalogStore for MemoryCatalogStore {
    async fn get(&self, id: &ProfileId) -> Result<Option<Profile>> {
        Ok(lock(&self.0).profiles.get(id).cloned())
    }

    async fn list(&self) -> Result<Vec<Profile>> {
        Ok(lock(&self.0).profiles.values().cloned().collect())
    }

    async fn commit(&self, change: Change) -> Result<Option<u64>> {
        let mut contents = lock(&self.0);
        let revision = contents.profiles.get(&change.event.profile).map(|profile| profile.revision);
        let Some(Change { write, event }) = change.prepare(revision, contents.events.len() as u64) else {
            return Ok(None);
        };
        match write {
            Write::Put(profile) => contents.profiles.insert(event.profile.clone(), *profile),
            Write::Delete { .. } => contents.profiles.remove(&event.profile),
            Write::Keep => None,
        };
        let sequence = event.sequence;
        contents.events.push(event);
        Ok(Some(sequence))
    }

    async fn events(&self, after: u64, limit: usize) -> Result<Vec<AuditEvent>> {
        let skipped = usize::try_from(after).unwrap_or(usize::MAX);
        Ok(lock(&self.0).events.iter().skip(skipped).take(limit).cloned().collect())
    }

    async fn builds(&self, id: &ProfileId, limit: usize) -> Result<Vec<AuditEvent>> {
        let contents = lock(&self.0);
        let builds = contents.events.iter().rev().filter(|event| event.profile == *id && event.build.is_some());
        Ok(builds.take(limit).cloned().collect())
    }
}
