//! A backend whose builds end when the test says so, and whose terminals and desktops echo.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream;
use sandbox_core::backend::{
    Attached, BuildRequest, Control, Exit, ExitStatus, Images, Instance, Ports, Progress, RawEvent, RawProcess,
    SpawnRequest,
};
use sandbox_core::catalog::{Catalog, CatalogConfig, MemoryCatalogStore};
use sandbox_core::testing::ScriptedBackend;
use sandbox_core::util::sha256_hex;
use sandbox_core::{
    Capabilities, Capability, Error, ErrorKind, Filter, PinnedImage, PortStream, Result, Runner, SandboxId,
    SandboxInfo, SandboxSpec, Signal, Swappable, TerminalSize,
};
use tokio::sync::{Barrier, Semaphore, mpsc};

#[derive(Clone, Debug)]
pub(crate) struct Fake {
    /// Keeps the list of sandboxes.
    registry: ScriptedBackend,
    /// Each permit lets one build end.
    pub(crate) builds: Arc<Semaphore>,
    pub(crate) signals: Arc<Mutex<Vec<Signal>>>,
    /// The next check for an image meets the test here twice: as it begins, and before it ends.
    pub(crate) slow_check: Arc<Mutex<Option<Arc<Barrier>>>>,
}

impl Fake {
    pub(crate) fn new() -> Self {
        let (registry, builds) = (ScriptedBackend::new(), Arc::new(Semaphore::new(0)));
        Self { registry, builds, signals: Arc::default(), slow_check: Arc::default() }
    }

    pub(crate) async fn catalog(&self) -> Catalog {
        let catalog = Catalog::open(MemoryCatalogStore::new(), CatalogConfig::new()).await.unwrap();
        catalog.with_runner(Runner::new(self.clone()))
    }

    fn attach(&self, attached: Attached) -> Attached {
        Attached::new(attached.info, self.capabilities(), Echo { fake: self.clone(), inner: attached.instance })
    }
}

#[async_trait]
impl Swappable for Fake {
    fn name(&self) -> &str {
        self.registry.name()
    }

    fn capabilities(&self) -> Capabilities {
        self.registry.capabilities().with(Capability::Desktop)
    }

    async fn create(&self, spec: &SandboxSpec) -> Result<Attached> {
        Ok(self.attach(self.registry.create(spec).await?))
    }

    async fn connect(&self, id: &SandboxId) -> Result<Attached> {
        Ok(self.attach(self.registry.connect(id).await?))
    }

    async fn list(&self, filter: &Filter) -> Result<Vec<SandboxInfo>> {
        self.registry.list(filter).await
    }

    async fn destroy(&self, id: &SandboxId) -> Result<()> {
        self.registry.destroy(id).await
    }

    async fn remove_workspace(&self, _: &str) -> Result<()> {
        Ok(())
    }

    fn images(&self) -> Option<&dyn Images> {
        Some(self)
    }
}

#[async_trait]
impl Images for Fake {
    async fn has(&self, _: &PinnedImage) -> Result<bool> {
        let barrier = self.slow_check.lock().unwrap().take();
        if let Some(barrier) = barrier {
            barrier.wait().await;
            barrier.wait().await;
        }
        Ok(true)
    }

    async fn pin(&self, tag: &str) -> Result<PinnedImage> {
        tag.parse()
    }

    async fn tag(&self, _: &PinnedImage, _: &str) -> Result<()> {
        Ok(())
    }

    async fn pull(&self, reference: &str, progress: Progress<'_>) -> Result<PinnedImage> {
        progress("pulling");
        reference.parse()
    }

    async fn build(&self, request: &BuildRequest, progress: Progress<'_>) -> Result<PinnedImage> {
        let text = request.dockerfile.as_str();
        progress("begun");
        self.builds.acquire().await.unwrap().forget();
        if text.contains("flood") {
            (0..400).for_each(|_| progress(&"x".repeat(20_000)));
        }
        if text.contains("false") {
            return Err(Error::new(ErrorKind::BuildFailed, "a step failed"));
        }
        format!("sha256:{}", sha256_hex(text)).parse()
    }

    async fn push(&self, image: &PinnedImage, _: &str, _: Progress<'_>) -> Result<PinnedImage> {
        Ok(image.clone())
    }
}

#[derive(Debug)]
struct Echo {
    fake: Fake,
    inner: Box<dyn Instance>,
}

#[async_trait]
impl Instance for Echo {
    async fn spawn(&self, request: SpawnRequest) -> Result<RawProcess> {
        let (events, mut receiver) = mpsc::unbounded_channel();
        let terminal = EchoTerminal { events, signals: self.fake.signals.clone() };
        if request.terminal.is_none() {
            terminal.end(ExitStatus::Code(0));
        }
        let events = stream::poll_fn(move |context| receiver.poll_recv(context).map(|event| event.map(Ok)));
        Ok(RawProcess::new(events, Arc::new(terminal)))
    }

    async fn keep_alive(&self) -> Result<()> {
        self.inner.keep_alive().await
    }

    fn ports(&self) -> Option<&dyn Ports> {
        Some(self)
    }
}

#[async_trait]
impl Ports for Echo {
    async fn open(&self, _: u16) -> Result<PortStream> {
        Ok(PortStream::new(tokio::io::SimplexStream::new_unsplit(1 << 20)))
    }

    async fn desktop(&self) -> Result<PortStream> {
        self.open(5900).await
    }
}

struct EchoTerminal {
    events: mpsc::UnboundedSender<RawEvent>,
    signals: Arc<Mutex<Vec<Signal>>>,
}

impl EchoTerminal {
    fn end(&self, status: ExitStatus) {
        self.events.send(RawEvent::Exit(Exit::new(status))).ok();
    }
}

#[async_trait]
impl Control for EchoTerminal {
    async fn write(&self, data: Bytes) -> Result<()> {
        self.events.send(RawEvent::Stdout(data)).ok();
        Ok(())
    }

    async fn close_stdin(&self) -> Result<()> {
        Ok(())
    }

    async fn signal(&self, signal: Signal) -> Result<()> {
        self.signals.lock().unwrap().push(signal);
        self.end(ExitStatus::Signal(signal.linux_number()));
        Ok(())
    }

    async fn stop(&self, _: Duration) -> Result<bool> {
        self.signal(Signal::Terminate).await.map(|()| true)
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.write(format!("{}x{}", size.columns, size.rows).into()).await
    }
}
