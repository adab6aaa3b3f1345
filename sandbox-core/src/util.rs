//! Small things that the crates of this library share. Nothing here is promised to users.

use std::{
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt, future::BoxFuture, stream};
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;

use crate::{Error, Result};

/// The most that a backend is handed in one piece.
pub const CHUNK: usize = 256 << 10;

/// Untrusted text for an error message: quoted, escaped and short.
pub fn excerpt(text: &str) -> String {
    let head = &text[..text.floor_char_boundary(200)];
    let shown: String =
        head.chars().flat_map(|c| if c.is_control() { c.escape_default().collect() } else { vec![c] }).collect();
    format!("`{shown}{}`", if head.len() < text.len() { "…" } else { "" })
}

/// Text as one word of a POSIX shell.
pub fn shell_quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Bytes as lower-case hexadecimal digits.
pub fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .map(|digit| b"0123456789abcdef"[digit as usize] as char)
        .collect()
}

/// The 64 hexadecimal digits of a SHA-256.
pub fn sha256_hex(data: impl AsRef<[u8]>) -> String {
    hex(&Sha256::digest(data))
}

/// That many random bytes from the operating system, as twice as many hexadecimal digits.
pub fn random_hex(bytes: usize) -> String {
    let mut buffer = vec![0; bytes];
    getrandom::fill(&mut buffer).expect("the operating system has a source of randomness");
    hex(&buffer)
}

/// Locks a mutex whose data stays valid if a holder panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn user_folder(xdg_variable: &str, under_home: &str) -> Result<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(home) = variable("SANDBOX_HOME") {
        return std::path::absolute(home).map_err(|error| Error::io("cannot resolve SANDBOX_HOME", error));
    }
    variable(xdg_variable)
        .filter(|path| path.is_absolute())
        .or_else(|| Some(std::env::home_dir()?.join(under_home)))
        .map(|base| base.join("sandbox-runner"))
        .ok_or_else(|| Error::invalid("this user has no home folder; set SANDBOX_HOME to a folder for stored state"))
}

/// Where state is stored: `SANDBOX_HOME`, else `sandbox-runner` in the user's state folder. It may not exist yet.
pub fn state_dir() -> Result<PathBuf> {
    user_folder("XDG_STATE_HOME", ".local/state")
}

/// Where `sandbox.toml` is: `SANDBOX_HOME`, else `sandbox-runner` in the user's config folder.
pub fn config_dir() -> Result<PathBuf> {
    user_folder("XDG_CONFIG_HOME", ".config")
}

/// Cuts bytes into pieces of at most [`CHUNK`].
pub fn pieces(mut bytes: Bytes) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || (!bytes.is_empty()).then(|| bytes.split_to(bytes.len().min(CHUNK))))
}

pub(crate) fn bounded_chunks(chunks: impl Stream<Item = Result<Bytes>>) -> impl Stream<Item = Result<Bytes>> {
    chunks.flat_map(|chunk| match chunk {
        Ok(bytes) => stream::iter(pieces(bytes).map(Ok)).left_stream(),
        Err(error) => stream::iter([Err(error)]).right_stream(),
    })
}

/// Runs `work` in the caller's task. If the caller drops this future, `work` is finished in the background and
/// its result dropped there, so a result that cleans up when dropped is never leaked half-made.
pub async fn finish_even_if_dropped<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    struct Unfinished<T: Send + 'static>(Option<BoxFuture<'static, T>>, Handle);

    impl<T: Send + 'static> Drop for Unfinished<T> {
        fn drop(&mut self) {
            if let Some(work) = self.0.take() {
                self.1.spawn(work);
            }
        }
    }

    let mut unfinished = Unfinished(Some(work.boxed()), Handle::current());
    std::future::poll_fn(|context| {
        // The future is taken out while it is polled, so that one which panics is not polled again.
        let mut work = unfinished.0.take().expect("a finished future is not polled");
        let poll = work.poll_unpin(context);
        if poll.is_pending() {
            unfinished.0 = Some(work);
        }
        poll
    })
    .await
}

/// For `#[serde(with = …)]` on a `Duration` written like `30m` or `90s`.
pub mod duration_text {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    /// Writes it.
    pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_duration(*duration))
    }

    /// Reads it.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        let text = String::deserialize(deserializer)?;
        humantime::parse_duration(text.trim()).map_err(|_| {
            Error::custom(format!("{} is not a duration: write one like `90s` or `30m`", super::excerpt(&text)))
        })
    }
}
