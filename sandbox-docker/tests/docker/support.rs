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

/// Runs the Docker CLI, which must succeed, and returns what it printed.
pub(crate) async fn docker(arguments: &[&str]) -> String {
    let output = tokio::process::Command::new("docker").args(arguments).output().await.expect("the Docker CLI");
    assert!(output.status.success(), "docker {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// The ids of the containers whose spec had the label `test` with this value.
pub(crate) async fn containers_of(test: &str) -> Vec<String> {
    let filter = format!("label=sandbox-runner.label.test={test}");
    docker(&["ps", "--all", "--quiet", "--filter", &filter]).await.lines().map(str::to_owned).collect()
}

/// The names of the volumes that a container has at `/workspace` and `/cache`.
pub(crate) async fn own_volumes(container: &str) -> Vec<String> {
    let mounts = api().inspect_container(container, None).await.unwrap().mounts.unwrap();
    let own = mounts.into_iter().filter(|mount| matches!(mount.destination.as_deref(), Some("/workspace" | "/cache")));
    own.filter_map(|mount| mount.name).collect()
}

pub(crate) async fn any_exists(volumes: &[String]) -> bool {
    docker(&["volume", "ls", "--quiet"]).await.lines().any(|name| volumes.iter().any(|volume| volume == name))
}

/// Runs the current test again in a process of its own, where [`child_argument`] is `argument`.
pub(crate) fn rerun_as_child(argument: &str) -> tokio::process::Command {
    let test = std::thread::current().name().expect("a test's thread has its name").to_owned();
    let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
    command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env("SANDBOX_TEST_CHILD", argument);
    command.stdout(std::process::Stdio::null()).kill_on_drop(true);
    command
}

pub(crate) fn child_argument() -> Option<String> {
    std::env::var("SANDBOX_TEST_CHILD").ok()
}
