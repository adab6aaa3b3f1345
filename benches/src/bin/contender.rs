//! This library's side of `scripts/compare`: `contender docker IMAGE` or `contender host`.
//!
//! It reads a step and a count from each line of stdin, and answers with the seconds that each run took.

use benches::{Outcome, measure::time};
use sandbox_runner::{
    Command, Output, Runner, Sandbox, SandboxSpec, Size,
    agent::Shell,
    docker::DockerBackend,
    host::{HostBackend, HostConfig, Mechanism},
};

const BULK: usize = 50_000_000;

struct Contender {
    runner: Runner,
    spec: SandboxSpec,
    live: Option<(Sandbox, Shell)>,
}

fn expect(output: &Output, length: usize) -> Outcome {
    if output.success() && output.stdout.bytes().len() == length { Ok(()) } else { Err(format!("{output:?}").into()) }
}

impl Contender {
    async fn step(&mut self, step: &str) -> Outcome {
        if step == "create" {
            let sandbox = self.runner.create(self.spec.clone()).await?;
            self.live = Some((sandbox.clone(), Shell::new(&sandbox)));
        }
        let (sandbox, shell) = self.live.as_mut().ok_or("no sandbox")?;
        match step {
            "create" | "warm" => expect(&sandbox.exec(Command::new(["sh", "-c", "true"])).await?, 0),
            "shell" => expect(&shell.run("echo hello").await?.output, 6),
            "file" => {
                sandbox.write("file", [b'x'; 1024]).await?;
                Ok(sandbox.read("file").await.map(|read| assert_eq!(read, [b'x'; 1024]))?)
            }
            "bulk" => {
                // All of it is kept, as the others keep it.
                let script = format!("yes {} | head -c {BULK}", "x".repeat(99));
                let command = Command::new(["sh", "-c", &script]).output_limit(Size::mib(100));
                expect(&sandbox.exec(command).await?, BULK)
            }
            "teardown" => Ok(self.live.take().ok_or("no sandbox")?.0.destroy().await?),
            _ => Err(format!("no step is called {step}").into()),
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let (runner, spec) = match std::env::args().nth(2) {
        Some(image) => (Runner::new(DockerBackend::connect().await?), SandboxSpec::new().image(image.parse()?)),
        None => {
            let backend = HostBackend::new(HostConfig::new().mechanism(Mechanism::Bubblewrap)).await?;
            (Runner::new(backend), SandboxSpec::new())
        }
    };
    let mut contender = Contender { runner, spec, live: None };
    let mut lines = tokio::io::AsyncBufReadExt::lines(tokio::io::BufReader::new(tokio::io::stdin()));
    while let Some(line) = lines.next_line().await? {
        let (step, count) = line.split_once(' ').ok_or("a line is a step and a count")?;
        let mut seconds = Vec::new();
        for _ in 0..count.parse::<usize>()? {
            seconds.push(time(contender.step(step)).await?.as_secs_f64());
        }
        println!("{seconds:?}");
    }
    Ok(())
}
