//! Commands in a terminal.

use crate::{
    Capability, Command, ErrorKind, Process, Sandbox, TerminalSize, Termination,
    testing::fixture::{Fixture, kind, read_until},
};

cases![terminal_takes_input_and_resizes, ctrl_c_interrupts, terminal_is_attached_again_or_refused];

async fn open(sandbox: &Sandbox, script: &str) -> Process {
    sandbox.spawn(Command::shell(script).terminal(TerminalSize { columns: 100, rows: 30 })).await.unwrap()
}

async fn terminal_takes_input_and_resizes(fixture: Fixture) {
    let Some(sandbox) = fixture.sandbox_with(&[Capability::Terminal]).await else { return };
    let script = r#"[ -t 0 ] && [ -t 1 ] && [ -t 2 ] && stty size >/dev/tty
        until [ "$(stty size)" = '50 132' ]; do sleep 0.1; done; echo resized
        read -r line; echo "<$line>" >&2; exit 6"#;
    let mut process = open(&sandbox, script).await;
    assert_eq!(read_until(&mut process, "\n").await, "30 100\r\n");
    process.resize(TerminalSize { columns: 132, rows: 50 }).await.unwrap();
    read_until(&mut process, "resized\r\n").await;
    process.write("typed\n").await.unwrap();
    let output = process.wait().await.unwrap();
    assert_eq!((output.termination, &*output.stdout.text()), (Termination::Exited(6), "typed\r\n<typed>\r\n"));
}

async fn ctrl_c_interrupts(fixture: Fixture) {
    let Some(sandbox) = fixture.sandbox_with(&[Capability::Terminal]).await else { return };
    let mut process = open(&sandbox, "trap 'exit 8' INT; echo ready; while :; do sleep 0.1; done").await;
    read_until(&mut process, "ready").await;
    process.write([3]).await.unwrap();
    assert_eq!(process.wait().await.unwrap().termination, Termination::Exited(8));
}

async fn terminal_is_attached_again_or_refused(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    if !sandbox.capabilities().contains(Capability::Reattach) {
        return assert_eq!(kind(sandbox.reattach("1").await), ErrorKind::Unsupported);
    }
    let mut process = open(&sandbox, r#"kept=state; echo ready; read -r line; echo "<$kept $line>"; read -r _"#).await;
    read_until(&mut process, "ready").await;
    let key = process.reattach_key().unwrap();
    process.release();
    let mut process = sandbox.reattach(&key).await.unwrap();
    process.write("again\n").await.unwrap();
    read_until(&mut process, "<state again>").await;
}
