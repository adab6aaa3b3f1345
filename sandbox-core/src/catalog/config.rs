//! The installation's settings for its catalogue.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;

use super::{Base, PackageManager, field_error, profile::is_slug};
use crate::{Cpus, Limits, PinnedImage, Result, Size, util::excerpt};

/// What holds for every profile of an installation. It also reads from a TOML table with the methods' names as keys.
///
/// ```toml
/// memory = "4g"
/// tag_prefix = "acme-sandbox"
///
/// [mirrors.node]
/// image = "registry.example.com/node:22-bookworm"
/// package_manager = "apt"
/// ```
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct CatalogConfig {
    pub(super) default_image: Option<PinnedImage>,
    memory: Option<Size>,
    cpus: Option<Cpus>,
    scratch_size: Option<Size>,
    tmp_size: Option<Size>,
    shm_size: Option<Size>,
    pub(super) mirrors: BTreeMap<Base, Mirror>,
    pub(super) tag_prefix: String,
    pub(super) allow_docker_socket: bool,
    #[serde(with = "crate::util::duration_text")]
    pub(super) build_timeout: Duration,
}

/// An image that stands in for the one that a [`Base`] starts from.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Mirror {
    pub(super) image: String,
    pub(super) package_manager: Option<PackageManager>,
}

impl Mirror {
    /// A tag or a digest. Either way, what is built from it is pinned.
    pub fn new(image: impl Into<String>) -> Self {
        Self { image: image.into(), package_manager: None }
    }

    /// Says how the image installs packages, where that differs from the base's own.
    pub fn package_manager(self, manager: PackageManager) -> Self {
        Self { package_manager: Some(manager), ..self }
    }
}

impl Default for CatalogConfig {
    fn default() -> Self {
        Self {
            default_image: None,
            memory: None,
            cpus: None,
            scratch_size: None,
            tmp_size: None,
            shm_size: None,
            mirrors: BTreeMap::new(),
            tag_prefix: "sandbox-profile".to_owned(),
            allow_docker_socket: false,
            build_timeout: Duration::from_hours(1),
        }
    }
}

impl CatalogConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// What runs when no profile is named, in place of the built-in profile `base`.
    pub fn default_image(self, image: PinnedImage) -> Self {
        Self { default_image: Some(image), ..self }
    }

    /// The memory limit of a profile that sets none. Without it, and likewise below, the backend's default holds.
    pub fn memory(self, size: Size) -> Self {
        Self { memory: Some(size), ..self }
    }

    /// The CPU limit of a profile that sets none.
    pub fn cpus(self, cpus: Cpus) -> Self {
        Self { cpus: Some(cpus), ..self }
    }

    /// The size of `/scratch` for a profile that sets none.
    pub fn scratch_size(self, size: Size) -> Self {
        Self { scratch_size: Some(size), ..self }
    }

    /// The size of `/tmp` for a profile that sets none.
    pub fn tmp_size(self, size: Size) -> Self {
        Self { tmp_size: Some(size), ..self }
    }

    /// The size of `/dev/shm` for a profile that sets none.
    pub fn shm_size(self, size: Size) -> Self {
        Self { shm_size: Some(size), ..self }
    }

    /// Builds a base from another image. In TOML this is the table `mirrors`.
    pub fn mirror(mut self, base: Base, mirror: Mirror) -> Self {
        self.mirrors.insert(base, mirror);
        self
    }

    /// Built images are tagged `<prefix>-<id>`. The default is `sandbox-profile`.
    pub fn tag_prefix(self, prefix: impl Into<String>) -> Self {
        Self { tag_prefix: prefix.into(), ..self }
    }

    /// Lets custom profiles ask for the Docker socket, which is root on the host. The backend must allow it too.
    pub fn allow_docker_socket(self, allow: bool) -> Self {
        Self { allow_docker_socket: allow, ..self }
    }

    /// Stops a build, pull or push that takes longer. The default is an hour.
    pub fn build_timeout(self, timeout: Duration) -> Self {
        Self { build_timeout: timeout, ..self }
    }

    /// Whether custom profiles may ask for the Docker socket.
    pub fn allows_docker_socket(&self) -> bool {
        self.allow_docker_socket
    }

    pub(super) fn limits(&self) -> Limits {
        let Self { memory, cpus, scratch_size: scratch, tmp_size: tmp, shm_size: shm, .. } = *self;
        Limits { memory, cpus, scratch, tmp, shm, pids: None }
    }

    pub(super) fn check(&self) -> Result<()> {
        self.limits().check()?;
        if !is_slug(&self.tag_prefix) {
            return Err(field_error("tag_prefix", "use up to 63 lower-case letters, digits and single hyphens"));
        }
        if self.build_timeout.is_zero() {
            return Err(field_error("build_timeout", "give a duration above zero, like `1h`"));
        }
        for (base, Mirror { image, .. }) in &self.mirrors {
            // It becomes part of a Dockerfile, so it must be one plain word.
            let is_plain = image.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c));
            if !is_plain || image.len() > 512 || !image.starts_with(|c: char| c != '-') {
                let message =
                    format!("{} is not an image; write one like `registry.example.com/name:tag`", excerpt(image));
                return Err(field_error(&format!("mirrors.{base}.image"), message));
            }
        }
        Ok(())
    }
}
