//! Building, fetching and pinning images.

use async_trait::async_trait;

use crate::{Error, ErrorKind, Limits, PinnedImage, Result, catalog::Dockerfile};

/// Receives the lines of a build, pull or push as they come.
pub type Progress<'a> = &'a (dyn for<'line> Fn(&'line str) + Send + Sync);

/// An image to build from a Dockerfile with no context.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BuildRequest {
    /// To be built verbatim, and only by a builder that meets its [`needs`](Dockerfile::needs).
    pub dockerfile: Dockerfile,
    /// Whether to run every step again. Not by default.
    pub no_cache: bool,
}

impl BuildRequest {
    /// A build of this text.
    pub fn new(dockerfile: Dockerfile) -> Self {
        Self { dockerfile, no_cache: false }
    }
}

/// A backend's images. These calls are the only way from a tag to a [`PinnedImage`]. Dropping one cancels it.
///
/// What a backend does not provide is refused as [`Unsupported`](ErrorKind::Unsupported).
#[async_trait]
pub trait Images: Send + Sync {
    /// Whether the image is present. A kind of reference that the backend cannot run is simply not present.
    async fn has(&self, image: &PinnedImage) -> Result<bool>;

    /// Fetches a tag or digest from its registry.
    async fn pull(&self, reference: &str, progress: Progress<'_>) -> Result<PinnedImage>;

    /// Fetches an image to run under these limits. They matter where a size is built into the backend's copy.
    async fn pull_for(&self, image: &PinnedImage, _limits: Limits, progress: Progress<'_>) -> Result<()> {
        self.pull(image.as_str(), progress).await.map(drop)
    }

    /// What a tag that is present points to now. One that is not is [`ImageMissing`](ErrorKind::ImageMissing).
    async fn pin(&self, _tag: &str) -> Result<PinnedImage> {
        Err(unsupported("pin a tag"))
    }

    /// Builds an image, which has no tag yet. A step that fails is [`BuildFailed`](ErrorKind::BuildFailed).
    async fn build(&self, _request: &BuildRequest, _progress: Progress<'_>) -> Result<PinnedImage> {
        Err(unsupported("build an image"))
    }

    /// Points a tag at an image. A tag keeps the image and shows people what it is; nothing runs by it.
    async fn tag(&self, _image: &PinnedImage, _tag: &str) -> Result<()> {
        Err(unsupported("tag an image"))
    }

    /// Publishes an image under a tag, and returns its registry digest.
    async fn push(&self, _image: &PinnedImage, _tag: &str, _progress: Progress<'_>) -> Result<PinnedImage> {
        Err(unsupported("push an image"))
    }
}

fn unsupported(action: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("this backend cannot {action}; do that with the docker backend"))
}
