//! Cuts the guest's bytes into frames. Payload is passed on as it arrives, so bulk output is never copied.

use bytes::{Buf, Bytes};

use crate::wire::{self, DATA, DATA_HEADER, Field, HEADER, Malformed};

pub(super) enum Piece {
    /// Some of a data frame's payload. It is never empty.
    Data { channel: u32, stderr: bool, bytes: Bytes },
    /// A whole frame of another kind.
    Frame(Vec<u8>),
}

#[derive(Default)]
pub(super) struct Decoder {
    partial: Vec<u8>,
    /// The channel and stream of the data frame in progress, and how much of it is to come.
    payload: (u32, bool, usize),
}

impl Decoder {
    /// Takes the next piece from `input`, or all of `input` if that does not complete one.
    pub(super) fn next(&mut self, input: &mut Bytes) -> Result<Option<Piece>, Malformed> {
        loop {
            if let (channel, stderr, left @ 1..) = self.payload {
                let bytes = input.split_to(left.min(input.len()));
                self.payload.2 -= bytes.len();
                return Ok((!bytes.is_empty()).then_some(Piece::Data { channel, stderr, bytes }));
            }
            self.gather(input, HEADER);
            let Some(length) = wire::frame_length(&self.partial, 0)? else { return Ok(None) };
            if self.partial[HEADER - 1] != DATA {
                return Ok(self.gather(input, length).then(|| Piece::Frame(std::mem::take(&mut self.partial))));
            }
            if !self.gather(input, length.min(DATA_HEADER)) {
                return Ok(None);
            }
            let fields = &mut &self.partial[4..];
            let (channel, _, stderr, count) =
                (u32::take(fields)?, u8::take(fields)?, bool::take(fields)?, u32::take(fields)?);
            if count as usize != length - DATA_HEADER {
                return Err(Malformed("a data frame gives two different lengths"));
            }
            self.payload = (channel, stderr, count as usize);
            self.partial.clear();
        }
    }

    /// Returns whether the partial frame has reached this length.
    fn gather(&mut self, input: &mut Bytes, length: usize) -> bool {
        let count = length.saturating_sub(self.partial.len()).min(input.len());
        self.partial.extend_from_slice(&input[..count]);
        input.advance(count);
        self.partial.len() >= length
    }
}
