//! From a profile's id to exactly its image, or to an error.

use std::{fmt, sync::Arc};

use serde::Serialize;

use super::{Base, Catalog, Profile, Source};
use crate::{Capability, Error, ErrorKind, Limits, PinnedImage, Result, SandboxSpec, Swappable, util::sha256_hex};

/// Whether a profile can run on the catalogue's backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ProfileState {
    /// Its current recipe has not been built.
    NotBuilt,
    /// Its image is present.
    Ready,
    /// It has an image that the backend lacks, and needs a pull, a push or a build.
    Missing,
    /// It has an image, and there is no backend that can say whether it is present.
    Unchecked,
}

impl fmt::Display for ProfileState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A profile and the state of its image. In JSON the profile's fields sit beside the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProfileStatus {
    /// The profile.
    #[serde(flatten)]
    pub profile: Profile,
    /// Whether it can run.
    pub state: ProfileState,
    /// Whether the image is known to be present: the state is [`Ready`](ProfileState::Ready).
    pub available: bool,
    /// Whether its base's mirror or shipped recipe has changed since the build. The pinned image still runs.
    pub outdated: bool,
}

impl Catalog {
    /// The spec that runs a profile: its image, limits and cache variables. An empty id gives the default.
    ///
    /// Nothing is built or pulled, and no other image stands in. The errors are
    /// [`UnknownProfile`](ErrorKind::UnknownProfile), [`ProfileNotBuilt`](ErrorKind::ProfileNotBuilt),
    /// [`ImageMissing`](ErrorKind::ImageMissing) and, outside a [restriction](Self::restricted_to),
    /// [`Forbidden`](ErrorKind::Forbidden).
    pub async fn resolve(&self, id: &str) -> Result<SandboxSpec> {
        let Some(profile) = self.assigned(id).await? else {
            let (image, _) = self.locate("the default image", self.config.default_image.iter()).await?;
            return Ok(with_limits(SandboxSpec::new().image(image), self.config.limits()));
        };
        let id = &profile.id;
        if profile.docker_socket && !self.config.allow_docker_socket {
            let message = format!(
                "the profile `{id}` asks for the Docker socket, which this installation does not allow; \
                 turn off its `docker_socket`, or set `allow_docker_socket`"
            );
            return Err(Error::new(ErrorKind::Forbidden, message));
        }
        // Building the profile would not help there, so this comes before "not built".
        self.image_backend()?;
        let (image, _) = self.locate_profile(&profile).await?;
        let mut spec = SandboxSpec::new().image(image).profile(id.as_str()).docker_socket(profile.docker_socket);
        if let (false, Source::Base { base, .. }) = (profile.builtin, &profile.source) {
            spec = base.cache_env().fold(spec, |spec, (name, path)| spec.cache_env(name, path));
        }
        spec = profile.cache_env.iter().fold(spec, |spec, (name, path)| spec.cache_env(name, path));
        Ok(with_limits(spec, profile.limits_over(self.config.limits())))
    }

    /// Checks that an id can be given to an agent: it is known and allowed, whether built or not.
    ///
    /// An empty id stands for the default.
    pub async fn check_assignment(&self, id: &str) -> Result<()> {
        self.assigned(id).await.map(drop)
    }

    /// Asks the backend about a profile's image. One that cannot answer gives [`ProfileState::Unchecked`].
    pub async fn status(&self, profile: Profile) -> ProfileStatus {
        let state = match self.locate_profile(&profile).await.map_err(|error| error.kind()) {
            Ok((_, state)) => state,
            Err(ErrorKind::ProfileNotBuilt) => ProfileState::NotBuilt,
            Err(ErrorKind::ImageMissing) => ProfileState::Missing,
            Err(_) => ProfileState::Unchecked,
        };
        let recipe = self.recipe(&profile.source).map(sha256_hex);
        let outdated = profile.built_from.is_some() && profile.built_from != recipe;
        ProfileStatus { profile, state, available: state == ProfileState::Ready, outdated }
    }

    /// The [`status`](Self::status) of every profile, in the order of [`list`](Self::list).
    pub async fn statuses(&self) -> Result<Vec<ProfileStatus>> {
        const AT_ONCE: usize = 16;
        let mut statuses = Vec::new();
        for profiles in self.list().await?.chunks(AT_ONCE) {
            statuses.extend(futures::future::join_all(profiles.iter().map(|each| self.status(each.clone()))).await);
        }
        Ok(statuses)
    }

    /// The profile that an id stands for, or `None` for the installation's own default image.
    async fn assigned(&self, id: &str) -> Result<Option<Profile>> {
        if id.is_empty() && self.config.default_image.is_some() {
            return Ok(None);
        }
        let profile = self.get(if id.is_empty() { Base::Base.as_str() } else { id }).await?;
        if !self.allows(profile.id.as_str()) {
            let message = format!("the profile `{}` is not allowed here; choose another, or ask for it", profile.id);
            return Err(Error::new(ErrorKind::Forbidden, message));
        }
        Ok(Some(profile))
    }

    async fn locate_profile(&self, profile: &Profile) -> Result<(PinnedImage, ProfileState)> {
        let pins = [built_image(profile)?].into_iter().chain(&profile.published);
        self.locate(&format!("the image of the profile `{}`", profile.id), pins).await
    }

    /// The catalogue's backend, if it has one, which must be able to run images.
    fn image_backend(&self) -> Result<Option<Arc<dyn Swappable>>> {
        match self.runner.as_ref().map(|runner| runner.backend()) {
            Some(backend) if !backend.capabilities().contains(Capability::Images) => {
                Err(Capability::Images.refused_by(backend.name()))
            }
            backend => Ok(backend),
        }
    }

    /// The first of an image's names, local or in a registry, by which the backend can run it.
    async fn locate(
        &self,
        what: &str,
        pins: impl Iterator<Item = &PinnedImage>,
    ) -> Result<(PinnedImage, ProfileState)> {
        let backend = self.image_backend()?;
        let mut remedy =
            "it was built on one Docker daemon; build it there again, or push it for other backends".into();
        for pin in pins {
            match backend.as_ref().map(|backend| backend.images()) {
                None => return Ok((pin.clone(), ProfileState::Unchecked)),
                Some(None) if pin.repository().is_some() => return Ok((pin.clone(), ProfileState::Unchecked)),
                Some(Some(images)) if images.has(pin).await? => return Ok((pin.clone(), ProfileState::Ready)),
                Some(_) if pin.repository().is_some() => remedy = format!("pull {pin} first, as running never pulls"),
                Some(_) => {}
            }
        }
        let name = backend.as_ref().map_or("", |backend| backend.name());
        Err(Error::new(ErrorKind::ImageMissing, format!("{what} is not on the {name} backend: {remedy}")))
    }
}

pub(super) fn built_image(profile: &Profile) -> Result<&PinnedImage> {
    profile.image.as_ref().ok_or_else(|| {
        let id = &profile.id;
        let message = format!("the profile `{id}` is not built; build it first, with `sandbox profile build {id}`");
        Error::new(ErrorKind::ProfileNotBuilt, message)
    })
}

fn with_limits(mut spec: SandboxSpec, limits: Limits) -> SandboxSpec {
    spec = limits.memory.into_iter().fold(spec, SandboxSpec::memory);
    spec = limits.cpus.into_iter().fold(spec, SandboxSpec::cpus);
    spec = limits.scratch.into_iter().fold(spec, SandboxSpec::scratch);
    spec = limits.tmp.into_iter().fold(spec, SandboxSpec::tmp);
    limits.shm.into_iter().fold(spec, SandboxSpec::shm)
}
