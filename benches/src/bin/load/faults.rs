//! A daemon that restarts or runs out of disk gives typed errors and no hang, and works again afterwards.

use std::fs::{self, File};
use std::io::{self, Read};
use std::time::Instant;

use sandbox_runner::{Command, Error, ErrorKind};

use crate::daemon::Daemon;
use crate::leftovers::sweep_clean;
use crate::{Bench, Result, ensure, without_hanging};

async fn fails_as<T: std::fmt::Debug>(
    what: &str,
    kinds: &[ErrorKind],
    call: impl Future<Output = std::result::Result<T, Error>>,
) -> Result {
    let began = Instant::now();
    match without_hanging(what, call).await? {
        Err(error) if kinds.contains(&error.kind()) => {
            println!("  {what}: `{}` after {:.0?}", error.kind(), began.elapsed());
            Ok(())
        }
        other => Err(format!("{what} gave {other:?}").into()),
    }
}

pub(crate) async fn restarts(bench: &Bench, daemon: &mut Daemon) -> Result {
    for crash in [false, true] {
        println!("the daemon {} in mid-command", if crash { "is killed" } else { "is stopped" });
        let (owned, detached) = (bench.create().await?, bench.runner.create(bench.spec.clone().detached(true)).await?);
        let process = owned.spawn(Command::new(["sleep", "600"])).await?;
        if crash {
            daemon.crash().await?
        } else {
            daemon.stop().await?
        }
        // In a crash the command's death can be reported just before its sandbox's.
        let ended = async {
            let output = process.wait().await?;
            if output.success() {
                return Ok(output);
            }
            println!("  the command was reported as {}, so the next is tried", output.termination);
            owned.exec(Command::new(["sleep", "600"])).await
        };
        fails_as("the command", &[ErrorKind::Lost, ErrorKind::SandboxGone], ended).await?;
        fails_as("a create meanwhile", &[ErrorKind::Unavailable], bench.runner.create(bench.spec.clone())).await?;

        daemon.start_again().await?;
        fails_as("connecting afterwards", &[ErrorKind::SandboxGone], bench.runner.connect(detached.id())).await?;
        owned.destroy().await?;
        println!("  the next sandbox worked, in {:.0?}", bench.works().await?);
        sweep_clean(bench, daemon).await?;
    }
    Ok(())
}

pub(crate) async fn full_disk(bench: &Bench, daemon: &Daemon) -> Result {
    println!("the daemon's disk is full");
    let (sandbox, filler) = (bench.create().await?, daemon.disk().join("filler"));
    let filled = io::copy(&mut io::repeat(0).take(1 << 30), &mut File::create(&filler)?);
    ensure(filled.is_err_and(|error| error.kind() == io::ErrorKind::StorageFull), || "the disk is not small".into())?;

    fails_as("a write", &[ErrorKind::NoSpace], sandbox.write("file", vec![0; 1 << 20])).await?;
    fails_as("a create", &[ErrorKind::NoSpace], bench.runner.create(bench.spec.clone())).await?;
    crate::echo(&sandbox, 1).await?;

    fs::remove_file(filler)?;
    sandbox.write("file", vec![0; 1 << 20]).await?;
    sandbox.destroy().await?;
    println!("  with room again the next sandbox worked, in {:.0?}", bench.works().await?);
    sweep_clean(bench, daemon).await
}
