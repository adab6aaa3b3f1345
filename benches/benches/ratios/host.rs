//! Commands under bubblewrap.

use benches::{
    Outcome, baseline,
    measure::{Aim, race, report_ratio},
};
use sandbox_runner::{
    Command, Runner, SandboxSpec,
    host::{HostBackend, HostConfig, Mechanism},
};

use crate::{TRUE, exec, succeeded};

pub(crate) async fn runner() -> Outcome<Runner> {
    Ok(Runner::new(HostBackend::new(HostConfig::new().mechanism(Mechanism::Bubblewrap)).await?))
}

pub(crate) async fn run() -> Outcome {
    let runner = &runner().await?;
    let sandbox = &runner.create(SandboxSpec::new()).await?;
    let [ours, theirs] =
        race(10, 30, [&|| Box::pin(exec(sandbox, &TRUE)), &|| Box::pin(async { baseline::bwrap(&TRUE) })]).await?;
    report_ratio("Host, warm `sh -c true`: starting bubblewrap ÷ ours", theirs, ours, Aim::AtLeast(4.0));
    sandbox.clone().destroy().await?;

    let one_shot = async || succeeded(runner.run(SandboxSpec::new(), Command::new(["true"])).await?);
    let [ours, theirs] =
        race(30, 5, [&|| Box::pin(one_shot()), &|| Box::pin(async { baseline::bwrap(&["true"]) })]).await?;
    report_ratio("Host, one-shot `true`: ours ÷ bare `bwrap`", ours, theirs, Aim::AtMost(2.0));
    Ok(())
}
