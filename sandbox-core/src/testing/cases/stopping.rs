//! Deadlines, kills, signals and background jobs.

use std::time::Duration;

use crate::{
    Capability, Command, Output, Sandbox, Signal, Termination,
    testing::fixture::{Fixture, Witness, eventually, read_until, run, stdout},
};

cases![
    background_job_returns_at_once_and_lives_on,
    timeout_keeps_output_and_leaves_nothing,
    timeout_ends_escaped_processes_and_spares_others,
    dropping_ends_the_tree,
    term_comes_before_kill,
    kill_works_while_output_is_unread,
    finished_command_is_not_timed_out_by_a_slow_reader,
    signals_reach_the_command,
    orphans_leave_no_zombies,
];

const VICTIM: Witness = Witness("victim");
const BYSTANDER: Witness = Witness("bystander");

/// Lets a script time out, with more time if the machine was too slow for it to say `ready` first.
pub(super) async fn time_out(sandbox: &Sandbox, script: &str) -> Output {
    for seconds in [1, 4, 16, 64] {
        let output = sandbox.exec(Command::shell(script).timeout(Duration::from_secs(seconds))).await.unwrap();
        assert_eq!(output.termination, Termination::TimedOut, "{output:?}");
        if output.stdout.text().contains("ready") {
            return output;
        }
    }
    panic!("`{script}` never got ready");
}

async fn background_job_returns_at_once_and_lives_on(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    assert_eq!(stdout(&sandbox, &format!("{} sleep 3000 & echo up", BYSTANDER.mark())).await, "up\n");
    assert!(BYSTANDER.is_alive(&sandbox).await);

    // Its later output goes nowhere, and neither kills nor blocks it.
    let talker = "(until [ -e go ]; do sleep 0.1; done; seq 1 99999 && seq 1 99999 >&2 && touch spoke) & echo up";
    assert_eq!(stdout(&sandbox, talker).await, "up\n");
    assert_eq!(stdout(&sandbox, "touch go").await, "");
    eventually("the job wrote and went on", || async { sandbox.stat("spoke").await.is_ok() }).await;
}

async fn timeout_keeps_output_and_leaves_nothing(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let output = time_out(&sandbox, &format!("{} echo b >&2; echo ready; sleep 3000 | cat", VICTIM.mark())).await;
    assert_eq!(output.stdout.text(), "ready\n");
    assert!(output.stderr.text().starts_with("b\n"), "{output:?}");
    assert!(!VICTIM.is_alive(&sandbox).await);
}

async fn timeout_ends_escaped_processes_and_spares_others(fixture: Fixture) {
    let Some(sandbox) = fixture.sandbox_with(&[Capability::TreeKill]).await else { return };
    stdout(&sandbox, &format!("{} setsid sleep 3000 &", BYSTANDER.mark())).await;
    let escapes = "trap '' TERM; setsid sleep 3000 & (setsid sh -c 'sleep 3000 &' &); echo ready; wait";
    time_out(&sandbox, &format!("{} {escapes}", VICTIM.mark())).await;
    assert!(!VICTIM.is_alive(&sandbox).await);
    assert!(BYSTANDER.is_alive(&sandbox).await);
}

async fn dropping_ends_the_tree(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let escape = if sandbox.capabilities().contains(Capability::TreeKill) { "setsid" } else { "" };
    let script = format!("{} trap '' TERM; {escape} sleep 3000 & touch ready; wait", VICTIM.mark());
    let started = async {
        eventually("the command started", || async { sandbox.stat("ready").await.is_ok() }).await;
        assert!(VICTIM.is_alive(&sandbox).await);
    };
    tokio::select! {
        output = run(&sandbox, &script) => panic!("it ended: {output:?}"),
        () = started => {}
    }
    eventually("the tree was gone", || async { !VICTIM.is_alive(&sandbox).await }).await;
}

async fn term_comes_before_kill(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    // An overloaded machine may not run the handler within the grace, so one success in a few is the proof.
    for _ in 0..10 {
        let script = "trap 'echo bye; exit 9' TERM; sleep 3000 & echo ready; wait; wait";
        let mut process = sandbox.spawn(Command::shell(script)).await.unwrap();
        read_until(&mut process, "ready\n").await;
        process.kill().await.unwrap();
        let output = process.wait().await.unwrap();
        if output.stdout.text() == "bye\n" && output.termination == Termination::Exited(9) {
            return;
        }
    }
    panic!("the command never got to handle TERM");
}

async fn kill_works_while_output_is_unread(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let mut process = sandbox.spawn(Command::shell(format!("{} exec yes", VICTIM.mark()))).await.unwrap();
    read_until(&mut process, "y\n").await;
    assert!(VICTIM.is_alive(&sandbox).await);
    process.kill().await.unwrap();
    assert!(!VICTIM.is_alive(&sandbox).await);
    let status = process.wait().await.unwrap().termination.shell_status();
    assert!(matches!(status, 137 | 143), "{status}");
}

async fn finished_command_is_not_timed_out_by_a_slow_reader(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    for seconds in [1, 4, 16, 64] {
        let limit = Duration::from_secs(seconds);
        let process = sandbox.spawn(Command::shell("echo done").timeout(limit)).await.unwrap();
        tokio::time::sleep(limit + Duration::from_millis(300)).await;
        if process.wait().await.unwrap().success() {
            return;
        }
    }
    panic!("a command that had ended was reported as timed out");
}

async fn signals_reach_the_command(fixture: Fixture) {
    let script = "trap 'echo user' USR1; trap 'echo interrupted; exit 5' INT; echo ready; while :; do sleep 0.1; done";
    let mut process = fixture.sandbox().await.spawn(Command::shell(script)).await.unwrap();
    read_until(&mut process, "ready\n").await;
    process.signal(Signal::User1).await.unwrap();
    read_until(&mut process, "user\n").await;
    process.signal(Signal::Interrupt).await.unwrap();
    let handle = process.handle();
    let output = process.wait().await.unwrap();
    assert_eq!((output.termination, &*output.stdout.text()), (Termination::Exited(5), "interrupted\n"));
    handle.kill().await.unwrap();
}

async fn orphans_leave_no_zombies(fixture: Fixture) {
    let Some(sandbox) = fixture.sandbox_with(&[Capability::PrivateProcesses]).await else { return };
    let zombies = "cat /proc/[0-9]*/status 2>/dev/null | grep -c '^State:.Z'; true";
    // The child ends only once its parent has become `cat`, since a shell would reap it.
    let parent = Command::shell("(until [ -e go ]; do sleep 0.1; done) & exec cat").stdin_piped();
    let mut control = sandbox.spawn(parent).await.unwrap();
    control.write("ready\n").await.unwrap();
    read_until(&mut control, "ready").await;
    sandbox.write("go", "").await.unwrap();
    eventually("the probe saw a zombie", || async { stdout(&sandbox, zombies).await != "0\n" }).await;
    control.kill().await.unwrap();

    stdout(&sandbox, "for n in $(seq 1 30); do (sleep 0.1 &); done; sleep 1").await;
    eventually("no zombie was left", || async { stdout(&sandbox, zombies).await == "0\n" }).await;
}
