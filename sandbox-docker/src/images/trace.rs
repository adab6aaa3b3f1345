//! Turns BuildKit's progress messages into lines of text.
//!
//! They are protobuf `StatusResponse`s, of which five fields matter here. That is too few to pay for a gRPC stack.

use std::collections::HashMap;

use sandbox_core::backend::Progress;

use super::lines::Lines;

#[derive(Default)]
pub(super) struct Trace {
    steps: HashMap<Vec<u8>, Step>,
}

#[derive(Default)]
struct Step {
    announced: bool,
    finished: bool,
    output: Lines,
}

impl Trace {
    pub(super) fn read(&mut self, status: &[u8], progress: Progress<'_>) {
        const VERTEX: u64 = 1;
        const LOG: u64 = 3;
        for (number, message) in fields(status) {
            let field = |wanted| fields(message).find(|(number, _)| *number == wanted).map(|(_, value)| value);
            let (VERTEX | LOG, Some(digest)) = (number, field(1)) else { continue };
            let step = self.steps.entry(digest.to_vec()).or_default();
            if number == LOG {
                step.output.push(field(4).unwrap_or_default(), progress);
                continue;
            }
            let (name, cached, started, completed) = (field(3), field(4), field(5), field(6));
            if started.is_some() && !std::mem::replace(&mut step.announced, true) {
                let name = String::from_utf8_lossy(name.unwrap_or_default());
                let note = if cached.is_some() { " (cached)" } else { "" };
                Lines::default().push(format!("{name}{note}\n").as_bytes(), progress);
            }
            if completed.is_some() && !std::mem::replace(&mut step.finished, true) {
                step.output.flush(progress);
            }
        }
    }

    pub(super) fn flush(&mut self, progress: Progress<'_>) {
        self.steps.values_mut().for_each(|step| step.output.flush(progress));
    }
}

/// The numbers and bytes of a message's fields, up to the first malformed one. An integer's bytes are left empty.
fn fields(mut bytes: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    std::iter::from_fn(move || {
        let key = varint(&mut bytes)?;
        let length = match key & 7 {
            0 => varint(&mut bytes).map(|_| 0)?,
            1 => 8,
            2 => usize::try_from(varint(&mut bytes)?).ok()?,
            5 => 4,
            _ => return None,
        };
        Some((key >> 3, bytes.split_off(..length)?))
    })
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let length = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    Some(bytes.split_off(..length)?.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
        [&[number << 3 | 2, u8::try_from(bytes.len()).unwrap()], bytes].concat()
    }

    #[test]
    fn a_step_is_announced_once_and_its_output_is_cut_into_lines() {
        let started = field(1, &[field(1, b"a"), field(3, b"RUN make"), field(5, b"")].concat());
        let log = |text: &[u8]| field(3, &[field(1, b"a"), vec![3 << 3, 1], field(4, text)].concat());
        let (mut trace, seen) = (Trace::default(), std::sync::Mutex::new(Vec::new()));
        let progress = |line: &str| seen.lock().unwrap().push(line.to_owned());
        for status in [started.clone(), log(b"one\ntw"), started, log(b"o\nthree")] {
            trace.read(&status, &progress);
        }
        trace.flush(&progress);
        assert_eq!(seen.into_inner().unwrap(), ["RUN make", "one", "two", "three"]);
    }

    #[test]
    fn malformed_messages_yield_no_more_than_they_hold() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let bytes: Vec<u8> =
                (0..random.usize(..40)).map(|_| random.choice([0x0a, 0x1a, 1, 4, 0xff]).unwrap()).collect();
            assert!(fields(&bytes).map(|(_, value)| value.len()).sum::<usize>() <= bytes.len());
            Trace::default().read(&bytes, &|_| {});
        }
    }
}
