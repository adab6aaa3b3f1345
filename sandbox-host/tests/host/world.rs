//! A pretend home with a project, a key and a state folder, and backends that use it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sandbox_core::{Command, Runner, Sandbox, SandboxSpec, Workspace};
use sandbox_host::{HostBackend, HostConfig, Mechanism};

pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct World {
    _folder: tempfile::TempDir,
    pub(crate) home: PathBuf,
    pub(crate) name: &'static str,
    pub(crate) mechanism: Mechanism,
}

impl World {
    pub(crate) fn new(name: &'static str) -> Self {
        // macOS's own temporary folder has a path too long for a socket.
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        let world =
            Self { home: folder.path().canonicalize().unwrap(), _folder: folder, name, mechanism: mechanism(name) };
        std::fs::create_dir(world.path("project")).unwrap();
        world
    }

    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.home.join(path)
    }

    /// Writes a file in the home and returns its full path.
    pub(crate) fn plant(&self, path: &str, content: &str) -> String {
        let path = self.path(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path.to_str().unwrap().to_owned()
    }

    pub(crate) fn config(&self) -> HostConfig {
        config(self.name, &self.path("state")).home(&self.home)
    }

    pub(crate) async fn runner(&self, config: HostConfig) -> Runner {
        Runner::new(HostBackend::new(config).await.unwrap())
    }

    pub(crate) async fn sandbox(&self, spec: SandboxSpec) -> Sandbox {
        self.runner(self.config()).await.create(spec).await.unwrap()
    }

    pub(crate) fn in_project(&self) -> SandboxSpec {
        SandboxSpec::new().workspace(Workspace::Folder(self.path("project")))
    }

    /// Waits until no sandbox has a file in the state folder.
    pub(crate) async fn nothing_is_left(&self) {
        eventually("the state folder empties", || self.path("state/run").read_dir().unwrap().next().is_none()).await;
    }
}

fn mechanism(name: &str) -> Mechanism {
    match name {
        "bubblewrap" => Mechanism::Bubblewrap,
        "seatbelt" => Mechanism::Seatbelt,
        _ => Mechanism::Landlock,
    }
}

/// The settings for a mechanism as the tests name it, with the user's real home and toolchains.
pub(crate) fn config(name: &str, state: &Path) -> HostConfig {
    let config = HostConfig::new().mechanism(mechanism(name)).state_dir(state);
    match (name, std::env::var_os("SANDBOX_TEST_BWRAP")) {
        ("landlock_4", _) => config.max_landlock_abi(4),
        (_, Some(bwrap)) => config.bwrap(bwrap),
        _ => config,
    }
}

/// Runs a script that must succeed, and returns what it printed.
pub(crate) async fn sh(sandbox: &Sandbox, script: &str) -> String {
    let output = sandbox.exec(Command::shell(script)).await.unwrap();
    assert!(output.success(), "{script}\n{}\n{}{}", output.termination, output.stdout, output.stderr);
    output.stdout.text().trim_end().to_owned()
}

pub(crate) async fn succeeds(sandbox: &Sandbox, script: &str) -> bool {
    sandbox.exec(Command::shell(script)).await.unwrap().success()
}

pub(crate) async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
