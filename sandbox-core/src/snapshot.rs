//! The record of a set-up snapshot.

use serde::{Deserialize, Serialize};

use crate::{PinnedImage, Size};

/// An environment that a set-up script prepared, from which later sandboxes start under the usual isolation.
///
/// [`Runner::snapshot`](crate::Runner::snapshot) makes one. The backend keeps it, and
/// [`Runner::snapshots`](crate::Runner::snapshots) finds it again.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The backend's name for it: an image id, or the provider's snapshot id.
    pub id: String,
    /// The name that its maker gave it.
    pub name: String,
    /// The daemon or cluster that holds it, as [`Swappable::location`](crate::Swappable::location) gives it.
    pub location: String,
    /// The image that the set-up started from.
    pub base: Option<PinnedImage>,
    /// The space that it takes.
    pub size: Option<Size>,
    /// The number of its image layers.
    pub layers: Option<u32>,
}

impl Snapshot {
    /// A snapshot of which nothing else is known.
    pub fn new(id: impl Into<String>, name: impl Into<String>, location: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), location: location.into(), base: None, size: None, layers: None }
    }
}
