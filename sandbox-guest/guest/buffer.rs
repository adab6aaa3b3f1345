//! A queue of bytes between a descriptor and the frames on it.

use std::io;
use std::os::fd::AsRawFd;

use crate::sys;
use crate::wire::{self, Malformed};

/// An emptied queue gives back any memory beyond this.
const KEPT: usize = 2 * wire::WINDOW;

#[derive(Default)]
pub(crate) struct Buffer {
    bytes: Vec<u8>,
    start: usize,
}

impl Buffer {
    pub(crate) fn pending(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pending().is_empty()
    }

    /// The end at which to append.
    pub(crate) fn tail(&mut self) -> &mut Vec<u8> {
        // Moving no more than was consumed keeps the cost linear.
        if self.start > 0 && self.start >= self.pending().len() {
            self.bytes.drain(..self.start);
            self.start = 0;
        }
        &mut self.bytes
    }

    pub(crate) fn consume(&mut self, count: usize) {
        self.start += count;
        if self.is_empty() {
            self.start = 0;
            self.bytes.clear();
            if self.bytes.capacity() > KEPT {
                self.bytes = Vec::new();
            }
        }
    }

    /// The first frame, if all of it is here.
    pub(crate) fn frame(&self) -> Result<Option<&[u8]>, Malformed> {
        Ok(wire::frame_length(self.pending(), wire::MAX_SPAWN)?.and_then(|length| self.pending().get(..length)))
    }

    /// Reads once from a non-blocking descriptor. Returns whether it is still open.
    pub(crate) fn fill(&mut self, fd: &impl AsRawFd) -> bool {
        sys::read(fd, self.tail(), wire::CHUNK).map_or_else(|error| sys::later(&error), |count| count > 0)
    }

    /// Writes what a non-blocking descriptor takes, and returns how much that was.
    pub(crate) fn flush(&mut self, fd: &impl AsRawFd) -> io::Result<usize> {
        if self.is_empty() {
            return Ok(0);
        }
        match sys::write(fd, self.pending()) {
            Err(error) if sys::later(&error) => Ok(0),
            written => written.inspect(|count| self.consume(*count)),
        }
    }
}
