//! The head and tail of an output stream.

use std::{borrow::Cow, collections::VecDeque, fmt};

use super::text::unfinished_suffix;
use crate::Size;

/// One output stream: all of it, or its start and its end with the count of bytes left out between them.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Captured {
    bytes: Vec<u8>,
    head: usize,
    omitted: u64,
}

impl Captured {
    pub(crate) fn whole(bytes: Vec<u8>) -> Self {
        Self { head: bytes.len(), bytes, omitted: 0 }
    }

    /// The bytes that were kept: the [`head`](Self::head), then the [`tail`](Self::tail).
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The bytes that were kept, without a copy.
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// What came before the gap: everything, if nothing was left out.
    pub fn head(&self) -> &[u8] {
        &self.bytes[..self.head]
    }

    /// What came after the gap.
    pub fn tail(&self) -> &[u8] {
        &self.bytes[self.head..]
    }

    /// The number of bytes left out.
    pub fn omitted(&self) -> u64 {
        self.omitted
    }

    /// Whether the command wrote nothing.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.omitted == 0
    }

    /// The stream as text, with U+FFFD for what is not UTF-8 and a line `[… N bytes omitted …]` at a gap.
    pub fn text(&self) -> Cow<'_, str> {
        if self.omitted == 0 {
            return String::from_utf8_lossy(&self.bytes);
        }
        let (head, tail) = (String::from_utf8_lossy(self.head()), String::from_utf8_lossy(self.tail()));
        format!("{head}\n[… {} bytes omitted …]\n{tail}", self.omitted).into()
    }
}

impl fmt::Display for Captured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text())
    }
}

impl fmt::Debug for Captured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut short = Capture::new(Size::kib(4));
        short.push(self.text().as_bytes());
        fmt::Debug::fmt(&short.finish().text(), f)
    }
}

/// Collects a stream within a limit.
#[derive(Debug)]
pub(crate) struct Capture {
    limit: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: u64,
}

impl Capture {
    pub(crate) fn new(limit: Size) -> Self {
        let limit = limit.as_bytes().try_into().unwrap_or(usize::MAX);
        Self { limit, head: Vec::new(), tail: VecDeque::new(), total: 0 }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        let tail_limit = self.limit / 2;
        let (head, rest) = bytes.split_at(bytes.len().min(self.limit - tail_limit - self.head.len()));
        self.head.extend_from_slice(head);
        let rest = &rest[rest.len().saturating_sub(tail_limit)..];
        self.tail.drain(..(self.tail.len() + rest.len()).saturating_sub(tail_limit));
        self.tail.extend(rest);
    }

    pub(crate) fn finish(self) -> Captured {
        let Self { head: mut bytes, mut tail, total, .. } = self;
        let cut = total > (bytes.len() + tail.len()) as u64;
        if cut {
            // A character that the gap cuts is left out whole, so that text stays text.
            bytes.truncate(bytes.len() - unfinished_suffix(&bytes));
            tail.drain(..tail.iter().take(3).take_while(|byte| **byte & 0xC0 == 0x80).count());
        }
        let head = bytes.len();
        bytes.extend_from_slice(tail.make_contiguous());
        if cut { Captured { omitted: total - bytes.len() as u64, head, bytes } } else { Captured::whole(bytes) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_chunking_keeps_whole_characters_at_both_ends_and_counts_the_rest() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..3000 {
            let text: String = (0..random.usize(..40)).map(|_| ['a', 'é', '€', '🦀'][random.usize(..4)]).collect();
            let limit = random.usize(..100);
            let mut capture = Capture::new(Size::bytes(limit as u64));
            text.as_bytes().chunks(random.usize(1..30)).for_each(|chunk| capture.push(chunk));
            let kept = capture.finish();

            assert_eq!(kept.bytes().len() as u64 + kept.omitted(), text.len() as u64);
            assert_eq!(kept.omitted() == 0, text.len() <= limit);
            assert!(kept.bytes().len() <= limit && kept.bytes().len() + 6 >= limit.min(text.len()));
            assert!(text.starts_with(str::from_utf8(kept.head()).unwrap()));
            assert!(text.ends_with(str::from_utf8(kept.tail()).unwrap()));
        }
    }
}
