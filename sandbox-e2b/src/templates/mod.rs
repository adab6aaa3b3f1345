//! Templates: what they are called, and which one a spec runs on.

mod build;

use async_trait::async_trait;
use sandbox_core::{
    Cpus, Error, ErrorKind, Limits, PinnedImage, Result, SandboxSpec, Size,
    backend::{Images, Progress},
    util::{excerpt, sha256_hex},
};
use serde::Deserialize;

use self::build::Order;
use crate::{Dialect, E2bBackend, api::Cluster};

const DEFAULT_CPUS: Cpus = Cpus::cores(2);
const DEFAULT_MEMORY: Size = Size::gib(2);

/// A bootable image on the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Template {
    /// The cluster's name for it, which means nothing on another cluster.
    pub id: String,
    /// Its other names. Any of them serves as [`E2bConfig::template`](crate::E2bConfig::template).
    pub names: Vec<String>,
    /// Whether sandboxes can start from it.
    pub state: TemplateState,
    /// Its CPUs, where the cluster tells.
    pub cpus: Option<Cpus>,
    /// Its memory, where the cluster tells.
    pub memory: Option<Size>,
    /// Why its build failed, where the cluster tells.
    pub error: Option<String>,
    build: Option<String>,
}

/// Whether sandboxes can start from a [`Template`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TemplateState {
    /// Not yet.
    Building,
    /// They can.
    Ready,
    /// Not until it is built again.
    Failed,
}

/// The templates whose images [`StandardTemplate::DOCKERFILE`] builds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StandardTemplate {
    /// Python 3.12, Node.js 20, bash, git and jq: the target `sandbox`, or for Cube `cube`.
    Plain,
    /// The same with an XFCE desktop: the target `desktop`, or for Cube `desktop-cube`.
    Desktop,
}

impl StandardTemplate {
    /// The recipe of all four images, to build and push to a registry that the cluster can reach.
    pub const DOCKERFILE: &str = include_str!("../../images/Dockerfile");

    fn name(self) -> &'static str {
        match self {
            Self::Plain => "sandbox-runner",
            Self::Desktop => "sandbox-runner-desktop",
        }
    }
}

/// The two dialects' listings, side by side.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    #[serde(rename = "templateID")]
    id: String,
    aliases: Option<Vec<String>>,
    names: Option<Vec<String>>,
    #[serde(alias = "buildStatus")]
    status: Option<String>,
    #[serde(rename = "buildID", alias = "jobID")]
    build: Option<String>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u64>,
    last_error: Option<String>,
}

fn state(status: &str) -> TemplateState {
    match status.to_ascii_lowercase().as_str() {
        "ready" | "partially_ready" => TemplateState::Ready,
        "error" | "failed" | "deleting" => TemplateState::Failed,
        _ => TemplateState::Building,
    }
}

pub(crate) fn not_built(image: &PinnedImage, name: &str) -> Error {
    let message = format!(
        "the cluster has no template `{name}` for {image} at this size, and running never builds one; \
         use `sandbox profile pull` or `E2bBackend::build_template`"
    );
    Error::new(ErrorKind::ImageMissing, message)
}

pub(crate) fn no_default(name: &str) -> Error {
    let remedy = "set `template`, or make the standard one with `E2bBackend::ensure_standard_template`";
    Error::new(ErrorKind::ImageMissing, format!("the cluster has no ready template {}; {remedy}", excerpt(name)))
}

fn stem(image: &PinnedImage) -> String {
    format!("sr-{}-", &image.digest().trim_start_matches("sha256:")[..24])
}

impl Cluster {
    async fn templates(&self) -> Result<Vec<Template>> {
        let route = self.route(if self.dialect == Dialect::Cube { &["templates"] } else { &["v2", "templates"] });
        let template = |listed: Listed| Template {
            id: listed.id,
            names: listed.aliases.into_iter().chain(listed.names).flatten().collect(),
            state: state(listed.status.as_deref().unwrap_or_default()),
            cpus: listed.cpu_count.map(Cpus::cores),
            memory: listed.memory_mib.map(Size::mib),
            error: listed.last_error.filter(|error| !error.is_empty()).map(|error| self.http.scrub(&error)),
            // E2B shows the all-zero id for a template that has no usable build.
            build: listed.build.filter(|build| build.contains(|c| c != '0' && c != '-')),
        };
        Ok(self.pages("list templates", route).await?.into_iter().map(template).collect())
    }

    /// The most usable template of that name or id.
    pub(crate) async fn find_template(&self, name: &str) -> Result<Option<Template>> {
        let called = |known: &String| known == name || known.rsplit('/').next() == Some(name);
        let found =
            self.templates().await?.into_iter().filter(|found| found.id == name || found.names.iter().any(called));
        Ok(found.max_by_key(|found| (found.state == TemplateState::Ready, found.state == TemplateState::Building)))
    }

    /// On Cube the name servers are built into a template, so other servers mean another template.
    fn with_dns(&self, name: &str) -> String {
        if self.dialect != Dialect::Cube || self.config.dns.is_empty() {
            return name.to_owned();
        }
        let servers: Vec<_> = self.config.dns.iter().map(ToString::to_string).collect();
        format!("{name}-{}", &sha256_hex(servers.join(","))[..8])
    }

    pub(crate) fn default_template(&self) -> String {
        self.config.template.clone().unwrap_or_else(|| match self.dialect {
            Dialect::E2b => "base".into(),
            Dialect::Cube => self.with_dns(StandardTemplate::Plain.name()),
        })
    }

    /// The template for an image at a size, named after both.
    fn order(&self, image: &PinnedImage, limits: Limits) -> Result<Order> {
        let (cpus, memory) = (limits.cpus.unwrap_or(DEFAULT_CPUS), limits.memory.unwrap_or(DEFAULT_MEMORY));
        let problem = if image.repository().is_none() {
            format!("{image} is a local image id, which the cluster cannot fetch; push it, and use its registry digest")
        } else if cpus.as_millis() == 0 || cpus.as_millis() % 1000 != 0 {
            format!("a microVM has whole CPUs and not {cpus}; round the limit")
        } else if memory < Size::mib(128) || memory.as_bytes() % (2 << 20) != 0 {
            format!("a microVM's memory is a multiple of 2 MiB from 128 MiB up, and not {memory}; round the limit")
        } else {
            let (cores, mib) = (cpus.as_millis() / 1000, memory.as_bytes() >> 20);
            let name = self.with_dns(&format!("{}{cores}c-{mib}m", stem(image)));
            return Ok(Order { name, image: image.clone(), cores, mib });
        };
        Err(Error::new(ErrorKind::Unsupported, problem))
    }

    /// What to send as `templateID`.
    pub(crate) async fn template_for(&self, spec: &SandboxSpec) -> Result<String> {
        let details = spec.details();
        let name = match (&details.snapshot, &details.image) {
            (Some(snapshot), _) => return Ok(snapshot.id.clone()),
            (None, Some(image)) => self.order(image, details.limits)?.name,
            (None, None) => self.default_template(),
        };
        if self.dialect == Dialect::E2b || name.starts_with("tpl-") || name.starts_with("snap-") {
            return Ok(name);
        }
        // Cube picks the ids, and a failed build can have the same alias as a good one.
        let ready = self.find_template(&name).await?.filter(|found| found.state == TemplateState::Ready);
        let missing = || details.image.as_ref().map_or_else(|| no_default(&name), |image| not_built(image, &name));
        ready.map(|template| template.id).ok_or_else(missing)
    }
}

impl E2bBackend {
    /// The account's templates. E2B's public ones, such as `base`, are not among them.
    pub async fn templates(&self) -> Result<Vec<Template>> {
        self.cluster.templates().await
    }

    /// Makes the template that a spec's image, CPUs and memory run on, unless it exists, and waits until it is ready.
    ///
    /// The image must be pinned by a registry digest and, for Cube, contain envd. `progress` gets the cluster's log.
    /// A failure is [`BuildFailed`](ErrorKind::BuildFailed), with the cluster's reason. Dropping the future leaves the
    /// build running, and a later call waits for it.
    pub async fn build_template(&self, spec: &SandboxSpec, progress: impl Fn(&str) + Send + Sync) -> Result<Template> {
        let details = spec.details();
        let image =
            details.image.as_ref().ok_or_else(|| Error::invalid("a template is built from an image; set one"))?;
        self.cluster.ensure(&self.cluster.order(image, details.limits)?, &progress).await
    }

    /// Makes a standard template from your copy of its image, with 2 CPUs and 2 GiB, unless the cluster has it.
    ///
    /// They are called `sandbox-runner` and `sandbox-runner-desktop`. On Cube with [`dns`](crate::E2bConfig::dns) set,
    /// a hash of the servers follows.
    pub async fn ensure_standard_template(
        &self,
        which: StandardTemplate,
        image: &PinnedImage,
        progress: impl Fn(&str) + Send + Sync,
    ) -> Result<Template> {
        let order =
            Order { name: self.cluster.with_dns(which.name()), ..self.cluster.order(image, Limits::default())? };
        self.cluster.ensure(&order, &progress).await
    }
}

/// Here an image is present when it has a template, and pulling it builds one.
#[async_trait]
impl Images for E2bBackend {
    async fn has(&self, image: &PinnedImage) -> Result<bool> {
        let (stem, templates) = (stem(image), self.templates().await?);
        let mut ready = templates.iter().filter(|template| template.state == TemplateState::Ready);
        Ok(image.repository().is_some() && ready.any(|template| template.names.iter().any(|name| name.contains(&stem))))
    }

    async fn pull(&self, reference: &str, progress: Progress<'_>) -> Result<PinnedImage> {
        let image = reference.parse().map_err(|_| {
            Error::new(ErrorKind::Unsupported, "the cluster cannot pin a tag; pin it on Docker, and give the digest")
        })?;
        self.pull_for(&image, Limits::default(), progress).await.map(|()| image)
    }

    async fn pull_for(&self, image: &PinnedImage, limits: Limits, progress: Progress<'_>) -> Result<()> {
        self.cluster.ensure(&self.cluster.order(image, limits)?, progress).await.map(drop)
    }
}
