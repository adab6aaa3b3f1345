//! A Redis server of the test's own, and a backend whose sandboxes are files, which several processes can share.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use sandbox_core::backend::{Attached, Instance, RawProcess, SpawnRequest, async_trait};
use sandbox_core::util::random_hex;
use sandbox_core::{
    Capabilities, Capability, Error, ErrorKind, Filter, Result, SandboxId, SandboxInfo, SandboxSpec, Swappable,
};
use sandbox_store::RedisSessionStore;
use tokio::process::{Child, Command};

pub(super) const PASSWORD: &str = "correct-horse";
pub(super) const PATIENCE: Duration = Duration::from_mins(2);

pub(super) async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < PATIENCE, "it never happened that {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub(super) fn url(folder: &Path) -> String {
    format!("redis+unix://{}/redis.sock?pass={PASSWORD}", folder.display())
}

/// Starts a server that keeps nothing on disk. It is killed when it is dropped.
pub(super) async fn start_redis(folder: &Path) -> Child {
    let server = Command::new("redis-server")
        .args(["--port", "0", "--save", "", "--requirepass", PASSWORD, "--unixsocket"])
        .arg(folder.join("redis.sock"))
        .current_dir(folder)
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .expect("redis-server is installed");
    eventually("Redis answered", async || RedisSessionStore::connect(&url(folder)).await.is_ok()).await;
    server
}

pub(super) async fn store(folder: &Path) -> RedisSessionStore {
    RedisSessionStore::connect(&url(folder)).await.unwrap().timeout(PATIENCE)
}

/// It ignores a spec's key, so that only the sessions' own care can keep a second sandbox from being made.
#[derive(Debug)]
pub(super) struct Files(pub(super) PathBuf);

impl Files {
    /// While this file exists, a sandbox is made and its maker is not yet told.
    pub(super) fn gate(&self) -> PathBuf {
        self.0.join("gate")
    }

    /// The names of the sandboxes: those that are `live`, or all that were ever `made`.
    pub(super) fn names(&self, kind: &str) -> Vec<String> {
        let names = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.filter_map(|name| Some(name.strip_prefix(kind)?.strip_prefix('-')?.to_owned())).collect()
    }

    fn info(&self, name: &str) -> Option<SandboxInfo> {
        let mut info = SandboxInfo::new(SandboxId::new(self.name(), name).unwrap());
        let labels = fs::read(self.0.join(format!("live-{name}"))).ok()?;
        (info.labels, info.detached) = (serde_json::from_slice::<BTreeMap<_, _>>(&labels).unwrap(), true);
        Some(info)
    }
}

#[async_trait]
impl Swappable for Files {
    fn name(&self) -> &str {
        "files"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::of(&[Capability::ClosedNetwork, Capability::Detach])
    }

    async fn create(&self, spec: &SandboxSpec) -> Result<Attached> {
        let name = random_hex(8);
        let made = self.0.join(format!("made-{name}"));
        fs::write(&made, serde_json::to_vec(&spec.details().labels).unwrap()).unwrap();
        fs::hard_link(made, self.0.join(format!("live-{name}"))).unwrap();
        while self.gate().exists() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        self.connect(&SandboxId::new(self.name(), &name)?).await
    }

    async fn connect(&self, id: &SandboxId) -> Result<Attached> {
        let info = self.info(id.name()).ok_or_else(|| Error::new(ErrorKind::SandboxGone, "it has gone"))?;
        Ok(Attached::new(info, self.capabilities(), Idle))
    }

    async fn list(&self, _: &Filter) -> Result<Vec<SandboxInfo>> {
        Ok(self.names("live").iter().filter_map(|name| self.info(name)).collect())
    }

    async fn destroy(&self, id: &SandboxId) -> Result<()> {
        fs::remove_file(self.0.join(format!("live-{}", id.name()))).ok();
        Ok(())
    }
}

#[derive(Debug)]
struct Idle;

#[async_trait]
impl Instance for Idle {
    async fn spawn(&self, _: SpawnRequest) -> Result<RawProcess> {
        Err(Error::new(ErrorKind::Unsupported, "this backend runs nothing"))
    }

    async fn keep_alive(&self) -> Result<()> {
        Ok(())
    }
}
