//! The pool, the persistent shell and checkpoints, on Docker.

use std::time::Duration;

use benches::{
    Outcome, baseline,
    measure::{Aim, median, memory_growth, race, report, report_ratio, time},
};
use sandbox_runner::{
    Command, Event, Sandbox, Size,
    agent::{Checkpoint, Pool, PoolConfig, Shell},
};
use tokio::{io::AsyncWriteExt, sync::Mutex};

use crate::{OnDocker, TRUE, succeeded};

pub(crate) async fn run(on: &OnDocker) -> Outcome {
    pool(on).await?;
    let sandbox = on.sandbox().await?;
    shell(&sandbox).await?;
    checkpoint(&sandbox).await?;
    Ok(sandbox.destroy().await?)
}

async fn pool(on: &OnDocker) -> Outcome {
    let pool = Pool::new(on.runner.clone(), PoolConfig::new().ready(4))?;
    let one_shot = async || succeeded(pool.run(on.spec.clone(), Command::new(TRUE)).await?);
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..15 {
        // Each side gets a machine on which the other's teardown and refill are over.
        pool.warm(on.spec.clone()).await?;
        tokio::time::sleep(Duration::from_millis(500)).await;
        theirs.push(time(async { baseline::docker_run(&[&on.image, "sh", "-c", "true"]) }).await?);
        tokio::time::sleep(Duration::from_millis(200)).await;
        ours.push(time(one_shot()).await?);
    }
    report_ratio(
        "Pool with stock, one-shot: `docker run --rm` ÷ ours",
        median(theirs),
        median(ours),
        Aim::AtLeast(50.0),
    );

    let drain = async |count| {
        for _ in 0..count {
            one_shot().await?;
        }
        Ok(())
    };
    drain(8).await?;
    let rate = 40.0 / time(drain(40)).await?.as_secs_f64();
    report("Pool without stock, sustained", rate, " a second", Aim::None, "40 one-shots in a row");
    pool.close().await;
    Ok(())
}

async fn shell(sandbox: &Sandbox) -> Outcome {
    let shell = &Mutex::new(Shell::new(sandbox));
    // A program and not a builtin, so that both sides start one.
    let script = "/bin/true";
    let in_shell = async || succeeded(shell.lock().await.run(script).await?.output);
    let plain = async || succeeded(sandbox.exec(Command::new([script])).await?);
    let [ours, plain] = race(10, 30, [&|| Box::pin(in_shell()), &|| Box::pin(plain())]).await?;
    report_ratio("Persistent shell, `/bin/true`: in the shell ÷ as a plain command", ours, plain, Aim::AtMost(2.0));
    Ok(())
}

async fn checkpoint(sandbox: &Sandbox) -> Outcome {
    let fill = "for n in $(seq 100); do mkdir $n; head -c 1000000 /dev/urandom | split -b 10000 - $n/; done";
    succeeded(sandbox.exec(Command::shell(fill)).await?)?;
    let folder = tempfile::tempdir()?;
    let save =
        async || Ok(Checkpoint::save(sandbox, folder.path().join("checkpoint"), Size::gib(1)).await.map(drop)?);
    let tar = async || {
        let mut file =
            tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::create(folder.path().join("tar")).await?);
        let mut process = sandbox.spawn(Command::new(["tar", "-cf", "-", "."])).await?;
        while let Some(Event::Stdout(bytes)) = process.next().await? {
            file.write_all(&bytes).await?;
        }
        file.flush().await?;
        succeeded(process.wait().await?)
    };
    let growth = memory_growth(save()).await?;
    let [ours, theirs] = race(7, 1, [&|| Box::pin(save()), &|| Box::pin(tar())]).await?;
    report_ratio("Checkpoint of 10,000 files and 100 MB: ours ÷ `tar` as a command", ours, theirs, Aim::AtMost(2.0));
    report("Caller's growth during that checkpoint", growth, " MiB", Aim::None, "peak resident size");
    Ok(())
}
