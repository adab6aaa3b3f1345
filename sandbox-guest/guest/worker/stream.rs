//! A file operation's payload as a reader and a writer, within the client's credit.

use std::io::{self, BufRead, Read, Write};

use super::Control;
use crate::wire::{self, CHUNK, DATA_HEADER, Message, WINDOW};

const ECANCELED: i32 = 125;

pub(super) struct Stream<'a> {
    control: &'a mut Control,
    /// The last frame received, and how much of it has been read.
    frame: Vec<u8>,
    position: usize,
    unacknowledged: usize,
    ended: bool,
    /// Room for one frame's payload, and how much of it is waiting to be sent.
    room: &'a mut [u8],
    gathered: usize,
    credit: usize,
}

impl<'a> Stream<'a> {
    pub(super) fn new(control: &'a mut Control, room: &'a mut Vec<u8>) -> Self {
        if room.is_empty() {
            *room = vec![0; CHUNK];
        }
        let frame = Vec::new();
        Self { control, frame, position: 0, unacknowledged: 0, ended: false, room, gathered: 0, credit: WINDOW }
    }

    /// Sends what one read of `source` gives, and returns how much that was.
    pub(super) fn send_from(&mut self, source: &mut dyn Read) -> io::Result<usize> {
        if self.gathered == CHUNK {
            self.flush()?;
        }
        let count = source.read(&mut self.room[self.gathered..])?;
        self.gathered += count;
        Ok(count)
    }

    fn receive(&mut self) -> io::Result<()> {
        let mut position = usize::MAX;
        match self.control.receive(&mut self.frame) {
            Message::Data { .. } => position = DATA_HEADER,
            Message::Eof => self.ended = true,
            Message::Credit { bytes } => self.credit += bytes as usize,
            _ => return Err(io::Error::from_raw_os_error(ECANCELED)),
        }
        self.position = position.min(self.frame.len());
        Ok(())
    }
}

impl BufRead for Stream<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.position == self.frame.len() && !self.ended {
            if self.unacknowledged >= WINDOW / 4 {
                self.control.queue(&Message::Credit { bytes: std::mem::take(&mut self.unacknowledged) as u32 });
                self.control.flush();
            }
            self.receive()?;
        }
        Ok(&self.frame[self.position..])
    }

    fn consume(&mut self, count: usize) {
        self.position += count;
        self.unacknowledged += count;
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(into)?;
        self.consume(count);
        Ok(count)
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, mut bytes: &[u8]) -> io::Result<usize> {
        self.send_from(&mut bytes)
    }

    /// The last frame is only queued, so that a small answer leaves together with its `Done`.
    fn flush(&mut self) -> io::Result<()> {
        if self.gathered == 0 {
            return Ok(());
        }
        while self.credit < self.gathered {
            self.receive()?;
        }
        self.credit -= self.gathered;
        self.control.outgoing.extend_from_slice(&wire::data_header(0, false, self.gathered));
        self.control.outgoing.extend_from_slice(&self.room[..std::mem::take(&mut self.gathered)]);
        if self.control.outgoing.len() > CHUNK / 2 {
            self.control.flush();
        }
        Ok(())
    }
}
