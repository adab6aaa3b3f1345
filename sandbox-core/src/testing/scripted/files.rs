//! The scripted backend's files and folders, in memory.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind as Io, Read},
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use bytes::Bytes;

use crate::{Entry, Error, Metadata, Result, util::excerpt};

/// A file's content, or `None` for a folder.
type Node = Option<Bytes>;

#[derive(Debug)]
pub(super) struct Files(BTreeMap<PathBuf, Node>);

fn failure(path: &Path, kind: Io) -> Error {
    Error::io(excerpt(&path.to_string_lossy()), kind.into())
}

fn describe(node: &Node) -> Metadata {
    let (mode, size) = node.as_ref().map_or((0o040_755, 0), |content| (0o100_644, content.len()));
    Metadata::from_stat(mode, size as u64, UNIX_EPOCH)
}

impl Files {
    pub(super) fn new() -> Self {
        Self([("/".into(), None), ("/workspace".into(), None)].into())
    }

    fn get(&self, path: &str) -> Result<&Node> {
        self.0.get(Path::new(path)).ok_or_else(|| failure(path.as_ref(), Io::NotFound))
    }

    /// What a folder holds, at any depth, by relative path.
    fn below<'a>(&'a self, folder: &'a str) -> Result<impl Iterator<Item = (&'a Path, &'a Node)>> {
        if self.get(folder)?.is_some() {
            return Err(failure(folder.as_ref(), Io::NotADirectory));
        }
        Ok(self.0.iter().filter_map(move |(path, node)| Some((path.strip_prefix(folder).ok()?, node))).skip(1))
    }

    pub(super) fn read(&self, path: &str) -> Result<Bytes> {
        self.get(path)?.clone().ok_or_else(|| failure(path.as_ref(), Io::IsADirectory))
    }

    pub(super) fn stat(&self, path: &str) -> Result<Metadata> {
        self.get(path).map(describe)
    }

    pub(super) fn list(&self, folder: &str) -> Result<Vec<Entry>> {
        let children = self.below(folder)?.filter(|(path, _)| path.iter().count() == 1);
        Ok(children.map(|(path, node)| Entry::new(path.to_string_lossy(), describe(node))).collect())
    }

    pub(super) fn put(&mut self, path: impl AsRef<Path>, node: Node) -> Result<()> {
        let path = path.as_ref();
        match (self.0.get(path), &node) {
            (Some(None), Some(_)) => return Err(failure(path, Io::IsADirectory)),
            (Some(Some(_)), None) => return Err(failure(path, Io::AlreadyExists)),
            _ => {}
        }
        if let Some(parent) = path.parent() {
            self.put(parent, None)?;
        }
        self.0.insert(path.to_owned(), node);
        Ok(())
    }

    pub(super) fn take(&mut self, root: &str) -> Vec<(PathBuf, Node)> {
        self.0.extract_if(.., |path, _| path.starts_with(root)).collect()
    }

    pub(super) fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        let node = self.get(from)?.clone();
        if matches!(self.get(to), Ok(None)) {
            return Err(failure(to.as_ref(), Io::AlreadyExists));
        }
        self.put(to, node)?;
        for (path, node) in self.take(from) {
            self.put(Path::new(to).join(path.strip_prefix(from).unwrap_or(&path)), node)?;
        }
        Ok(())
    }

    pub(super) fn pack(&self, folder: &str) -> Result<Bytes> {
        let failed = |error| Error::io("cannot pack", error);
        let mut archive = tar::Builder::new(Vec::new());
        for (path, node) in self.below(folder)? {
            let (mut header, metadata) = (tar::Header::new_gnu(), describe(node));
            header.set_entry_type(if node.is_some() { tar::EntryType::Regular } else { tar::EntryType::Directory });
            header.set_mode(metadata.mode);
            header.set_size(metadata.size);
            archive.append_data(&mut header, path, node.as_deref().unwrap_or_default()).map_err(failed)?;
        }
        archive.into_inner().map(Bytes::from).map_err(failed)
    }

    pub(super) fn unpack(&mut self, folder: &str, archive: &[u8]) -> Result<()> {
        self.put(folder, None)?;
        let unpacked: io::Result<()> = tar::Archive::new(archive).entries().and_then(|mut entries| {
            entries.try_for_each(|entry| {
                let (mut entry, mut content) = (entry?, Vec::new());
                entry.read_to_end(&mut content)?;
                let node = (!entry.header().entry_type().is_dir()).then(|| content.into());
                Ok(self.put(Path::new(folder).join(entry.path()?), node)?)
            })
        });
        unpacked.map_err(|error| Error::io("cannot unpack", error))
    }
}
