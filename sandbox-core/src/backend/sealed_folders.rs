//! Keeps an archive's read-only folders open until their content is in.
//!
//! BusyBox's `tar` gives a folder its mode at once and then cannot fill it, and so does GNU's for a root user without
//! capabilities. So such folders are sent as writable, and get their modes afterwards.

use tar::{Archive, EntryType, Header};

const BLOCK: usize = 512;
/// Past either of these the rest of the archive goes through untouched, for `tar` to judge.
const MOST_EXTENSION_BYTES: u64 = 256 << 10;
const MOST_NAME_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct SealedFolders {
    header: Vec<u8>,
    /// What is left of the current entry's content, with its padding.
    content: u64,
    /// The long names and attributes that come before the next entry, headers included.
    extensions: Vec<u8>,
    found: Vec<(Vec<u8>, u32)>,
    name_bytes: usize,
}

impl SealedFolders {
    /// The next piece of the archive, as `tar` should see it.
    pub(super) fn open(&mut self, mut input: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(input.len() + BLOCK);
        while !input.is_empty() {
            let wanted = if self.content > 0 { self.content } else { (BLOCK - self.header.len()) as u64 };
            let piece;
            (piece, input) = input.split_at(wanted.min(input.len() as u64) as usize);
            if self.content > 0 {
                self.content -= piece.len() as u64;
                output.extend_from_slice(piece);
                if !self.extensions.is_empty() {
                    self.extensions.extend_from_slice(piece);
                }
            } else {
                self.header.extend_from_slice(piece);
                if self.header.len() == BLOCK {
                    let mut header = Header::from_byte_slice(&self.header).clone();
                    self.header.clear();
                    self.content = self.visit(&mut header).unwrap_or_else(|| {
                        self.extensions.clear();
                        u64::MAX
                    });
                    output.extend_from_slice(header.as_bytes());
                }
            }
        }
        output
    }

    /// The start of a header at which the input has stopped.
    pub(super) fn rest(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.header)
    }

    /// Each folder as `MODE ./PATH` and a NUL, and before the folder that holds it.
    pub(super) fn modes(&mut self) -> Vec<u8> {
        self.found.sort_by(|a, b| b.cmp(a));
        self.found.iter().flat_map(|(path, mode)| [format!("{mode:o} ./").as_bytes(), path, b"\0"].concat()).collect()
    }

    /// Returns the length of the entry's content, or `None` at the archive's end or at what makes no sense.
    fn visit(&mut self, header: &mut Header) -> Option<u64> {
        let padded = |size: u64| size.checked_next_multiple_of(BLOCK as u64);
        self.extensions.extend_from_slice(header.as_bytes());
        if matches!(header.entry_type(), EntryType::GNULongName | EntryType::GNULongLink | EntryType::XHeader) {
            let room = MOST_EXTENSION_BYTES.checked_sub(self.extensions.len() as u64)?;
            return padded(header.entry_size().ok()?).filter(|size| *size <= room);
        }
        let headers = std::mem::take(&mut self.extensions);
        let mut archive = Archive::new(&headers[..]);
        let entry = archive.entries().ok()?.next()?.ok()?;
        let (path, mode) = (entry.path_bytes(), header.mode().ok()? & 0o7777);
        let inside =
            !path.starts_with(b"/") && !path.contains(&0) && path.split(|b| *b == b'/').all(|part| part != b"..");
        if header.entry_type().is_dir() && mode & 0o700 != 0o700 && inside {
            self.name_bytes = Some(self.name_bytes + path.len() + 32).filter(|total| *total <= MOST_NAME_BYTES)?;
            self.found.push((path.into_owned(), mode));
            header.set_mode(mode | 0o700);
            header.set_cksum();
        }
        padded(entry.size())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn archive(long: &str, sealed_mode: u32) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        let mut add = |kind, path: &str, mode, content: &[u8]| {
            let mut header = Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_size(content.len() as u64);
            builder.append_data(&mut header, path, content).unwrap();
        };
        add(EntryType::Directory, "a", sealed_mode, b"");
        // A file that is itself such an archive must not be touched.
        add(EntryType::Regular, "a/file", 0o444, &if long.is_empty() { vec![1; 700] } else { archive("", 0o555) });
        add(EntryType::Directory, &format!("a/b{long}"), sealed_mode, b"");
        add(EntryType::Directory, "open", 0o755, b"");
        builder.into_inner().unwrap()
    }

    #[test]
    fn only_the_modes_of_sealed_folders_change_wherever_the_chunks_are_cut() {
        let long = "n".repeat(600);
        for size in [1, 7, 511, 512, 513, 5000, 1 << 20] {
            let mut folders = SealedFolders::default();
            let sent: Vec<_> = archive(&long, 0o555).chunks(size).flat_map(|chunk| folders.open(chunk)).collect();
            assert_eq!(sent, archive(&long, 0o755));
            assert_eq!(folders.modes(), format!("555 ./a/b{long}\x00555 ./a\0").as_bytes());
        }
    }

    #[test]
    fn what_is_no_archive_goes_through_whole() {
        for length in [100, 5000] {
            let (mut folders, noise) = (SealedFolders::default(), vec![b'7'; length]);
            assert_eq!([folders.open(&noise), folders.rest()].concat(), noise);
        }
    }
}
