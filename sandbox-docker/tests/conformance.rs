//! The conformance suite on a real daemon. The images are made by `scripts/setup.d/10-images.sh`.

use std::process::ExitCode;

use sandbox_core::testing::{Suite, Target};
use sandbox_core::{Runner, SandboxSpec};
use sandbox_docker::{DockerBackend, DockerConfig, Transport};

fn target(name: &str, transport: Option<Transport>, image: &'static str) -> Target {
    let open = move || async move {
        let config = transport.into_iter().fold(DockerConfig::new(), DockerConfig::transport);
        let config = std::env::var("SANDBOX_TEST_DOCKER_RUNTIME").into_iter().fold(config, DockerConfig::runtime);
        let runner = Runner::new(DockerBackend::new(config).await?);
        let daemon = bollard::Docker::connect_with_defaults().expect("a Docker daemon");
        let found = daemon.inspect_image(&format!("sandbox-runner-test:{image}")).await.expect("the test image");
        Ok((runner, SandboxSpec::new().image(found.id.unwrap_or_default().parse()?)))
    };
    Target::with_spec(format!("{name}_{image}"), open).ignored(true).toolchains(image == "debian")
}

fn main() -> ExitCode {
    let readme = include_str!("../../README.md");
    Suite::new()
        .target(target("guest", Some(Transport::Guest), "debian").in_readme(readme, "Docker"))
        .target(target("guest", Some(Transport::Guest), "busybox"))
        .target(target("exec", Some(Transport::Exec), "debian").in_readme(readme, "Docker by exec"))
        .target(target("exec", Some(Transport::Exec), "busybox"))
        .run()
}
