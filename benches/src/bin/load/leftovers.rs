//! Work that is abandoned at any point leaves nothing that one sweep does not remove.

use std::time::{Duration, Instant};

use fastrand::Rng;
use futures::{TryStreamExt, stream};
use sandbox_runner::docker::{DockerBackend, DockerConfig, Transport};
use sandbox_runner::{Command, Runner, Sandbox, SandboxSpec};
use tokio::time::timeout;

use crate::daemon::Daemon;
use crate::gauges::Gauges;
use crate::scale::AT_ONCE;
use crate::{Bench, Result, echo, ensure, eventually};

const FILE_SIZE: usize = 4 << 20;

#[derive(Clone, Copy, Debug)]
enum Call {
    Create,
    Exec,
    Write,
    Destroy,
}

pub(crate) async fn dropped_futures(bench: &Bench, daemon: &Daemon, random: &mut Rng) -> Result {
    let before = Gauges::own()?;
    let shared = bench.create().await?;
    let began = Instant::now();
    shared.write("file", vec![0; FILE_SIZE]).await?;
    let (write_time, cycle_time) = (began.elapsed(), bench.works().await?);

    let count = bench.amounts.dropped_futures;
    let calls = [Call::Create, Call::Exec, Call::Write, Call::Destroy].into_iter().cycle().take(count);
    // A call takes longer among others than it did alone. Squaring favours the early points, where steps are short.
    let plan: Vec<_> =
        calls.map(|call| Ok((call, random.f64().powi(2) * 2.0 * AT_ONCE as f64, random.u8(..)))).collect();
    let dropped = std::sync::atomic::AtomicUsize::new(0);
    let attempt = async |(call, point, byte): (Call, f64, u8)| -> Result {
        let outcome = match call {
            Call::Create => timeout(cycle_time.mul_f64(point), async { bench.create().await.map(drop) }).await,
            Call::Exec => {
                let exec = shared.exec(Command::shell("setsid sleep 600 & sleep 600"));
                timeout(Duration::from_millis(5).mul_f64(point), async { Ok(exec.await.map(drop)?) }).await
            }
            Call::Write => {
                let write = shared.write("file", vec![byte; FILE_SIZE]);
                timeout(write_time.mul_f64(point), async { Ok(write.await?) }).await
            }
            Call::Destroy => {
                let destroy = bench.create().await?.destroy();
                timeout(cycle_time.mul_f64(point / 3.0), async { Ok(destroy.await?) }).await
            }
        };
        dropped.fetch_add(outcome.is_err().into(), std::sync::atomic::Ordering::Relaxed);
        outcome.unwrap_or(Ok(()))
    };
    stream::iter(plan).try_for_each_concurrent(AT_ONCE, attempt).await?;
    eventually(async || is_untouched(&shared).await).await?;
    shared.destroy().await?;

    // What a dropped future leaves to the background has ended when the tasks have.
    let after = before.regained(Gauges::own).await?;
    println!("{count} futures with a random deadline, {} dropped unfinished", dropped.into_inner());
    println!("  caller: {before}; afterwards {after}");
    sweep_clean(bench, daemon).await
}

/// No command runs on, no temporary file lies about, and the file is all of one write.
async fn is_untouched(sandbox: &Sandbox) -> Result {
    let running = sandbox.exec(Command::new(["ps"])).await?.stdout.text().into_owned();
    ensure(!running.contains("sleep"), || format!("dropped commands run on:\n{running}"))?;
    let entries = sandbox.list(".").await?;
    ensure(entries.len() == 1, || format!("dropped writes left {entries:?}"))?;
    let file = sandbox.read("file").await?;
    ensure(file.len() == FILE_SIZE && file.iter().all(|byte| *byte == file[0]), || "a write was torn".into())
}

pub(crate) async fn killed_owners(bench: &Bench, daemon: &Daemon, image: &str, random: &mut Rng) -> Result {
    let (count, span) = (bench.amounts.killed_owners, bench.works().await? * AT_ONCE as u32);
    let transports = ["guest", "exec"].into_iter().cycle().take(count);
    let plan: Vec<_> = transports.map(|transport| Ok((transport, span.mul_f64(random.f64())))).collect();
    let kill_one = async |(transport, after): (&str, Duration)| -> Result {
        let mut owner = tokio::process::Command::new(std::env::current_exe()?);
        let mut owner = owner.args(["owner", &daemon.host(), image, transport]).kill_on_drop(true).spawn()?;
        match timeout(after, owner.wait()).await {
            Ok(status) => Err(format!("an owner ended by itself: {status:?}").into()),
            Err(_) => Ok(owner.kill().await?),
        }
    };
    stream::iter(plan).try_for_each_concurrent(AT_ONCE, kill_one).await?;
    println!("{count} owners killed at random points");
    sweep_clean(bench, daemon).await
}

/// Uses one sandbox after another until it is killed.
pub(crate) async fn be_an_owner(host: &str, image: &str, transport: &str) -> Result {
    let transport = if transport == "exec" { Transport::Exec } else { Transport::Guest };
    let runner = Runner::new(DockerBackend::new(DockerConfig::new().host(host).transport(transport)).await?);
    loop {
        let sandbox = runner.create(SandboxSpec::new().image(image.parse()?)).await?;
        sandbox.exec(Command::shell("setsid sleep 600 &")).await?;
        sandbox.write("file", vec![1; FILE_SIZE]).await?;
        echo(&sandbox, 1).await?;
        sandbox.destroy().await?;
    }
}

/// Sweeps once the daemon has finished what it was asked, and fails if anything stays.
pub(crate) async fn sweep_clean(bench: &Bench, daemon: &Daemon) -> Result {
    let mut found = daemon.leftovers().await?;
    eventually(async || {
        tokio::time::sleep(Duration::from_millis(if bench.amounts.quiet_machine { 2000 } else { 0 })).await;
        let earlier = std::mem::replace(&mut found, daemon.leftovers().await?);
        ensure(earlier == found, || "the daemon does not come to rest".into())
    })
    .await?;
    let mut sweeps = 0;
    let mut sweep = async || {
        sweeps += 1;
        bench.runner.sweep().await?;
        let left = daemon.leftovers().await?;
        ensure(left.is_empty(), || format!("left after a sweep: {left:#?}"))
    };
    // A busy daemon can look at rest and still carry out a dead owner's request after the sweep.
    if bench.amounts.quiet_machine {
        sweep().await?
    } else {
        eventually(sweep).await?
    }
    println!("  {} containers, volumes, processes and files before the sweep; none after {sweeps}", found.len());
    Ok(())
}
