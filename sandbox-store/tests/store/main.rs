//! The stores, against the real databases.

#[cfg(all(feature = "redis", unix))]
mod redis;
#[cfg(feature = "sqlite")]
mod sqlite;
