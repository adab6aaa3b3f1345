//! Session bindings, tickets and slots in Redis.

use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, RedisError};
use sandbox_core::agent::SessionStore;
use sandbox_core::{Error, ErrorKind, Result};
use tokio::sync::Mutex;
use tokio::time::timeout;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Redis refuses an expiry that overflows its clock.
const LONGEST_LIFETIME: Duration = Duration::from_hours(100 * 365 * 24);

const REPLACE: &str = "if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) return 1";
const REMOVE: &str = "if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end return redis.call('DEL', KEYS[1])";

/// A [`SessionStore`] in Redis, for a service with several replicas.
///
/// It holds one connection and makes it again after a failure. Every key has an expiry. While Redis is out of reach,
/// each call fails as [`Unavailable`](ErrorKind::Unavailable).
///
/// ```no_run
/// # use std::sync::Arc;
/// # use sandbox_core::{Runner, agent::Sessions};
/// # use sandbox_store::RedisSessionStore;
/// # async fn example(runner: Runner) -> sandbox_core::Result<()> {
/// let store = RedisSessionStore::connect("redis://:password@redis.example.com:6379/0").await?;
/// let sessions = Sessions::new(runner, Arc::new(store));
/// # Ok(()) }
/// ```
pub struct RedisSessionStore {
    client: Client,
    connection: Mutex<Option<MultiplexedConnection>>,
    prefix: String,
    timeout: Duration,
}

impl RedisSessionStore {
    /// Connects to `redis://[[user]:password@]host[:port][/database]` or `redis+unix:///path`.
    pub async fn connect(url: &str) -> Result<Self> {
        // The URL may hold a password, so it is in no message.
        let client = Client::open(url).map_err(|error| {
            Error::invalid("the Redis URL cannot be used; write it like redis://:password@host:6379/0")
                .with_source(error)
        })?;
        let store =
            Self { client, connection: Mutex::default(), prefix: "sandbox-runner:".into(), timeout: DEFAULT_TIMEOUT };
        store.call::<()>(&redis::cmd("PING")).await?;
        Ok(store)
    }

    /// Starts every key with this in place of `sandbox-runner:`.
    #[must_use]
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Fails a call that takes longer than this. The default is 10 seconds.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    fn key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    async fn call<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        let attempts = async {
            match self.attempt(command).await {
                // A connection that broke while idle shows it only now. If the first attempt did arrive, the second
                // finds its condition false and answers no, which callers take as having lost a race.
                Err(error) if error.is_connection_dropped() => self.attempt(command).await,
                outcome => outcome,
            }
        };
        match timeout(self.timeout, attempts).await {
            Ok(outcome) => outcome.map_err(|error| self.failure(error)),
            Err(_) => {
                // A connection that has gone silent would stay so. If it is locked, a new one is being made.
                if let Ok(mut connection) = self.connection.try_lock() {
                    *connection = None;
                }
                Err(self.failure(std::io::Error::from(std::io::ErrorKind::TimedOut).into()))
            }
        }
    }

    async fn attempt<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, RedisError> {
        let outcome = command.query_async(&mut self.connected().await?).await;
        if outcome.is_err() {
            // Also after an error reply: a server demoted by a failover stays connected and refuses writes.
            *self.connection.lock().await = None;
        }
        outcome
    }

    async fn connected(&self) -> Result<MultiplexedConnection, RedisError> {
        let mut held = self.connection.lock().await;
        if let Some(connection) = &*held {
            return Ok(connection.clone());
        }
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connection = self.client.get_multiplexed_async_connection_with_config(&config).await?;
        Ok(held.insert(connection).clone())
    }

    fn failure(&self, error: RedisError) -> Error {
        let address = self.client.get_connection_info().addr();
        let refused = error.kind() == redis::ErrorKind::AuthenticationFailed
            || matches!(error.code(), Some("NOAUTH" | "NOPERM" | "WRONGPASS"));
        let (kind, remedy) = if refused {
            (ErrorKind::Forbidden, "check the URL's user and password, and allow PING, GET, SET, DEL and EVAL")
        } else {
            (ErrorKind::Unavailable, "check that it is up and is a writable primary, then try again")
        };
        Error::new(kind, format!("cannot use Redis at {address} ({error}); {remedy}"))
    }
}

impl fmt::Debug for RedisSessionStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("RedisSessionStore")
            .field("address", &self.client.get_connection_info().addr().to_string())
            .field("prefix", &self.prefix)
            .finish_non_exhaustive()
    }
}

#[async_trait]
impl SessionStore for RedisSessionStore {
    async fn get(&self, key: &str) -> Result<Option<String>> {
        self.call(redis::cmd("GET").arg(self.key(key))).await
    }

    async fn put_if(&self, key: &str, expected: Option<&str>, value: &str, lifetime: Duration) -> Result<bool> {
        let (key, millis) = (self.key(key), lifetime.min(LONGEST_LIFETIME).as_millis().max(1) as u64);
        match expected {
            None => self.call(redis::cmd("SET").arg((key, value, "NX", "PX", millis))).await,
            Some(expected) => self.call(redis::cmd("EVAL").arg((REPLACE, 1, key, expected, value, millis))).await,
        }
    }

    async fn remove_if(&self, key: &str, expected: &str) -> Result<bool> {
        self.call(redis::cmd("EVAL").arg((REMOVE, 1, self.key(key), expected))).await
    }
}
