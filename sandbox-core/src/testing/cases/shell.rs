//! The persistent shell.

use std::time::Duration;

use crate::{
    Capability, ErrorKind, Sandbox, Size, Termination,
    agent::{Shell, ShellOutput},
    testing::fixture::{Fixture, Witness, eventually, kind, run, stdout},
};

cases![
    state_carries_over_in_one_shell_alone,
    output_and_status_are_exact,
    a_lost_shell_is_reported_and_replaced,
    a_timeout_or_a_dropped_call_ends_the_command,
    background_jobs_live_on_unheard,
    out_of_memory_is_told_from_137,
];

/// The default shell, which is bash where present, and `sh`, which is dash or BusyBox's on most images.
fn shells(sandbox: &Sandbox) -> [Shell; 2] {
    [Shell::new(sandbox), Shell::new(sandbox).program(["sh"])]
}

/// The status, stdout and stderr of a command that the shell must survive.
async fn ask(shell: &mut Shell, script: &str) -> (i32, String, String) {
    let ShellOutput { output, reset } = shell.run(script).await.unwrap_or_else(|error| panic!("`{script}`: {error:#}"));
    assert!(!reset, "`{script}`: {output:?}");
    (output.termination.shell_status(), output.stdout.to_string(), output.stderr.to_string())
}

async fn prints(shell: &mut Shell, script: &str, expected: &str) {
    assert_eq!(ask(shell, script).await, (0, expected.into(), String::new()), "`{script}`");
}

async fn state_carries_over_in_one_shell_alone(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    sandbox.write("venv/bin/activate", "export VIRTUAL_ENV=\"$PWD/venv\"\n").await.unwrap();
    let probe = r#"echo "${PWD##*/} $A $b ${VIRTUAL_ENV##*/}"; sh -c 'echo "$A"'; greet you 2>/dev/null"#;
    for mut shell in shells(&sandbox) {
        prints(&mut shell, ". venv/bin/activate; cd venv/bin; export A=1; b=2; greet() { echo \"hi $1\"; }", "").await;
        prints(&mut shell, probe, "bin 1 2 venv\n1\nhi you\n").await;
        assert_eq!(ask(&mut shell, "(exit 5)").await.0, 5);
        prints(&mut shell, "echo $?", "5\n").await;
        let (status, text, _) = ask(&mut Shell::new(&sandbox), probe).await;
        assert!(status == 127 && text.ends_with("   \n\n") && !text.starts_with("bin"), "{status} {text:?}");
    }
}

async fn output_and_status_are_exact(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    for shell in shells(&sandbox) {
        let shell = &mut shell.output_limit(Size::kib(64));
        prints(shell, "printf abc", "abc").await;
        prints(shell, r#"echo "hi!there" 'it'\''s' # and a comment"#, "hi!there it's\n").await;
        prints(shell, "cat >Makefile <<'END'\nall:\n\techo $@\nEND\ncat Makefile", "all:\n\techo $@\n").await;
        prints(shell, "", "").await;
        assert_eq!(ask(shell, "printf o; printf e >&2; false").await, (1, "o".into(), "e".into()));
        assert_eq!(ask(shell, "cat; read x").await, (1, String::new(), String::new()));
        let (status, _, complaint) = ask(shell, "echo \"abc").await;
        assert!(status != 0 && !complaint.is_empty(), "{status} {complaint:?}");
        let bytes = shell.run(r"printf 'x\n\n\ry\377\000'").await.unwrap().output.stdout;
        assert_eq!(bytes.bytes(), b"x\n\n\ry\xff\0");

        let flood = shell.run("seq 1 200000; echo cause >&2").await.unwrap().output;
        assert_eq!(flood.stdout.bytes().len() as u64 + flood.stdout.omitted(), 1_288_895);
        assert!(flood.stdout.text().ends_with("\n200000\n") && flood.stderr.text() == "cause\n", "{flood:?}");
        prints(shell, &format!("long={}; echo ${{#long}}", "x".repeat(300_000)), "300000\n").await;

        // None of these reaches the channel on which the status travels.
        prints(shell, "exec >/dev/null 2>&1 </dev/zero; echo hidden", "").await;
        assert_ne!(ask(shell, "(echo 0 >&7) || (echo 0 >&8)").await.0, 0);
        ask(shell, "set -uxv; echo() { :; }; printf() { :; }; alias command=false; PATH=; IFS=0").await;
        let (status, text, _) = ask(shell, "\\command echo still; (exit 9)").await;
        assert_eq!((status, text.as_str()), (9, "still\n"));
        assert_eq!(kind(shell.run("a\0b").await), ErrorKind::InvalidInput);
    }
}

async fn a_lost_shell_is_reported_and_replaced(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    for mut shell in shells(&sandbox) {
        for (script, status) in [("set -e; false; echo on", 1), ("exit 3", 3), ("exec true", 0), ("kill -9 $$", 137)] {
            let result = shell.run(&format!("kept=1; echo before; {script}")).await.unwrap();
            let ShellOutput { output, reset } = &result;
            assert!(*reset && output.termination.shell_status() == status, "`{script}`: {result:?}");
            assert_eq!(output.stdout.text(), "before\n");
            prints(&mut shell, "echo \"[$kept]\"", "[]\n").await;
        }
        prints(&mut shell, "set -e", "").await;
        assert!(shell.run("false").await.unwrap().reset);

        // The script runs once, in a new shell, although it was first sent to a dead one.
        let killer = "rm -f runs die dead; (until [ -e die ]; do sleep 0.1; done; kill -9 $$; : >dead) &";
        prints(&mut shell, killer, "").await;
        stdout(&sandbox, ": >die; until [ -e dead ]; do sleep 0.1; done").await;
        let result = shell.run("echo ran >>runs; cat runs").await.unwrap();
        assert!(result.reset && result.output.success() && result.output.stdout.text() == "ran\n", "{result:?}");
    }
}

async fn a_timeout_or_a_dropped_call_ends_the_command(fixture: Fixture) {
    let (sandbox, witness) = (fixture.sandbox().await, Witness("shell"));
    let script = format!("{} echo ready; echo steady >&2; sleep 3000 | cat", witness.mark());
    let mut shell = Shell::new(&sandbox);
    for seconds in [1, 4, 16, 64] {
        let ShellOutput { output, reset } = shell.run_within(&script, Duration::from_secs(seconds)).await.unwrap();
        assert!(reset && output.termination == Termination::TimedOut, "{output:?}");
        if output.stderr.text().starts_with("steady\n") || seconds == 64 {
            assert_eq!(output.stdout.text(), "ready\n");
            break;
        }
    }
    assert!(!witness.is_alive(&sandbox).await);
    prints(&mut shell, "echo next", "next\n").await;

    let script = format!("{} : >started; sleep 3000 | cat", witness.mark());
    tokio::select! {
        result = shell.run(&script) => panic!("it ended by itself: {result:?}"),
        () = eventually("the command started", async || sandbox.stat("started").await.is_ok()) => {}
    }
    eventually("the dropped command was gone", async || !witness.is_alive(&sandbox).await).await;
    assert!(shell.run("true").await.unwrap().reset);
}

async fn background_jobs_live_on_unheard(fixture: Fixture) {
    let (sandbox, witness) = (fixture.sandbox().await, Witness("job"));
    let mut shell = Shell::new(&sandbox);
    let job = "until [ -e go ]; do sleep 0.1; done; seq 1 100000 && echo noise >&2 && : >spoke; exec sleep 3000";
    prints(&mut shell, &format!("({} {job}) &\necho up", witness.mark()), "up\n").await;
    prints(&mut shell, ": >go; until [ -e spoke ]; do sleep 0.1; done; echo mine", "mine\n").await;
    assert!(witness.is_alive(&sandbox).await);
    let fifos = r#"ls -d "${TMPDIR:-/tmp}"/.shell-*"#;
    eventually("the shell had no file left", async || !run(&sandbox, fifos).await.success()).await;
    drop(shell);
    eventually("the job went with its shell", async || !witness.is_alive(&sandbox).await).await;
}

async fn out_of_memory_is_told_from_137(fixture: Fixture) {
    let spec = fixture.spec().memory(Size::mib(64));
    let Some(sandbox) = fixture.create_with(&[Capability::MemoryLimit], spec).await else { return };
    let mut shell = Shell::new(&sandbox);
    let output = shell.run("tail /dev/zero").await.unwrap().output;
    let told = sandbox.capabilities().contains(Capability::OomReport);
    assert_eq!(output.termination, if told { Termination::OutOfMemory } else { Termination::Exited(137) });
    assert_eq!(shell.run("(exit 137)").await.unwrap().output.termination, Termination::Exited(137));
}
