//! Whatever the guest's decoder accepts has exactly one encoding.
//!
//! The frames are not acted on, since they would name programs to run and files to remove.
#![no_main]

use sandbox_guest::wire::{self, MAX_SPAWN};

fn check(frame: &[u8]) {
    if let Ok((channel, message)) = wire::decode(frame) {
        let mut encoded = Vec::new();
        message.encode(channel, &mut encoded);
        assert_eq!(encoded, frame);
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let [_kind, body @ ..] = input {
        check(&[&(body.len() as u32).to_le_bytes(), &[1, 0, 0, 0], input].concat());
    }
    let mut rest = input;
    while let Ok(Some(length)) = wire::frame_length(rest, MAX_SPAWN)
        && let Some(frame) = rest.split_off(..length)
    {
        check(frame);
    }
});
