//! The catalogue's rules, on the in-memory store and a backend that only pretends to build.

mod building;
mod editing;
mod files;
mod wizard;

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use tokio::sync::Notify;

use super::*;
use crate::{
    Capabilities, Capability, Filter, PinnedImage, SandboxId, SandboxInfo, SandboxSpec,
    backend::{Attached, BuildRequest, Images, Instance, Progress, RawProcess, SpawnRequest, Swappable},
    util::{lock, sha256_hex},
};

fn admin() -> Actor {
    Actor::writer("admin")
}

fn image_of(text: &str) -> PinnedImage {
    format!("sha256:{}", sha256_hex(text)).parse().unwrap()
}

fn in_registry(text: &str) -> PinnedImage {
    format!("registry.example/team/a@{}", image_of(text)).parse().unwrap()
}

fn form(json: serde_json::Value) -> ProfileForm {
    serde_json::from_value(json).unwrap()
}

fn faulty_fields<T: std::fmt::Debug>(result: Result<T>) -> Vec<String> {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    error.problems().iter().map(|problem| problem.field.clone().unwrap()).collect()
}

async fn catalog_with(config: CatalogConfig) -> (Catalog, Arc<Builder>) {
    let builder = Arc::new(Builder::default());
    let catalog = Catalog::open(MemoryCatalogStore::new(), config).await.unwrap();
    (catalog.with_runner(Runner::from_shared(builder.clone())), builder)
}

async fn catalog() -> (Catalog, Arc<Builder>) {
    catalog_with(CatalogConfig::new()).await
}

/// An image's id is the hash of its Dockerfile. A Dockerfile with the word `slow` waits for `proceed`.
#[derive(Debug, Default)]
struct Builder {
    /// Like a cluster, which runs images and cannot say which it has.
    without_images: bool,
    present: Mutex<HashSet<PinnedImage>>,
    tags: Mutex<BTreeMap<String, PinnedImage>>,
    /// The log line with which builds fail.
    failure: Mutex<Option<&'static str>>,
    /// The error with which commands fail to start, if not for want of a shell.
    spawn_failure: Mutex<Option<ErrorKind>>,
    waiting: Notify,
    proceed: Notify,
}

#[async_trait]
impl Swappable for Builder {
    fn name(&self) -> &str {
        "builder"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::of(Capability::ALL)
    }

    async fn create(&self, _: &SandboxSpec) -> Result<Attached> {
        let instance = Refusing(lock(&self.spawn_failure).unwrap_or(ErrorKind::ProgramNotFound));
        Ok(Attached::new(SandboxInfo::new(SandboxId::new("builder", "one")?), self.capabilities(), instance))
    }

    async fn connect(&self, _: &SandboxId) -> Result<Attached> {
        Err(Error::new(ErrorKind::SandboxGone, "gone"))
    }

    async fn list(&self, _: &Filter) -> Result<Vec<SandboxInfo>> {
        Ok(Vec::new())
    }

    async fn destroy(&self, _: &SandboxId) -> Result<()> {
        Ok(())
    }

    fn images(&self) -> Option<&dyn Images> {
        (!self.without_images).then_some(self)
    }
}

#[async_trait]
impl Images for Builder {
    async fn has(&self, image: &PinnedImage) -> Result<bool> {
        Ok(lock(&self.present).contains(image))
    }

    async fn pull(&self, reference: &str, _: Progress<'_>) -> Result<PinnedImage> {
        lock(&self.present).insert(reference.parse()?);
        reference.parse()
    }

    async fn build(&self, request: &BuildRequest, progress: Progress<'_>) -> Result<PinnedImage> {
        progress("Step 1");
        if request.dockerfile.as_str().contains("slow") {
            self.waiting.notify_one();
            self.proceed.notified().await;
        }
        if let Some(line) = *lock(&self.failure) {
            (0..2000).for_each(|_| progress("a line of a long log"));
            progress(line);
            return Err(Error::new(ErrorKind::BuildFailed, "a step failed"));
        }
        let image = image_of(request.dockerfile.as_str());
        lock(&self.present).insert(image.clone());
        Ok(image)
    }

    async fn tag(&self, image: &PinnedImage, tag: &str) -> Result<()> {
        lock(&self.tags).insert(tag.to_owned(), image.clone());
        Ok(())
    }

    async fn push(&self, image: &PinnedImage, _: &str, _: Progress<'_>) -> Result<PinnedImage> {
        Ok(in_registry(image.as_str()))
    }
}

#[derive(Debug)]
struct Refusing(ErrorKind);

#[async_trait]
impl Instance for Refusing {
    async fn spawn(&self, _: SpawnRequest) -> Result<RawProcess> {
        Err(Error::new(self.0, "cannot start"))
    }
}
