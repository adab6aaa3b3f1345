//! The Dockerfile validator keeps the text that it accepts, and points only at lines that exist.
#![no_main]

use sandbox_core::catalog::Dockerfile;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match Dockerfile::parse(input) {
        Ok(dockerfile) => assert_eq!(dockerfile.as_str().as_bytes(), input),
        Err(error) => {
            let lines = 1..=input.split(|byte| *byte == b'\n').count();
            assert!(!error.problems().is_empty());
            assert!(error.problems().iter().all(|problem| problem.line.is_none_or(|line| lines.contains(&line))));
        }
    }
});
