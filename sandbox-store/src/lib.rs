//! Stores for sandbox-runner that outlast a process. Each is behind the feature of its name.
#![forbid(unsafe_code)]

#[cfg(feature = "sqlite")]
mod sqlite;

#[cfg(feature = "sqlite")]
pub use self::sqlite::SqliteCatalogStore;

#[cfg(feature = "redis")]
mod redis_sessions;

#[cfg(feature = "redis")]
pub use self::redis_sessions::RedisSessionStore;
