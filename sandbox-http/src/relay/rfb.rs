//! Follows a VNC client's side of RFB (RFC 6143), to tell a person's input from the viewer's own requests.

/// The pseudo-encoding with which a pointer event may have one more byte.
const EXTENDED_BUTTONS: i32 = -316;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Version,
    Security,
    Init,
    Messages,
    /// That many entries of a `SetEncodings` message are still to come.
    Encodings(u16),
}

/// Holds at most one message's fixed part, whatever lengths the client claims.
#[derive(Debug, Default)]
pub(super) struct InputDetector {
    stage: Stage,
    head: Vec<u8>,
    skip: usize,
    extended_buttons: bool,
}

impl InputDetector {
    /// Takes the client's next frame, and says whether it completed a key or pointer event.
    pub(super) fn feed(&mut self, mut frame: &[u8]) -> bool {
        let mut input = false;
        loop {
            let skipped = self.skip.min(frame.len());
            self.skip -= skipped;
            let Some((&byte, rest)) = frame[skipped..].split_first() else { return input };
            frame = rest;
            self.head.push(byte);
            match self.head_length() {
                Some(length) if self.head.len() < length => continue,
                Some(_) => input |= self.finish(),
                // An unknown extension has no known length. Viewers start each frame with a message, so resume there.
                None => frame = &[],
            }
            self.head.clear();
        }
    }

    fn head_length(&self) -> Option<usize> {
        Some(match (self.stage, self.head.as_slice()) {
            (Stage::Version, _) => 12,
            (Stage::Security | Stage::Init, _) => 1,
            (Stage::Encodings(_), _) | (_, [2 | 250, ..]) => 4,
            (_, [0, ..]) => 20,
            (_, [3 | 150, ..]) => 10,
            (_, [4 | 6 | 251, ..]) => 8,
            (_, [5, 0x80..=0xff, ..]) if self.extended_buttons => 7,
            (_, [5, ..]) => 6,
            (_, [248, ..]) => 9,
            (_, [255] | [255, 0, ..]) => 12,
            _ => return None,
        })
    }

    /// Acts on a complete fixed part, and says whether it was input.
    fn finish(&mut self) -> bool {
        let encodings = |left| if left == 0 { Stage::Messages } else { Stage::Encodings(left) };
        match (self.stage, self.head.as_slice()) {
            // Before version 3.7 the server chose the security type alone.
            (Stage::Version, version) if version < b"RFB 003.007\n".as_slice() => self.stage = Stage::Init,
            (Stage::Version, _) => self.stage = Stage::Security,
            // Type 2 is followed by the answer to a challenge.
            (Stage::Security, kind) => (self.stage, self.skip) = (Stage::Init, if kind == [2] { 16 } else { 0 }),
            (Stage::Init, _) => self.stage = Stage::Messages,
            (Stage::Encodings(left), encoding) => {
                self.extended_buttons |= encoding == EXTENDED_BUTTONS.to_be_bytes();
                self.stage = encodings(left - 1);
            }
            (_, &[2, _, high, low]) => self.stage = encodings(u16::from_be_bytes([high, low])),
            // A negative length marks the extended clipboard format.
            (_, &[6, .., a, b, c, d]) => self.skip = i32::from_be_bytes([a, b, c, d]).unsigned_abs() as usize,
            (_, &[248, .., length]) => self.skip = length.into(),
            (_, &[251, .., screens, _]) => self.skip = 16 * usize::from(screens),
            (_, [4 | 5 | 255, ..]) => return true,
            _ => {}
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &[u8] = &[4, 1, 0, 0, 0, 0, 0, 97];

    #[test]
    fn only_keys_and_the_pointer_count_however_the_bytes_are_split() {
        let script: &[(&[u8], bool)] = &[
            (b"RFB 003.008\n\x01\x01", false),
            (&[0; 20], false),
            (&[2, 0, 0, 2, 4, 4, 4, 4, 255, 255, 254, 196], false),
            (&[3, 1, 0, 0, 0, 0, 4, 5, 4, 5], false),
            (KEY, true),
            (&[6, 0, 0, 0, 0, 0, 0, 8, 4, 1, 0, 0, 0, 0, 0, 97], false),
            (&[6, 0, 0, 0, 255, 255, 255, 254, 5, 5], false),
            (&[5, 1, 0, 9, 0, 9], true),
            (&[5, 128, 0, 9, 0, 9, 2], true),
            (&[248, 0, 0, 0, 0, 0, 0, 0, 1, 4], false),
            (&[150, 1, 0, 0, 0, 0, 4, 0, 4, 0], false),
            (&[255, 0, 0, 1, 0, 0, 0, 97, 0, 0, 0, 30], true),
        ];
        for size in 1..=20 {
            let mut detector = InputDetector::default();
            for (message, expected) in script {
                let hits = message.chunks(size).filter(|piece| detector.feed(piece)).count();
                assert_eq!(hits, usize::from(*expected), "{message:?} in pieces of {size}");
            }
        }
    }

    #[test]
    fn an_old_client_and_an_unknown_message_do_not_lose_the_thread() {
        let mut detector = InputDetector::default();
        assert!(!detector.feed(b"RFB 003.003\n\x01"));
        assert!(!detector.feed(&[&[77], KEY].concat()));
        assert!(detector.feed(KEY));
    }
}
