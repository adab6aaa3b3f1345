//! A sandbox's files and folders.

use std::{
    fmt, io,
    path::Path,
    pin::Pin,
    task::{Context, Poll},
    time::SystemTime,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::io::{AsyncBufRead, AsyncRead, ReadBuf};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::{
    Copied, Error, ErrorKind, Result, Sandbox, Size, archive,
    backend::{ByteStream, Upload},
    util::{CHUNK, excerpt},
};

/// What a path names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// A FIFO, socket or device.
    Other,
}

/// What is known of a path. A link is described itself, not followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// What it is.
    pub kind: FileKind,
    /// Its size in bytes.
    pub size: u64,
    /// Its permission bits, such as `0o755`.
    pub mode: u32,
    /// When it last changed, to the second or better.
    pub modified: SystemTime,
}

impl Metadata {
    /// From the fields of `stat`, where `st_mode` holds both the type and the permissions.
    pub fn from_stat(st_mode: u32, size: u64, modified: SystemTime) -> Self {
        let kind = match st_mode & 0o170_000 {
            0o100_000 => FileKind::File,
            0o040_000 => FileKind::Folder,
            0o120_000 => FileKind::Link,
            _ => FileKind::Other,
        };
        Self { kind, size, mode: st_mode & 0o7777, modified }
    }
}

/// One thing in a folder.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its name, with U+FFFD for what is not UTF-8. It is never `.` or `..` and has no `/`.
    pub name: String,
    /// What is known of it.
    pub metadata: Metadata,
}

impl Entry {
    /// The most entries that one listing may have.
    pub const MAX_LISTED: usize = 100_000;

    /// An entry.
    pub fn new(name: impl Into<String>, metadata: Metadata) -> Self {
        Self { name: name.into(), metadata }
    }
}

/// Bytes coming out of a sandbox. A failure is an [`io::Error`] that wraps an [`Error`].
pub struct Reader(StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>);

impl AsyncRead for Reader {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncBufRead for Reader {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        Pin::new(&mut self.get_mut().0).poll_fill_buf(cx)
    }

    fn consume(mut self: Pin<&mut Self>, amount: usize) {
        Pin::new(&mut self.0).consume(amount);
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}

/// `path` as seen from the workspace. `..` is left for the sandbox to resolve, since a link changes its meaning.
pub(crate) fn absolute_path(workspace: &str, path: &str) -> Result<String> {
    if path.is_empty() || path.contains('\0') || path.len() > 4000 {
        return Err(Error::invalid(format!("the path {} must be 1 to 4000 bytes without a NUL", excerpt(path))));
    }
    let base = if path.starts_with('/') { "" } else { workspace };
    let parts: Vec<_> = base.split('/').chain(path.split('/')).filter(|part| !matches!(*part, "" | ".")).collect();
    Ok(format!("/{}", parts.join("/")))
}

fn upload(reader: impl AsyncRead + Send + 'static) -> Upload {
    Upload::from_stream(ReaderStream::with_capacity(reader, CHUNK).map_err(|error| Error::io("cannot read", error)))
}

/// File operations act as the commands' user, inside the confinement. A relative path starts at the workspace.
impl Sandbox {
    /// Reads a whole file of up to 64 MiB. [`reader`](Self::reader) streams one of any size.
    pub async fn read(&self, path: &str) -> Result<Vec<u8>> {
        const LIMIT: usize = 64 << 20;
        let mut chunks = self.instance()?.read(&self.path(path)?).await?;
        let mut content = Vec::new();
        while let Some(chunk) = chunks.try_next().await? {
            if content.len() + chunk.len() > LIMIT {
                let message = format!("{} is over 64 MiB; stream it with `reader`", excerpt(path));
                return Err(Error::new(ErrorKind::TooLarge, message));
            }
            content.extend_from_slice(&chunk);
        }
        Ok(content)
    }

    /// Streams a regular file.
    pub async fn reader(&self, path: &str) -> Result<Reader> {
        self.reader_of(self.instance()?.read(&self.path(path)?).await?).await
    }

    /// Writes a file atomically, making its parents. An existing file keeps its mode.
    pub async fn write(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let upload = Upload::from_bytes(Bytes::copy_from_slice(content.as_ref()));
        self.instance()?.write(&self.path(path)?, upload).await
    }

    /// Like [`write`](Self::write), from a stream. If the stream fails, the old file stays.
    pub async fn write_from(&self, path: &str, content: impl AsyncRead + Send + 'static) -> Result<()> {
        self.instance()?.write(&self.path(path)?, upload(content)).await
    }

    /// Describes a path, without following a link at its end. A missing one is [`NotFound`](ErrorKind::NotFound).
    pub async fn stat(&self, path: &str) -> Result<Metadata> {
        self.instance()?.stat(&self.path(path)?).await
    }

    /// A folder's entries, sorted by name. There may be [`Entry::MAX_LISTED`].
    pub async fn list(&self, path: &str) -> Result<Vec<Entry>> {
        let mut entries = self.instance()?.list(&self.path(path)?).await?;
        let is_name = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(['/', '\0']);
        if let Some(entry) = entries.iter().find(|entry| !is_name(&entry.name)) {
            let message = format!("the sandbox listed {} as a name; destroy it and make another", excerpt(&entry.name));
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    /// Makes a folder and its parents. One that exists is success.
    pub async fn mkdir(&self, path: &str) -> Result<()> {
        self.instance()?.mkdir(&self.path(path)?).await
    }

    /// Removes a file, a link, or a folder with all that it holds. A missing one is success.
    pub async fn remove(&self, path: &str) -> Result<()> {
        let path = self.path(path)?;
        if path.ends_with("/..") || Path::new(self.workspace()).starts_with(&path) {
            let message = format!("{} is or holds the workspace; remove its entries by name", excerpt(&path));
            return Err(Error::invalid(message));
        }
        self.instance()?.remove(&path).await
    }

    /// Moves a file or folder to exactly `to`, making its parents. It replaces a file there, never a folder.
    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.instance()?.rename(&self.path(from)?, &self.path(to)?).await
    }

    /// Streams what a folder holds as a tar archive. Its names and links are as untrusted as the sandbox.
    pub async fn pack(&self, folder: &str) -> Result<Reader> {
        self.reader_of(self.instance()?.pack(&self.path(folder)?).await?).await
    }

    /// Extracts a tar archive into a folder, which is made if it is missing.
    pub async fn unpack(&self, folder: &str, archive: impl AsyncRead + Send + 'static) -> Result<()> {
        self.instance()?.unpack(&self.path(folder)?, upload(archive)).await
    }

    /// Copies what a folder of this machine holds into one of the sandbox. Links are copied, never followed.
    pub async fn copy_in(&self, local: impl AsRef<Path>, folder: &str) -> Result<Copied> {
        let (instance, folder) = (self.instance()?, self.path(folder)?);
        let (chunks, packed) = archive::pack(local.as_ref())?;
        instance.unpack(&folder, Upload::from_stream(chunks)).await?;
        packed.await
    }

    /// Copies what a folder of the sandbox holds into one of this machine, up to `limit` bytes of content.
    ///
    /// Nothing outside `local` is read or written. Links that lead out of it, special files, and changes to a `.git`
    /// that it already has are left out, and named in [`Copied::skipped`]. After an error, part may have been copied.
    pub async fn copy_out(&self, folder: &str, local: impl AsRef<Path>, limit: Size) -> Result<Copied> {
        let archive = tokio_util::io::SyncIoBridge::new(self.pack(folder).await?);
        let local = local.as_ref().to_owned();
        // The blocking task reads on when this future is dropped, unless its source then fails.
        let wanted = std::sync::Arc::new(());
        let archive = archive::WhileWanted(archive, std::sync::Arc::downgrade(&wanted));
        archive::blocking(move || archive::extract(archive, &local, limit)).await
    }

    fn path(&self, path: &str) -> Result<String> {
        absolute_path(self.workspace(), path)
    }

    /// Waits for the first chunk, so that a missing file is an error of the call and not of a later read.
    async fn reader_of(&self, mut chunks: ByteStream) -> Result<Reader> {
        let Some(first) = chunks.try_next().await? else {
            return Ok(Reader(StreamReader::new(futures::stream::empty().boxed())));
        };
        let sandbox = self.clone();
        let chunks = futures::stream::iter([Ok(first)]).chain(chunks).map_err(move |error| {
            let _alive_while_it_is_read = &sandbox;
            io::Error::from(error)
        });
        Ok(Reader(StreamReader::new(chunks.fuse().boxed())))
    }
}
