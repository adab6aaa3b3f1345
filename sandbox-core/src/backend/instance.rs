//! One sandbox, as a backend implements it.

use std::fmt::{self, Debug};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};

use super::{RawProcess, SpawnRequest, shell_files};
use crate::{Entry, Error, ErrorKind, Metadata, Network, PortStream, Result};

/// Bytes in chunks. An error ends it, and means that what came before is incomplete.
pub type ByteStream = BoxStream<'static, Result<Bytes>>;

/// The content of a file to write.
#[non_exhaustive]
pub struct Upload {
    /// The bytes, in chunks of at most 256 KiB.
    pub chunks: ByteStream,
    /// Their total, where it is known beforehand.
    pub size: Option<u64>,
}

impl Upload {
    /// Content that is all at hand.
    pub fn from_bytes(bytes: Bytes) -> Self {
        Self { size: Some(bytes.len() as u64), ..Self::from_stream(stream::iter([Ok(bytes)])) }
    }

    /// Content of unknown size.
    pub fn from_stream(chunks: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self { chunks: crate::util::bounded_chunks(chunks).boxed(), size: None }
    }
}

impl Debug for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upload").field("size", &self.size).finish_non_exhaustive()
    }
}

fn unsupported<T>(action: &str) -> Result<T> {
    Err(Error::new(ErrorKind::Unsupported, format!("this backend cannot {action}; see its capabilities")))
}

/// A live sandbox. Only [`spawn`](Self::spawn) is required.
///
/// The file operations have defaults that run `sh`, `cat`, `stat`, `find` and `tar` inside; override them for
/// speed. Their paths are absolute and free of NUL, and they act as the commands' user, inside the confinement.
#[async_trait]
pub trait Instance: Debug + Send + Sync + 'static {
    /// Starts a command, once, and returns when it has started. The future is always driven to its end.
    ///
    /// A program or directory that is missing, or a program that cannot be executed, is an error of that kind.
    /// Any error after which the command may be running must say so with [`Error::after_start`].
    async fn spawn(&self, request: SpawnRequest) -> Result<RawProcess>;

    /// Streams a regular file, following links. Anything else is [`WrongFileType`](ErrorKind::WrongFileType).
    async fn read(&self, path: &str) -> Result<ByteStream> {
        shell_files::read(self, path).await
    }

    /// Replaces a file atomically, following links, making its parents and keeping its mode.
    ///
    /// If the upload fails or the future is dropped, the old file stays and no temporary one does.
    async fn write(&self, path: &str, upload: Upload) -> Result<()> {
        shell_files::write(self, path, upload).await
    }

    /// Describes a path, without following a link at its end.
    async fn stat(&self, path: &str) -> Result<Metadata> {
        shell_files::stat(self, path).await
    }

    /// A folder's entries in any order. More than [`Entry::MAX_LISTED`] is [`TooLarge`](ErrorKind::TooLarge).
    async fn list(&self, path: &str) -> Result<Vec<Entry>> {
        shell_files::list(self, path).await
    }

    /// Makes a folder and its parents. One that exists is success.
    async fn mkdir(&self, path: &str) -> Result<()> {
        shell_files::mkdir(self, path).await
    }

    /// Removes a file, a link, or a folder with all that it holds. A missing one is success.
    async fn remove(&self, path: &str) -> Result<()> {
        shell_files::remove(self, path).await
    }

    /// Moves a file or folder to exactly `to`, making its parents. It replaces a file there, never a folder
    /// ([`Conflict`](ErrorKind::Conflict)).
    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        shell_files::rename(self, from, to).await
    }

    /// Streams what a folder holds as a tar archive with relative names, modes, times and unfollowed links.
    async fn pack(&self, folder: &str) -> Result<ByteStream> {
        shell_files::pack(self, folder).await
    }

    /// Extracts a tar archive into a folder, which is made if it is missing. Modes and times are kept.
    async fn unpack(&self, folder: &str, archive: Upload) -> Result<()> {
        shell_files::unpack(self, folder, archive).await
    }

    /// Counts as activity against the idle limit, and fails if the sandbox is gone.
    async fn keep_alive(&self) -> Result<()> {
        self.stat("/").await.map(drop)
    }

    /// Replaces the allow-list, or closes it, and cuts the connections that it no longer admits.
    async fn set_network(&self, _network: &Network) -> Result<()> {
        unsupported("change the network of a live sandbox")
    }

    /// Kills every command and background job, and returns when they are gone. The sandbox stays usable.
    async fn stop_all(&self) -> Result<()> {
        unsupported("stop every process")
    }

    /// Attaches again to a terminal, by its [`Control::reattach_key`](super::Control::reattach_key).
    async fn reattach(&self, _key: &str) -> Result<RawProcess> {
        unsupported("attach again to a terminal")
    }

    /// Lets go of the sandbox's connections. It is called before [`destroy`](super::Swappable::destroy).
    async fn close(&self) {}

    /// Its ports, where it has [`Capability::Ports`](crate::Capability::Ports), URLs for them or a desktop.
    fn ports(&self) -> Option<&dyn Ports> {
        None
    }

    /// Its pausing, where it has [`Capability::Pause`](crate::Capability::Pause).
    fn pausing(&self) -> Option<&dyn Pausing> {
        None
    }
}

/// Reaches servers inside a sandbox.
#[async_trait]
pub trait Ports: Send + Sync {
    /// Connects to a port on the sandbox's loopback. If nothing listens, it is [`PortClosed`](ErrorKind::PortClosed).
    async fn open(&self, port: u16) -> Result<PortStream>;

    /// The URL at which the provider serves a port.
    fn url(&self, _port: u16) -> Option<String> {
        None
    }

    /// Starts the desktop if need be, and returns a stream of its RFB bytes that asks for no password.
    async fn desktop(&self) -> Result<PortStream> {
        unsupported("relay a desktop")
    }
}

/// Pauses a sandbox.
#[async_trait]
pub trait Pausing: Send + Sync {
    /// Stops the sandbox's clock and keeps its files. One that is paused already is success.
    async fn pause(&self) -> Result<()>;

    /// Makes it ready for commands again. One that is running is success.
    async fn resume(&self) -> Result<()>;
}
