//! Reads a tar stream that a sandbox made, and so may be hostile, in flat memory.

use std::io;
use std::pin::Pin;

use tar::{EntryType, Header, PaxExtensions};
use tokio::io::{AsyncRead, AsyncReadExt, Take};

const BLOCK: usize = 512;
/// The most that a long name or a set of extended attributes may take.
const LONGEST_EXTENSION: u64 = 64 * 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    File,
    Folder,
    Symlink(Vec<u8>),
    /// Another name for the entry at this path.
    HardLink(Vec<u8>),
    Special,
}

#[derive(Debug)]
pub(super) struct Entry {
    /// Relative, with no `.` or `..` in it. Empty for the root.
    pub(super) path: Vec<u8>,
    pub(super) kind: Kind,
    pub(super) mode: u32,
    pub(super) size: u64,
}

pub(super) struct Archive<'a> {
    /// Limited to what is left of the current entry's content.
    input: Take<Pin<Box<dyn AsyncRead + Send + 'a>>>,
    padding: u64,
}

#[derive(Default)]
struct Extended {
    path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    size: Option<u64>,
}

impl<'a> Archive<'a> {
    pub(super) fn new(input: impl AsyncRead + Send + 'a) -> Self {
        let input: Pin<Box<dyn AsyncRead + Send + 'a>> = Box::pin(input);
        Self { input: input.take(0), padding: 0 }
    }

    /// Moves to the next entry. A stream that stops before the archive's end is an error.
    pub(super) async fn next(&mut self) -> io::Result<Option<Entry>> {
        let mut extended = Extended::default();
        loop {
            let Some(header) = self.header().await? else { return Ok(None) };
            let kind = match header.entry_type() {
                EntryType::GNULongName => {
                    extended.path = Some(until_nul(self.extension(&header).await?));
                    continue;
                }
                EntryType::GNULongLink => {
                    extended.link = Some(until_nul(self.extension(&header).await?));
                    continue;
                }
                EntryType::XHeader => {
                    extended.read_pax(&self.extension(&header).await?);
                    continue;
                }
                EntryType::XGlobalHeader => {
                    self.extension(&header).await?;
                    continue;
                }
                EntryType::Regular | EntryType::Continuous => Kind::File,
                EntryType::Directory => Kind::Folder,
                EntryType::Symlink => Kind::Symlink(extended.link(&header)),
                EntryType::Link => Kind::HardLink(inside(&extended.link(&header))?),
                EntryType::Fifo | EntryType::Char | EntryType::Block => Kind::Special,
                other => return Err(malformed(format!("an entry has the unknown type {other:?}"))),
            };
            let size = if kind == Kind::File { extended.size.map_or_else(|| header.entry_size(), Ok)? } else { 0 };
            let path = inside(&extended.path.unwrap_or_else(|| header.path_bytes().into_owned()))?;
            self.expect_content(size);
            return Ok(Some(Entry { path, kind, mode: header.mode()? & 0o7777, size }));
        }
    }

    /// The content of the current entry.
    pub(super) fn content(&mut self) -> &mut (impl AsyncRead + Unpin + 'a) {
        &mut self.input
    }

    /// Reads past the archive's end, where the stream reports a file that its maker could not read.
    pub(super) async fn finish(self) -> io::Result<()> {
        tokio::io::copy(&mut self.input.into_inner(), &mut tokio::io::sink()).await.map(drop)
    }

    fn expect_content(&mut self, size: u64) {
        self.input.set_limit(size);
        self.padding = size.wrapping_neg() % BLOCK as u64;
    }

    async fn header(&mut self) -> io::Result<Option<Header>> {
        let unread = self.input.limit().saturating_add(std::mem::take(&mut self.padding));
        self.input.set_limit(unread);
        tokio::io::copy(&mut self.input, &mut tokio::io::sink()).await?;
        let mut block = [0; BLOCK];
        self.input.get_mut().read_exact(&mut block).await?;
        if block == [0; BLOCK] {
            return Ok(None);
        }
        let header = Header::from_byte_slice(&block);
        let mut recomputed = header.clone();
        recomputed.set_cksum();
        if header.cksum()? != recomputed.cksum()? {
            return Err(malformed("a header's checksum is wrong".into()));
        }
        Ok(Some(header.clone()))
    }

    async fn extension(&mut self, header: &Header) -> io::Result<Vec<u8>> {
        let size = header.entry_size()?;
        if size > LONGEST_EXTENSION {
            return Err(malformed(format!("a name or attribute of {size} bytes is too long")));
        }
        self.expect_content(size);
        let mut bytes = vec![0; size as usize];
        self.input.read_exact(&mut bytes).await?;
        Ok(bytes)
    }
}

impl Extended {
    fn read_pax(&mut self, records: &[u8]) {
        for record in PaxExtensions::new(records).map_while(Result::ok) {
            match record.key_bytes() {
                b"path" => self.path = Some(record.value_bytes().to_vec()),
                b"linkpath" => self.link = Some(record.value_bytes().to_vec()),
                b"size" => self.size = record.value().ok().and_then(|size| size.parse().ok()),
                _ => {}
            }
        }
    }

    fn link(&mut self, header: &Header) -> Vec<u8> {
        self.link.take().or_else(|| header.link_name_bytes().map(|link| link.into_owned())).unwrap_or_default()
    }
}

fn until_nul(mut name: Vec<u8>) -> Vec<u8> {
    name.truncate(name.iter().position(|byte| *byte == 0).unwrap_or(name.len()));
    name
}

fn inside(path: &[u8]) -> io::Result<Vec<u8>> {
    let parts: Vec<_> = path.split(|byte| *byte == b'/').filter(|part| !matches!(*part, b"" | b".")).collect();
    if path.starts_with(b"/") || parts.contains(&&b".."[..]) {
        return Err(malformed(format!("the entry {:?} points outside", String::from_utf8_lossy(path))));
    }
    Ok(parts.join(&b'/'))
}

fn malformed(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn archive_of(name: &str) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        let mut header = Header::new_gnu();
        header.set_mode(0o640);
        header.set_size(3);
        builder.append_data(&mut header, name, &b"abc"[..]).unwrap();
        builder.into_inner().unwrap()
    }

    async fn entries(bytes: &[u8]) -> io::Result<Vec<Entry>> {
        let (mut archive, mut found) = (Archive::new(bytes), Vec::new());
        while let Some(entry) = archive.next().await? {
            found.push(entry);
        }
        Ok(found)
    }

    fn with_header(change: impl FnOnce(&mut Header)) -> Vec<u8> {
        let mut bytes = archive_of("a");
        let mut header = Header::from_byte_slice(&bytes[..BLOCK]).clone();
        change(&mut header);
        header.set_cksum();
        bytes[..BLOCK].copy_from_slice(header.as_bytes());
        bytes
    }

    #[tokio::test]
    async fn a_long_name_is_read_and_a_cut_is_noticed() {
        let name = format!("{}/file", "d".repeat(200));
        let bytes = archive_of(&name);
        let found = entries(&bytes).await.unwrap();
        assert_eq!((&found[0].path[..], found[0].mode, found[0].size), (name.as_bytes(), 0o640, 3));
        for length in (0..bytes.len() - BLOCK).step_by(128) {
            assert!(entries(&bytes[..length]).await.is_err(), "cut at {length}");
        }
    }

    #[tokio::test]
    async fn names_that_leave_the_root_and_huge_names_are_refused() {
        for name in [&b"../x"[..], b"/etc/x", b"a/../../x"] {
            let bytes = with_header(|header| header.as_old_mut().name[..name.len()].copy_from_slice(name));
            assert!(entries(&bytes).await.unwrap_err().to_string().contains("points outside"));
        }
        let bytes = with_header(|header| {
            header.set_entry_type(EntryType::GNULongName);
            header.set_size(1 << 40);
        });
        assert!(entries(&bytes).await.unwrap_err().to_string().contains("too long"));
    }

    #[tokio::test]
    async fn damaged_headers_cause_no_panic() {
        let mut random = fastrand::Rng::with_seed(8);
        let mut refused = 0;
        for _ in 0..2000 {
            let bytes = with_header(|header| {
                for _ in 0..4 {
                    header.as_mut_bytes()[random.usize(100..160)] = random.u8(..);
                }
            });
            refused += usize::from(entries(&bytes).await.is_err());
        }
        assert!(refused > 500);
    }
}
