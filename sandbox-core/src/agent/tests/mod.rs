//! Sessions, the pool and the store under faults that a real backend cannot be made to show on cue.
//!
//! The clock is paused, so a sleep lets every other task run until it waits, and takes no time.

mod pool;
mod sessions;
mod store;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::sleep;

use super::{MemorySessionStore, SessionStore};
use crate::backend::Attached;
use crate::testing::ScriptedBackend;
use crate::util::lock;
use crate::{
    Capabilities, Capability, Error, ErrorKind, Filter, Output, Result, Runner, SandboxId, SandboxInfo, SandboxSpec,
    Swappable, Termination,
};

/// A service calls all of this from spawned tasks, which a closure in the wrong place would silently rule out.
#[expect(dead_code, reason = "it only has to compile")]
fn futures_can_be_spawned(runner: Runner, sandbox: crate::Sandbox, sessions: super::Sessions, pool: super::Pool) {
    use super::{Artefacts, Attachments, Background, Checkpoint, Shell, Tools};
    tokio::spawn(async move {
        let (spec, limit) = (SandboxSpec::new, crate::Size::mib(1));
        let _ = tokio::join!(sessions.open("", spec()), sessions.find(""), sessions.end(""), sessions.forget(""));
        let _ = tokio::join!(pool.warm(spec()), pool.take(spec()), pool.close());
        let checkpoint = Checkpoint::save(&sandbox, "", limit).await?;
        let _ =
            tokio::join!(checkpoint.restore(&sandbox), checkpoint.changes(&sandbox), checkpoint.fork(&runner, spec()));
        let background = Background::new(&sandbox);
        let _ = tokio::join!(background.read(1, 0, limit, SECOND), background.write(1, ""), background.stop(1));
        Artefacts::matching([""])?.collect(&sandbox).await?;
        Attachments::new().add(&sandbox, "", &b""[..]).await?;
        Tools::new(&sandbox).call("", serde_json::Value::Null).await?;
        Shell::new(&sandbox).run("").await
    });
}

const SECOND: Duration = Duration::from_secs(1);

/// A backend that takes a second to make or remove a sandbox.
#[derive(Debug)]
struct Slow {
    inner: ScriptedBackend,
    location: &'static str,
    lacks: Vec<Capability>,
    failing: AtomicBool,
    attempts: AtomicUsize,
    most_live: AtomicUsize,
}

impl Slow {
    fn at(location: &'static str, lacks: &[Capability]) -> (Arc<Self>, Runner) {
        let inner = ScriptedBackend::new().on("true", Output::new(Termination::Exited(0), "", ""));
        let (failing, attempts, most_live) = Default::default();
        let backend = Arc::new(Self { inner, location, lacks: lacks.into(), failing, attempts, most_live });
        (backend.clone(), Runner::from_shared(backend))
    }

    fn start() -> (Arc<Self>, Runner) {
        Self::at("here", &[])
    }

    async fn live(&self) -> Vec<SandboxId> {
        self.inner.list(&Filter::new()).await.unwrap().into_iter().map(|info| info.id).collect()
    }

    fn made(&self) -> usize {
        self.inner.specs().len()
    }

    fn check(&self) -> Result<()> {
        if self.failing.load(SeqCst) { Err(Error::new(ErrorKind::Unavailable, "the backend is down")) } else { Ok(()) }
    }
}

#[async_trait]
impl Swappable for Slow {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn location(&self) -> String {
        self.location.into()
    }

    fn capabilities(&self) -> Capabilities {
        self.lacks.iter().copied().fold(self.inner.capabilities(), Capabilities::without)
    }

    async fn create(&self, spec: &SandboxSpec) -> Result<Attached> {
        self.attempts.fetch_add(1, SeqCst);
        sleep(SECOND).await;
        self.check()?;
        let attached = self.inner.create(spec).await;
        self.most_live.fetch_max(self.live().await.len(), SeqCst);
        attached
    }

    async fn connect(&self, id: &SandboxId) -> Result<Attached> {
        self.check()?;
        self.inner.connect(id).await
    }

    async fn list(&self, filter: &Filter) -> Result<Vec<SandboxInfo>> {
        self.inner.list(filter).await
    }

    async fn destroy(&self, id: &SandboxId) -> Result<()> {
        sleep(SECOND).await;
        self.inner.destroy(id).await
    }

    async fn remove_workspace(&self, name: &str) -> Result<()> {
        self.inner.remove_workspace(name).await
    }
}

/// A store that can go down, and lose its data.
#[derive(Debug, Default)]
struct Frail {
    data: Mutex<Arc<MemorySessionStore>>,
    down: AtomicBool,
    /// Makes the next change of a binding answer no, as one does that is sent again after its answer was lost.
    repeats: AtomicBool,
}

impl Frail {
    fn wipe(&self) {
        *lock(&self.data) = Arc::default();
    }

    fn data(&self) -> Result<Arc<MemorySessionStore>> {
        let up = !self.down.load(SeqCst);
        up.then(|| lock(&self.data).clone()).ok_or_else(|| Error::new(ErrorKind::Unavailable, "the store is down"))
    }
}

#[async_trait]
impl SessionStore for Frail {
    async fn get(&self, key: &str) -> Result<Option<String>> {
        self.data()?.get(key).await
    }

    async fn put_if(&self, key: &str, expected: Option<&str>, value: &str, lifetime: Duration) -> Result<bool> {
        let stored = self.data()?.put_if(key, expected, value, lifetime).await?;
        Ok(stored && !(key.starts_with("session-") && expected != Some(value) && self.repeats.swap(false, SeqCst)))
    }

    async fn remove_if(&self, key: &str, expected: &str) -> Result<bool> {
        self.data()?.remove_if(key, expected).await
    }
}
