//! Cuts a build's output into lines that are safe to show in a terminal.

use sandbox_core::backend::Progress;

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 8 << 10;

#[derive(Default)]
pub(super) struct Lines {
    pending: Vec<u8>,
}

impl Lines {
    pub(super) fn push(&mut self, bytes: &[u8], progress: Progress<'_>) {
        for &byte in bytes {
            let ends_line = matches!(byte, b'\n' | b'\r');
            let inside_character = byte & 0xc0 == 0x80 && self.pending.len() < LONGEST_LINE + 3;
            if ends_line || (self.pending.len() >= LONGEST_LINE && !inside_character) {
                self.flush(progress);
            }
            if !ends_line {
                self.pending.push(byte);
            }
        }
    }

    pub(super) fn flush(&mut self, progress: Progress<'_>) {
        let line = printable(&String::from_utf8_lossy(&self.pending));
        self.pending.clear();
        if !line.trim().is_empty() {
            progress(line.trim_end());
        }
    }
}

/// Drops control characters, and the colour codes in which the classic builder wraps standard error.
pub(super) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        if character == '\x1b' && characters.as_str().starts_with('[') {
            characters.find(char::is_ascii_alphabetic);
        } else if character == '\t' || !character.is_control() {
            shown.push(character);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_whole_bounded_and_free_of_terminal_codes() {
        let (mut lines, seen) = (Lines::default(), std::sync::Mutex::new(Vec::new()));
        let long = format!("x{}\n", "é".repeat(LONGEST_LINE / 2));
        for chunk in [b"\x1b[91mE: no".as_slice(), b"ne\r\n\x1b[0m\n\x07\xc3", b"\xa9\n", long.as_bytes(), b"end"] {
            lines.push(chunk, &|line| seen.lock().unwrap().push(line.to_owned()));
        }
        assert_eq!(seen.into_inner().unwrap(), ["E: none", "é", long.trim_end()]);
        lines.push(&[0x80; 3 * LONGEST_LINE], &|_| {});
        assert!(lines.pending.len() <= LONGEST_LINE + 3);
    }
}
