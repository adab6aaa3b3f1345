//! Separates the wrapper's reports from the command's output.
//!
//! A report is the byte 0xFF, the command's token, a space, some words and a semicolon. 0xFF
//! occurs in no UTF-8 text, so text is never held back as the possible start of one.

use std::time::Duration;

use bytes::{Bytes, BytesMut};

const FIRST_BYTE: u8 = 0xFF;
/// More than the words of any report. It bounds what a forged one can make us hold.
const MAX_WORDS: usize = 128;
/// The kernel shows CPU time in hundredths of a second on every architecture that we run on.
const TICK_MILLIS: u64 = 10;

/// Where the command's processes are, as the wrapper saw them. Untrusted, but only ever numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Started {
    pub leader: u32,
    pub wrapper: u32,
    /// When the wrapper started, in ticks since boot. Older processes need no closer look.
    pub since: u64,
    pub marked_by_limit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Missing,
    Denied,
    Directory,
    DirectoryDenied,
    Script,
    Fork,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ended {
    pub status: u8,
    pub oom_kills: Option<u64>,
    pub cpu_time: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Piece {
    Output(Bytes),
    Started(Started),
    Refused(Refusal),
    /// Closes stderr.
    Closed,
    /// Closes stdout.
    Ended(Ended),
}

/// Reads one stream, however it is cut into chunks.
#[derive(Debug)]
pub(super) struct Scanner {
    opening: Vec<u8>,
    unread: Bytes,
}

enum Candidate {
    Report(Piece, usize),
    Incomplete,
    Output,
}

impl Scanner {
    pub(super) fn new(token: &str) -> Self {
        Self { opening: [&[FIRST_BYTE], token.as_bytes(), b" "].concat(), unread: Bytes::new() }
    }

    pub(super) fn feed(&mut self, chunk: Bytes) {
        if self.unread.is_empty() {
            self.unread = chunk;
        } else {
            let mut joined = BytesMut::from(&self.unread[..]);
            joined.extend_from_slice(&chunk);
            self.unread = joined.freeze();
        }
    }

    /// The next piece, or `None` if more input is needed to tell.
    pub(super) fn next_piece(&mut self) -> Option<Piece> {
        let mut from = 0;
        // `contains` is vectorised, and nearly all chunks end here.
        let searched = if self.unread.contains(&FIRST_BYTE) { &self.unread[..] } else { &[] };
        while let Some(offset) = searched[from..].iter().position(|&byte| byte == FIRST_BYTE) {
            let at = from + offset;
            match self.examine(&searched[at..]) {
                Candidate::Output => from = at + 1,
                _ if at > 0 => return Some(Piece::Output(self.unread.split_to(at))),
                Candidate::Incomplete => return None,
                Candidate::Report(piece, length) => {
                    self.unread = self.unread.slice(length..);
                    return Some(piece);
                }
            }
        }
        self.take_rest().map(Piece::Output)
    }

    /// What was held back, once it is known that nothing follows.
    pub(super) fn take_rest(&mut self) -> Option<Bytes> {
        Some(std::mem::take(&mut self.unread)).filter(|rest| !rest.is_empty())
    }

    fn examine(&self, text: &[u8]) -> Candidate {
        let Some(words) = text.strip_prefix(&self.opening[..]) else {
            return if self.opening.starts_with(text) { Candidate::Incomplete } else { Candidate::Output };
        };
        match words.iter().take(MAX_WORDS).position(|&byte| byte == b';') {
            Some(end) => match str::from_utf8(&words[..end]).ok().and_then(parse) {
                Some(piece) => Candidate::Report(piece, self.opening.len() + end + 1),
                None => Candidate::Output,
            },
            None if words.len() < MAX_WORDS => Candidate::Incomplete,
            None => Candidate::Output,
        }
    }
}

fn parse(words: &str) -> Option<Piece> {
    Some(match words.split(' ').collect::<Vec<_>>()[..] {
        ["started", leader, wrapper, since, kind] => Piece::Started(Started {
            leader: leader.parse().ok()?,
            wrapper: wrapper.parse().ok()?,
            since: since.parse().ok()?,
            marked_by_limit: kind == "limit",
        }),
        ["refused", "missing"] => Piece::Refused(Refusal::Missing),
        ["refused", "denied"] => Piece::Refused(Refusal::Denied),
        ["refused", "directory"] => Piece::Refused(Refusal::Directory),
        ["refused", "directory-denied"] => Piece::Refused(Refusal::DirectoryDenied),
        ["refused", "script"] => Piece::Refused(Refusal::Script),
        ["refused", "fork"] => Piece::Refused(Refusal::Fork),
        ["ended"] => Piece::Closed,
        ["ended", status, oom_kills, ticks] => Piece::Ended(Ended {
            status: status.parse().ok()?,
            oom_kills: oom_kills.parse().ok(),
            cpu_time: Duration::from_millis(ticks.parse::<u64>().ok()?.saturating_mul(TICK_MILLIS)),
        }),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The output and the reports in `chunks`, each report with the length of the output before it.
    fn scan<'a>(chunks: impl Iterator<Item = &'a [u8]>) -> (Vec<u8>, Vec<(usize, Piece)>) {
        let (mut scanner, mut output, mut reports) = (Scanner::new("t0k"), Vec::new(), Vec::new());
        for chunk in chunks {
            scanner.feed(Bytes::copy_from_slice(chunk));
            while let Some(piece) = scanner.next_piece() {
                match piece {
                    Piece::Output(bytes) => output.extend(bytes),
                    report => reports.push((output.len(), report)),
                }
            }
        }
        output.extend(scanner.take_rest().unwrap_or_default());
        (output, reports)
    }

    #[test]
    fn reports_are_found_however_the_stream_is_cut() {
        let stream = b"\xfft0k started 8 7 99 limit;a\xff\xfft0\xff\xfft0k ended 3 - 12;late\xfft";
        let started = Started { leader: 8, wrapper: 7, since: 99, marked_by_limit: true };
        let ended = Ended { status: 3, oom_kills: None, cpu_time: Duration::from_millis(120) };
        for size in 1..=stream.len() {
            let (output, reports) = scan(stream.chunks(size));
            assert_eq!(output, b"a\xff\xfft0\xfflate\xfft");
            assert_eq!(reports, [(0, Piece::Started(started)), (6, Piece::Ended(ended))]);
        }
    }

    #[test]
    fn a_malformed_report_is_output() {
        let endless = [&b"\xfft0k "[..], &[b'x'; 500]].concat();
        for stream in [&b"\xfft0k ended 256 - 0;"[..], b"\xfft0k started -1 1 1 limit;", b"\xfft0k \xfe;", &endless] {
            assert_eq!(scan(stream.chunks(7)), (stream.to_vec(), vec![]));
        }
    }

    #[test]
    fn text_is_never_held_back() {
        let mut scanner = Scanner::new("t0k");
        scanner.feed(Bytes::from("prompt ÿ t0k "));
        assert_eq!(scanner.next_piece(), Some(Piece::Output("prompt ÿ t0k ".into())));
    }
}
