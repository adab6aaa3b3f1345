//! Many sandboxes and many commands cost in proportion, and leave the caller and the guest as they were.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use sandbox_runner::{Command, Sandbox};

use crate::daemon::Daemon;
use crate::gauges::Gauges;
use crate::{Bench, Result, echo, ensure, eventually};

pub(crate) const AT_ONCE: usize = 4;

/// What "ten times the work in about ten times the time" allows.
const WORST_RATIO: f64 = 15.0;

fn in_proportion(bench: &Bench, tenth: Duration, whole: Duration) -> Result {
    let ratio = whole.as_secs_f64() / tenth.as_secs_f64();
    println!("  a tenth took {tenth:.2?} and the whole {whole:.2?}: {ratio:.1} times as long");
    ensure(!bench.amounts.quiet_machine || ratio <= WORST_RATIO, || "the time grew faster than the work".into())
}

pub(crate) async fn live_sandboxes(bench: &Bench) -> Result {
    let count = bench.amounts.sandboxes;
    println!("{count} live sandboxes");
    let before = Gauges::own()?;
    let round = async |count: usize| -> Result<(Duration, Gauges)> {
        let began = Instant::now();
        let sandboxes: Vec<_> = stream::iter(0..count).map(|_| bench.create()).buffered(AT_ONCE).try_collect().await?;
        try_join_all(sandboxes.iter().enumerate().map(|(number, sandbox)| echo(sandbox, number))).await?;
        let peak = Gauges::own()?;
        stream::iter(sandboxes).map(Ok).try_for_each_concurrent(AT_ONCE, Sandbox::destroy).await?;
        Ok((began.elapsed(), peak))
    };
    let ((tenth, _), (whole, peak)) = (round(count / 10).await?, round(count).await?);
    println!("  caller: {before}; with all alive {peak}; afterwards {}", before.regained(Gauges::own).await?);
    in_proportion(bench, tenth, whole)
}

pub(crate) async fn concurrent_commands(bench: &Bench) -> Result {
    let (count, sandbox) = (bench.amounts.concurrent_commands, bench.create().await?);
    let began = Instant::now();
    // None can end before all have started, as each waits for its input.
    let processes = try_join_all((0..count).map(|_| sandbox.spawn(Command::new(["cat"]).stdin_piped()))).await?;
    try_join_all(processes.into_iter().enumerate().map(async |(number, process)| {
        process.write(number.to_string()).await?;
        process.close_stdin().await?;
        let output = process.wait().await?;
        ensure(output.success() && output.stdout.text() == number.to_string(), || format!("{number} gave {output:?}"))
    }))
    .await?;
    println!("{count} concurrent commands in one sandbox: each got its own result, in {:.2?}", began.elapsed());
    Ok(sandbox.destroy().await?)
}

pub(crate) async fn many_commands(bench: &Bench, daemon: &Daemon) -> Result {
    let (count, sandbox) = (bench.amounts.commands, bench.create().await?);
    println!("{count} commands in one sandbox");
    let run = async |count: usize| -> Result<Duration> {
        let began = Instant::now();
        stream::iter(0..count).map(Ok).try_for_each_concurrent(AT_ONCE, |number| echo(&sandbox, number)).await?;
        Ok(began.elapsed())
    };
    let guest = || {
        let processes = daemon.processes()?;
        ensure(processes.len() == 2, || format!("this is not just the guest and its spare worker: {processes:?}"))?;
        Ok(Gauges::of(&processes[0])?.plus(Gauges::of(&processes[1])?))
    };
    let tenth = run(count / 10).await?;
    let before = (Gauges::own()?, eventually(async || guest()).await?);
    let whole = tenth + run(count - count / 10).await?;
    let after = (before.0.regained(Gauges::own).await?, before.1.plus(Gauges::WORKER_SLACK).regained(guest).await?);
    for (who, before, after) in [("caller", before.0, after.0), ("guest", before.1, after.1)] {
        println!("  {who}: after a tenth {before}; at the end {after}");
        before.memory_is_flat(after)?;
    }
    sandbox.destroy().await?;
    in_proportion(bench, tenth, whole)
}
