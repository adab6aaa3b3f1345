//! Runs a few commands in a sandbox on this machine. It needs no daemon: `cargo run --example quickstart`.
//!
//! The same program runs on Docker when it is built with `--features docker` and started with
//! `SANDBOX_BACKEND=docker` and a `SANDBOX_IMAGE`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use sandbox_runner::{Command, Result, Settings};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match tour().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn tour() -> Result<()> {
    let settings = Settings::load()?;
    let runner = settings.runner().await?;
    let sandbox = runner.create(settings.spec(&runner).await?).await?;
    println!("made {}", sandbox.id());

    // Files and commands share the workspace.
    sandbox.write("answer.sh", "echo $((6 * 7))").await?;
    let output = sandbox.exec(Command::new(["sh", "answer.sh"])).await?;
    println!("answer.sh printed {} and {}", output.stdout.text().trim(), output.termination);

    // A command that fails is a result, not an error. This one fails because the system is read-only.
    let output = sandbox.exec(Command::new(["touch", "/usr/quickstart"])).await?;
    println!("writing outside the workspace {}: {}", output.termination, output.stderr.text().trim());

    // A deadline ends the command's whole tree and keeps what it had written.
    let output = sandbox.exec(Command::shell("echo started; sleep 300").timeout(Duration::from_secs(1))).await?;
    println!("a slow command {} after printing {:?}", output.termination, output.stdout.text());

    let started = Instant::now();
    for _ in 0..100 {
        sandbox.exec(Command::new(["true"])).await?;
    }
    println!("100 more commands took {:.1?} each", started.elapsed() / 100);

    sandbox.destroy().await
}
