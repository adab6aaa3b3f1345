//! The layout of the database, and the steps from each version of it to the next.

use rusqlite::{Connection, TransactionBehavior};

use super::Fault;

/// Marks the file as ours, so that another program's database is never written to. It spells `sbxc`.
const APPLICATION_ID: i64 = 0x7362_7863;

/// The step at index N leads from version N to N + 1. A released step never changes.
///
/// The records are JSON. A field that an older release would drop on rewriting one also needs a new step, even an
/// empty one, so that the older release refuses the file.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE profiles (
        id TEXT PRIMARY KEY,
        revision INTEGER NOT NULL,
        record TEXT NOT NULL
    ) STRICT;
    CREATE TABLE events (
        sequence INTEGER PRIMARY KEY,
        profile TEXT NOT NULL,
        is_build INTEGER NOT NULL,
        record TEXT NOT NULL
    ) STRICT;
    CREATE INDEX builds ON events (profile, sequence) WHERE is_build;
"];

pub(super) fn migrate(connection: &mut Connection) -> Result<(), Fault> {
    apply(connection, MIGRATIONS)
}

/// Refuses a database that a later release has migrated since it was opened.
pub(super) fn check(connection: &Connection) -> Result<(), Fault> {
    version(connection, MIGRATIONS).map(drop)
}

fn apply(connection: &mut Connection, migrations: &[&str]) -> Result<(), Fault> {
    // A database that is up to date opens without a write, so a read-only one can be read.
    if version(connection, migrations)? == migrations.len() {
        return Ok(());
    }
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    for step in &migrations[version(&transaction, migrations)?..] {
        transaction.execute_batch(step)?;
    }
    transaction.pragma_update(None, "application_id", APPLICATION_ID)?;
    transaction.pragma_update(None, "user_version", migrations.len() as i64)?;
    Ok(transaction.commit()?)
}

fn version(connection: &Connection, migrations: &[&str]) -> Result<usize, Fault> {
    // One statement, so that all three come from one state of the file.
    let query = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
                 FROM pragma_application_id, pragma_user_version";
    let found: (i64, i64, i64) = connection.prepare_cached(query)?.query_row([], |row| row.try_into())?;
    match found {
        (0, 0, 0) => Ok(0),
        (APPLICATION_ID, version, _) => {
            usize::try_from(version).ok().filter(|known| *known <= migrations.len()).ok_or(Fault::Later(version))
        }
        _ => Err(Fault::Foreign),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_missing_steps_run_and_all_or_none() {
        let mut connection = Connection::open_in_memory().unwrap();
        migrate(&mut connection).unwrap();
        let next = [MIGRATIONS, &["CREATE TABLE later (a)"]].concat();
        assert!(apply(&mut connection, &[&next[..], &["NOT SQL"]].concat()).is_err());
        check(&connection).unwrap();

        apply(&mut connection, &next).unwrap();
        assert!(matches!(check(&connection), Err(Fault::Later(version)) if version == next.len() as i64));
    }
}
