//! A TCP connection inside the sandbox, as a byte stream outside.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::channel::Channel;
use super::slot::{Arrival, Last};
use crate::wire::Message;

pub(super) struct Socket {
    channel: Channel,
    unread: Bytes,
    read_ended: bool,
    write_ended: bool,
}

impl Socket {
    pub(super) fn new(channel: Channel) -> Self {
        Self { channel, unread: Bytes::new(), read_ended: false, write_ended: false }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        if self.unread.is_empty() && !self.read_ended {
            match ready!(self.channel.poll_receive(context))? {
                Arrival::Data { bytes, .. } => self.unread = bytes,
                Arrival::Eof => self.read_ended = true,
                Arrival::Last(Last::Closed) => return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
                _ => return Poll::Ready(Err(self.channel.unexpected().into())),
            }
        }
        let count = self.unread.len().min(into.remaining());
        into.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let sent = if self.write_ended { 0 } else { ready!(self.channel.poll_send(context, bytes))? };
        Poll::Ready(if sent == 0 { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(sent) })
    }

    /// What was written is on its way without further help, even if this is dropped.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.write_ended, true) {
            self.channel.notify(Message::Eof)?;
        }
        Poll::Ready(Ok(()))
    }
}
