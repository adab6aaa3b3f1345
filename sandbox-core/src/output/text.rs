//! Text from bytes that arrive in pieces.

/// Turns the chunks of one stream into text, holding back a character until all of its bytes have come.
///
/// ```
/// # use sandbox_core::TextDecoder;
/// let mut decoder = TextDecoder::new();
/// assert_eq!(decoder.push(b"caf\xC3"), "caf");
/// assert_eq!(decoder.push(b"\xA9"), "é");
/// assert_eq!(decoder.finish(), "");
/// ```
#[derive(Clone, Debug, Default)]
pub struct TextDecoder {
    pending: Vec<u8>,
}

impl TextDecoder {
    /// A decoder at the start of a stream.
    pub fn new() -> Self {
        Self::default()
    }

    /// The text that this chunk completes, with U+FFFD for what is not UTF-8.
    pub fn push(&mut self, chunk: &[u8]) -> String {
        self.pending.extend_from_slice(chunk);
        let unfinished = self.pending.split_off(self.pending.len() - unfinished_suffix(&self.pending));
        Self { pending: std::mem::replace(&mut self.pending, unfinished) }.finish()
    }

    /// What is left at the end of the stream: nothing, or U+FFFD for a character that never ended.
    pub fn finish(self) -> String {
        String::from_utf8(self.pending).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
    }
}

/// How many bytes at the end are the start of a character that more bytes could complete.
pub(crate) fn unfinished_suffix(bytes: &[u8]) -> usize {
    let is_unfinished = |length: &usize| {
        str::from_utf8(&bytes[bytes.len() - length..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (1..=bytes.len().min(3)).find(is_unfinished).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_chunking_reads_like_the_whole() {
        let mut random = fastrand::Rng::with_seed(5);
        let alphabet = b"a\xC3\xA9\xE2\x82\xAC\xF0\x9F\xA6\x80\xFF";
        for _ in 0..5000 {
            let bytes: Vec<u8> = (0..random.usize(..16)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let mut decoder = TextDecoder::new();
            let text: String = bytes.chunks(random.usize(1..5)).map(|chunk| decoder.push(chunk)).collect();
            assert_eq!(text + &decoder.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}
