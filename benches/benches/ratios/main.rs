//! This library against the usual ways to run a command, as ratios within one run.
//!
//! `scripts/bench [GROUP…]` makes the image and runs it. The groups are docker, host, agent and proxy.

mod agent;
mod docker;
mod host;
mod proxy;

use benches::{Outcome, baseline};
use sandbox_runner::{Command, Output, Runner, Sandbox, SandboxSpec, docker::DockerBackend};

const TRUE: [&str; 3] = ["sh", "-c", "true"];

#[tokio::main]
async fn main() -> Outcome {
    let groups: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let wanted = |group: &str| groups.is_empty() || groups.iter().any(|it| it == group);
    println!("| Measure | Figure | Aim | From |\n|---|---|---|---|");
    if wanted("docker") {
        docker::run(&OnDocker::open().await?).await?;
    }
    if wanted("host") {
        host::run().await?;
    }
    if wanted("agent") {
        agent::run(&OnDocker::open().await?).await?;
    }
    if wanted("proxy") {
        proxy::run(&OnDocker::open().await?).await?;
    }
    Ok(())
}

struct OnDocker {
    runner: Runner,
    spec: SandboxSpec,
    image: String,
}

impl OnDocker {
    async fn open() -> Outcome<Self> {
        let image = baseline::local("docker image inspect --format {{.Id}} sandbox-runner-test:debian".split(' '))
            .map_err(|error| format!("{error}; `scripts/bench` makes the image"))?;
        let spec = SandboxSpec::new().image(image.parse()?);
        Ok(Self { runner: Runner::new(DockerBackend::connect().await?), spec, image: image.trim().to_owned() })
    }

    async fn sandbox(&self) -> Outcome<Sandbox> {
        Ok(self.runner.create(self.spec.clone()).await?)
    }
}

/// A command that failed would be timed as a quick one.
fn succeeded(output: Output) -> Outcome {
    if output.success() { Ok(()) } else { Err(format!("{output:?}").into()) }
}

async fn exec(sandbox: &Sandbox, argv: &[&str]) -> Outcome {
    succeeded(sandbox.exec(Command::new(argv.iter().copied())).await?)
}
