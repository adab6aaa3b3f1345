//! Resource limits: enforced, survived, or refused.

use super::stopping::time_out;
use crate::{
    Capability, Cpus, ErrorKind, Size, Termination,
    testing::fixture::{Fixture, Witness, kind, run, stdout},
};

cases![
    out_of_memory_is_told_from_137,
    cpu_limit_is_capped_and_enforced,
    sandbox_survives_a_full_process_table,
    sandbox_survives_a_kill_of_everything,
    sandbox_survives_a_full_scratch,
    senseless_limits_are_refused,
];

/// Killing every process and forking without end are safe only behind both of these.
const CONTAINED: &[Capability] = &[Capability::PrivateProcesses, Capability::PidsLimit];

async fn out_of_memory_is_told_from_137(fixture: Fixture) {
    let spec = fixture.spec().memory(Size::mib(64));
    let Some(sandbox) = fixture.create_with(&[Capability::MemoryLimit], spec).await else { return };
    assert_eq!(sandbox.limits().memory, Some(Size::mib(64)));
    let told = sandbox.capabilities().contains(Capability::OomReport);
    for script in ["exec tail /dev/zero", "tail /dev/zero; exit $?"] {
        let output = run(&sandbox, script).await;
        assert_eq!(output.termination.shell_status(), 137, "{output:?}");
        assert_eq!(output.termination == Termination::OutOfMemory, told, "{output:?}");
        assert_eq!(output.report.oom_kills > Some(0), told);
    }
    assert_eq!(run(&sandbox, "exit 137").await.termination, Termination::Exited(137));
    assert_eq!(stdout(&sandbox, "echo alive").await, "alive\n");
}

async fn cpu_limit_is_capped_and_enforced(fixture: Fixture) {
    let spec = fixture.spec().cpus(Cpus::millis(250));
    let Some(sandbox) = fixture.create_with(&[Capability::CpuLimit], spec).await else { return };
    assert_eq!(sandbox.limits().cpus, Some(Cpus::millis(250)));
    // A busy machine only makes the share smaller, so this cannot fail by chance.
    let report = run(&sandbox, "end=$(($(date +%s) + 3)); while [ $(date +%s) -lt $end ]; do :; done").await.report;
    assert!(report.cpu_time.is_none_or(|time| time < report.duration / 2), "{report:?}");
}

async fn sandbox_survives_a_full_process_table(fixture: Fixture) {
    let Some(sandbox) = fixture.create_with(CONTAINED, fixture.spec().pids(64)).await else { return };
    assert_eq!(sandbox.limits().pids, Some(64));
    let witness = Witness("loop");
    let forks = "sh -c 'n=0; while [ $n -lt 200 ]; do sleep 3000 & n=$((n+1)); done; echo unlimited' 2>/dev/null";
    let output = time_out(&sandbox, &format!("{} echo ready; {forks}; exec sleep 3000", witness.mark())).await;
    assert_eq!(output.stdout.text(), "ready\n");
    assert!(!witness.is_alive(&sandbox).await);
}

async fn sandbox_survives_a_kill_of_everything(fixture: Fixture) {
    let Some(sandbox) = fixture.create_with(CONTAINED, fixture.spec().pids(64)).await else { return };
    let witness = Witness("job");
    for _ in 0..3 {
        stdout(&sandbox, &format!("{} sleep 3000 &", witness.mark())).await;
        // It may go down with what it kills, or not. It must have a result either way.
        let output = run(&sandbox, "kill -9 -1; exit 5").await;
        assert!(matches!(output.termination.shell_status(), 5 | 137), "{output:?}");
        assert_ne!(output.termination, Termination::OutOfMemory);
        assert_eq!(stdout(&sandbox, "echo alive").await, "alive\n");
    }
}

async fn sandbox_survives_a_full_scratch(fixture: Fixture) {
    let spec = fixture.spec().scratch(Size::mib(4));
    let Some(sandbox) = fixture.create_with(&[Capability::TmpfsLimits], spec).await else { return };
    let temporary = stdout(&sandbox, r#"printf %s "$TMPDIR""#).await;
    let output = run(&sandbox, r#"dd if=/dev/zero of="$TMPDIR/fill" bs=4096 count=2048"#).await;
    assert!(!output.success() && output.stderr.text().contains("No space left"), "{output:?}");
    assert_eq!(stdout(&sandbox, "echo alive").await, "alive\n");
    assert_eq!(kind(sandbox.write(&format!("{temporary}/more"), vec![1; 1 << 20]).await), ErrorKind::NoSpace);
    sandbox.remove(&format!("{temporary}/fill")).await.unwrap();
    sandbox.write(&format!("{temporary}/more"), vec![1; 1 << 20]).await.unwrap();
}

async fn senseless_limits_are_refused(fixture: Fixture) {
    for spec in [
        fixture.spec().memory(Size::bytes(512)),
        fixture.spec().cpus(Cpus::millis(0)),
        fixture.spec().memory(Size::mib(64)).scratch(Size::mib(64)),
    ] {
        assert_eq!(kind(fixture.runner().create(spec).await), ErrorKind::InvalidInput);
    }
    assert_eq!(fixture.runner().list(&fixture.filter()).await.unwrap(), []);
}
