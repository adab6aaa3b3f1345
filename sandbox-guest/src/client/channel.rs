//! The handle to one request. Dropping it before its end abandons the request.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use sandbox_core::util::lock;
use sandbox_core::{Error, Result};

use super::connection::{Connection, Shared, State};
use super::errors::malformed;
use super::slot::{Arrival, Last, Slot};
use crate::wire::{CHUNK, Malformed, Message};

/// One task may receive while another sends.
pub(super) struct Channel {
    shared: Arc<Shared>,
    pub(super) id: u32,
    /// `None` for the proxy's connections, which must not keep the stream open.
    _connection: Option<Arc<Connection>>,
}

impl Channel {
    pub(super) fn new(shared: Arc<Shared>, id: u32, connection: Option<Arc<Connection>>) -> Self {
        Self { shared, id, _connection: connection }
    }

    fn with_slot<T>(&self, act: impl FnOnce(&mut Slot, &Option<Error>) -> T) -> T {
        let State { slots, ended, .. } = &mut *lock(&self.shared.state);
        act(slots.get_mut(&self.id).expect("a slot lives as long as its channel"), ended)
    }

    /// What has arrived is given out even after the stream has ended.
    pub(super) fn poll_receive(&self, context: &mut Context) -> Poll<Result<Arrival>> {
        let (arrival, credit) = ready!(self.with_slot(|slot, ended| match (slot.pop(), ended) {
            (Some(arrival), _) => Poll::Ready(Ok((arrival, slot.acknowledge()))),
            (None, Some(error)) => Poll::Ready(Err(error.clone().after_start())),
            (None, None) => {
                slot.reader = Some(context.waker().clone());
                Poll::Pending
            }
        }))?;
        if let Some(bytes) = credit {
            self.shared.send(self.id, &[Message::Credit { bytes }]);
        }
        Poll::Ready(Ok(arrival))
    }

    pub(super) async fn receive(&self) -> Result<Arrival> {
        poll_fn(|context| self.poll_receive(context)).await
    }

    /// The answer to a request that has no payload.
    pub(super) async fn answer(&self) -> Result<Last> {
        match self.receive().await? {
            Arrival::Last(last) => Ok(last),
            _ => Err(self.unexpected()),
        }
    }

    /// Sends as much as the credit allows. Zero means that the other end takes no more.
    pub(super) fn poll_send(&self, context: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        ready!(lock(&self.shared.outbox).poll_room(context));
        let count = ready!(self.with_slot(|slot, ended| match ended {
            _ if slot.last.is_some() || slot.input_closed => Poll::Ready(Ok(0)),
            Some(error) => Poll::Ready(Err(error.clone().after_start())),
            None if slot.credit == 0 => {
                slot.writer = Some(context.waker().clone());
                Poll::Pending
            }
            None => {
                let count = bytes.len().min(slot.credit).min(CHUNK);
                slot.credit -= count;
                Poll::Ready(Ok(count))
            }
        }))?;
        if count > 0 {
            self.shared.send(self.id, &[Message::Data { stderr: false, bytes: &bytes[..count] }]);
        }
        Poll::Ready(Ok(count))
    }

    /// Sends all of it, or what the other end takes before it stops reading.
    pub(super) async fn send(&self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            match poll_fn(|context| self.poll_send(context, bytes)).await? {
                0 => break,
                count => bytes = &bytes[count..],
            }
        }
        Ok(())
    }

    /// Sends a frame that has no answer. After the request's end that succeeds and does nothing.
    pub(super) fn notify(&self, message: Message) -> Result<()> {
        if self.is_open()? {
            self.shared.send(self.id, &[message]);
        }
        Ok(())
    }

    /// Whether the last frame is still to come.
    pub(super) fn is_open(&self) -> Result<bool> {
        self.with_slot(|slot, ended| match ended {
            Some(error) if slot.last.is_none() => Err(error.clone().after_start()),
            _ => Ok(slot.last.is_none()),
        })
    }

    /// Ends the stream, since a guest that answers out of turn cannot be believed in anything else.
    pub(super) fn unexpected(&self) -> Error {
        self.reject(Malformed("an answer that does not fit its request"))
    }

    pub(super) fn reject(&self, reason: Malformed) -> Error {
        self.shared.end(malformed(reason));
        malformed(reason).after_start()
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let slot = lock(&self.shared.state).slots.remove(&self.id);
        if slot.is_some_and(|slot| slot.last.is_none()) {
            self.shared.send(self.id, &[Message::Close]);
        }
    }
}
