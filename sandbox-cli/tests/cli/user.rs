//! A user with a home of their own, who runs the `sandbox` binary.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) struct User(TempDir);

pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ran {
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{}{}", self.stdout, self.stderr))
    }

    /// The stdout of a run that must have succeeded.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub(crate) fn fails(&self, code: i32, text: &str) {
        assert!(self.code == code && self.stderr.contains(text), "{}: {}{}", self.code, self.stdout, self.stderr);
    }
}

impl User {
    pub(crate) fn new() -> Self {
        let user = Self(tempfile::tempdir().unwrap());
        for folder in ["home", "state", "project"] {
            std::fs::create_dir(user.path(folder)).unwrap();
        }
        user
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path(name), text).unwrap();
    }

    /// The binary in the folder `project`, with none of the variables that would lead it to a provider or cluster.
    pub(crate) fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_sandbox"));
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "DOCKER_HOST"));
        command
            .env("HOME", self.path("home"))
            .env("SANDBOX_HOME", self.path("state"))
            .current_dir(self.path("project"));
        command.args(words.split_whitespace()).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn run(&self, words: &str) -> Ran {
        finish(&mut self.command(words))
    }

    pub(crate) fn script(&self, flags: &str, script: &str) -> Command {
        let mut command = self.command(&format!("run {flags} -- sh -c"));
        command.arg(script);
        command
    }

    pub(crate) fn sh(&self, flags: &str, script: &str) -> Ran {
        finish(&mut self.script(flags, script))
    }
}

pub(crate) fn finish(command: &mut Command) -> Ran {
    Running::start(command).wait()
}

pub(crate) fn feed(command: &mut Command, input: Vec<u8>) -> Ran {
    let mut running = Running::start(command.stdin(Stdio::piped()));
    let mut stdin = running.child().stdin.take().unwrap();
    std::thread::spawn(move || stdin.write_all(&input));
    running.wait()
}

pub(crate) fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "the condition never held");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A process that is killed if the test fails before it has ended.
pub(crate) struct Running(Option<Child>);

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        Self(Some(command.spawn().unwrap()))
    }

    pub(crate) fn child(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    /// One line of stdout, without reading beyond it.
    pub(crate) fn line(&mut self) -> String {
        let mut line = String::new();
        BufReader::with_capacity(1, self.child().stdout.as_mut().unwrap().by_ref()).read_line(&mut line).unwrap();
        line
    }

    pub(crate) fn signal(&mut self, signal: Signal) {
        kill_process(Pid::from_child(self.child()), signal).unwrap();
    }

    pub(crate) fn wait(mut self) -> Ran {
        let output = self.0.take().unwrap().wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ran { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            child.kill().ok();
            child.wait().ok();
        }
    }
}

/// The flags that choose Docker and the test image.
pub(crate) fn docker() -> String {
    let inspect = ["image", "inspect", "--format", "{{.Id}}", "sandbox-runner-test:debian"];
    format!(
        "--backend docker --image {}",
        finish(Command::new("docker").args(inspect).stdout(Stdio::piped())).ok().trim()
    )
}
