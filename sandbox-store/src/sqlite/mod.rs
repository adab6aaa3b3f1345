//! The catalogue in one SQLite file.

mod schema;

use std::{
    fs::DirBuilder,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use rusqlite::{Connection, ErrorCode, OptionalExtension, Params, TransactionBehavior};
use sandbox_core::{
    Error, ErrorKind, Result,
    catalog::{AuditEvent, CatalogStore, Change, Profile, ProfileId, Write},
    util::lock,
};
use serde::de::DeserializeOwned;

/// How long a call waits for another process's transaction. Ours last milliseconds.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);

/// Keeps a catalogue in a SQLite file that any number of processes may share. Clones share one connection.
///
/// A change is on disk, with its audit event, before its call returns. An older file is migrated when it is opened,
/// and a newer one is refused as [`Corrupt`](ErrorKind::Corrupt) and left untouched.
///
/// ```no_run
/// use sandbox_core::catalog::{Catalog, CatalogConfig};
/// use sandbox_store::SqliteCatalogStore;
///
/// # async fn example() -> sandbox_core::Result<()> {
/// let store = SqliteCatalogStore::open("state/catalog.db").await?;
/// let catalog = Catalog::open(store, CatalogConfig::new()).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct SqliteCatalogStore {
    path: Arc<Path>,
    connection: Arc<Mutex<Connection>>,
}

impl SqliteCatalogStore {
    /// Opens the file, and creates it and its folders if they are missing. New folders are private to the user.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        // An absolute path is also never taken for `:memory:` or a URI.
        let path = std::path::absolute(path).map_err(|error| Error::io("cannot place the catalogue", error))?;
        blocking(move || {
            make_folder(&path)?;
            let connection = connect(&path).map_err(|fault| fault.explain(&path))?;
            Ok(Self { path: path.into(), connection: Arc::new(Mutex::new(connection)) })
        })
        .await
    }

    /// Runs `work` in one transaction, off the runtime's threads. It completes even if the caller stops waiting.
    async fn transact<T: Send + 'static>(
        &self,
        behavior: TransactionBehavior,
        work: impl FnOnce(&Connection) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T> {
        let Self { path, connection } = self.clone();
        let attempt = move || {
            let mut connection = lock(&connection);
            let transaction = connection.transaction_with_behavior(behavior)?;
            schema::check(&transaction)?;
            let result = work(&transaction)?;
            transaction.commit()?;
            Ok(result)
        };
        blocking(move || attempt().map_err(|fault: Fault| fault.explain(&path))).await
    }

    async fn records<T: DeserializeOwned + Send + 'static>(
        &self,
        query: &'static str,
        parameters: impl Params + Send + 'static,
    ) -> Result<Vec<T>> {
        self.transact(TransactionBehavior::Deferred, move |connection| {
            let mut statement = connection.prepare_cached(query)?;
            let rows = statement.query_map(parameters, |row| row.get::<_, String>(0))?;
            rows.map(|record| Ok(serde_json::from_str(&record?)?)).collect()
        })
        .await
    }
}

#[async_trait]
impl CatalogStore for SqliteCatalogStore {
    async fn get(&self, id: &ProfileId) -> Result<Option<Profile>> {
        Ok(self.records("SELECT record FROM profiles WHERE id = ?", [id.to_string()]).await?.pop())
    }

    async fn list(&self) -> Result<Vec<Profile>> {
        self.records("SELECT record FROM profiles", ()).await
    }

    async fn commit(&self, change: Change) -> Result<Option<u64>> {
        self.transact(TransactionBehavior::Immediate, move |connection| store(connection, change)).await
    }

    async fn events(&self, after: u64, limit: usize) -> Result<Vec<AuditEvent>> {
        let query = "SELECT record FROM events WHERE sequence > ? ORDER BY sequence LIMIT ?";
        self.records(query, (integer(after), integer(limit))).await
    }

    async fn builds(&self, id: &ProfileId, limit: usize) -> Result<Vec<AuditEvent>> {
        let query = "SELECT record FROM events WHERE profile = ? AND is_build ORDER BY sequence DESC LIMIT ?";
        self.records(query, (id.to_string(), integer(limit))).await
    }
}

fn store(connection: &Connection, change: Change) -> Result<Option<u64>, Fault> {
    let id = change.event.profile.to_string();
    let number = |row: &rusqlite::Row<'_>| row.get(0).map(i64::unsigned_abs);
    let revision = connection.query_row("SELECT revision FROM profiles WHERE id = ?", [&id], number).optional()?;
    let last = connection.query_row("SELECT coalesce(max(sequence), 0) FROM events", (), number)?;
    let Some(Change { write, event, .. }) = change.prepare(revision, last) else { return Ok(None) };
    match write {
        Write::Put(profile) => connection.execute(
            "INSERT OR REPLACE INTO profiles (id, revision, record) VALUES (?, ?, ?)",
            (&id, integer(profile.revision), serde_json::to_string(&profile)?),
        )?,
        Write::Delete { .. } => connection.execute("DELETE FROM profiles WHERE id = ?", [&id])?,
        Write::Keep => 0,
    };
    connection.execute(
        "INSERT INTO events (sequence, profile, is_build, record) VALUES (?, ?, ?, ?)",
        (integer(event.sequence), &id, event.build.is_some(), serde_json::to_string(&event)?),
    )?;
    Ok(Some(event.sequence))
}

fn integer(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

fn make_folder(file: &Path) -> Result<()> {
    let folder = file.parent().map(PathBuf::from).unwrap_or_default();
    let mut builder = DirBuilder::new();
    // Whoever can write the catalogue decides what agents run.
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder
        .recursive(true)
        .create(&folder)
        .map_err(|error| Error::io(format!("cannot make {}", folder.display()), error))
}

/// The rollback journal is kept over WAL: writes are rare, and the catalogue stays one file that can be copied.
fn connect(path: &Path) -> Result<Connection, Fault> {
    let mut connection = Connection::open(path)?;
    connection.busy_timeout(LOCK_TIMEOUT)?;
    connection.pragma_update(None, "synchronous", "EXTRA")?;
    schema::migrate(&mut connection)?;
    Ok(connection)
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let interrupted =
        |error| Error::new(ErrorKind::Other, "a call to the catalogue was interrupted").with_source(error);
    tokio::task::spawn_blocking(work).await.map_err(interrupted)?
}

#[derive(Debug)]
enum Fault {
    Sqlite(rusqlite::Error),
    Record(serde_json::Error),
    Later(i64),
    Foreign,
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error)
    }
}

impl From<serde_json::Error> for Fault {
    fn from(error: serde_json::Error) -> Self {
        Self::Record(error)
    }
}

impl Fault {
    fn explain(self, path: &Path) -> Error {
        const RESTORE: &str = "restore it from a copy, or move it away to start afresh";
        let (kind, cause, remedy) = match self {
            Self::Later(version) => {
                (ErrorKind::Corrupt, format!("a later release wrote it, in format {version}"), "upgrade this one")
            }
            Self::Foreign => (ErrorKind::Corrupt, "it is another program's database".into(), "choose another path"),
            Self::Record(error) => (ErrorKind::Corrupt, format!("a record is damaged ({error})"), RESTORE),
            Self::Sqlite(error) => {
                let (kind, remedy) = match error.sqlite_error_code() {
                    Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => (ErrorKind::Corrupt, RESTORE),
                    Some(ErrorCode::DatabaseBusy) => (ErrorKind::Busy, "end the program that keeps it locked"),
                    Some(ErrorCode::DiskFull) => (ErrorKind::NoSpace, "free some of its disk"),
                    Some(ErrorCode::ReadOnly | ErrorCode::PermissionDenied | ErrorCode::CannotOpen) => {
                        (ErrorKind::PermissionDenied, "check that this user may write the file and its folder")
                    }
                    _ => (ErrorKind::Unavailable, "check its disk"),
                };
                (kind, error.to_string(), remedy)
            }
        };
        Error::new(kind, format!("cannot use the catalogue {}: {cause}; {remedy}", path.display()))
    }
}
