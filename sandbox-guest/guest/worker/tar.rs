//! Tar headers: written in GNU's form, read in GNU's, POSIX's and the original one.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::failure::Failure;
use crate::wire::Step;

pub(crate) const BLOCK: usize = 512;
pub(crate) const FILE: u8 = b'0';
pub(crate) const HARD_LINK: u8 = b'1';
pub(crate) const LINK: u8 = b'2';
pub(crate) const FOLDER: u8 = b'5';
/// The most that a long name or a set of extended attributes may take.
const MAX_EXTENSION: u64 = 1 << 20;

pub(crate) fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub(crate) fn malformed(reason: &str) -> Failure {
    Failure::new(Step::Archive, 0, reason.as_bytes())
}

/// The zeros that follow `size` bytes of content.
pub(crate) fn padding(size: u64) -> &'static [u8] {
    &[0; BLOCK][..size.wrapping_neg() as usize % BLOCK]
}

#[derive(Debug, Default)]
pub(crate) struct Header {
    pub(crate) kind: u8,
    pub(crate) name: Vec<u8>,
    pub(crate) link: Vec<u8>,
    pub(crate) mode: u32,
    pub(crate) size: u64,
    pub(crate) modified: u64,
}

impl Header {
    pub(crate) fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut block = [0; BLOCK];
        for (kind, text, at) in [(b'L', &self.name, 0), (b'K', &self.link, 157)] {
            if text.len() > 100 {
                let size = text.len() as u64 + 1;
                Self { kind, name: b"././@LongLink".to_vec(), size, ..Self::default() }.write(out)?;
                out.write_all(&[text, &[0][..], padding(size)].concat())?;
            }
            let kept = text.len().min(100);
            block[at..at + kept].copy_from_slice(&text[..kept]);
        }
        for (field, value) in [
            (100..108, self.mode.into()),
            (108..116, 0),
            (116..124, 0),
            (124..136, self.size),
            (136..148, self.modified),
        ] {
            put_number(&mut block[field], value);
        }
        block[156] = self.kind;
        block[257..265].copy_from_slice(b"ustar  \0");
        let sum = checksum(&block);
        put_number(&mut block[148..155], sum);
        block[155] = b' ';
        out.write_all(&block)
    }

    /// The next entry, with its extensions applied, or `None` at the archive's end.
    pub(crate) fn read(input: &mut dyn Read) -> Result<Option<Self>, Failure> {
        let mut extended = Extended::default();
        loop {
            let mut block = [0; BLOCK];
            fill(input, &mut block)?;
            if block == [0; BLOCK] {
                return Ok(None);
            }
            let header = Self::parse(&block).ok_or_else(|| malformed("a header is damaged"))?;
            if !matches!(header.kind, b'L' | b'K' | b'x' | b'g') {
                return Ok(Some(Self {
                    name: extended.name.unwrap_or(header.name),
                    link: extended.link.unwrap_or(header.link),
                    size: extended.size.unwrap_or(header.size),
                    modified: extended.modified.unwrap_or(header.modified),
                    ..header
                }));
            }
            if header.size > MAX_EXTENSION {
                return Err(malformed("an extended header is longer than 1 MiB"));
            }
            let mut body = vec![0; header.size as usize + padding(header.size).len()];
            fill(input, &mut body)?;
            body.truncate(header.size as usize);
            match header.kind {
                b'L' => extended.name = Some(text(&body).to_vec()),
                b'K' => extended.link = Some(text(&body).to_vec()),
                b'x' => extended.apply(&body).ok_or_else(|| malformed("an extended header is damaged or sparse"))?,
                _ => {}
            }
        }
    }

    fn parse(block: &[u8; BLOCK]) -> Option<Self> {
        (number(&block[148..156])? == checksum(block)).then_some(())?;
        let mut name = text(&block[..100]).to_vec();
        if &block[257..263] == b"ustar\0" && block[345] != 0 {
            name = [text(&block[345..500]), b"/", &name].concat();
        }
        Some(Self {
            kind: match block[156] {
                0 | FILE if name.ends_with(b"/") && name.len() < 100 => FOLDER,
                0 | b'7' => FILE,
                other => other,
            },
            name,
            link: text(&block[157..257]).to_vec(),
            mode: (number(&block[100..108])? & 0o7777) as u32,
            size: number(&block[124..136])?,
            // Times before 1970 do not fit, and are not worth a failure.
            modified: number(&block[136..148]).unwrap_or(0),
        })
    }
}

#[derive(Default)]
struct Extended {
    name: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    size: Option<u64>,
    modified: Option<u64>,
}

impl Extended {
    /// Reads POSIX records, each of which is `LENGTH KEY=VALUE\n`.
    fn apply(&mut self, mut records: &[u8]) -> Option<()> {
        let decimal = |digits: &[u8]| std::str::from_utf8(digits).ok()?.parse::<u64>().ok();
        while !records.is_empty() {
            let space = records.iter().position(|byte| *byte == b' ')?;
            let (record, rest) = records.split_at_checked(decimal(&records[..space])? as usize)?;
            let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let (key, value) = record.split_at(record.iter().position(|byte| *byte == b'=')? + 1);
            match key {
                b"path=" => self.name = Some(value.to_vec()),
                b"linkpath=" => self.link = Some(value.to_vec()),
                b"size=" => self.size = Some(decimal(value)?),
                b"mtime=" => self.modified = value.split(|byte| *byte == b'.').next().and_then(decimal),
                _ if key.starts_with(b"GNU.sparse.") => return None,
                _ => {}
            }
            records = rest;
        }
        Some(())
    }
}

pub(crate) fn fill(input: &mut dyn Read, into: &mut [u8]) -> Result<(), Failure> {
    input.read_exact(into).map_err(|error| if error.raw_os_error().is_some() { error.into() } else { cut_short() })
}

pub(crate) fn cut_short() -> Failure {
    malformed("it is cut short")
}

fn text(field: &[u8]) -> &[u8] {
    field.split(|byte| *byte == 0).next().unwrap_or(field)
}

fn checksum(block: &[u8; BLOCK]) -> u64 {
    block[..148].iter().chain(&[b' '; 8]).chain(&block[156..]).map(|byte| u64::from(*byte)).sum()
}

/// Octal, or big-endian binary where the first bit is set.
fn number(field: &[u8]) -> Option<u64> {
    if field[0] & 0x80 != 0 {
        let shift_in = |value: u64, byte: &u8| Some(value.checked_mul(256)? | u64::from(*byte));
        return field[1..].iter().try_fold(u64::from(field[0] & 0x7f), shift_in);
    }
    let digit = |value: u64, byte: &u8| Some(value << 3 | u64::from(char::from(*byte).to_digit(8)?));
    text(field).trim_ascii().iter().try_fold(0, digit)
}

fn put_number(field: &mut [u8], mut value: u64) {
    let digits = field.len() - 1;
    if value >> (3 * digits) != 0 {
        field[0] = 0x80;
        return field[digits - 7..].copy_from_slice(&value.to_be_bytes());
    }
    for digit in field[..digits].iter_mut().rev() {
        *digit = b'0' + (value & 7) as u8;
        value >>= 3;
    }
}
