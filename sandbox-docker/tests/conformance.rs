//! The conformance suite on a real daemon. The images are made by `scripts/setup.d/10-images.sh`.

use std::process::ExitCode;

use sandbox_core::testing::{Suite, Target};
use sandbox_core::{Runner, SandboxSpec};
use sandbox_docker::{DockerBackend, DockerConfig, Transport};

fn target(name: &str, transport: Transport, image: &'static str) -> Target {
    let open = move || async move {
        let config = DockerConfig::new().transport(transport);
        let config = std::env::var("SANDBOX_TEST_DOCKER_RUNTIME").into_iter().fold(config, DockerConfig::runtime);
        let runner = Runner::new(DockerBackend::new(config).await?);
        let daemon = bollard::Docker::connect_with_defaults().expect("a Docker daemon");
        let found = daemon.inspect_image(&format!("sandbox-runner-test:{image}")).await.expect("the test image");
        Ok((runner, SandboxSpec::new().image(found.id.unwrap_or_default().parse()?)))
    };
    Target::with_spec(format!("{name}_{image}"), open).ignored(true).toolchains(image == "debian")
}

/// The groups whose outcome can depend on the image's shell and tools. The others run once for each transport.
const BY_IMAGE: [&str; 8] = ["commands", "streams", "stopping", "terminal", "limits", "files", "shell", "toolchains"];

fn main() -> ExitCode {
    let readme = include_str!("../../README.md");
    Suite::new()
        .target(target("guest", Transport::Guest, "debian").in_readme(readme, "Docker"))
        .target(target("guest", Transport::Guest, "busybox").only(BY_IMAGE))
        .target(target("exec", Transport::Exec, "debian").only(BY_IMAGE))
        .target(target("exec", Transport::Exec, "busybox").in_readme(readme, "Docker by exec"))
        .run()
}
