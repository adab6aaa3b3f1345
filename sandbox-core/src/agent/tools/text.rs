//! Makes text fit for a model to read.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

/// Cuts `text` to about `limit` bytes, and says so.
pub(super) fn shortened(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let end = text.floor_char_boundary(limit);
    format!("{}[… {} more bytes]", &text[..end], text.len() - end).into()
}

/// Shows a command's output as a terminal would leave it: no colour codes, and only a progress bar's last state.
pub(super) fn readable(output: &str) -> String {
    static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\(B").expect("a valid regex")
    });
    let plain = ESCAPES.replace_all(output, "");
    let lines: Vec<_> =
        plain.lines().map(|line| line.rsplit('\r').find(|state| !state.is_empty()).unwrap_or("")).collect();
    lines.join("\n").replace(|letter: char| letter.is_control() && !matches!(letter, '\n' | '\t'), "\u{fffd}")
}

/// How many bytes at the end are the start of a character whose rest has yet to come.
pub(super) fn unfinished_character(bytes: &[u8]) -> usize {
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(last).is_err_and(|error| error.error_len().is_none()) { last.len() } else { 0 }
}

/// A path on one line, so that a file's name cannot pass for another result.
pub(super) fn shown(path: &str) -> Cow<'_, str> {
    if path.contains(char::is_control) { format!("{path:?}").into() } else { path.into() }
}

/// `1 line`, `2 lines`.
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Whether a file that starts like this is not text.
pub(super) fn is_binary(start: &[u8]) -> bool {
    start[..start.len().min(8192)].contains(&0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_noise_is_removed() {
        assert_eq!(
            readable("\x1b[1;31mFAILED\x1b[0m\r\n10%\r50%\r100%\r\n\n\tend\0\n"),
            "FAILED\n100%\n\n\tend\u{fffd}"
        );
    }

    #[test]
    fn only_a_character_that_can_still_be_finished_is_held_back() {
        let endings: [&[u8]; 5] = [b"", b"a\xd1\x8f", b"a\xff", b"a\xd1", b"\xff\xf0\x9f\xa6"];
        assert_eq!(endings.map(unfinished_character), [0, 0, 0, 1, 3]);
    }

    #[test]
    fn a_cut_falls_between_characters() {
        assert_eq!(shortened("яяя", 3), "я[… 4 more bytes]");
    }
}
