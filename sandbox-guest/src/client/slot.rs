//! What has arrived on one channel. Its memory is bounded whatever the guest sends.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Instant;

use bytes::{Bytes, BytesMut};

use crate::wire::{self, Malformed, Message, OVERDRAFT, Step, WINDOW};

/// Smaller pieces are copied together, so that a few bytes never keep a whole read buffer alive.
const SMALL: usize = 8 << 10;
/// A reader that keeps up gets its window widened to this, which hides the stream's latency.
const WIDEST_WINDOW: usize = 8 * WINDOW;
/// Output beyond the credit is the content of two pipes, which comes in few pieces.
const MAX_OVERDRAWN_PIECES: usize = 16 << 10;

/// What a channel's reader is given.
#[derive(Debug)]
pub(super) enum Arrival {
    Data { stderr: bool, bytes: Bytes },
    Started,
    Eof,
    Last(Last),
}

/// A channel's last frame.
#[derive(Clone, Debug)]
pub(super) enum Last {
    Welcome(Bytes),
    Exited(wire::Exit, Instant),
    Done,
    Failed { step: Step, errno: i32, detail: String },
    Listening(u16),
    Stopped(bool),
    Closed,
}

pub(super) struct Slot {
    queue: VecDeque<Arrival>,
    /// Small pieces of one stream that come after the queue.
    gathered: (bool, BytesMut),
    pub(super) last: Option<Last>,
    started: bool,
    ended: bool,
    /// How much the guest may still send; negative for a command's overdraft.
    allowance: isize,
    overdrawn_pieces: usize,
    window: usize,
    unacknowledged: usize,
    pub(super) credit: usize,
    pub(super) input_closed: bool,
    pub(super) reader: Option<Waker>,
    pub(super) writer: Option<Waker>,
}

impl Slot {
    pub(super) fn new() -> Self {
        Self {
            queue: VecDeque::new(),
            gathered: Default::default(),
            last: None,
            started: false,
            ended: false,
            allowance: WINDOW as isize,
            overdrawn_pieces: 0,
            window: WINDOW,
            unacknowledged: 0,
            credit: WINDOW,
            input_closed: false,
            reader: None,
            writer: None,
        }
    }

    pub(super) fn take_data(&mut self, stderr: bool, bytes: Bytes) -> Result<(), Malformed> {
        self.allowance -= bytes.len() as isize;
        self.overdrawn_pieces += usize::from(self.allowance < 0);
        if self.allowance < -2 * OVERDRAFT as isize || self.overdrawn_pieces > MAX_OVERDRAWN_PIECES {
            return Err(Malformed("data beyond a channel's credit"));
        }
        if self.ended || self.last.is_some() {
            return Err(Malformed("data after a channel's end"));
        }
        if bytes.len() >= SMALL {
            self.push(Arrival::Data { stderr, bytes });
        } else {
            if self.gathered.0 != stderr || self.gathered.1.len() >= wire::CHUNK {
                self.seal();
            }
            self.gathered.0 = stderr;
            self.gathered.1.extend_from_slice(&bytes);
        }
        Ok(())
    }

    pub(super) fn take_message(&mut self, message: &Message) -> Result<(), Malformed> {
        let last = match *message {
            _ if self.last.is_some() => return Err(Malformed("a frame after a channel's end")),
            Message::Started if !self.started => {
                self.started = true;
                self.push(Arrival::Started);
                return Ok(());
            }
            Message::Eof if !self.ended => {
                self.ended = true;
                self.push(Arrival::Eof);
                return Ok(());
            }
            Message::Credit { bytes } if bytes as usize <= WINDOW - self.credit => {
                self.credit += bytes as usize;
                return Ok(());
            }
            Message::InputClosed => {
                self.input_closed = true;
                return Ok(());
            }
            Message::Welcome { about, .. } => Last::Welcome(Bytes::copy_from_slice(about)),
            Message::Exited { ref exit } => Last::Exited(exit.clone(), Instant::now()),
            Message::Done => Last::Done,
            Message::Failed { ref step, errno, detail } => {
                Last::Failed { step: step.clone(), errno, detail: String::from_utf8_lossy(detail).into_owned() }
            }
            Message::Listening { port } => Last::Listening(port),
            Message::Stopped { was_running } => Last::Stopped(was_running),
            Message::Close => Last::Closed,
            _ => return Err(Malformed("a frame that is out of place")),
        };
        self.last = Some(last);
        Ok(())
    }

    fn seal(&mut self) {
        if !self.gathered.1.is_empty() {
            let (stderr, bytes) = std::mem::take(&mut self.gathered);
            self.queue.push_back(Arrival::Data { stderr, bytes: bytes.freeze() });
        }
    }

    fn push(&mut self, arrival: Arrival) {
        self.seal();
        self.queue.push_back(arrival);
    }

    /// The next arrival. The last one is given again and again.
    pub(super) fn pop(&mut self) -> Option<Arrival> {
        if self.queue.is_empty() {
            self.seal();
        }
        let arrival = self.queue.pop_front().or_else(|| self.last.clone().map(Arrival::Last));
        if let Some(Arrival::Data { bytes, .. }) = &arrival {
            self.unacknowledged += bytes.len();
        }
        arrival
    }

    /// The credit to send now for what has been read, if it is worth a frame.
    pub(super) fn acknowledge(&mut self) -> Option<u32> {
        if self.unacknowledged < self.window / 2 || self.last.is_some() {
            return None;
        }
        let widening = if self.queue.is_empty() { self.window.min(WIDEST_WINDOW - self.window) } else { 0 };
        self.window += widening;
        let credit = std::mem::take(&mut self.unacknowledged) + widening;
        self.allowance += credit as isize;
        Some(credit as u32)
    }

    /// Who may have something to do now.
    pub(super) fn wakers(&mut self) -> impl Iterator<Item = Waker> + use<> {
        self.reader.take().into_iter().chain(self.writer.take())
    }
}
