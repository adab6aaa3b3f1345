//! Commands, their streams and their trees.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use sandbox_core::backend::{ExitStatus, Instance};
use sandbox_core::{ErrorKind, Signal, TerminalSize};
use sandbox_guest::{Launch, OomCounter};
use tokio::process::Command;

use crate::support::*;

#[tokio::test]
async fn output_status_and_usage_come_back() {
    let guest = Guest::plain().await;
    let ran = guest.sh("echo out; echo err >&2; exec >&- 2>&-; exit 7").await;
    assert_eq!((&*ran.stdout, &*ran.stderr, ran.exit.status), ("out\n", "err\n", ExitStatus::Code(7)));
    assert!(ran.exit.peak_memory.unwrap().as_bytes() > 0);
    assert_eq!(guest.sh("kill -9 $$").await.exit.status, ExitStatus::Signal(9));
    assert_eq!(guest.sh("exit 137").await.exit.status, ExitStatus::Code(137));
}

#[tokio::test]
async fn a_command_inherits_nothing_of_the_guest() {
    let guest = Guest::plain().await;
    let masks = finish(guest.client.spawn(argv(&["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"])).await.unwrap());
    assert_eq!(masks.await.ok(), "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
    for padding in [0, 2 << 20] {
        let script = format!("ls /proc/self/fd; env; cat /proc/$$/cmdline # marker{}", " ".repeat(padding));
        let seen = guest.sh(&script).await.ok();
        assert!(seen.starts_with("0\n1\n2\n3\n") && !seen.contains("\n4\n") && !seen.contains("marker"), "{seen}");
    }
    assert_eq!(guest.sh("readlink /proc/self/fd/0; cat /proc/self/oom_score_adj").await.ok(), "/dev/null\n1000\n");
}

#[tokio::test]
async fn a_command_cannot_spoil_its_worker_for_the_next() {
    let guest = Guest::plain().await;
    let report = "ulimit -n; nice";
    let before = guest.sh(report).await.ok();
    guest.sh("prlimit --pid $PPID --nofile=20:20 && renice -n 19 -p $PPID").await.ok();
    assert_eq!(guest.sh(report).await.ok(), before);
}

#[tokio::test]
async fn what_cannot_start_is_a_typed_error() {
    let guest = Guest::plain().await;
    guest.write("plain", "true").await.unwrap();
    let mut elsewhere = shell("true");
    elsewhere.directory = guest.path("missing");
    for (request, kind) in [
        (argv(&["no-such-program"]), ErrorKind::ProgramNotFound),
        (argv(&[""]), ErrorKind::ProgramNotFound),
        (argv(&[&guest.path("plain")]), ErrorKind::NotExecutable),
        (argv(&["true", &"x".repeat(200 << 10)]), ErrorKind::TooLarge),
        (elsewhere, ErrorKind::DirectoryNotFound),
    ] {
        let error = guest.client.spawn(request).await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_started()), (kind, false), "{error}");
    }
    guest.sh("true").await.ok();
}

#[tokio::test]
async fn input_flows_under_backpressure() {
    let guest = Guest::plain().await;
    let text: String = (0..1_000_000).map(|number| format!("{number}\n")).collect();
    for (script, expected) in [("cat", &*text), ("head -c 4", "0\n1\n"), ("exec <&-; echo closed", "closed\n")] {
        let mut request = shell(script);
        request.stdin = true;
        let process = guest.client.spawn(request).await.unwrap();
        let control = process.control.clone();
        let feed = async {
            control.write(Bytes::from(text.clone())).await.unwrap();
            control.close_stdin().await.unwrap();
        };
        let ((), ran) = tokio::join!(soon(feed), finish(process));
        assert!(ran.ok() == expected, "{script}");
    }
}

#[tokio::test]
async fn a_stalled_reader_holds_up_nothing_else() {
    let guest = Guest::plain().await;
    let (paused, endless) = (guest.spawn("head -c 20000000 /dev/zero").await, guest.spawn("yes").await);
    assert_eq!(guest.sh("echo meanwhile").await.ok(), "meanwhile\n");
    assert!(soon(endless.control.stop(Duration::ZERO)).await.unwrap());
    assert_eq!(finish(endless).await.exit.status, ExitStatus::Signal(9));
    assert_eq!(finish(paused).await.ok().len(), 20_000_000);
}

#[tokio::test]
async fn a_stop_ends_the_tree_and_nothing_else() {
    let guest = Guest::plain().await;
    let finished = guest.spawn("sleep 300 & echo $!").await;
    let control = finished.control.clone();
    let bystander = finish(finished).await.ok();
    assert!(!control.stop(Duration::ZERO).await.unwrap());
    for before in ["", "kill -STOP $PPID;"] {
        let mut process = guest.spawn(&format!("{before} trap '' TERM; (setsid sleep 300 & echo $!); sleep 300")).await;
        let escapee = line(&mut process).await;
        assert!(soon(process.control.stop(Duration::from_millis(50))).await.unwrap());
        assert!(!exists(&escapee) && exists(&bystander));
        assert_eq!(finish(process).await.exit.status, ExitStatus::Signal(9));
    }
    soon(guest.client.stop_all()).await.unwrap();
    assert!(!exists(&bystander));
}

#[tokio::test]
async fn an_end_that_a_starved_guest_has_not_heard_of_comes_before_a_stop() {
    let guest = Guest::plain().await;
    let own = guest.child.id().unwrap().to_string();
    let signal = async |name| {
        let status = Command::new("sh").args(["-c", &format!("kill -{name} {own}")]).status().await;
        assert!(status.unwrap().success());
    };
    let is_in = |pid, state| std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains(state);
    let mut process = guest.spawn("sleep 300 & echo $! $$ $PPID; until [ -e go ]; do sleep 0.02; done").await;
    let pids = line(&mut process).await;
    let [job, first, worker] = pids.split(' ').collect::<Vec<_>>()[..] else { panic!("{pids}") };

    signal("STOP").await;
    eventually(async || is_in(&*own, "State:\tT")).await;
    std::fs::write(guest.path("go"), "").unwrap();
    // The worker sleeps again only after it has reported the end.
    eventually(async || !exists(first) && is_in(worker, "State:\tS")).await;
    let (was_running, ()) = tokio::join!(biased; soon(process.control.stop(Duration::ZERO)), signal("CONT"));
    assert!(!was_running.unwrap() && exists(job));
    finish(process).await.ok();
    soon(guest.client.stop_all()).await.unwrap();
}

#[tokio::test]
async fn term_comes_before_kill() {
    let guest = Guest::plain().await;
    let mut process = guest.spawn("trap 'echo bye; exit 3' TERM; echo ready; while :; do sleep 0.05; done").await;
    line(&mut process).await;
    assert!(soon(process.control.stop(PATIENCE * 2)).await.unwrap());
    let ran = finish(process).await;
    assert_eq!((&*ran.stdout, ran.exit.status), ("bye\n", ExitStatus::Code(3)));
}

#[tokio::test]
async fn a_command_that_kills_its_worker_is_still_reported_and_stopped() {
    let guest = Guest::plain().await;
    let bystander = guest.sh("sleep 300 & echo $!").await.ok();
    for _ in 0..20 {
        let ran = guest.sh("kill -9 $PPID; echo still here; exit 5").await;
        assert_eq!((&*ran.stdout, ran.exit.status), ("still here\n", ExitStatus::Code(5)));
    }
    let mut process = guest.spawn("kill -9 $PPID; trap '' TERM; (setsid sleep 300 & echo $!); sleep 300").await;
    let escapee = line(&mut process).await;
    assert!(soon(process.control.stop(Duration::from_millis(50))).await.unwrap());
    assert!(!exists(&escapee) && exists(&bystander));
    assert_eq!(finish(process).await.exit.status, ExitStatus::Signal(9));
}

#[tokio::test]
async fn dropping_a_process_or_the_client_ends_it() {
    let mut guest = Guest::plain().await;
    let mut process = guest.spawn("setsid sleep 300 & echo $!; wait").await;
    let pid = line(&mut process).await;
    drop(process);
    eventually(async || !exists(&pid)).await;

    let pid = guest.sh("sleep 300 & echo $!").await.ok();
    drop(guest.client);
    assert!(soon(guest.child.wait()).await.unwrap().success());
    assert!(!exists(&pid));
}

#[tokio::test]
async fn a_background_job_may_go_on_writing() {
    let guest = Guest::plain().await;
    let job = "(until [ -e go ]; do sleep 0.02; done; head -c 3000000 /dev/zero && touch done) & echo up";
    assert_eq!(guest.sh(job).await.ok(), "up\n");
    guest.write("go", "").await.unwrap();
    eventually(async || guest.read("done").await.is_ok()).await;
}

#[tokio::test]
async fn a_terminal_has_a_size_input_and_signals() {
    let guest = Guest::plain().await;
    let mut request = shell("stty -echo; stty size </dev/tty; read x; echo $x $(stty size); read x");
    request.terminal = Some(TerminalSize { columns: 100, rows: 30 });
    let mut process = guest.client.spawn(request).await.unwrap();
    assert_eq!(line(&mut process).await, "30 100");
    process.control.resize(TerminalSize { columns: 50, rows: 10 }).await.unwrap();
    process.control.write("now\n".into()).await.unwrap();
    assert_eq!(line(&mut process).await, "now 10 50");
    process.control.signal(Signal::User1).await.unwrap();
    assert_eq!(finish(process).await.exit.status, ExitStatus::Signal(10));

    let mut request = shell("seq 20000");
    request.terminal = Some(TerminalSize::default());
    assert!(finish(guest.client.spawn(request).await.unwrap()).await.ok().ends_with("\r\n20000\r\n"));
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_commands_keep_their_own_output() {
    let guest = &Guest::plain().await;
    let outputs = join_all((0..100).map(|index| async move { guest.sh(&format!("echo {index}")).await.ok() })).await;
    assert!(outputs.iter().enumerate().all(|(index, output)| *output == format!("{index}\n")));
}

#[tokio::test]
async fn variables_are_the_guest_s_then_the_sandbox_s_then_the_command_s() {
    let mut command = Command::new("/usr/bin/env");
    command.args(["A=image", "B=image", "C=image", "HIDDEN=image"]).arg(program());
    let config = config().env([("B", "sandbox"), ("C", "sandbox")].into_iter().collect());
    let guest = Guest::start(command.args(Launch::new().hide_variable("HIDDEN").arguments()), config).await;
    let mut request = shell("echo $A $B $C $HIDDEN");
    request.env.set("C", "command");
    assert_eq!(finish(guest.client.spawn(request).await.unwrap()).await.ok(), "image sandbox command\n");
}

#[tokio::test]
async fn out_of_memory_kills_are_the_counter_s_rise_under_either_cgroup_version() {
    let v1 = |kills| format!("oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n");
    let v2 = |kills| format!("low 0\nhigh 0\nmax 35\noom 7\noom_kill {kills}\noom_group_kill 1\n");
    for (before, after) in [(v1(3), v1(5)), (v2(9), v2(11))] {
        let counter = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&counter, before).unwrap();
        let launch = Launch::new().oom_counter(OomCounter::File(counter.path().to_owned()));
        let guest = Guest::start(Command::new(program()).args(launch.arguments()), config()).await;
        assert!(guest.client.report().oom_counter);
        assert_eq!(guest.sh(&format!("printf '{after}' >{}", counter.path().display())).await.exit.oom_kills, Some(2));
        assert_eq!(guest.sh("true").await.exit.oom_kills, Some(0));
    }
    assert_eq!(Guest::plain().await.sh("true").await.exit.oom_kills, None);
}
