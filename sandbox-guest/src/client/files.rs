//! File operations. A small one is a single round trip.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use sandbox_core::backend::{ByteStream, Upload};
use sandbox_core::util::excerpt;
use sandbox_core::{Entry, Error, ErrorKind, Metadata, Result};

use super::channel::Channel;
use super::connection::Connection;
use super::errors::failed;
use super::slot::{Arrival, Last};
use crate::wire::{CHUNK, Field, FileOp, Malformed, Message, Stat};

/// `PATH_MAX`, which also keeps the request within a frame.
const MAX_PATH: usize = 4096;
/// The encoding of a [`Stat`] with the longest name that any file system allows.
const MAX_STAT: usize = 1100;

pub(super) struct Job {
    channel: Channel,
    verb: &'static str,
    path: String,
}

impl Job {
    pub(super) fn start(connection: &Arc<Connection>, path: &str, op: FileOp) -> Result<Self> {
        Self::start_with(connection, path, op, &[])
    }

    fn start_with(connection: &Arc<Connection>, path: &str, op: FileOp, following: &[Message]) -> Result<Self> {
        let (verb, other_path): (_, &[u8]) = match op {
            FileOp::Read => ("read", b""),
            FileOp::Write => ("write", b""),
            FileOp::Stat => ("describe", b""),
            FileOp::List => ("list", b""),
            FileOp::MakeDir => ("make", b""),
            FileOp::Remove => ("remove", b""),
            FileOp::Rename { to } => ("rename", to),
            FileOp::Pack => ("pack", b""),
            FileOp::Unpack => ("unpack into", b""),
            FileOp::Access { .. } => ("use", b""),
        };
        if path.len().max(other_path.len()) >= MAX_PATH {
            return Err(Error::invalid(format!("cannot {verb} {}: a path may take 4095 bytes", excerpt(path))));
        }
        let channel = connection.request(&[&[Message::File { path: path.as_bytes(), op }], following].concat())?;
        Ok(Self { channel, verb, path: path.to_owned() })
    }

    async fn next(&self) -> Result<Option<Bytes>> {
        match self.channel.receive().await? {
            Arrival::Data { bytes, .. } => Ok(Some(bytes)),
            Arrival::Last(Last::Done) => Ok(None),
            Arrival::Last(Last::Failed { step, errno, detail }) => {
                Err(failed(&format!("{} {}", self.verb, excerpt(&self.path)), &step, errno, &detail))
            }
            _ => Err(self.channel.unexpected()),
        }
    }

    /// Waits for the end of an operation that sends nothing.
    pub(super) async fn finish(&self) -> Result<()> {
        self.next().await?.map_or(Ok(()), |_| Err(self.channel.unexpected()))
    }

    /// Waits for the first answer, so that a missing file is this call's error rather than the stream's.
    pub(super) async fn download(self) -> Result<ByteStream> {
        let first = self.next().await?;
        let rest = stream::try_unfold(self, |job| async { Ok(job.next().await?.map(|bytes| (bytes, job))) });
        Ok(stream::iter(first.map(Ok)).chain(rest).boxed())
    }

    /// The guest commits only at `Eof`, so an upload that fails or is dropped changes nothing.
    pub(super) async fn upload(connection: &Arc<Connection>, path: &str, op: FileOp<'_>, upload: Upload) -> Result<()> {
        let mut chunks = upload.chunks.fuse();
        // Content that is small and at hand leaves together with the request.
        let mut head = Vec::new();
        let mut size = 0;
        while size <= CHUNK
            && let Some(Some(chunk)) = chunks.try_next().now_or_never().transpose()?
        {
            size += chunk.len().max(64);
            head.push(chunk);
        }
        if chunks.is_done() {
            let data = head.iter().map(|bytes| Message::Data { stderr: false, bytes });
            let following: Vec<_> = data.chain([Message::Eof]).collect();
            return Self::start_with(connection, path, op, &following)?.finish().await;
        }
        let job = Self::start(connection, path, op)?;
        let mut chunks = stream::iter(head).map(Ok).chain(chunks);
        let feed = async {
            while let Some(chunk) = chunks.try_next().await? {
                job.channel.send(&chunk).await?;
                tokio::task::coop::consume_budget().await;
            }
            job.channel.notify(Message::Eof)?;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            finished = job.finish() => finished,
            failure = feed => failure,
        }
    }

    pub(super) async fn stat(&self) -> Result<Metadata> {
        let mut entries = self.records(1, |name| name.is_empty()).await?;
        entries.pop().map(|entry| entry.metadata).ok_or_else(|| self.channel.unexpected())
    }

    pub(super) async fn list(&self) -> Result<Vec<Entry>> {
        let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0);
        self.records(Entry::MAX_LISTED, is_name).await
    }

    async fn records(&self, limit: usize, is_name: impl Fn(&[u8]) -> bool) -> Result<Vec<Entry>> {
        let bad = || self.channel.reject(Malformed("a file's description"));
        let (mut entries, mut pending) = (Vec::new(), Vec::new());
        while let Some(bytes) = self.next().await? {
            pending.extend_from_slice(&bytes);
            let (mut rest, mut ahead) = (&pending[..], &pending[..]);
            while let Ok(stat) = Stat::take(&mut ahead) {
                if !is_name(stat.name) || rest.len() - ahead.len() > MAX_STAT {
                    return Err(bad());
                }
                entries.push(Entry::new(String::from_utf8_lossy(stat.name), metadata(&stat)));
                rest = ahead;
            }
            if rest.len() > MAX_STAT || (limit == 1 && entries.len() > 1) {
                return Err(bad());
            }
            if entries.len() > limit {
                let path = excerpt(&self.path);
                let message = format!("cannot list {path}: it has over {limit} entries; use `find` in a command");
                return Err(Error::new(ErrorKind::TooLarge, message));
            }
            pending.drain(..pending.len() - rest.len());
        }
        if pending.is_empty() { Ok(entries) } else { Err(bad()) }
    }
}

fn metadata(stat: &Stat) -> Metadata {
    let since_epoch = Duration::new(stat.modified.max(0).unsigned_abs(), stat.modified_nanos.min(999_999_999));
    Metadata::from_stat(stat.mode, stat.size, UNIX_EPOCH.checked_add(since_epoch).unwrap_or(UNIX_EPOCH))
}
