//! Compares two archives of a workspace by content.

use std::collections::BTreeMap;
use std::io;

use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::archive::{Archive, Kind};

/// What the names and hashes of one workspace may take: about a million entries.
const MEMORY_LIMIT: usize = 160 << 20;

/// How a path differs from a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeKind {
    /// It is not in the checkpoint.
    Added,
    /// Its content, mode, type or link target differs. A new time alone is no change.
    Modified,
    /// It is only in the checkpoint.
    Removed,
}

/// A file, folder or link that differs from a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// Its path from the workspace, with U+FFFD for what is not UTF-8.
    pub path: String,
    /// How it differs.
    pub kind: ChangeKind,
}

/// A hash of all that matters about each path.
pub(super) type Manifest = BTreeMap<Vec<u8>, [u8; 32]>;

pub(super) async fn manifest(input: impl AsyncRead + Send) -> io::Result<Manifest> {
    let (mut archive, mut manifest) = (Archive::new(input), Manifest::new());
    let (mut buffer, mut memory) = (vec![0; 64 << 10], 0);
    while let Some(entry) = archive.next().await? {
        let mut hash = Sha256::new();
        match &entry.kind {
            // A link's own mode differs between systems and means nothing.
            Kind::Symlink(target) => hash.update([b"link:", &target[..]].concat()),
            Kind::Folder => hash.update(format!("folder {:o}", entry.mode)),
            Kind::File => hash.update(format!("file {:o} {}:", entry.mode, entry.size)),
            Kind::HardLink(_) => {}
            Kind::Special => continue,
        }
        while let read @ 1.. = archive.content().read(&mut buffer).await? {
            hash.update(&buffer[..read]);
        }
        let hash = match &entry.kind {
            // Which of a file's names holds the content depends on the order of the listing.
            Kind::HardLink(target) => manifest.get(target).copied().unwrap_or_default(),
            _ => hash.finalize().into(),
        };
        memory += entry.path.len() + 100;
        if memory > MEMORY_LIMIT {
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, "it has over a million entries; remove some"));
        }
        if !entry.path.is_empty() {
            manifest.insert(entry.path, hash);
        }
    }
    archive.finish().await?;
    Ok(manifest)
}

pub(super) fn between(mut before: Manifest, after: Manifest) -> Vec<Change> {
    let mut changes = BTreeMap::new();
    for (path, hash) in after {
        match before.remove(&path) {
            None => changes.insert(path, ChangeKind::Added),
            Some(earlier) if earlier != hash => changes.insert(path, ChangeKind::Modified),
            Some(_) => None,
        };
    }
    changes.extend(before.into_keys().map(|path| (path, ChangeKind::Removed)));
    changes.into_iter().map(|(path, kind)| Change { path: String::from_utf8_lossy(&path).into_owned(), kind }).collect()
}
