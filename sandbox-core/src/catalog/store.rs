//! Where a catalogue is kept.

use std::{fmt::Debug, sync::Arc};

use async_trait::async_trait;

use super::{AuditEvent, Profile, ProfileId};
use crate::Result;

/// Keeps profiles and their audit log. It has no rules of its own, and any number of catalogues may share it.
///
/// [`Profile`] and [`AuditEvent`] go through serde unchanged, so a store can keep them as JSON.
#[async_trait]
pub trait CatalogStore: Debug + Send + Sync + 'static {
    /// One profile.
    async fn get(&self, id: &ProfileId) -> Result<Option<Profile>>;

    /// Every profile, in any order.
    async fn list(&self) -> Result<Vec<Profile>>;

    /// In one transaction: reads the revision of the event's profile and the log's last sequence number, passes
    /// them to [`Change::prepare`] and, unless that refuses, stores the write and the event.
    ///
    /// Returns the event's sequence number, or `None` if nothing was stored. Once begun, it should complete even if
    /// its future is dropped, or a build that is cancelled just then is missing from the history.
    async fn commit(&self, change: Change) -> Result<Option<u64>>;

    /// Up to `limit` events with a sequence number above `after`, oldest first.
    async fn events(&self, after: u64, limit: usize) -> Result<Vec<AuditEvent>>;

    /// Up to `limit` of one profile's events that have a [`build`](AuditEvent::build), newest first.
    async fn builds(&self, id: &ProfileId, limit: usize) -> Result<Vec<AuditEvent>>;
}

/// What a [`Change`] does to its profile. A store must handle every case, so this never grows.
#[derive(Clone, Debug)]
pub enum Write {
    /// Adds or replaces the profile. Its revision is the one that was read, or 0 for a new one.
    Put(Box<Profile>),
    /// Removes the profile.
    Delete {
        /// The revision that was read.
        revision: u64,
    },
    /// Leaves the profile alone, whatever its state.
    Keep,
}

/// A write and the event that records it, to be stored together or not at all.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Change {
    /// What happens to the profile that the event names.
    pub write: Write,
    /// The record of it.
    pub event: AuditEvent,
}

impl Change {
    /// Numbers the change, or refuses it if its profile has changed since it was read.
    ///
    /// `revision` is the stored profile's, if there is one. `last_sequence` is 0 for an empty log.
    pub fn prepare(mut self, revision: Option<u64>, last_sequence: u64) -> Option<Self> {
        self.event.sequence = last_sequence + 1;
        let read = match &mut self.write {
            Write::Put(profile) => std::mem::replace(&mut profile.revision, self.event.sequence),
            Write::Delete { revision } => *revision,
            Write::Keep => return Some(self),
        };
        (read == revision.unwrap_or(0)).then_some(self)
    }
}

#[async_trait]
impl<S: CatalogStore + ?Sized> CatalogStore for Arc<S> {
    async fn get(&self, id: &ProfileId) -> Result<Option<Profile>> {
        S::get(self, id).await
    }

    async fn list(&self) -> Result<Vec<Profile>> {
        S::list(self).await
    }

    async fn commit(&self, change: Change) -> Result<Option<u64>> {
        S::commit(self, change).await
    }

    async fn events(&self, after: u64, limit: usize) -> Result<Vec<AuditEvent>> {
        S::events(self, after, limit).await
    }

    async fn builds(&self, id: &ProfileId, limit: usize) -> Result<Vec<AuditEvent>> {
        S::builds(self, id, limit).await
    }
}
