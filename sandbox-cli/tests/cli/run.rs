use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;

use crate::user::{Running, User, docker, eventually, feed, finish};

fn check_statuses(user: &User, flags: &str) {
    let ran = user.sh(flags, "echo out; echo err >&2; exit 3");
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (3, "out\n", "err\n"));
    assert_eq!(user.sh(flags, "kill -TERM $$").code, 143);
    user.sh(&format!("{flags} --timeout 200ms"), "sleep 300").fails(124, "timed out");
    user.run(&format!("run {flags} -- no-such-program")).fails(127, "no-such-program");
    user.run(&format!("run {flags} -- /etc/passwd")).fails(126, "/etc/passwd");
    user.run(&format!("run {flags} --workspace missing -- true")).fails(125, "missing");
}

#[test]
#[ignore = "needs a host sandbox"]
fn the_exit_status_tells_how_the_command_ended() {
    check_statuses(&User::new(), "");
}

#[test]
#[ignore = "needs Docker and the test images"]
fn on_docker_it_also_tells_out_of_memory_and_names_the_image() {
    let user = User::new();
    let flags = docker();
    check_statuses(&user, &flags);
    let ran = user.run(&format!("run {flags} --memory 64m --json -- tail /dev/zero"));
    let result = ran.json();
    assert_eq!(
        (ran.code, &result["termination"], &result["backend"]),
        (137, &json!("out_of_memory"), &json!("docker"))
    );
    assert!(flags.ends_with(result["image"].as_str().unwrap()));
    user.run("run --backend docker -- true").fails(125, "not built");
}

#[test]
#[ignore = "needs a host sandbox"]
fn json_is_one_object_with_every_field() {
    let user = User::new();
    let ran = user.sh("--json", r"printf 'a\377'; head -c 3000000 /dev/zero | tr '\0' x >&2; exit 124");
    let mut result = ran.json();
    assert_eq!(
        (ran.code, &*ran.stderr, result["stderr"].take().as_str().map(|text| text.len() >> 20)),
        (124, "", Some(1))
    );
    for measured in ["duration_ms", "cpu_ms", "peak_memory_bytes"] {
        assert!(result[measured].take().is_u64(), "{measured}");
    }
    result["denied_hosts"].take();
    let expected = json!({
        "termination": "exited", "exit_code": 124, "signal": null, "stdout": "a\u{fffd}", "stdout_base64": "Yf8=",
        "stderr": null, "stdout_omitted": 0, "stderr_omitted": 3_000_000 - (1 << 20), "duration_ms": null, "cpu_ms": null,
        "peak_memory_bytes": null, "denied_hosts": null, "backend": "host", "image": null, "profile": null,
    });
    assert_eq!(result, expected);

    let result = user.sh("--json", "kill -KILL $$").json();
    assert_eq!(json!([result["termination"], result["signal"], result["exit_code"]]), json!(["signalled", 9, null]));
    assert_eq!(user.sh("--json --timeout 200ms", "sleep 300").json()["termination"], "timed_out");
    assert_eq!(user.run("run --json -- no-such-program").json()["error"]["kind"], "program_not_found");
}

#[test]
fn bad_flags_are_our_own_failure_in_either_form() {
    let user = User::new();
    for (flags, text) in [
        ("--image node:22", "node:22"),
        ("--memory lots", "not a size"),
        ("--timeout 30", "not a duration"),
        ("--allow https://a.test", "not a host rule"),
        ("--network open --allow a.test", "keep one"),
        ("--network none --allow a.test", "keep one"),
        ("--backend moon", "moon"),
        ("--no-such-flag", "--no-such-flag"),
    ] {
        user.run(&format!("run {flags} -- true")).fails(125, text);
        let ran = user.run(&format!("run --json {flags} -- true"));
        assert_eq!((ran.code, &ran.json()["error"]["kind"]), (125, &json!("invalid_input")), "{flags}");
    }
    user.run("run").fails(125, "ARGV");
    user.run("ps --no-such-flag").fails(2, "--no-such-flag");
}

#[test]
fn the_shared_flags_also_go_before_the_subcommand() {
    let user = User::new();
    user.run("--backend host run --no-such-flag -- true").fails(125, "--no-such-flag");
    user.run("--config run --backend=host ps --no-such-flag").fails(2, "--no-such-flag");
    user.run("--config missing.toml run -- true").fails(125, "missing.toml");
    user.run("--config missing.toml profile list").fails(1, "missing.toml");
}

#[test]
#[ignore = "needs a host sandbox"]
fn a_profile_on_the_host_is_refused_for_its_image_and_not_for_being_unbuilt() {
    User::new().run("run --profile node -- true").fails(125, "capability `images`");
}

#[test]
#[ignore = "needs a host sandbox"]
fn stdin_is_forwarded_and_never_waited_for() {
    let user = User::new();
    let text = "0123456789abcde\n".repeat(1 << 19);
    assert!(feed(&mut user.command("run -- cat"), text.clone().into()).ok() == text);
    assert_eq!(feed(&mut user.command("run -- head -c 2"), text.into()).ok(), "01");
    user.sh("", "test -c /dev/stdin").ok();

    let mut running = Running::start(user.command("run -- true").stdin(Stdio::piped()));
    let _still_open = running.child().stdin.take();
    running.wait().ok();
}

#[test]
#[ignore = "needs a host sandbox"]
fn output_streams_and_a_closed_pipe_ends_the_command() {
    let user = User::new();
    let mut running = Running::start(&mut user.command("run -- yes"));
    assert_eq!(running.line(), "y\n");
    drop(running.child().stdout.take());
    assert_eq!(running.wait().code, 141);
}

#[test]
#[ignore = "needs a host sandbox"]
fn a_signal_reaches_the_command_and_leaves_no_sandbox() {
    let user = User::new();
    let start = |script: &str| {
        let mut running =
            Running::start(&mut user.script("", &format!("{script}; echo up; while :; do sleep 0.1; done")));
        assert_eq!(running.line(), "up\n");
        running
    };
    let mut polite = start("trap 'exit 9' INT");
    polite.signal(Signal::INT);
    assert_eq!(polite.wait().code, 9);

    let mut stubborn = start("trap 'echo no' INT");
    stubborn.signal(Signal::INT);
    assert_eq!(stubborn.line(), "no\n");
    stubborn.signal(Signal::TERM);
    stubborn.wait().fails(143, "stopped by SIGTERM");
    assert_eq!(user.run("ps --quiet").ok(), "");

    let mut killed = start("true");
    killed.signal(Signal::KILL);
    killed.wait();
    eventually(|| user.run("gc").code == 0 && user.run("ps --json").json() == json!([]));
}

#[test]
#[ignore = "needs a host sandbox"]
fn only_the_variables_that_are_named_go_in() {
    let user = User::new();
    let mut command =
        user.script("--env A=b=c --env PASSED --env ABSENT", "echo $A $PASSED ${ABSENT-unset} ${KEPT-unset}");
    assert_eq!(finish(command.env("PASSED", "yes").env("KEPT", "secret")).ok(), "b=c yes unset unset\n");
}

#[test]
#[ignore = "needs bubblewrap"]
fn the_workspace_flags_say_what_can_be_written() {
    let user = User::new();
    std::fs::create_dir(user.path("project/.git")).unwrap();
    let writable =
        |flags| user.sh(flags, "for f in file .git/hook; do touch $f 2>/dev/null && echo $f; done; true").ok();
    assert_eq!(user.sh("", "touch stray; ls -A").ok(), "stray\n");
    assert!(!user.path("project/stray").exists());
    assert_eq!(writable("--workspace . --read-only"), "");
    assert_eq!(writable("--workspace ."), "file\n");
    assert_eq!(writable("--workspace . --allow-commits"), "file\n.git/hook\n");
}

#[test]
#[ignore = "needs bubblewrap and curl"]
fn an_allowed_host_answers_and_a_refused_one_is_reported() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi").unwrap();
        stream.read_to_end(&mut Vec::new())
    });
    let user = User::new();
    let fetch = format!("-- curl -sf http://{address}/");
    assert_eq!(user.run(&format!("run --allow {address}+private {fetch}")).ok(), "hi");
    user.run(&format!("run --allow {address} {fetch}")).fails(22, &format!("refused {address}"));
    assert_eq!(user.run(&format!("run --json --allow {address} {fetch}")).json()["denied_hosts"], json!([address]));
}
