//! What the tests share. The images are made by `scripts/setup.d/10-images.sh`.

use std::time::{Duration, Instant};

use sandbox_core::util::random_hex;
use sandbox_core::{Command, PinnedImage, Runner, Sandbox, SandboxSpec};
use sandbox_docker::{DockerBackend, DockerConfig};

pub(crate) async fn backend() -> DockerBackend {
    DockerBackend::connect().await.expect("a Docker daemon")
}

pub(crate) async fn runner(config: DockerConfig) -> Runner {
    Runner::new(DockerBackend::new(config).await.expect("a Docker daemon"))
}

/// A client of the same daemon, to look behind the backend's back.
pub(crate) fn api() -> bollard::Docker {
    bollard::Docker::connect_with_defaults().expect("a Docker daemon")
}

pub(crate) async fn pinned(tag: &str) -> PinnedImage {
    let image = api().inspect_image(tag).await.unwrap_or_else(|error| panic!("{tag}: {error}; run scripts/test"));
    image.id.unwrap().parse().unwrap()
}

pub(crate) async fn debian() -> PinnedImage {
    pinned("sandbox-runner-test:debian").await
}

pub(crate) async fn busybox() -> PinnedImage {
    pinned("sandbox-runner-test:busybox").await
}

/// A name that no other test, and no other run, uses.
pub(crate) fn unique() -> String {
    format!("test-{}", random_hex(8))
}

pub(crate) async fn small_spec() -> SandboxSpec {
    SandboxSpec::new().image(busybox().await)
}

/// The stdout of a script that must succeed.
pub(crate) async fn stdout(sandbox: &Sandbox, script: &str) -> String {
    let output = sandbox.exec(Command::shell(script)).await.unwrap();
    assert!(output.success(), "`{script}` {}: {}{}", output.termination, output.stdout, output.stderr);
    output.stdout.text().trim_end().to_owned()
}

pub(crate) async fn succeeds(sandbox: &Sandbox, script: &str) -> bool {
    sandbox.exec(Command::shell(script)).await.unwrap().success()
}

/// Waits until `condition` holds, for long enough on a very busy machine.
pub(crate) async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !condition().await {
        assert!(began.elapsed() < Duration::from_mins(3), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
