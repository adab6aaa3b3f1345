//! The guards that the runner and its handles add to any backend.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;

use super::{ScriptedBackend, replay};
use crate::{
    Capabilities, Capability, Command, Error, ErrorKind, Filter, Network, Output, Result, Runner, SandboxId,
    SandboxInfo, SandboxSpec, Signal, Size, Snapshot, Swappable, Termination,
    backend::{Attached, Control, Instance, RawProcess, SpawnRequest},
    testing::fixture::kind,
};

fn answering(termination: Termination) -> ScriptedBackend {
    ScriptedBackend::new().on("", Output::new(termination, "out", "err"))
}

#[tokio::test(start_paused = true)]
async fn every_termination_is_replayed() {
    use Termination::{Exited, OutOfMemory, Signalled, TimedOut};
    for termination in [Exited(137), Signalled(9), TimedOut, OutOfMemory] {
        let output = Runner::new(answering(termination)).run(SandboxSpec::new(), Command::shell("x")).await.unwrap();
        assert_eq!((output.termination, &*output.stdout.text()), (termination, "out"));
    }
}

#[tokio::test]
async fn rules_are_tried_in_order_and_a_miss_is_an_error() {
    let backend = ScriptedBackend::new().fail_on("flaky", Error::new(ErrorKind::Lost, "cut"));
    let sandbox = Runner::new(backend.clone()).create(SandboxSpec::new()).await.unwrap();
    assert!(sandbox.exec(Command::new(["run", "flaky"])).await.unwrap_err().may_have_started());
    assert!(sandbox.exec(Command::shell("other")).await.unwrap_err().to_string().contains("no rule answers `other`"));
    assert_eq!(backend.commands(), ["run flaky", "other"]);
}

#[tokio::test]
async fn files_are_kept_in_memory() {
    let sandbox = Runner::new(ScriptedBackend::new()).create(SandboxSpec::new()).await.unwrap();
    sandbox.write("a/b/file", "text").await.unwrap();
    sandbox.rename("a", "c").await.unwrap();
    sandbox.unpack("d", sandbox.pack("c").await.unwrap()).await.unwrap();
    sandbox.remove("c").await.unwrap();
    assert_eq!(sandbox.read("d/b/file").await.unwrap(), b"text");
    assert_eq!(sandbox.list(".").await.unwrap().len(), 1);
    assert_eq!(kind(sandbox.read("d").await), ErrorKind::WrongFileType);
}

#[tokio::test]
async fn installation_switches_hold_before_the_backend_is_called() {
    let backend = ScriptedBackend::new();
    let runner = Runner::new(backend.clone());
    let made = runner.create(SandboxSpec::new().network(Network::Open)).await.unwrap();
    runner.allow_open_network(false);
    assert_eq!(kind(runner.create(SandboxSpec::new().network(Network::Open)).await), ErrorKind::Forbidden);
    assert_eq!(kind(runner.snapshot("s", SandboxSpec::new(), Command::shell("x")).await), ErrorKind::Forbidden);
    runner.allow_creation(false);
    assert_eq!(kind(runner.create(SandboxSpec::new()).await), ErrorKind::Forbidden);
    assert_eq!(backend.specs().len(), 1);
    runner.destroy(made.id()).await.unwrap();
    assert_eq!(runner.list(&Filter::new()).await.unwrap(), []);
}

#[tokio::test]
async fn malformed_specs_are_refused() {
    let new = SandboxSpec::new;
    for spec in [
        new().env("A=secret", "b"),
        new().cache_env("A", "/cache/../etc"),
        new().cache_env("A", "/cached"),
        new().label("a b", "c"),
        new().key("key"),
        new().project(""),
        new().docker_socket(true),
        new().idle_limit(Duration::ZERO),
        new().workspace(crate::Workspace::Named("../x".into())),
    ] {
        let error = Runner::new(ScriptedBackend::new()).create(spec).await.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && !error.to_string().contains("secret"), "{error}");
    }
}

#[test]
fn debug_shows_no_values_of_variables() {
    let shown = format!("{:?} {:?}", SandboxSpec::new().env("A", "secret"), Command::shell("x").env("B", "secret"));
    assert!(shown.contains("\"A\"") && !shown.contains("secret"), "{shown}");
}

/// A backend that gives less than it offers, and whose commands never answer a stop.
#[derive(Debug)]
struct Faulty(ScriptedBackend);

#[async_trait]
impl Swappable for Faulty {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn location(&self) -> String {
        "elsewhere".into()
    }

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities().with(Capability::Snapshots)
    }

    async fn create(&self, spec: &SandboxSpec) -> Result<Attached> {
        let info = self.0.create(spec).await?.info;
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok(Attached::new(info, Capabilities::of(&[Capability::ClosedNetwork, Capability::Detach]), Silent))
    }

    async fn connect(&self, id: &SandboxId) -> Result<Attached> {
        self.0.connect(id).await
    }

    async fn list(&self, filter: &Filter) -> Result<Vec<SandboxInfo>> {
        self.0.list(filter).await
    }

    async fn destroy(&self, id: &SandboxId) -> Result<()> {
        self.0.destroy(id).await
    }
}

#[derive(Debug)]
struct Silent;

#[async_trait]
impl Instance for Silent {
    async fn spawn(&self, _: SpawnRequest) -> Result<RawProcess> {
        Ok(RawProcess::new(replay(Output::new(Termination::TimedOut, "", "")).events, Arc::new(Self)))
    }
}

#[async_trait]
impl Control for Silent {
    async fn write(&self, _: Bytes) -> Result<()> {
        std::future::pending().await
    }

    async fn close_stdin(&self) -> Result<()> {
        std::future::pending().await
    }

    async fn signal(&self, _: Signal) -> Result<()> {
        std::future::pending().await
    }

    async fn stop(&self, _: Duration) -> Result<bool> {
        std::future::pending().await
    }
}

#[tokio::test(start_paused = true)]
async fn unconfirmed_stop_is_lost_and_not_a_timeout() {
    let runner = Runner::new(Faulty(ScriptedBackend::new()));
    let error = runner.run(SandboxSpec::new(), Command::shell("x").stdin("input")).await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_started()), (ErrorKind::Lost, true));
}

#[tokio::test(start_paused = true)]
async fn sandbox_that_got_less_than_was_asked_is_destroyed() {
    let runner = Runner::new(Faulty(ScriptedBackend::new()));
    assert_eq!(kind(runner.create(SandboxSpec::new().memory(Size::gib(1))).await), ErrorKind::Unsupported);
    assert_eq!(runner.list(&Filter::new()).await.unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn dropped_create_takes_back_even_a_detached_sandbox_whose_id_nobody_has() {
    let runner = Runner::new(Faulty(ScriptedBackend::new()));
    let create = runner.create(SandboxSpec::new().detached(true));
    tokio::time::timeout(Duration::from_millis(10), create).await.unwrap_err();
    assert_eq!(runner.list(&Filter::new()).await.unwrap().len(), 1);
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(runner.list(&Filter::new()).await.unwrap(), []);
}

#[tokio::test(start_paused = true)]
async fn swap_leaves_sandboxes_with_their_backend() {
    let (old, new) = (answering(Termination::Exited(0)), ScriptedBackend::new());
    let runner = Runner::new(old.clone());
    let before = runner.create(SandboxSpec::new().detached(true)).await.unwrap();
    runner.swap(Arc::new(Faulty(new.clone())));
    let _after = runner.create(SandboxSpec::new()).await.unwrap();
    assert_eq!((old.specs().len(), new.specs().len()), (1, 1));

    assert!(runner.connect(before.id()).await.unwrap().exec(Command::shell("x")).await.unwrap().success());
    runner.destroy(before.id()).await.unwrap();
    assert_eq!(kind(runner.connect(before.id()).await), ErrorKind::SandboxGone);
    assert_eq!(kind(runner.connect(&"other:1".parse().unwrap()).await), ErrorKind::Mismatch);
}

#[tokio::test]
async fn snapshot_of_another_place_or_base_is_a_mismatch() {
    let runner = Runner::new(Faulty(ScriptedBackend::new()));
    let image = format!("sha256:{}", "1".repeat(64)).parse().unwrap();
    for spec in [
        SandboxSpec::new().snapshot(Snapshot::new("id", "name", "here")),
        SandboxSpec::new().snapshot(Snapshot::new("id", "name", "elsewhere")).image(image),
    ] {
        assert_eq!(kind(runner.create(spec).await), ErrorKind::Mismatch);
    }
}
