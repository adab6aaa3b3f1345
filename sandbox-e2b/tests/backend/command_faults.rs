//! Faults of the data plane. None may run a command twice, or pass for a result.

use std::time::Duration;

use sandbox_core::{Command, ErrorKind, Sandbox, SandboxSpec, TerminalSize, Termination};
use sandbox_e2b_testserver::Fault;

use crate::{Cluster, START, eventually, fails, read_until, runner, stdout};

in_both_dialects![
    a_warm_command_is_one_request_on_a_kept_connection,
    frames_may_be_split_at_every_byte,
    a_command_that_may_have_started_is_not_repeated,
    a_command_whose_start_is_not_confirmed_is_killed,
    a_bad_stream_is_a_typed_error,
    a_silent_stream_is_lost,
    input_that_may_have_arrived_is_not_sent_again,
    a_terminal_is_attached_again_from_another_process,
    a_paused_or_expired_sandbox_says_so,
];

fn frame(flag: u8, payload: &str) -> Vec<u8> {
    [&[flag][..], &(payload.len() as u32).to_be_bytes(), payload.as_bytes()].concat()
}

fn stream(body: Vec<u8>) -> Fault {
    Fault::reply(200, "application/connect+json", body)
}

async fn a_warm_command_is_one_request_on_a_kept_connection(cluster: Cluster) {
    let sandbox = cluster.runner().await.create(crate::detached()).await.unwrap();
    let (before, starts) = (cluster.requests("*").len(), cluster.requests(START).len());
    for _ in 0..20 {
        assert_eq!(stdout(&sandbox, "echo warm").await, "warm\n");
    }
    assert_eq!(cluster.requests("*").len() - before, 20);
    // On a busy machine a connection can get back to the pool just after the next command has left.
    let connections: Vec<_> = cluster.requests(START)[starts..].iter().map(|request| request.connection).collect();
    let reused = (1..20).filter(|index| connections[..*index].contains(&connections[*index])).count();
    assert!(reused >= 10, "{connections:?}");
}

async fn frames_may_be_split_at_every_byte(cluster: Cluster) {
    let sandbox = cluster.sandbox().await;
    cluster.inject(START, 1, Fault::SplitBytes);
    let output = sandbox.exec(Command::shell(r"printf 'a€\377'; echo e >&2; exit 3")).await.unwrap();
    assert_eq!(output.termination, Termination::Exited(3));
    assert_eq!((output.stdout.bytes(), output.stderr.bytes()), (&b"a\xe2\x82\xac\xff"[..], &b"e\n"[..]));
}

async fn runs(sandbox: &Sandbox) -> usize {
    stdout(sandbox, "cat runs 2>/dev/null; true").await.len()
}

async fn a_command_that_may_have_started_is_not_repeated(cluster: Cluster) {
    let sandbox = cluster.sandbox().await;
    let command = || Command::shell("printf x >>runs");
    cluster.inject(START, 1, Fault::status(429, "too many connections"));
    sandbox.exec(command()).await.unwrap();
    assert_eq!(runs(&sandbox).await, 1);

    // Our own scripts run as root, and the caller's commands as `user`.
    let commands =
        || cluster.requests(START).iter().filter(|seen| seen.headers["authorization"] == "Basic dXNlcjo=").count();
    for fault in
        [Fault::CutAfter, Fault::StatusAfter(502), Fault::StatusAfter(503), Fault::CutBody(3), Fault::CutBody(50)]
    {
        let sent = commands();
        cluster.inject(START, 1, fault.clone());
        let error = sandbox.exec(command()).await.unwrap_err();
        assert!(error.may_have_started(), "{fault:?}: {error}");
        assert_eq!(commands() - sent, 1, "{fault:?}");
    }
}

async fn a_command_whose_start_is_not_confirmed_is_killed(cluster: Cluster) {
    let sandbox = cluster.sandbox().await;
    // The cut comes after envd's first frame and within the wrapper's report, so the command is on its way.
    cluster.inject(START, 1, Fault::CutBody(50));
    fails(sandbox.exec(Command::new(["sleep", "3000"])).await, ErrorKind::Lost, "cut");
    eventually("it was gone", async || stdout(&sandbox, "pgrep -f 'sleep 300[0]'; true").await.is_empty()).await;
}

async fn a_bad_stream_is_a_typed_error(cluster: Cluster) {
    let sandbox = cluster.sandbox().await;
    let start = frame(0, r#"{"event":{"start":{"pid":9}}}"#);
    let error = |code: &str| frame(2, &format!(r#"{{"error":{{"code":"{code}","message":"as envd put it"}}}}"#));
    for (fault, kind, words, may_have_started) in [
        (stream(error("invalid_argument")), ErrorKind::InvalidInput, "as envd put it", false),
        (stream([start.clone(), error("internal")].concat()), ErrorKind::Lost, "as envd put it", true),
        (stream([start.clone(), frame(2, "{}")].concat()), ErrorKind::Lost, "early", true),
        (stream([&start[..], b"\0\xff\xff\xff\xff"].concat()), ErrorKind::Protocol, "over 4 MiB", true),
        (stream([start.clone(), frame(0, "nonsense")].concat()), ErrorKind::Protocol, "JSON", true),
        (stream(start), ErrorKind::Lost, "cut", true),
        (Fault::reply(200, "text/html", "<html>Log in</html>"), ErrorKind::Unavailable, "gateway", true),
        (Fault::reply(404, "text/html", "<html>Not found</html>"), ErrorKind::Unavailable, "does not route", false),
        (Fault::status(403, "bad token"), ErrorKind::Forbidden, "token", false),
    ] {
        cluster.inject(START, 1, fault);
        let error = fails(sandbox.exec(Command::shell("printf x >>runs")).await, kind, words);
        assert_eq!(error.may_have_started(), may_have_started, "{error}");
    }
    assert_eq!(runs(&sandbox).await, 0);
}

async fn a_silent_stream_is_lost(cluster: Cluster) {
    let id = cluster.runner().await.create(crate::detached()).await.unwrap().id().clone();
    // A busy machine can be this silent by itself, and is then asked again.
    let impatient = runner(cluster.config().silence_limit(Duration::from_secs(3))).await;
    let mut sandbox = None;
    eventually("keepalives carried a quiet command", async || {
        sandbox = impatient.connect(&id).await.ok();
        let Some(sandbox) = &sandbox else { return false };
        sandbox.exec(Command::new(["sleep", "3.5"])).await.is_ok_and(|output| output.success())
    })
    .await;
    cluster.inject(START, usize::MAX, Fault::StallBody(50));
    assert!(fails(sandbox.unwrap().exec(Command::new(["true"])).await, ErrorKind::Lost, "silent").may_have_started());
}

async fn input_that_may_have_arrived_is_not_sent_again(cluster: Cluster) {
    const SEND: &str = "POST /process.Process/SendInput";
    let sandbox = cluster.sandbox().await;
    sandbox.write("file", "old").await.unwrap();
    for size in [10, 100_000] {
        let before = cluster.requests(SEND).len();
        cluster.inject(SEND, 1, Fault::CutBefore);
        fails(sandbox.write("file", vec![b'x'; size]).await, ErrorKind::Lost, "unknown");
        assert_eq!(cluster.requests(SEND).len() - before, 1);
        assert_eq!(sandbox.read("file").await.unwrap(), b"old");
    }
}

async fn a_terminal_is_attached_again_from_another_process(cluster: Cluster) {
    let sandbox = cluster.runner().await.create(crate::detached()).await.unwrap();
    let script = r#"kept=state; echo ready; read -r line; echo "<$kept $line>"; read -r _; exit 5"#;
    let mut terminal =
        sandbox.spawn(Command::shell(script).terminal(TerminalSize { columns: 80, rows: 24 })).await.unwrap();
    read_until(&mut terminal, "ready").await;
    let key = terminal.reattach_key().unwrap();
    // Pausing cuts every stream.
    sandbox.pause().await.unwrap();
    while terminal.next().await.is_ok() {}
    terminal.release();

    let again = cluster.runner().await.connect(sandbox.id()).await.unwrap();
    let mut terminal = again.reattach(&key).await.unwrap();
    terminal.write("again\n").await.unwrap();
    read_until(&mut terminal, "<state again>").await;
    terminal.write("\n").await.unwrap();
    assert_eq!(terminal.wait().await.unwrap().termination, Termination::Exited(5));
}

async fn a_paused_or_expired_sandbox_says_so(cluster: Cluster) {
    let sandbox = cluster.runner().await.create(SandboxSpec::new()).await.unwrap();
    sandbox.pause().await.unwrap();
    sandbox.pause().await.unwrap();
    assert!(!fails(sandbox.exec(Command::new(["true"])).await, ErrorKind::Conflict, "paused").may_have_started());
    fails(sandbox.keep_alive().await, ErrorKind::Conflict, "paused");
    sandbox.resume().await.unwrap();
    cluster.advance(Duration::from_mins(31));
    assert!(!fails(sandbox.exec(Command::new(["true"])).await, ErrorKind::SandboxGone, "expired").may_have_started());
}
