//! Starting commands, and what their results say.

use crate::{
    Capability, Command, ErrorKind, Termination,
    testing::fixture::{Fixture, kind, run, stdout},
};

cases![
    streams_and_exit_code_are_reported,
    arguments_stay_text,
    exit_codes_and_signals_are_told_apart,
    status_survives_closed_streams,
    no_stdin_and_no_terminal_by_default,
    environment_is_layered,
    directory_starts_at_the_workspace,
    failures_to_start_are_typed,
    large_script_runs_and_is_in_no_argv,
    commands_run_concurrently,
    home_and_temporary_files_work,
    usage_is_reported_or_absent,
];

async fn streams_and_exit_code_are_reported(fixture: Fixture) {
    let sandbox = fixture.create(fixture.spec().profile("mine")).await;
    let output = run(&sandbox, "echo out; echo err >&2; exit 3").await;
    assert_eq!(output.termination, Termination::Exited(3));
    assert_eq!((&*output.stdout.text(), &*output.stderr.text()), ("out\n", "err\n"));
    assert_eq!(output.report.backend, fixture.runner().backend().name());
    assert_eq!(output.report.profile.as_deref(), Some("mine"));
    if let Some(image) = &fixture.spec().details().image {
        assert_eq!(output.report.image.as_ref(), Some(image));
    }
}

async fn arguments_stay_text(fixture: Fixture) {
    let words = ["", "a b", "$(touch made)", "`touch made`", "'\"\\", "line\nbreak\n", "*", "-n", "é🦀", "%s"];
    let sandbox = fixture.sandbox().await;
    let output = sandbox.exec(Command::new(["printf", "<%s>"].into_iter().chain(words))).await.unwrap();
    assert_eq!(output.stdout.text(), words.map(|word| format!("<{word}>")).concat());
    assert_eq!(sandbox.list(".").await.unwrap(), []);
}

async fn exit_codes_and_signals_are_told_apart(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    for code in [0, 1, 124, 125, 126, 127, 137, 255] {
        assert_eq!(run(&sandbox, &format!("exit {code}")).await.termination, Termination::Exited(code));
    }
    let told = sandbox.capabilities().contains(Capability::SignalReport);
    for signal in [2, 9, 13, 15] {
        let output = run(&sandbox, &format!("kill -{signal} $$; sleep 60")).await;
        assert_eq!(
            output.termination,
            if told { Termination::Signalled(signal) } else { Termination::Exited(128 + signal) }
        );
        assert_eq!(output.stderr.text(), "", "the backend must add no words of its own");
    }
}

async fn status_survives_closed_streams(fixture: Fixture) {
    let output = run(&fixture.sandbox().await, "exec >&- 2>&-; sleep 1; exit 7").await;
    assert_eq!(output.termination, Termination::Exited(7));
    assert!(output.report.duration.as_millis() >= 500, "{output:?}");
}

async fn no_stdin_and_no_terminal_by_default(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    assert_eq!(stdout(&sandbox, "cat; echo after").await, "after\n");
    assert_eq!(stdout(&sandbox, "[ -c /dev/stdin ] && [ ! -t 0 ] && [ ! -t 1 ] && echo null").await, "null\n");
    let output = run(&sandbox, "read x </dev/tty").await;
    assert!(matches!(output.termination, Termination::Exited(1..)), "{output:?}");
}

async fn environment_is_layered(fixture: Fixture) {
    let odd = "a b\n'\"$(x)\\=é";
    let spec = fixture.spec().cache_env("A", "/cache/a").cache_env("B", "/cache/b").env("B", "spec").env("C", "spec");
    let sandbox = fixture.create(spec.env("GIT_PAGER", "mine")).await;
    let script = r#"mkdir -p "$A" && printf '%s|' "${A##*/}" "$B" "$C" "$PAGER" "$GIT_PAGER" "${EMPTY-unset}""#;
    let output = sandbox.exec(Command::shell(script).env("C", odd).env("EMPTY", "")).await.unwrap();
    assert_eq!(output.stdout.text(), format!("a|spec|{odd}|cat|mine||"), "{output:?}");
    assert_eq!(stdout(&sandbox, "echo $C").await, "spec\n", "a command's variables end with it");

    stdout(&sandbox, "mkdir bin; printf '#!/bin/sh\\necho found' >bin/tool; chmod +x bin/tool").await;
    let by_path = Command::new(["tool"]).env("PATH", format!("{}/bin", sandbox.workspace()));
    assert_eq!(sandbox.exec(by_path).await.unwrap().stdout.text(), "found\n");
}

async fn directory_starts_at_the_workspace(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    assert_eq!(stdout(&sandbox, "pwd").await, format!("{}\n", sandbox.workspace()));
    sandbox.mkdir("-a b/'c").await.unwrap();
    let output = sandbox.exec(Command::new(["pwd"]).current_dir("-a b/'c")).await.unwrap();
    assert_eq!(output.stdout.text(), format!("{}/-a b/'c\n", sandbox.workspace()));
}

async fn failures_to_start_are_typed(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    sandbox.write("plain", "#!/bin/sh\n").await.unwrap();
    for (command, expected) in [
        (Command::new(["no-such-program"]), ErrorKind::ProgramNotFound),
        (Command::new(["./no-such-program"]), ErrorKind::ProgramNotFound),
        (Command::new(["./plain"]), ErrorKind::NotExecutable),
        (Command::new(["true"]).current_dir("missing"), ErrorKind::DirectoryNotFound),
        (Command::shell("true").current_dir("plain"), ErrorKind::DirectoryNotFound),
        (Command::new(["echo", "a\0b"]), ErrorKind::InvalidInput),
        (Command::new(["echo".to_owned(), "a".repeat(1 << 20)]), ErrorKind::TooLarge),
    ] {
        let error = sandbox.exec(command).await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_started()), (expected, false), "{error}");
    }
    assert_eq!(run(&sandbox, "no-such-program").await.termination, Termination::Exited(127));
    assert_eq!(kind(sandbox.exec(Command::new([""])).await), ErrorKind::InvalidInput);
}

async fn large_script_runs_and_is_in_no_argv(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let script = format!("{}read -r line; echo \"got $line\"", format!("# {}\n", "x".repeat(997)).repeat(2100));
    assert_eq!(sandbox.exec(Command::shell(script).stdin("input\n")).await.unwrap().stdout.text(), "got input\n");

    // The control comes last, because what supervised it may stay listed for a moment, with the marker in its argv.
    let listing = "(cat /proc/[0-9]*/cmdline || ps -ax -o command) 2>/dev/null; true";
    let marker = format!("marker-{}", fixture.unique_name());
    let script = stdout(&sandbox, &format!("{listing} # {marker}")).await;
    assert!(!script.contains(&marker));
    let control = sandbox.exec(Command::new(["sh", "-c", listing, &marker])).await.unwrap();
    assert!(control.stdout.text().contains(&marker) || !sandbox.capabilities().contains(Capability::PrivateProcesses));
}

async fn commands_run_concurrently(fixture: Fixture) {
    let sandbox = &fixture.sandbox().await;
    // Each waits for all the others, so none ends unless they all run at once.
    let all = (0..8).map(|n| async move {
        let script = format!("touch {n}; until set -- *; [ $# = 8 ]; do sleep 0.1; done; echo {n}; exit {n}");
        let output = run(sandbox, &script).await;
        assert_eq!((output.termination, &*output.stdout.text()), (Termination::Exited(n), &*format!("{n}\n")));
    });
    futures::future::join_all(all).await;
}

async fn home_and_temporary_files_work(fixture: Fixture) {
    let script = r#"mkdir -p "$HOME/.cache" && whoami >/dev/null && made=$(mktemp) &&
        printf '#!/bin/sh\necho ran' >"$made" && chmod +x "$made" && "$made""#;
    assert_eq!(stdout(&fixture.sandbox().await, script).await, "ran\n");
}

async fn usage_is_reported_or_absent(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let script = "dd if=/dev/zero of=/dev/null bs=41943040 count=1; i=0; while [ $i -lt 50000 ]; do i=$((i+1)); done";
    let report = run(&sandbox, script).await.report;
    if sandbox.capabilities().contains(Capability::UsageReport) {
        assert!(!report.cpu_time.unwrap().is_zero() && report.peak_memory.unwrap().as_bytes() > 32 << 20, "{report:?}");
    } else {
        // A backend may know a part of it, but must not make the rest up.
        assert!(report.cpu_time.is_none_or(|time| !time.is_zero()), "{report:?}");
        assert!(report.peak_memory.is_none_or(|peak| peak.as_bytes() > 32 << 20), "{report:?}");
    }
}
