//! The stores, against the real databases.

#[cfg(feature = "sqlite")]
mod sqlite;
