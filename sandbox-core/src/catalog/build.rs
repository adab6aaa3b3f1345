//! Building, pulling and pushing a profile's image.

use std::{collections::VecDeque, sync::Mutex, time::Instant};

use super::{
    Actor, AuditEvent, AuditKind, BuildOutcome, BuildRecord, Catalog, Dockerfile, Profile, ProfileForm, Source, Write,
    field_error, packages::Diagnosis, resolve::built_image, validate,
};
use crate::{
    Command, Error, ErrorKind, PinnedImage, Result, Runner, SandboxSpec, Termination,
    backend::{BuildRequest, Images, Progress, Swappable},
    util::{lock, sha256_hex},
};

const KEPT_LOG: usize = 16 << 10;

impl Catalog {
    /// The Dockerfile that a form's source would be built from. Its other fields may be unfinished.
    pub fn preview(&self, form: &ProfileForm) -> Result<Dockerfile> {
        self.dockerfile(&validate::source(form)?)
    }

    /// Builds a profile's recipe, checks that the image runs as a sandbox, and pins it.
    ///
    /// `progress` gets the log, line by line. Dropping the future cancels the build. A build that fails
    /// ([`BuildFailed`](ErrorKind::BuildFailed)) keeps the old image, and one that ends after its recipe changed
    /// ([`Conflict`](ErrorKind::Conflict)) pins nothing. Each goes into the [history](Self::builds).
    pub async fn build(&self, actor: &Actor, id: &str, progress: impl Fn(&str) + Send + Sync) -> Result<Profile> {
        self.run_build(actor, id, false, &progress).await
    }

    /// Like [`build`](Self::build), and runs every step again, so that packages get their updates.
    pub async fn rebuild(&self, actor: &Actor, id: &str, progress: impl Fn(&str) + Send + Sync) -> Result<Profile> {
        self.run_build(actor, id, true, &progress).await
    }

    /// Fetches a profile's external image, or the copy that was [pushed](Self::push), by its digest.
    pub async fn pull(&self, actor: &Actor, id: &str, progress: impl Fn(&str) + Send + Sync) -> Result<Profile> {
        actor.require_writer()?;
        let profile = self.get(id).await?;
        let Some(pin) = profile.image.iter().chain(&profile.published).find(|pin| pin.repository().is_some()) else {
            return Err(field_error(
                "image",
                format!("the profile `{id}` has no image in a registry; build or push it"),
            ));
        };
        let backend = self.runner()?.backend();
        let limits = profile.limits_over(self.config.limits());
        self.in_time(images(&*backend)?.pull_for(pin, limits, &progress)).await?;
        let event = AuditEvent { image: Some(pin.clone()), ..AuditEvent::now(AuditKind::Pulled, actor, &profile) };
        self.commit(Write::Keep, event).await?;
        Ok(profile)
    }

    /// Publishes a profile's image under a tag such as `registry.example.com/team/node:1`, and records its digest
    /// there as [`published`](Profile::published). Other machines, E2B and Kubernetes run it by that digest.
    pub async fn push(
        &self,
        actor: &Actor,
        id: &str,
        tag: &str,
        progress: impl Fn(&str) + Send + Sync,
    ) -> Result<Profile> {
        actor.require_writer()?;
        let image = built_image(&self.get(id).await?)?.clone();
        let backend = self.runner()?.backend();
        let published = self.in_time(images(&*backend)?.push(&image, tag, &progress)).await?;
        loop {
            let current = self.get(id).await?;
            let event =
                AuditEvent { image: Some(published.clone()), ..AuditEvent::now(AuditKind::Pushed, actor, &current) };
            if current.image.as_ref() != Some(&image) {
                self.commit(Write::Keep, event).await?;
                let message = format!("the image of the profile `{id}` changed while it was pushed; push it again");
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            if let Some(saved) = self.put(Profile { published: Some(published.clone()), ..current }, event).await? {
                return Ok(saved);
            }
        }
    }

    /// What a tag points to now, for use as a profile's `image`. The tag must be present on the backend.
    pub async fn pin(&self, actor: &Actor, tag: &str) -> Result<PinnedImage> {
        actor.require_writer()?;
        images(&*self.runner()?.backend())?.pin(tag).await
    }

    /// Like [`pin`](Self::pin), and first fetches the tag from its registry.
    pub async fn pull_tag(
        &self,
        actor: &Actor,
        tag: &str,
        progress: impl Fn(&str) + Send + Sync,
    ) -> Result<PinnedImage> {
        actor.require_writer()?;
        self.in_time(images(&*self.runner()?.backend())?.pull(tag, &progress)).await
    }

    /// The text that a source is built from, unchecked. `None` for an external image.
    pub(super) fn recipe(&self, source: &Source) -> Option<String> {
        match source {
            Source::Base { base, packages } => Some(base.compose(self.config.mirrors.get(base), packages)),
            Source::Dockerfile { dockerfile_override } => Some(dockerfile_override.clone()),
            Source::Image => None,
        }
    }

    fn dockerfile(&self, source: &Source) -> Result<Dockerfile> {
        let no_recipe = || field_error("image", "an external image has no recipe to build; pull it instead");
        Dockerfile::parse(self.recipe(source).ok_or_else(no_recipe)?)
    }

    fn runner(&self) -> Result<&Runner> {
        let message = "this catalogue has no backend for images; give it one with `Catalog::with_runner`";
        self.runner.as_ref().ok_or_else(|| Error::new(ErrorKind::Unsupported, message))
    }

    async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.config.build_timeout;
        tokio::time::timeout(limit, work).await.unwrap_or_else(|_| {
            let message = format!("stopped after {}; raise `build_timeout`", humantime::format_duration(limit));
            Err(Error::new(ErrorKind::DeadlineExceeded, message))
        })
    }

    async fn run_build(&self, actor: &Actor, id: &str, no_cache: bool, progress: Progress<'_>) -> Result<Profile> {
        actor.require_writer()?;
        let profile = self.get(id).await?;
        let request = BuildRequest { no_cache, ..BuildRequest::new(self.dockerfile(&profile.source)?) };
        let runner = self.runner()?;
        let backend = runner.backend();
        let images = images(&*backend)?;
        let name = format!("{}-{id}", self.config.tag_prefix);

        let mut attempt = Attempt::begin(self, actor, profile, &request.dockerfile);
        let report = |line: &str| {
            lock(&attempt.log).push(line);
            progress(line);
        };
        let making = async {
            let image = images.build(&request, &report).await?;
            report("Checking that the image runs as a sandbox");
            verify(runner, &image).await?;
            // A tag of its own keeps the image from being pruned when `latest` moves on.
            images.tag(&image, &format!("{name}:{}", &image.digest()["sha256:".len()..][..12])).await?;
            Ok(image)
        };
        let made = self.in_time(making).await;
        let pinned = attempt.finish(made).await?;
        if let Err(error) = images.tag(built_image(&pinned)?, &format!("{name}:latest")).await {
            progress(&format!("The image is pinned, but `{name}:latest` was not moved to it: {error}"));
        }
        Ok(pinned)
    }
}

fn images(backend: &dyn Swappable) -> Result<&dyn Images> {
    backend.images().ok_or_else(|| {
        let message = format!("the {} backend does not build or fetch images; use the docker backend", backend.name());
        Error::new(ErrorKind::Unsupported, message)
    })
}

/// A sandbox never runs the image's entrypoint or health check, so nothing that the image configures runs here.
async fn verify(runner: &Runner, image: &PinnedImage) -> Result<()> {
    use ErrorKind::{Busy, Forbidden, NoSpace, Unavailable};
    let failed =
        |why: String| Error::new(ErrorKind::BuildFailed, format!("the image does not run as a sandbox: {why}"));
    match runner.run(SandboxSpec::new().image(image.clone()), Command::new(["/bin/sh", "-c", ":"])).await {
        Ok(output) if output.termination == Termination::Exited(0) => Ok(()),
        Ok(output) => Err(failed(format!("its /bin/sh ended with {:?}; check its platform", output.termination))),
        // The sandbox started, and an image needs no shell.
        Err(error) if error.kind() == ErrorKind::ProgramNotFound => Ok(()),
        // These say nothing about the image.
        Err(error) if matches!(error.kind(), Forbidden | Unavailable | Busy | NoSpace) => Err(error),
        Err(error) => Err(failed(format!("{error:#}"))),
    }
}

#[derive(Default)]
struct Log {
    tail: VecDeque<String>,
    size: usize,
    diagnosis: Diagnosis,
}

impl Log {
    fn push(&mut self, line: &str) {
        self.diagnosis.read(line);
        self.size += line.len() + 1;
        self.tail.push_back(format!("{line}\n"));
        while self.size > KEPT_LOG {
            self.size -= self.tail.pop_front().map_or(self.size, |dropped| dropped.len());
        }
    }
}

/// A build in progress. However it ends, it leaves one entry in the history.
struct Attempt<'a> {
    catalog: &'a Catalog,
    actor: &'a Actor,
    profile: Profile,
    dockerfile: &'a Dockerfile,
    started: Instant,
    log: Mutex<Log>,
    /// Whether its entry has been handed to the store.
    ended: bool,
}

impl<'a> Attempt<'a> {
    fn begin(catalog: &'a Catalog, actor: &'a Actor, profile: Profile, dockerfile: &'a Dockerfile) -> Self {
        Self { catalog, actor, profile, dockerfile, started: Instant::now(), log: Mutex::default(), ended: false }
    }

    async fn finish(&mut self, made: Result<PinnedImage>) -> Result<Profile> {
        let id = self.profile.id.clone();
        let (outcome, error) = match made {
            Ok(image) => match self.pin(image).await {
                Ok(Some(pinned)) => return Ok(pinned),
                Err(error) => {
                    // The store failed, so it cannot take a record either.
                    self.ended = true;
                    return Err(error);
                }
                Ok(None) => {
                    let message =
                        format!("the recipe of `{id}` changed during the build, so nothing was pinned; build again");
                    (BuildOutcome::Superseded, Error::new(ErrorKind::Conflict, message))
                }
            },
            Err(error) => {
                let hint = lock(&self.log).diagnosis.hint().filter(|_| error.kind() == ErrorKind::BuildFailed);
                let explained = hint.map(|hint| Error::new(error.kind(), format!("cannot build `{id}`: {hint}")));
                (BuildOutcome::Failed, explained.map_or(error.clone(), |explained| explained.with_source(error)))
            }
        };
        self.ended = true;
        self.catalog.commit(Write::Keep, self.event(outcome, Some(format!("{error:#}")))).await?;
        Err(error)
    }

    /// `None` if the profile no longer has the recipe that was built.
    async fn pin(&mut self, image: PinnedImage) -> Result<Option<Profile>> {
        loop {
            let current = self.catalog.store.get(&self.profile.id).await?;
            let Some(current) = current.filter(|current| current.source == self.profile.source) else {
                return Ok(None);
            };
            let pinned = Profile {
                published: current.published.clone().filter(|_| current.image.as_ref() == Some(&image)),
                image: Some(image.clone()),
                built_from: Some(sha256_hex(self.dockerfile.as_str())),
                ..current
            };
            let event = AuditEvent { image: Some(image.clone()), ..self.event(BuildOutcome::Succeeded, None) };
            self.ended = true;
            if let Some(saved) = self.catalog.put(pinned, event).await? {
                return Ok(Some(saved));
            }
            self.ended = false;
        }
    }

    fn event(&self, outcome: BuildOutcome, error: Option<String>) -> AuditEvent {
        let kind = if outcome == BuildOutcome::Succeeded { AuditKind::Built } else { AuditKind::BuildFailed };
        let record = BuildRecord {
            outcome,
            duration_ms: self.started.elapsed().as_millis().try_into().unwrap_or(u64::MAX),
            dockerfile: self.dockerfile.to_string(),
            error,
            log: lock(&self.log).tail.iter().map(String::as_str).collect(),
        };
        AuditEvent { image: None, build: Some(record), ..AuditEvent::now(kind, self.actor, &self.profile) }
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        let (false, Ok(runtime)) = (self.ended, tokio::runtime::Handle::try_current()) else { return };
        let (catalog, event) = (self.catalog.clone(), self.event(BuildOutcome::Cancelled, None));
        runtime.spawn(async move {
            if let Err(error) = catalog.commit(Write::Keep, event).await {
                tracing::warn!(%error, "a cancelled build was not recorded");
            }
        });
    }
}
