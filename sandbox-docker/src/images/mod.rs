//! Building, pulling, pushing and pinning images.

mod builder;
mod credentials;
mod lines;
mod messages;
mod reference;
mod trace;

use http_body_util::Full;
use hyper::Request;
use hyper::header::CONTENT_TYPE;
use sandbox_core::backend::{BuildRequest, Images, Progress, async_trait};
use sandbox_core::{Error, ErrorKind, PinnedImage, Result};
use serde::Deserialize;

use self::builder::Builder;
use self::credentials::CliConfig;
use self::messages::follow;
use self::reference::Reference;
use crate::daemon::endpoint::docker_config_dir;
use crate::daemon::{Daemon, with_query};
use crate::error::{failed, invalid};

const AUTH_HEADER: &str = "X-Registry-Auth";

#[derive(Debug)]
pub(crate) struct DockerImages {
    daemon: Daemon,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Inspected {
    id: String,
    repo_digests: Option<Vec<String>>,
}

impl DockerImages {
    pub(crate) fn new(daemon: Daemon) -> Self {
        Self { daemon }
    }

    async fn inspect(&self, name: &(impl std::fmt::Display + Sync)) -> Result<Option<Inspected>> {
        self.daemon.find(&format!("/images/{name}/json")).await.map_err(|error| failed("look for an image", error))
    }

    async fn require(&self, name: &(impl std::fmt::Display + Sync)) -> Result<Inspected> {
        let missing =
            || Error::new(ErrorKind::ImageMissing, format!("Docker has no image {name}; pull or build it first"));
        self.inspect(name).await?.ok_or_else(missing)
    }

    async fn fetch(&self, reference: &Reference, config: &CliConfig, progress: Progress<'_>) -> Result<Option<String>> {
        let path = with_query("/images/create", &[("fromImage", &reference.repository), ("tag", &reference.version)]);
        let request = Request::post(path)
            .header(AUTH_HEADER, config.auth_header(reference.registry()).await?)
            .body(Full::default());
        Ok(follow(&self.daemon, &format!("pull {reference}"), request, progress).await?.digest)
    }

    /// The containerd store forgets an image when its last tag moves, so a pin gets a tag that does not.
    async fn keep(&self, pin: PinnedImage, repository: &str) -> Result<PinnedImage> {
        if self.daemon.facts.containerd_store {
            self.tag(&pin, &format!("{repository}:{}", pin.digest().replace(':', "-pinned-"))).await?;
        }
        Ok(pin)
    }
}

#[async_trait]
impl Images for DockerImages {
    async fn has(&self, image: &PinnedImage) -> Result<bool> {
        Ok(self.inspect(image).await?.is_some())
    }

    async fn pull(&self, reference: &str, progress: Progress<'_>) -> Result<PinnedImage> {
        let reference = Reference::parse(reference)?;
        match self.fetch(&reference, &cli_config().await?, progress).await? {
            _ if reference.is_digest() => reference.at(&reference.version),
            Some(digest) => self.keep(reference.at(&digest)?, &reference.repository).await,
            // Podman does not say which digest it pulled.
            None => self.pin(&reference.to_string()).await,
        }
    }

    async fn pin(&self, tag: &str) -> Result<PinnedImage> {
        if let Ok(pinned) = tag.parse::<PinnedImage>() {
            return self.require(&pinned).await.map(|_| pinned);
        }
        let reference = Reference::parse(tag)?;
        let image = self.require(&reference).await?;
        let mut digests = image.repo_digests.iter().flatten().filter_map(|name| name.split_once('@'));
        let pin = match digests.find(|(repository, _)| reference.is_in(repository)) {
            Some((_, digest)) => reference.at(digest)?,
            None => image.id.parse()?,
        };
        self.keep(pin, &reference.repository).await
    }

    async fn build(&self, request: &BuildRequest, progress: Progress<'_>) -> Result<PinnedImage> {
        let (dockerfile, facts) = (&request.dockerfile, &self.daemon.facts);
        let builder = builder::choose(dockerfile, facts.api, facts.podman)?;
        let config = cli_config().await?;
        let mut absent = Vec::new();
        for reference in dockerfile.images().iter().filter_map(|image| Reference::parse(image).ok()) {
            if self.inspect(&reference).await?.is_none() {
                absent.push(reference);
            }
        }
        // BuildKit asks for logins over a gRPC session. With the images already here it needs none.
        if builder == Builder::BuildKit {
            for reference in std::mem::take(&mut absent) {
                self.fetch(&reference, &config, progress).await?;
            }
        }
        let path = with_query(
            "/build",
            &[
                ("version", &(builder as u8).to_string()),
                ("forcerm", "true"),
                ("nocache", &request.no_cache.to_string()),
                ("buildargs", &config.proxy_arguments().to_string()),
            ],
        );
        let request = Request::post(path)
            .header(CONTENT_TYPE, "application/x-tar")
            .header("X-Registry-Config", config.config_header(&absent).await?)
            .body(Full::new(builder::context(dockerfile)?));
        let outcome = follow(&self.daemon, "build the image", request, progress).await?;
        outcome.image_id.ok_or_else(|| unreported("the built image's id"))?.parse()
    }

    async fn tag(&self, image: &PinnedImage, tag: &str) -> Result<()> {
        let reference = Reference::parse(tag)?;
        if reference.is_digest() {
            return Err(invalid("tag", "a digest is given by the registry; write `registry.example.com/name:tag`"));
        }
        let options = bollard::query_parameters::TagImageOptions {
            repo: Some(reference.repository),
            tag: Some(reference.version),
        };
        self.daemon.api.tag_image(image.as_str(), Some(options)).await.map_err(|error| failed("tag the image", error))
    }

    async fn push(&self, image: &PinnedImage, tag: &str, progress: Progress<'_>) -> Result<PinnedImage> {
        let reference = Reference::parse(tag)?;
        let id = self.require(image).await?.id;
        let auth = cli_config().await?.auth_header(reference.registry()).await?;
        self.tag(image, tag).await?;
        let path = with_query(&format!("/images/{}/push", reference.repository), &[("tag", &reference.version)]);
        let request = Request::post(path).header(AUTH_HEADER, auth).body(Full::default());
        let outcome = follow(&self.daemon, &format!("push {reference}"), request, progress).await?;
        let published = reference.at(&outcome.digest.ok_or_else(|| unreported("the pushed image's digest"))?)?;
        // Only a tag can be pushed, and someone may have moved it in between.
        if self.require(&reference).await?.id != id
            || self.inspect(&published).await?.is_some_and(|found| found.id != id)
        {
            let message = format!("the tag {reference} was moved during the push; push again, under a tag of its own");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(published)
    }
}

/// Read for each call, since logins expire and are renewed while a service runs.
async fn cli_config() -> Result<CliConfig> {
    CliConfig::load(docker_config_dir().as_deref()).await
}

fn unreported(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("Docker did not report {what}; check the daemon's log, and try again"))
}
