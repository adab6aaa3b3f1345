//! Starts guests, and runs commands to their end.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use sandbox_core::Result;
use sandbox_core::backend::{Exit, ExitStatus, Instance, Program, RawEvent, RawProcess, SpawnRequest, Upload};
use sandbox_guest::{Binary, Client, ClientConfig, Launch, Transport};
use tempfile::TempDir;
use tokio::process::{Child, Command};

pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// The embedded guest, as the build script left it. Executing a file that a test had just written could meet a
/// descriptor that another test's child still holds.
pub(crate) fn program() -> PathBuf {
    let program = Path::new(env!("OUT_DIR")).join(std::env::consts::ARCH);
    assert_eq!(std::fs::read(&program).unwrap(), Binary::for_host().unwrap().bytes());
    program
}

pub(crate) fn config() -> ClientConfig {
    ClientConfig::new("test").handshake_timeout(PATIENCE).silence_limit(PATIENCE)
}

pub(crate) fn transport(child: &mut Child) -> Transport {
    Transport::new(child.stdout.take().unwrap(), child.stdin.take().unwrap())
}

pub(crate) fn piped(command: &mut Command) -> Child {
    command.env_clear().stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap()
}

pub(crate) struct Guest {
    pub(crate) client: Client,
    pub(crate) child: Child,
    pub(crate) folder: TempDir,
}

impl Guest {
    /// A guest that is an ordinary child process, with nothing confined.
    pub(crate) async fn plain() -> Self {
        Self::start(Command::new(program()).args(Launch::new().arguments()), config()).await
    }

    pub(crate) async fn start(command: &mut Command, config: ClientConfig) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&folder, std::fs::Permissions::from_mode(0o777)).unwrap();
        let mut child = piped(command);
        let client = Client::connect(transport(&mut child), config).await.unwrap();
        Self { client, child, folder }
    }

    pub(crate) fn path(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().to_owned()
    }

    pub(crate) async fn sh(&self, script: &str) -> Ran {
        finish(self.spawn(script).await).await
    }

    pub(crate) async fn spawn(&self, script: &str) -> RawProcess {
        self.client.spawn(self.request(script)).await.unwrap()
    }

    pub(crate) fn request(&self, script: &str) -> SpawnRequest {
        let mut request = shell(script);
        request.directory = self.path("");
        request
    }

    pub(crate) async fn write(&self, name: &str, content: impl Into<Bytes>) -> Result<()> {
        self.client.write(&self.path(name), Upload::from_bytes(content.into())).await
    }

    pub(crate) async fn read(&self, name: &str) -> Result<Vec<u8>> {
        Ok(self.client.read(&self.path(name)).await?.try_collect::<Vec<_>>().await?.concat())
    }
}

pub(crate) fn shell(script: &str) -> SpawnRequest {
    SpawnRequest::new(Program::Shell(script.to_owned()))
}

pub(crate) fn argv(words: &[&str]) -> SpawnRequest {
    SpawnRequest::new(Program::Argv(words.iter().map(|word| word.to_string()).collect()))
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    pub(crate) exit: Exit,
}

impl Ran {
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.exit.status, ExitStatus::Code(0), "{self:?}");
        self.stdout
    }
}

pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it took too long")
}

pub(crate) async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    soon(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

pub(crate) async fn finish(mut process: RawProcess) -> Ran {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    loop {
        match soon(process.events.next()).await.unwrap().unwrap() {
            RawEvent::Stdout(bytes) => stdout.extend_from_slice(&bytes),
            RawEvent::Stderr(bytes) => stderr.extend_from_slice(&bytes),
            RawEvent::Exit(exit) => {
                let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
                return Ran { stdout, stderr, exit };
            }
        }
    }
}

/// Reads output until it ends with a newline.
pub(crate) async fn line(process: &mut RawProcess) -> String {
    let mut text = String::new();
    while !text.ends_with('\n') {
        match soon(process.events.next()).await.unwrap().unwrap() {
            RawEvent::Stdout(bytes) => text.push_str(&String::from_utf8_lossy(&bytes)),
            other => panic!("expected a line, got {other:?} after {text:?}"),
        }
    }
    text.trim_end().to_owned()
}

pub(crate) fn exists(pid: &str) -> bool {
    Path::new("/proc").join(pid.trim()).exists()
}
