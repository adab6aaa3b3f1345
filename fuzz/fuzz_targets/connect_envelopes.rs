//! A Connect stream from envd gives the same frames however it is cut.
#![no_main]

#[allow(dead_code, reason = "only the decoder is used")]
#[path = "../../sandbox-e2b/src/envd/envelope.rs"]
mod envelope;

use envelope::{Decoder, Frame};

fn decode(stream: &[u8], piece: usize) -> Vec<Option<Frame>> {
    let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
    for bytes in stream.chunks(piece) {
        decoder.feed(bytes);
        while let Some(frame) = decoder.next_frame().transpose() {
            frames.push(frame.ok());
            if frames.last() == Some(&None) {
                return frames;
            }
        }
    }
    frames
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // Each line is also tried in an envelope of the right length, to reach the JSON inside.
    let wrap =
        |line: &[u8]| [&[2 * u8::from(line.starts_with(b" "))], &(line.len() as u32).to_be_bytes()[..], line].concat();
    let wrapped: Vec<u8> = input.split(|byte| *byte == b'\n').flat_map(wrap).collect();
    for stream in [input, &wrapped] {
        assert_eq!(decode(stream, 3), decode(stream, usize::MAX));
    }
});
