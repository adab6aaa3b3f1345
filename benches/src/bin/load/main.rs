//! Puts the Docker backend under load and through faults, on a daemon of its own. `scripts/load` runs it.

mod daemon;
mod faults;
mod gauges;
mod leftovers;
mod scale;

use std::path::Path;
use std::time::{Duration, Instant};

use sandbox_runner::docker::{DockerBackend, DockerConfig};
use sandbox_runner::{Command, Runner, Sandbox, SandboxSpec};

use self::daemon::Daemon;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Whatever takes this long has hung.
const PATIENCE: Duration = Duration::from_mins(3);

/// How much of everything is done.
#[derive(Clone, Copy, Debug)]
struct Amounts {
    sandboxes: usize,
    concurrent_commands: usize,
    commands: usize,
    dropped_futures: usize,
    killed_owners: usize,
    /// Whether to hold the run to what only a quiet machine can promise.
    quiet_machine: bool,
}

const FULL: Amounts = Amounts {
    sandboxes: 100,
    concurrent_commands: 200,
    commands: 100_000,
    dropped_futures: 1000,
    killed_owners: 100,
    quiet_machine: true,
};
const SHORT: Amounts = Amounts {
    sandboxes: 10,
    concurrent_commands: 200,
    commands: 2000,
    dropped_futures: 40,
    killed_owners: 10,
    quiet_machine: false,
};

/// What every part works with.
#[derive(Clone, Debug)]
struct Bench {
    runner: Runner,
    spec: SandboxSpec,
    amounts: Amounts,
}

#[tokio::main]
async fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["owner", host, image, transport] => leftovers::be_an_owner(host, image, transport).await,
        [form @ ("full" | "short"), seed, folder, root_archive] => {
            let amounts = if form == "full" { FULL } else { SHORT };
            run(amounts, seed.parse()?, folder.as_ref(), root_archive).await
        }
        _ => Err("run this through scripts/load".into()),
    }
}

async fn run(amounts: Amounts, seed: u64, folder: &Path, root_archive: &str) -> Result {
    let mut daemon = Daemon::start(folder).await?;
    let image = daemon.docker(&["import", root_archive]).await?.concat();
    let runner = Runner::new(DockerBackend::new(DockerConfig::new().host(daemon.host())).await?);
    let bench = Bench { runner, spec: SandboxSpec::new().image(image.parse()?), amounts };
    let mut random = fastrand::Rng::with_seed(seed);
    println!("seed {seed}");

    bench.works().await?;
    scale::live_sandboxes(&bench).await?;
    scale::concurrent_commands(&bench).await?;
    scale::many_commands(&bench, &daemon).await?;
    leftovers::dropped_futures(&bench, &daemon, &mut random).await?;
    leftovers::killed_owners(&bench, &daemon, &image, &mut random).await?;
    faults::restarts(&bench, &mut daemon).await?;
    faults::full_disk(&bench, &daemon).await?;
    daemon.stop().await
}

impl Bench {
    async fn create(&self) -> Result<Sandbox> {
        Ok(self.runner.create(self.spec.clone()).await?)
    }

    /// Makes a sandbox, uses it and destroys it, and says how long that took.
    async fn works(&self) -> Result<Duration> {
        let began = Instant::now();
        let sandbox = self.create().await?;
        echo(&sandbox, 0).await?;
        sandbox.destroy().await?;
        Ok(began.elapsed())
    }
}

/// Runs a command whose result could be no other command's.
async fn echo(sandbox: &Sandbox, number: usize) -> Result {
    let output = sandbox.exec(Command::new(["echo", &number.to_string()])).await?;
    ensure(output.success() && output.stdout.text() == format!("{number}\n"), || format!("{number} gave {output:?}"))
}

fn ensure(condition: bool, problem: impl FnOnce() -> String) -> Result {
    if condition { Ok(()) } else { Err(problem().into()) }
}

/// Repeats `check` until it passes, and gives its last failure if it never does.
async fn eventually<T>(mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match check().await {
            Err(_) if began.elapsed() < PATIENCE => tokio::time::sleep(Duration::from_millis(100)).await,
            outcome => return outcome,
        }
    }
}

async fn without_hanging<T>(what: &str, work: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(PATIENCE, work).await.map_err(|_| format!("{what} hung").into())
}
