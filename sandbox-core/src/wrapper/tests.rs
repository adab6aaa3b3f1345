//! The scripts under this machine's shells, through a transport that has envd's habits: the end of a process waits
//! for its pipes to close.

use std::{os::unix::process::ExitStatusExt, path::Path, process::Stdio, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};
use tokio::{io::AsyncWriteExt, process::ChildStdin, sync::Mutex};
use tokio_util::io::ReaderStream;

use super::*;
use crate::{
    ErrorKind, Signal, TerminalSize,
    backend::{ExitStatus, RawEvent},
};

#[derive(Debug)]
struct Local(&'static [&'static str]);

struct Pipe(Mutex<Option<ChildStdin>>);

#[async_trait]
impl Transport for Local {
    async fn start(&self, launch: Launch) -> Result<Channel> {
        let mut child = tokio::process::Command::new(self.0[0])
            .args(&self.0[1..])
            .args(&launch.argv[1..])
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .envs(launch.env.iter())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        let input = Arc::new(Pipe(Mutex::new(child.stdin.take())));
        let stdout = ReaderStream::new(child.stdout.take().unwrap()).map(|chunk| Raw::Stdout(chunk.unwrap()));
        let stderr = ReaderStream::new(child.stderr.take().unwrap()).map(|chunk| Raw::Stderr(chunk.unwrap()));
        let end = stream::once(async move {
            let status = child.wait().await.unwrap();
            Raw::End(status.code().unwrap_or_else(|| 128 + status.signal().unwrap()))
        });
        Ok(Channel { events: stream::select(stdout, stderr).chain(end).map(Ok).boxed(), input })
    }
}

#[async_trait]
impl Input for Pipe {
    async fn write(&self, data: Bytes) -> Result<()> {
        let _ = self.0.lock().await.as_mut().unwrap().write_all(&data).await;
        Ok(())
    }

    async fn close(&self) -> Result<()> {
        self.0.lock().await.take();
        Ok(())
    }

    async fn resize(&self, _: TerminalSize) -> Result<()> {
        unreachable!("these tests open no terminal")
    }
}

fn script(text: &str) -> SpawnRequest {
    SpawnRequest::new(Program::Shell(text.into()))
}

fn argv(words: &[&str]) -> SpawnRequest {
    SpawnRequest::new(Program::Argv(words.iter().map(|word| word.to_string()).collect()))
}

async fn collect(process: &mut RawProcess) -> (ExitStatus, String, String) {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    loop {
        match process.events.next().await.unwrap().unwrap() {
            RawEvent::Stdout(bytes) => stdout.extend(bytes),
            RawEvent::Stderr(bytes) => stderr.extend(bytes),
            RawEvent::Exit(exit) => {
                return (exit.status, String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap());
            }
        }
    }
}

async fn run(wrapper: &Wrapper, request: SpawnRequest) -> (ExitStatus, String, String) {
    collect(&mut wrapper.spawn(request).await.unwrap()).await
}

async fn first_line(process: &mut RawProcess) -> String {
    let mut line = String::new();
    while !line.ends_with('\n') {
        let RawEvent::Stdout(bytes) = process.events.next().await.unwrap().unwrap() else { panic!("{line}") };
        line += str::from_utf8(&bytes).unwrap();
    }
    line
}

fn is_running(pid: &str) -> bool {
    let stat = std::fs::read_to_string(Path::new("/proc").join(pid.trim()).join("stat"));
    stat.is_ok_and(|stat| !stat.contains(") Z ") && !stat.contains(") X "))
}

async fn results_are_exact(wrapper: &Wrapper) {
    let ended = |code, stdout: &str, stderr: &str| (ExitStatus::Code(code), stdout.to_owned(), stderr.to_owned());
    assert_eq!(run(wrapper, script("printf a; printf b >&2; cat; exit 3")).await, ended(3, "a", "b"));
    assert_eq!(run(wrapper, script("exec >&- 2>&-; exit 7")).await, ended(7, "", ""));
    assert_eq!(run(wrapper, script("kill -9 $$")).await, ended(137, "", ""));
    assert_eq!(run(wrapper, script("")).await, ended(0, "", ""));
    assert_eq!(run(wrapper, script("env | grep _sr_")).await, ended(1, "", ""));
    assert_eq!(run(wrapper, argv(&["printf", "%s|", "", "a b", "$x'*"])).await, ended(0, "|a b|$x'*|", ""));

    let mut request = script("echo $PATH $A");
    request.env.extend([("PATH", "/nowhere"), ("A", "1")]);
    assert_eq!(run(wrapper, request).await, ended(0, "/nowhere 1\n", ""));

    let mut request = script(&format!("# {}\ncat; echo end", "x".repeat(2 << 20)));
    request.stdin = true;
    let mut process = wrapper.spawn(request).await.unwrap();
    process.control.write("input ".into()).await.unwrap();
    process.control.close_stdin().await.unwrap();
    assert_eq!(collect(&mut process).await, ended(0, "input end\n", ""));
}

async fn refusals_are_typed(wrapper: &Wrapper) {
    let mut lost = argv(&["true"]);
    lost.directory = "/no/such/folder".into();
    for (request, kind) in [
        (argv(&["no-such-program"]), ErrorKind::ProgramNotFound),
        (argv(&["./no-such-program"]), ErrorKind::ProgramNotFound),
        (argv(&["etc/passwd"]), ErrorKind::NotExecutable),
        (argv(&["/etc"]), ErrorKind::NotExecutable),
        (lost, ErrorKind::DirectoryNotFound),
    ] {
        let error = wrapper.spawn(request).await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_started()), (kind, false), "{error}");
    }
}

async fn only_the_stopped_tree_ends(wrapper: &Wrapper) {
    let mut starter = wrapper.spawn(script("sleep 600 & echo $!")).await.unwrap();
    let (_, server, _) = collect(&mut starter).await;
    assert!(!starter.control.stop(Duration::ZERO).await.unwrap(), "a finished command has nothing to stop");

    let hiding = "trap '' TERM; (env -i setsid sleep 600 & echo $!); sleep 600";
    let mut process = wrapper.spawn(script(hiding)).await.unwrap();
    let hidden = first_line(&mut process).await;
    assert!(is_running(&hidden));
    assert!(process.control.stop(Duration::from_millis(50)).await.unwrap());
    assert!(!is_running(&hidden) && is_running(&server));
    assert_eq!(collect(&mut process).await.0, ExitStatus::Code(137));

    wrapper.stop_all().await.unwrap();
    assert!(!is_running(&server));
}

async fn signals_arrive(wrapper: &Wrapper) {
    let mut request = script("trap 'echo got; exit 5' USR1; echo ready; while :; do read -r -t 1 _; done");
    request.stdin = true;
    let mut process = wrapper.spawn(request).await.unwrap();
    first_line(&mut process).await;
    process.control.signal(Signal::User1).await.unwrap();
    assert_eq!(collect(&mut process).await, (ExitStatus::Code(5), "got\n".into(), String::new()));
}

async fn a_command_that_kills_the_wrapper_is_killed(wrapper: &Wrapper) {
    let (status, pid, _) = run(wrapper, script("echo $$; exec >&- 2>&-; kill -9 $PPID; sleep 600")).await;
    assert_eq!(status, ExitStatus::Signal(9));
    assert!(!is_running(&pid));
}

async fn contract(shell: &'static [&'static str]) {
    let wrapper = Wrapper::new(Arc::new(Local(shell)), &crate::util::random_hex(8), Env::default());
    results_are_exact(&wrapper).await;
    refusals_are_typed(&wrapper).await;
    only_the_stopped_tree_ends(&wrapper).await;
    signals_arrive(&wrapper).await;
    a_command_that_kills_the_wrapper_is_killed(&wrapper).await;
}

#[tokio::test]
async fn the_contract_holds_in_sh() {
    contract(&["/bin/sh"]).await;
}

#[tokio::test]
async fn the_contract_holds_in_bash() {
    contract(&["bash", "--posix"]).await;
}

#[tokio::test]
#[ignore = "needs busybox"]
async fn the_contract_holds_in_busybox() {
    contract(&["busybox", "sh"]).await;
}
