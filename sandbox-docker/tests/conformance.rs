//! The conformance suite on a real daemon. The images are made by `scripts/setup.d/10-images.sh`.

use std::process::ExitCode;

use sandbox_core::testing::{Suite, Target};
use sandbox_core::{Runner, SandboxSpec};
use sandbox_docker::{DockerBackend, DockerConfig, Transport};

fn target(name: &str, transport: Transport, image: &'static str) -> Target {
    let open = move || async move {
        let runner = Runner::new(DockerBackend::new(DockerConfig::new().transport(transport)).await?);
        let daemon = bollard::Docker::connect_with_defaults().expect("a Docker daemon");
        let found = daemon.inspect_image(&format!("sandbox-runner-test:{image}")).await.expect("the test image");
        Ok((runner, SandboxSpec::new().image(found.id.unwrap_or_default().parse()?)))
    };
    Target::with_spec(format!("{name}_{image}"), open).ignored(true).toolchains(image == "debian")
}

fn main() -> ExitCode {
    Suite::new()
        .target(target("exec", Transport::Exec, "debian"))
        .target(target("exec", Transport::Exec, "busybox"))
        .run()
}
