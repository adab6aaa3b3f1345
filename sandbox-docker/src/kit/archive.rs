//! The small tar archives that go to the daemon.

use std::io;

use crate::folder::User;

/// An archive in memory. It has no times in it, so the same entries give the same bytes.
pub(super) struct Archive(tar::Builder<Vec<u8>>);

impl Archive {
    pub(super) fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    pub(super) fn file(self, name: &str, mode: u32, content: &[u8]) -> Self {
        self.entry(tar::EntryType::Regular, name, mode, User::ROOT, content)
    }

    pub(super) fn folder(self, name: &str, owner: User) -> Self {
        self.entry(tar::EntryType::Directory, name, 0o755, owner, &[])
    }

    fn entry(mut self, kind: tar::EntryType, name: &str, mode: u32, owner: User, content: &[u8]) -> Self {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner.uid.into());
        header.set_gid(owner.gid.into());
        header.set_mtime(0);
        header.set_size(content.len() as u64);
        self.0.append_data(&mut header, name.trim_start_matches('/'), content).expect("our names are valid in a tar");
        self
    }

    pub(super) fn finish(self) -> Vec<u8> {
        self.0.into_inner().expect("writing to memory does not fail")
    }
}

/// What the daemon sent for one path.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Downloaded {
    Text(String),
    Link(String),
}

pub(super) fn first_entry(archive: &[u8]) -> io::Result<Downloaded> {
    let mut archive = tar::Archive::new(archive);
    let mut entry = archive.entries()?.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    if let Some(target) = entry.link_name()? {
        return Ok(Downloaded::Link(target.to_string_lossy().into_owned()));
    }
    let mut content = Vec::new();
    io::copy(&mut io::Read::take(&mut entry, super::LARGEST_ACCOUNT_FILE as u64), &mut content)?;
    Ok(Downloaded::Text(String::from_utf8_lossy(&content).into_owned()))
}
