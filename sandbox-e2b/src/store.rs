//! What a cluster will not keep for us: Cube's traffic tokens, and the names and bases of snapshots.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use sandbox_core::{
    Error, ErrorKind, Result, Snapshot,
    util::{random_hex, sha256_hex, state_dir},
};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const FORMAT: u32 = 1;
const TOKENS: &str = "tokens";
const SNAPSHOTS: &str = "snapshots";

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    value: T,
}

/// One private file for each thing, in a folder for each cluster.
#[derive(Debug)]
pub(crate) struct Store {
    /// Its error counts only once something has to be stored.
    folder: Result<PathBuf>,
}

impl Store {
    pub(crate) fn new(folder: Option<PathBuf>, cluster: &str) -> Self {
        let folder = folder.map_or_else(|| state_dir().map(|state| state.join("e2b")), Ok);
        Self { folder: folder.map(|folder| folder.join(&sha256_hex(cluster)[..16])) }
    }

    /// Names come from the server, so they are hashed before they come near a path.
    fn path(&self, kind: &str, name: &str) -> Result<PathBuf> {
        Ok(self.folder.clone()?.join(kind).join(&sha256_hex(name)[..32]))
    }

    async fn put(&self, kind: &str, name: &str, value: impl Serialize) -> Result<()> {
        let path = self.path(kind, name)?;
        let bytes = serde_json::to_vec(&Stored { format: FORMAT, value }).unwrap_or_default();
        let action = format!("cannot write {} (`state_dir` chooses another folder)", path.display());
        unblock(move || write_private(&path, &bytes)).await.map_err(|error| Error::io(action, error))
    }

    async fn get<T: DeserializeOwned>(&self, kind: &str, name: &str) -> Result<Option<T>> {
        let path = self.path(kind, name)?;
        let shown = path.display().to_string();
        match unblock(move || fs::read(path)).await.map(|bytes| serde_json::from_slice(&bytes)) {
            Ok(Ok(Stored { format: FORMAT, value })) => Ok(Some(value)),
            Ok(_) => {
                Err(Error::new(ErrorKind::Corrupt, format!("{shown} is damaged or from a later release; upgrade")))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::io(format!("cannot read {shown}"), error)),
        }
    }

    async fn forget(&self, kind: &str, name: &str) {
        if let Ok(path) = self.path(kind, name) {
            let _ = unblock(move || fs::remove_file(path)).await;
        }
    }

    pub(crate) async fn keep_token(&self, id: &str, token: &SecretString) -> Result<()> {
        self.put(TOKENS, id, token.expose_secret()).await
    }

    pub(crate) async fn token(&self, id: &str) -> Result<Option<SecretString>> {
        Ok(self.get::<String>(TOKENS, id).await?.map(Into::into))
    }

    pub(crate) async fn forget_token(&self, id: &str) {
        self.forget(TOKENS, id).await;
    }

    /// Removes the tokens of sandboxes that expired by themselves.
    ///
    /// A token cannot be had again and a listing can miss a node, so it is also kept for `age` after it was written.
    pub(crate) async fn prune_tokens(&self, live: impl Iterator<Item = &str>, age: Duration) {
        let Ok(folder) = self.folder.clone() else { return };
        let kept: Vec<_> = live.filter_map(|id| self.path(TOKENS, id).ok()).collect();
        let _ = unblock(move || {
            for entry in fs::read_dir(folder.join(TOKENS))?.flatten() {
                let written = entry.metadata().and_then(|file| file.modified());
                if !kept.contains(&entry.path()) && written.is_ok_and(|time| time.elapsed().unwrap_or_default() > age) {
                    let _ = fs::remove_file(entry.path());
                }
            }
            Ok(())
        })
        .await;
    }

    pub(crate) async fn keep_snapshot(&self, snapshot: &Snapshot) -> Result<()> {
        self.put(SNAPSHOTS, &snapshot.id, snapshot).await
    }

    pub(crate) async fn snapshot(&self, id: &str) -> Result<Option<Snapshot>> {
        self.get(SNAPSHOTS, id).await
    }

    pub(crate) async fn forget_snapshot(&self, id: &str) {
        self.forget(SNAPSHOTS, id).await;
    }
}

async fn unblock<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (mut folders, mut file) = (fs::DirBuilder::new(), fs::OpenOptions::new());
    #[cfg(unix)]
    {
        std::os::unix::fs::DirBuilderExt::mode(&mut folders, 0o700);
        std::os::unix::fs::OpenOptionsExt::mode(&mut file, 0o600);
    }
    folders.recursive(true).create(path.parent().unwrap_or(path))?;
    let new = path.with_extension(random_hex(4));
    let written = file.write(true).create_new(true).open(&new)?.write_all(bytes).and_then(|()| fs::rename(&new, path));
    written.inspect_err(|_| drop(fs::remove_file(&new)))
}
