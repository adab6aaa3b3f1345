//! Making, listing and destroying sandboxes. Each is a folder, and the processes that carry its mark.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use sandbox_runner::backend::{Attached, Env, Instance, Program, RawProcess, SpawnRequest, async_trait};
use sandbox_runner::{
    Capabilities, Capability, Error, ErrorKind, Filter, Network, Result, SandboxId, SandboxInfo, SandboxSpec, Swappable,
};
use tokio::process::Command;
use tokio::sync::RwLock;

use crate::process::{self, MARK};

const SYSTEM: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc"];

#[derive(Debug, Default)]
pub(crate) struct Jails(Mutex<BTreeMap<SandboxId, Jail>>);

#[derive(Clone, Debug)]
struct Jail {
    info: SandboxInfo,
    folder: PathBuf,
    env: Env,
    network: Network,
    commands: Arc<AtomicU64>,
    /// Held for reading while a command starts, so that none slips past `destroy`.
    destroyed: Arc<RwLock<bool>>,
}

fn gone() -> Error {
    Error::new(ErrorKind::SandboxGone, "the jail has been destroyed; make another")
}

#[async_trait]
impl Swappable for Jails {
    fn name(&self) -> &str {
        "jail"
    }

    /// The runner refuses any spec that needs more, so nothing below has to check.
    fn capabilities(&self) -> Capabilities {
        Capabilities::of(&[Capability::ClosedNetwork, Capability::OpenNetwork, Capability::ReadOnlyRoot])
    }

    async fn create(&self, spec: &SandboxSpec) -> Result<Attached> {
        let failure = |error| Error::io("cannot make the jail's folders", error);
        let folder = tempfile::Builder::new().prefix("jail").rand_bytes(16).tempdir().map_err(failure)?;
        for name in ["workspace", "tmp/home", "tmp/cache", "scripts"] {
            std::fs::create_dir_all(folder.path().join(name)).map_err(failure)?;
        }
        let id = SandboxId::new(self.name(), &folder.path().file_name().unwrap_or_default().to_string_lossy())?;
        let jail = Jail {
            info: SandboxInfo::created_from(id.clone(), spec),
            folder: folder.keep(),
            env: spec.details().environment("/tmp/cache"),
            network: spec.details().network.clone(),
            commands: Arc::default(),
            destroyed: Arc::default(),
        };
        self.0.lock().unwrap().insert(id.clone(), jail);
        self.connect(&id).await
    }

    async fn connect(&self, id: &SandboxId) -> Result<Attached> {
        let jail = self.0.lock().unwrap().get(id).cloned().ok_or_else(gone)?;
        Ok(Attached::new(jail.info.clone(), self.capabilities(), jail))
    }

    async fn list(&self, _: &Filter) -> Result<Vec<SandboxInfo>> {
        Ok(self.0.lock().unwrap().values().map(|jail| jail.info.clone()).collect())
    }

    async fn destroy(&self, id: &SandboxId) -> Result<()> {
        let Some(jail) = self.0.lock().unwrap().get(id).cloned() else { return Ok(()) };
        let mut destroyed = jail.destroyed.write().await;
        if !std::mem::replace(&mut *destroyed, true) {
            process::kill_marked(&format!("{}/", id.name())).await;
            // A command may have left a folder that even its owner cannot write to.
            let removal =
                Command::new("sh").args(["-c", r#"chmod -R u+rwx "$0"; rm -r "$0""#]).arg(&jail.folder).status();
            removal.await.map_err(|error| Error::io("cannot remove the jail's folder", error))?;
            self.0.lock().unwrap().remove(id);
        }
        Ok(())
    }
}

#[async_trait]
impl Instance for Jail {
    async fn spawn(&self, request: SpawnRequest) -> Result<RawProcess> {
        let destroyed = self.destroyed.read().await;
        if *destroyed {
            return Err(gone());
        }
        let number = self.commands.fetch_add(1, Ordering::Relaxed);
        let argv = match request.program {
            Program::Argv(argv) => argv,
            // A script may be too long for an argument, and may hold secrets that `ps` would show.
            Program::Shell(script) => {
                let path = format!("scripts/{number}");
                std::fs::write(self.folder.join(&path), script)
                    .map_err(|error| Error::io("cannot store a script", error))?;
                vec!["bash".into(), format!("/{path}")]
            }
        };

        let mark = format!("{}/{number}/", self.info.id.name());
        let mut command = Command::new("setsid");
        command.args([
            "bwrap",
            "--unshare-user",
            "--unshare-ipc",
            "--cap-drop",
            "ALL",
            "--dev",
            "/dev",
            "--proc",
            "/proc",
        ]);
        command.args((self.network != Network::Open).then_some("--unshare-net"));
        command.args(SYSTEM.iter().flat_map(|path| ["--ro-bind-try", path, path]));
        for (how, name) in [("--bind", "workspace"), ("--bind", "tmp"), ("--ro-bind", "scripts")] {
            command.arg(how).arg(self.folder.join(name)).arg(format!("/{name}"));
        }
        // The caller's variables are set by bubblewrap, since `LD_PRELOAD` would otherwise act on it, outside the jail.
        command.env_clear().envs([("PATH", "/usr/bin:/bin"), ("HOME", "/tmp/home"), (MARK, &mark)]);
        command.args(self.env.iter().chain(request.env.iter()).flat_map(|(name, value)| ["--setenv", name, value]));
        command.args(["--remount-ro", "/", "/bin/sh", "-c", process::LAUNCHER, "sh", &request.directory]).args(argv);
        process::start(command, request.stdin, mark).await
    }
}
