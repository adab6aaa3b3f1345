//! Commands, files and creation on Docker.

use std::time::Duration;

use benches::{
    Outcome,
    baseline::{self, EngineExec},
    measure::{Aim, mebibytes, median, memory_growth, race, report, report_ratio, time},
};
use sandbox_runner::Sandbox;
use tokio::io::sink;

use crate::{OnDocker, TRUE, exec};

pub(crate) async fn run(on: &OnDocker) -> Outcome {
    let (sandbox, engine) = (&on.sandbox().await?, &EngineExec::start(&on.image).await?);

    let [ours, theirs, bare] = race(
        10,
        30,
        [&|| Box::pin(exec(sandbox, &TRUE)), &|| Box::pin(engine.run(&TRUE, b"", sink())), &|| {
            Box::pin(async { baseline::local(TRUE).map(drop) })
        }],
    )
    .await?;
    report_ratio("Docker, warm `sh -c true`: Engine exec ÷ ours", theirs, ours, Aim::AtLeast(30.0));
    report_ratio("Docker, warm `sh -c true`: ours ÷ a bare local spawn", ours, bare, Aim::AtMost(3.0));

    let content = &[7; 1024];
    let by_api = async || {
        sandbox.write("file", content).await?;
        Ok(sandbox.read("file").await.map(|read| assert_eq!(read, content))?)
    };
    let by_exec = async || {
        engine.run(&["sh", "-c", "cat >/scratch/file"], content, sink()).await?;
        engine.run(&["cat", "/scratch/file"], b"", sink()).await
    };
    let [ours, theirs] = race(5, 10, [&|| Box::pin(by_api()), &|| Box::pin(by_exec())]).await?;
    report_ratio("Docker, 1 KiB write and read: by exec ÷ ours", theirs, ours, Aim::AtLeast(50.0));

    let bulk = &["head", "-c", "500000000", "/dev/zero"];
    let [ours, theirs] =
        race(5, 1, [&|| Box::pin(exec(sandbox, bulk)), &|| Box::pin(engine.run(bulk, b"", sink()))]).await?;
    report_ratio("Docker, 500 MB of output: raw exec stream ÷ ours", theirs, ours, Aim::AtLeast(0.8));

    let growth = memory_growth(exec(sandbox, &["head", "-c", "2000000000", "/dev/zero"])).await?;
    report("Caller's growth during 2 GB of output", growth, " MiB", Aim::AtMost(32.0), "peak resident size");

    idle_guest(sandbox).await?;
    sandbox.clone().destroy().await?;
    creation(on).await
}

async fn idle_guest(sandbox: &Sandbox) -> Outcome {
    // The first field is the time spent on a CPU, in nanoseconds.
    let on_cpu = async || -> Outcome<f64> {
        let stats = String::from_utf8(sandbox.read("/proc/1/schedstat").await?)?;
        Ok(stats.split(' ').next().unwrap_or_default().parse()?)
    };
    let before = on_cpu().await?;
    tokio::time::sleep(Duration::from_secs(10)).await;
    report("Idle guest's CPU time in 10 s", (on_cpu().await? - before) / 1e6, " ms", Aim::None, "with the probe's own");
    let status = String::from_utf8(sandbox.read("/proc/1/status").await?)?;
    report("Idle guest's memory", mebibytes(&status, "VmRSS:")?, " MiB", Aim::AtMost(3.0), "resident, after the above");
    Ok(())
}

async fn creation(on: &OnDocker) -> Outcome {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..15 {
        // The removal counts, as it does for `docker run --rm`.
        let whole = async {
            let sandbox = on.sandbox().await?;
            exec(&sandbox, &TRUE).await?;
            Ok(sandbox.destroy().await?)
        };
        ours.push(time(whole).await?);
        theirs.push(time(async { baseline::docker_run(&[&on.image, "sh", "-c", "true"]) }).await?);
    }
    let what = "Docker, create, first result and removal: ours ÷ hardened `docker run --rm`";
    report_ratio(what, median(ours), median(theirs), Aim::AtMost(1.1));
    Ok(())
}
