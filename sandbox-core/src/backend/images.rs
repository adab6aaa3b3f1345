//! Building, fetching and pinning images.

use async_trait::async_trait;

use crate::{PinnedImage, Result};

/// Receives the lines of a build, pull or push as they come.
pub type Progress<'a> = &'a (dyn Fn(&str) + Send + Sync);

/// An image to build from a Dockerfile with no context.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BuildRequest {
    /// What the image is tagged after: a profile's id.
    pub name: String,
    /// The Dockerfile, to be built verbatim.
    pub dockerfile: String,
}

impl BuildRequest {
    /// A build of this text.
    pub fn new(name: impl Into<String>, dockerfile: impl Into<String>) -> Self {
        Self { name: name.into(), dockerfile: dockerfile.into() }
    }
}

/// A backend's images. These calls are the only way from a tag to a [`PinnedImage`]. Dropping one cancels it.
#[async_trait]
pub trait Images: Send + Sync {
    /// Whether the image is present.
    async fn has(&self, image: &PinnedImage) -> Result<bool>;

    /// What a tag that is present points to now.
    async fn pin(&self, tag: &str) -> Result<PinnedImage>;

    /// Fetches a tag or digest from its registry.
    async fn pull(&self, reference: &str, progress: Progress<'_>) -> Result<PinnedImage>;

    /// Builds an image and checks that it runs.
    async fn build(&self, request: &BuildRequest, progress: Progress<'_>) -> Result<PinnedImage>;

    /// Publishes an image under a tag, and returns its registry digest.
    async fn push(&self, image: &PinnedImage, tag: &str, progress: Progress<'_>) -> Result<PinnedImage>;
}
