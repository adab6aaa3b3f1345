//! The sending half of a stream.

use std::io;
use std::task::{Context, Poll, Waker, ready};

use super::config::Writer;
use crate::wire::{Message, WINDOW};

/// Payload waits while this much is unsent, whatever credit a guest that does not read may hand out.
const FULL: usize = 4 << 20;
/// Nothing more is read while this much is unsent, so that a guest cannot pile up answers either.
const OVERFULL: usize = 64 << 20;

/// Whoever adds frames also writes them if the stream has room, which saves waking another task for each request.
/// What is left is the driver's to write, and the stream wakes the driver alone.
pub(super) struct Outbox {
    writer: Option<Writer>,
    bytes: Vec<u8>,
    sent: usize,
    needs_flush: bool,
    failure: Option<io::Error>,
    driver: Waker,
    waiting_for_room: Vec<Waker>,
}

impl Outbox {
    pub(super) fn new(writer: Writer) -> Self {
        let (bytes, sent, needs_flush, failure, waiting_for_room) = Default::default();
        Self {
            writer: Some(writer),
            bytes,
            sent,
            needs_flush,
            failure,
            driver: Waker::noop().clone(),
            waiting_for_room,
        }
    }

    fn unsent(&self) -> usize {
        self.bytes.len() - self.sent
    }

    pub(super) fn is_overfull(&self) -> bool {
        self.unsent() > OVERFULL
    }

    pub(super) fn poll_room(&mut self, context: &Context) -> Poll<()> {
        if self.unsent() < FULL || self.writer.is_none() {
            return Poll::Ready(());
        }
        if !self.waiting_for_room.iter().any(|waker| waker.will_wake(context.waker())) {
            self.waiting_for_room.push(context.waker().clone());
        }
        Poll::Pending
    }

    pub(super) fn send(&mut self, channel: u32, messages: &[Message]) {
        if self.writer.is_none() || self.failure.is_some() {
            return;
        }
        let was_idle = self.unsent() == 0;
        messages.iter().for_each(|message| message.encode(channel, &mut self.bytes));
        let driver = self.driver.clone();
        if was_idle && let Poll::Ready(Err(error)) = self.poll_drain(&mut Context::from_waker(&driver)) {
            self.failure = Some(error);
            driver.wake();
        }
    }

    /// For the driver: writes what is left, and is ready when nothing is or writing has failed.
    pub(super) fn poll_driven(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        self.driver.clone_from(context.waker());
        match self.failure.take() {
            Some(error) => Poll::Ready(Err(error)),
            None => self.poll_drain(context),
        }
    }

    fn poll_drain(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        let Some(writer) = &mut self.writer else { return Poll::Ready(Ok(())) };
        while self.sent < self.bytes.len() {
            match ready!(writer.as_mut().poll_write(context, &self.bytes[self.sent..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.sent += count,
            }
            self.needs_flush = true;
            if self.sent * 2 >= self.bytes.len() {
                self.bytes.drain(..std::mem::take(&mut self.sent));
                self.waiting_for_room.drain(..).for_each(Waker::wake);
            }
        }
        self.bytes.shrink_to(2 * WINDOW);
        if self.needs_flush {
            ready!(writer.as_mut().poll_flush(context))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    /// Ends sending, and gives the writer up to be shut down.
    pub(super) fn close(&mut self) -> Option<Writer> {
        (self.bytes, self.sent) = Default::default();
        self.waiting_for_room.drain(..).for_each(Waker::wake);
        self.writer.take()
    }
}
