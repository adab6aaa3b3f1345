//! One stream to a guest, and the task that drives it.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use sandbox_core::util::{excerpt, lock};
use sandbox_core::{Error, ErrorKind, Result};
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_util::sync::CancellationToken;

use super::channel::Channel;
use super::config::{ClientConfig, Incoming, Transport};
use super::decoder::{Decoder, Piece};
use super::egress::Egress;
use super::errors::malformed;
use super::outbox::Outbox;
use super::slot::Slot;
use super::socket::Socket;
use crate::wire::{self, About, Field, MAGIC, Malformed, Message, VERSION};

/// Silence is counted in ticks rather than by the clock, so that a caller who was suspended does not blame the guest.
const SILENT_TICKS: u32 = 9;
/// The guest holds at most 256, and some more may be winding down here.
const MAX_PROXY_CONNECTIONS: usize = 1024;

pub(super) struct State {
    pub(super) slots: HashMap<u32, Slot>,
    last_channel: u32,
    /// Why the stream has ended.
    pub(super) ended: Option<Error>,
}

/// What the driver and the channels share.
pub(super) struct Shared {
    pub(super) state: Mutex<State>,
    pub(super) outbox: Mutex<Outbox>,
    backend: &'static str,
    ending: CancellationToken,
    released: CancellationToken,
}

impl Shared {
    pub(super) fn send(&self, channel: u32, messages: &[Message]) {
        lock(&self.outbox).send(channel, messages);
    }

    /// Fails everything that is under way with `error`, unless the stream has ended already.
    pub(super) fn end(&self, error: Error) -> Error {
        let mut state = lock(&self.state);
        let error = state.ended.get_or_insert(error).clone();
        state.slots.values_mut().flat_map(Slot::wakers).for_each(Waker::wake);
        self.ending.cancel();
        error
    }

    fn lost(&self, what: &str) -> Error {
        let backend = self.backend;
        Error::new(
            ErrorKind::Lost,
            format!(
                "the {backend} sandbox {what}, so the outcome is unknown; it may have expired, been removed or lost its daemon"
            ),
        )
    }
}

/// Keeps the stream open. The client and each of the caller's channels hold it.
pub(super) struct Connection(pub(super) Arc<Shared>);

impl Connection {
    /// Also returns the work of driving it, for a task of its own.
    pub(super) fn new(
        transport: Transport,
        config: &ClientConfig,
        egress: Option<Arc<Egress>>,
    ) -> (Arc<Self>, impl Future<Output = ()> + use<>) {
        let shared = Arc::new(Shared {
            state: Mutex::new(State { slots: HashMap::new(), last_channel: u32::MAX, ended: None }),
            outbox: Mutex::new(Outbox::new(transport.writer)),
            backend: config.backend,
            ending: CancellationToken::new(),
            released: CancellationToken::new(),
        });
        let driver = Driver {
            shared: shared.clone(),
            egress,
            greeted: false,
            decoder: Decoder::default(),
            proxied: JoinSet::new(),
        };
        (Arc::new(Self(shared)), driver.run(transport.incoming, config.silence_limit))
    }

    /// Opens a channel with these frames.
    pub(super) fn request(self: &Arc<Self>, messages: &[Message]) -> Result<Channel> {
        let mut state = lock(&self.0.state);
        if let Some(cause) = &state.ended {
            return Err(self.gone(cause));
        }
        let id = loop {
            state.last_channel = state.last_channel.wrapping_add(2);
            if !state.slots.contains_key(&state.last_channel) {
                break state.last_channel;
            }
        };
        let mut slot = Slot::new();
        for message in messages {
            if let Message::Data { bytes, .. } = message {
                slot.credit -= bytes.len();
            }
        }
        state.slots.insert(id, slot);
        drop(state);
        self.0.send(id, messages);
        Ok(Channel::new(self.0.clone(), id, Some(self.clone())))
    }

    /// The error for a call that was never sent.
    fn gone(&self, cause: &Error) -> Error {
        if cause.kind() != ErrorKind::Lost {
            return cause.clone();
        }
        let message =
            format!("the {} sandbox has expired, been removed or lost its daemon; make another", self.0.backend);
        Error::new(ErrorKind::SandboxGone, message)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.0.ending.is_cancelled()
    }

    pub(super) fn close(&self) {
        self.0.end(self.0.lost("was closed in mid-operation"));
    }

    /// Waits until both halves of the stream have been dropped.
    pub(super) async fn released(&self) {
        self.0.released.cancelled().await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}

struct Driver {
    shared: Arc<Shared>,
    egress: Option<Arc<Egress>>,
    greeted: bool,
    decoder: Decoder,
    proxied: JoinSet<()>,
}

impl Driver {
    async fn run(mut self, mut incoming: Incoming, silence_limit: Duration) {
        let error = self.serve(&mut incoming, silence_limit).await;
        tracing::debug!(backend = self.shared.backend, %error, "the stream to the guest has ended");
        self.shared.end(error);
        self.proxied.abort_all();
        let writer = lock(&self.shared.outbox).close();
        if let Some(mut writer) = writer {
            let _ = timeout(Duration::from_secs(1), writer.shutdown()).await;
        }
        drop(incoming);
    }

    async fn serve(&mut self, incoming: &mut Incoming, silence_limit: Duration) -> Error {
        let shared = self.shared.clone();
        let mut ticks =
            interval((silence_limit / SILENT_TICKS).clamp(Duration::from_millis(1), Duration::from_secs(30)));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut silent, mut write_failed) = (0, false);
        let mut ending = std::pin::pin!(shared.ending.cancelled());
        loop {
            let exchange = poll_fn(|context| {
                let mut outbox = lock(&shared.outbox);
                // What the guest said last may explain the failure, so reading goes on to the stream's end.
                if let Poll::Ready(Err(_)) = outbox.poll_driven(context) {
                    outbox.close();
                    write_failed = true;
                }
                let overfull = outbox.is_overfull();
                drop(outbox);
                if overfull { Poll::Pending } else { incoming.poll_next_unpin(context) }
            });
            tokio::select! {
                biased;
                () = &mut ending => return shared.lost("was closed"),
                _ = ticks.tick() => {
                    // A ping counts as activity, so none is sent for the proxy's connections alone.
                    let waiting = lock(&shared.state).slots.iter().any(|(id, slot)| id % 2 == 1 && slot.last.is_none());
                    if write_failed {
                        return shared.lost("stopped reading");
                    } else if !waiting || !self.greeted {
                        silent = 0;
                    } else if silent >= SILENT_TICKS {
                        return shared.lost("stopped answering");
                    } else {
                        silent += 1;
                        shared.send(0, &[Message::Ping]);
                    }
                }
                next = exchange => match next {
                    Some(Ok(bytes)) => {
                        silent = 0;
                        if let Err(error) = self.take(bytes) {
                            return error;
                        }
                        tokio::task::coop::consume_budget().await;
                    }
                    Some(Err(error)) => return shared.lost("broke its stream").with_source(error),
                    None => return shared.lost("ended its stream"),
                },
            }
        }
    }

    fn take(&mut self, mut bytes: Bytes) -> Result<()> {
        // Readers are woken after the whole batch, so that a short command's start, output and end are one wake-up.
        let mut woken = Vec::new();
        let mut take_all = || {
            while let Some(piece) = self.decoder.next(&mut bytes).map_err(malformed)? {
                match piece {
                    Piece::Data { .. } if !self.greeted => return Err(malformed(NO_GREETING)),
                    Piece::Data { channel, stderr, bytes } => {
                        self.deliver(channel, &mut woken, |slot| slot.take_data(stderr, bytes))?;
                    }
                    Piece::Frame(frame) => {
                        let (channel, message) = wire::decode(&frame).map_err(malformed)?;
                        if !self.intercept(channel, &message)? {
                            self.deliver(channel, &mut woken, |slot| slot.take_message(&message))?;
                        }
                    }
                }
            }
            Ok(())
        };
        let outcome = take_all();
        woken.into_iter().for_each(Waker::wake);
        outcome
    }

    /// A frame for a channel that the caller has dropped was merely on its way.
    fn deliver(
        &self,
        channel: u32,
        woken: &mut Vec<Waker>,
        take: impl FnOnce(&mut Slot) -> Result<(), Malformed>,
    ) -> Result<()> {
        let mut state = lock(&self.shared.state);
        let Some(slot) = state.slots.get_mut(&channel) else { return Ok(()) };
        woken.extend(slot.wakers());
        take(slot).map_err(malformed)
    }

    /// Handles what concerns the whole stream. Returns whether nothing is left to do with the frame.
    fn intercept(&mut self, channel: u32, message: &Message) -> Result<bool> {
        match *message {
            Message::Welcome { magic: MAGIC, version: VERSION, mut about } if !self.greeted => {
                self.greeted = true;
                if let (Some(egress), Some(text)) = (&self.egress, About::take(&mut about).map_err(malformed)?.policy) {
                    egress.narrow(text);
                }
                return Ok(false);
            }
            Message::Welcome { magic: MAGIC, version, .. } if !self.greeted => {
                let message = format!(
                    "the sandbox's guest speaks wire version {version} and this library version {VERSION}; \
                     use the release that made the sandbox or its guest, or make a new sandbox"
                );
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
            Message::Refused { reason } => {
                let reason = excerpt(&String::from_utf8_lossy(reason));
                let message = format!("the guest refused a frame ({reason}); check what carries its stream");
                return Err(Error::new(ErrorKind::Protocol, message));
            }
            _ if !self.greeted => return Err(malformed(NO_GREETING)),
            Message::Policy { text } => self.egress.iter().for_each(|egress| egress.narrow(text)),
            Message::Accepted => self.accept(channel).map_err(malformed)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn accept(&mut self, id: u32) -> Result<(), Malformed> {
        let proxy =
            self.egress.as_ref().ok_or(Malformed("a connection to a proxy that was not offered"))?.proxy.clone();
        while self.proxied.try_join_next().is_some() {}
        let mut state = lock(&self.shared.state);
        if id == 0 || id % 2 == 1 || state.slots.contains_key(&id) {
            return Err(Malformed("a connection on a channel that is not free"));
        }
        if self.proxied.len() >= MAX_PROXY_CONNECTIONS {
            drop(state);
            self.shared.send(id, &[Message::Close]);
            return Ok(());
        }
        state.slots.insert(id, Slot::new());
        drop(state);
        let socket = Socket::new(Channel::new(self.shared.clone(), id, None));
        self.proxied.spawn(async move { proxy.serve(socket).await });
        Ok(())
    }
}

const NO_GREETING: Malformed = Malformed("the stream does not begin with a greeting");

/// The driver is also dropped when its runtime is, and nobody may be left waiting for it.
impl Drop for Driver {
    fn drop(&mut self) {
        self.shared.end(self.shared.lost("was attached on a runtime that has ended"));
        lock(&self.shared.outbox).close();
        self.shared.released.cancel();
    }
}
