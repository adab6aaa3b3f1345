//! Sessions, the pool, background processes and a model's tools.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};

use crate::{
    Capability, Command, ErrorKind, Size, Termination,
    agent::{Background, Lookup, MemorySessionStore, Origin, Pool, PoolConfig, Sessions, Tools},
    testing::fixture::{Fixture, Witness, eventually, kind, stdout},
};

cases![
    a_session_keeps_one_sandbox_through_restart_change_and_expiry,
    pooled_sandboxes_are_fresh_and_all_removed,
    background_processes_are_read_fed_and_stopped,
    tools_edit_run_and_explain,
    search_reads_the_same_regex_on_every_image,
];

async fn a_session_keeps_one_sandbox_through_restart_change_and_expiry(fixture: Fixture) {
    let (key, offered) = (fixture.unique_name(), fixture.runner().capabilities());
    let service = || Sessions::new(fixture.runner().clone(), Arc::new(MemorySessionStore::new()));
    let mut sessions = service();
    assert!(matches!(sessions.find(key).await.unwrap(), Lookup::Unknown));
    let (first, second) =
        tokio::try_join!(sessions.open(key, fixture.spec()), sessions.open(key, fixture.spec())).unwrap();
    assert_eq!(
        (first.origin, second.origin, first.sandbox.id()),
        (Origin::Created, Origin::Reused, second.sandbox.id())
    );
    first.sandbox.write("notes", "kept").await.unwrap();

    if offered.contains(Capability::Pause) {
        first.sandbox.pause().await.unwrap();
        let resumed = sessions.open(key, fixture.spec()).await.unwrap();
        assert_eq!((resumed.origin, stdout(&resumed.sandbox, "cat notes").await.as_str()), (Origin::Reused, "kept"));
    }
    if offered.contains(Capability::Detach) {
        sessions = service();
        let found = sessions.open(key, fixture.spec()).await.unwrap();
        assert_eq!((found.origin, found.sandbox.id()), (Origin::Reused, first.sandbox.id()));
    }

    let spec = fixture.spec().env("CHANGED", "yes");
    let changed = sessions.open(key, spec.clone()).await.unwrap();
    assert_eq!(changed.origin, Origin::Changed { files_kept: true });
    assert_eq!(stdout(&changed.sandbox, "cat notes; echo \" $CHANGED\"").await, "kept yes\n");

    changed.sandbox.destroy().await.unwrap();
    assert!(matches!(sessions.find(key).await.unwrap(), Lookup::Expired));
    let rebuilt = sessions.open(key, spec).await.unwrap();
    assert_eq!(rebuilt.origin, Origin::Expired { files_kept: rebuilt.sandbox.stat("notes").await.is_ok() });
    sessions.end(key).await.unwrap();
    eventually("no sandbox was left", async || fixture.runner().list(&fixture.filter()).await.unwrap().is_empty())
        .await;
}

async fn pooled_sandboxes_are_fresh_and_all_removed(fixture: Fixture) {
    let config = PoolConfig::new().ready(1).max_live(1).wait(Duration::from_mins(5));
    let pool = Pool::new(fixture.runner().clone(), config).unwrap();
    pool.warm(fixture.spec()).await.unwrap();
    for _ in 0..2 {
        let output = pool.run(fixture.spec(), Command::shell("ls -A; : >used; echo fresh")).await.unwrap();
        assert_eq!(output.stdout.text(), "fresh\n");
    }
    pool.close().await;
    assert_eq!(pool.status().live, 0);
    eventually("no sandbox was left", async || fixture.runner().list(&fixture.filter()).await.unwrap().is_empty())
        .await;
}

async fn background_processes_are_read_fed_and_stopped(fixture: Fixture) {
    let (sandbox, witness) = (fixture.sandbox().await, Witness("background"));
    let background = Background::new(&sandbox);
    let read = async |id, cursor| background.read(id, cursor, Size::mib(2), Duration::from_mins(2)).await.unwrap();
    let server = format!("{} printf '>'; read -r line; printf %s \"$line\"; sleep 3000 | cat", witness.mark());

    let id = background.start("server", Command::shell(&server)).await.unwrap();
    let prompt = read(id, 0).await;
    assert_eq!((&prompt.bytes[..], prompt.end), (&b">"[..], None));
    background.write(id, "x\n").await.unwrap();
    assert_eq!(read(id, prompt.cursor).await.bytes, b"x");
    background.stop(id).await.unwrap();
    assert!(!witness.is_alive(&sandbox).await);
    assert_eq!(kind(background.write(id, "late").await), ErrorKind::Conflict);

    let flood = background.start("flood", Command::shell("cat; seq 1 200000; exit 4")).await.unwrap();
    background.close_stdin(flood).await.unwrap();
    eventually("it ended unread", async || background.list().iter().all(|process| !process.running)).await;
    let tail = read(flood, 0).await;
    assert_eq!((tail.bytes.len(), tail.cursor, tail.missed), (1 << 20, 1_288_895, 1_288_895 - (1 << 20)));
    assert_eq!(tail.end.unwrap().0, Termination::Exited(4));
    assert_eq!(kind(background.stop(99).await), ErrorKind::NotFound);

    read(background.start("last", Command::shell(server)).await.unwrap(), 0).await;
    drop(background);
    eventually("it went with its owner", async || !witness.is_alive(&sandbox).await).await;
}

async fn answer(tools: &Tools, name: &str, arguments: Value) -> String {
    let output = tools.call(name, arguments).await.unwrap();
    if output.is_error { format!("error: {}", output.text) } else { output.text }
}

async fn tools_edit_run_and_explain(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let tools = Tools::new(&sandbox).output_limit(Size::kib(1));
    let call = async |name, arguments| answer(&tools, name, arguments).await;
    let content = "echo one\necho two >&2\nexit 1\n";
    assert_eq!(call("write_file", json!({"path": "src/t.sh", "content": content})).await, "Wrote 3 lines to src/t.sh.");
    let run = json!({"command": "sh t.sh", "cwd": "src"});
    assert_eq!(call("run_command", run.clone()).await, "one\n[stderr]\ntwo\n[Exit code 1.]");
    let edit = |old: &str, new: &str| call("edit_file", json!({"path": "src/t.sh", "old_text": old, "new_text": new}));
    let edits = tokio::join!(edit("exit 1", "exit 0"), edit("two >&2", "three"));
    assert_eq!(edits, ("Edited src/t.sh at line 3.".into(), "Edited src/t.sh at line 2.".into()));
    assert_eq!(call("run_command", run).await, "one\nthree\n[Exit code 0.]");
    assert_eq!(call("read_file", json!({"path": "src/t.sh", "start_line": 2, "end_line": 2})).await, "2\techo three");
    assert_eq!(call("list_files", json!({})).await, "src/\nsrc/t.sh (27 bytes)");

    let cut = call("run_command", json!({"command": "seq 1 9999 | tee long"})).await;
    assert!(cut.len() < 1300 && cut.contains("bytes omitted") && cut.contains("9999\n[Exit code 0.]"), "{cut}");
    assert!(
        call("read_file", json!({"path": "long"}))
            .await
            .ends_with("\n[The file goes on. Continue with start_line=156.]")
    );
    let late = call("run_command", json!({"command": "sleep 3000", "timeout_seconds": 1})).await;
    assert!(late.contains("[Timed out after 1s"), "{late}");
    for mistake in [json!({"path": "missing"}), json!({"path": "src"}), json!({"path": "long", "start_line": 10_000})] {
        assert!(call("read_file", mistake).await.starts_with("error: "));
    }
    assert!(call("run_command", json!({"command": "true", "cwd": "missing"})).await.starts_with("error: "));

    let started = call("start_process", json!({"command": "echo up; exec cat", "wait_seconds": 60})).await;
    assert_eq!(started, "Started process 1.\nup\n[Process 1 is running.]");
    let echoed = call("write_process", json!({"id": 1, "input": "ping\n", "wait_seconds": 60})).await;
    assert_eq!(echoed, "ping\n[Process 1 is running.]");
    assert_eq!(call("list_processes", Value::Null).await, "1\tRunning\techo up; exec cat");
    assert!(call("stop_process", json!({"id": 1})).await.contains("[Process 1 has ended."));
    assert!(call("read_process", json!({"id": 1, "cursor": 0})).await.starts_with("up\nping\n"));
    let halves = json!({"command": r"printf 'a\321'; read -r x; printf '\217'; cat", "wait_seconds": 60});
    assert_eq!(call("start_process", halves).await, "Started process 2.\na\n[Process 2 is running.]");
    call("write_process", json!({"id": 2, "input": "\n", "close_input": true})).await;
    let whole = async || call("read_process", json!({"id": 2, "cursor": 1})).await.starts_with("я\n");
    eventually("the character was whole", whole).await;
    assert!(call("write_file", json!({"path": "~/notes", "content": ""})).await.contains("not expanded"));

    sandbox.destroy().await.unwrap();
    assert_eq!(kind(tools.call("run_command", json!({"command": "true"})).await), ErrorKind::SandboxGone);
}

async fn search_reads_the_same_regex_on_every_image(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let make = r"mkdir -p src many node_modules; for n in $(seq 1 20); do echo nothing >many/$n; done
        printf 'port = 8080\r\nreport = x\r\n' >src/a:1.ini; printf 'Port\t=\t443' >'-b
c'; echo 'port = 1' >node_modules/m; printf 'port = 2\000' >binary";
    stdout(&sandbox, make).await;
    let tools = Tools::new(&sandbox);
    let search = async |arguments| answer(&tools, "search", arguments).await;
    let (pattern, found) = (r"\bport\s*=\s*\d+$", "src/a:1.ini:1:port = 8080");
    assert_eq!(search(json!({"pattern": pattern})).await, found);
    let both = format!("\"-b\\nc\":1:Port\t=\t443\n{found}");
    assert_eq!(search(json!({"pattern": pattern, "ignore_case": true})).await, both);
    assert_eq!(search(json!({"pattern": r"\d{4}", "glob": "*.ini"})).await, found);
    assert_eq!(search(json!({"pattern": pattern, "path": "node_modules/m"})).await, "node_modules/m:1:port = 1");
    assert_eq!(search(json!({"pattern": "absent|missing"})).await, "[No match in 23 files.]");
    assert!(search(json!({"pattern": "main("})).await.contains("unclosed group"));
}
