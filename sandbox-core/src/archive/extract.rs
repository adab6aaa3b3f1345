//! Writes an untrusted archive into a local folder.

use std::{
    cell::Cell,
    collections::HashSet,
    io::{self, Read},
    path::{Component, Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use cap_std::{
    ambient_authority,
    fs::{Dir, OpenOptions},
};
use tar::{Archive, Entry, EntryType};

use super::Copied;
use crate::{Error, ErrorKind, Result, Size, util::excerpt};

const MAX_ENTRIES: usize = 1_000_000;
const MAX_PATH: usize = 4096;
/// The `tar` crate reads long names and extended headers whole, so what lies between two contents is bounded.
const MAX_HEADERS: u64 = 1 << 20;

/// Reads no more than it is allowed to.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64).ok_or_else(|| malformed("it has over 1 MiB of headers"))?;
        self.1.set(left);
        Ok(count)
    }
}

fn malformed(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("the sandbox's archive is malformed: {why}; do not trust that sandbox"))
}

/// An error of the source as it was, and any other as a fault of the archive.
fn unreadable(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error: io::Error| malformed(excerpt(&error.to_string())))
}

/// Extracts up to `limit` bytes of content into `folder`, which is made if it is missing.
pub fn extract(archive: impl Read, folder: &Path, limit: Size) -> Result<Copied> {
    let root = Dir::create_ambient_dir_all(folder, ambient_authority())
        .and_then(|()| Dir::open_ambient_dir(folder, ambient_authority()))
        .map_err(|error| Error::io(format!("cannot open {}", folder.display()), error))?;
    let mut target = Target { root, new_gits: HashSet::new(), copied: Copied::default() };
    let ration = Cell::new(MAX_HEADERS);
    let mut archive = Archive::new(Rationed(archive, &ration));
    let (mut left, mut folder_modes) = (limit.as_bytes(), Vec::new());
    for (index, entry) in archive.entries().map_err(unreadable)?.enumerate() {
        let mut entry = entry.map_err(unreadable)?;
        left = left.checked_sub(entry.size()).filter(|_| index < MAX_ENTRIES).ok_or_else(|| {
            let message =
                format!("the folder holds over {limit} or {MAX_ENTRIES} entries; raise the limit or copy less");
            Error::new(ErrorKind::TooLarge, message)
        })?;
        ration.set(entry.size().saturating_add(MAX_HEADERS));
        let path = plain_path(&entry.path().map_err(unreadable)?)?;
        let mode = entry.header().mode().map_err(unreadable)?;
        if !path.as_os_str().is_empty() {
            let failed = |error| Error::io(format!("cannot write {}", excerpt(&path.to_string_lossy())), error);
            if target.place(&mut entry, &path, mode).map_err(failed)? {
                target.copied.entries += 1;
                if entry.header().entry_type().is_dir() {
                    folder_modes.push((path, mode));
                }
            } else {
                target.copied.skip(&path);
            }
        }
        io::copy(&mut entry, &mut io::sink()).map_err(unreadable)?;
        ration.set(MAX_HEADERS);
    }
    // The source reports a failure, such as a file that it could not read, after the archive's end.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map_err(unreadable)?;
    // Folders get their modes last and the deepest first, as a read-only one could not have been filled.
    folder_modes.sort_unstable();
    for (path, mode) in folder_modes.iter().rev() {
        set_mode(&target.root, path, *mode).map_err(|error| Error::io("cannot set a folder's mode", error))?;
    }
    Ok(target.copied)
}

/// The path without its `.` parts, if it is relative and has no `..`.
fn plain_path(path: &Path) -> Result<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    if path.as_os_str().len() > MAX_PATH || parts.clone().any(|part| !matches!(part, Component::Normal(_))) {
        return Err(malformed(format!("{} is too long or leads out of the folder", excerpt(&path.to_string_lossy()))));
    }
    Ok(parts.collect())
}

/// Whether a link at `path`, whose parents are real folders, cannot lead out of the root.
///
/// A `..` after a name is refused, because that name may be a link, and then `..` does not undo it.
fn stays_inside(path: &Path, target: &Path) -> bool {
    let parts = target.components().filter(|part| *part != Component::CurDir);
    let ups = parts.clone().take_while(|part| *part == Component::ParentDir).count();
    ups < path.components().count() && parts.skip(ups).all(|part| matches!(part, Component::Normal(_)))
}

struct Target {
    root: Dir,
    /// Each `.git` that was missing when the archive first named it.
    new_gits: HashSet<PathBuf>,
    copied: Copied,
}

impl Target {
    /// Writes one entry, or says that it was left out.
    fn place(&mut self, entry: &mut Entry<impl Read>, path: &Path, mode: u32) -> io::Result<bool> {
        let kind = entry.header().entry_type();
        let link = entry.link_name()?.map(|link| link.into_owned()).unwrap_or_default();
        let wanted = match kind {
            EntryType::Regular | EntryType::Continuous | EntryType::Directory => true,
            EntryType::Symlink => cfg!(unix) && !link.as_os_str().is_empty() && stays_inside(path, &link),
            // A second name for a link would make its relative target mean something else.
            EntryType::Link => plain_path(&link).is_ok_and(|source| {
                source != path
                    && !self.is_old_git(&source)
                    && source.ancestors().all(|step| !self.root.symlink_metadata(step).is_ok_and(|m| m.is_symlink()))
                    && self.root.is_file(&source)
            }),
            _ => false,
        };
        if !wanted || self.is_old_git(path) || !self.make_parents(path)? {
            return Ok(false);
        }
        match self.root.symlink_metadata(path) {
            Ok(old) if old.is_dir() && kind.is_dir() => return Ok(true),
            Ok(old) if old.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
            // What is there is unlinked and not written through, since it may be a link.
            Ok(_) => self.root.remove_file(path)?,
            Err(_) => {}
        }
        match kind {
            EntryType::Directory => self.root.create_dir(path)?,
            #[cfg(unix)]
            EntryType::Symlink => self.root.symlink_contents(link, path)?,
            EntryType::Link => self.root.hard_link(link, &self.root, path)?,
            _ => {
                let mut file = self.root.open_with(path, OpenOptions::new().write(true).create_new(true))?.into_std();
                if io::copy(entry, &mut file)? != entry.size() {
                    return Err(malformed("it ends inside a file").into());
                }
                self.copied.bytes += entry.size();
                if let Some(time) = entry.header().mtime().ok().filter(|seconds| *seconds < 1 << 40) {
                    file.set_modified(UNIX_EPOCH + Duration::from_secs(time))?;
                }
                set_mode(&self.root, path, mode)?;
            }
        }
        Ok(true)
    }

    /// Whether `path` is in a `.git` that was there before. One at any depth can make git run a program, since git
    /// looks into submodules.
    fn is_old_git(&mut self, path: &Path) -> bool {
        let Some(depth) = path.iter().position(|part| part.eq_ignore_ascii_case(".git")) else { return false };
        let git = path.iter().take(depth).collect::<PathBuf>().join(".git");
        let is_old = !self.new_gits.contains(&git) && self.root.symlink_metadata(&git).is_ok();
        if !is_old {
            self.new_gits.insert(git);
        }
        is_old
    }

    /// Makes the folders above `path`, and says whether they are all real ones.
    fn make_parents(&self, path: &Path) -> io::Result<bool> {
        let mut parent = PathBuf::new();
        for part in path.parent().into_iter().flatten() {
            parent.push(part);
            match self.root.symlink_metadata(&parent) {
                Ok(metadata) if metadata.is_dir() => {}
                Ok(_) => return Ok(false),
                Err(_) => self.root.create_dir(&parent)?,
            }
        }
        Ok(true)
    }
}

#[cfg(unix)]
fn set_mode(root: &Dir, path: &Path, mode: u32) -> io::Result<()> {
    root.set_permissions(path, cap_std::fs::PermissionsExt::from_mode(mode & 0o777))
}

#[cfg(not(unix))]
fn set_mode(_: &Dir, _: &Path, _: u32) -> io::Result<()> {
    Ok(())
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;

    use super::*;

    /// An archive of `(type, name, link or content)`, written without the checks of `tar::Builder`.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (kind, name, text) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o4755);
            let content = if kind.is_symlink() || kind.is_hard_link() {
                header.set_link_name_literal(text).unwrap();
                ""
            } else {
                text
            };
            header.set_size(content.len() as u64);
            header.set_cksum();
            builder.append(&header, content.as_bytes()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    #[test]
    fn no_archive_reaches_outside_the_folder_or_into_its_git() {
        use EntryType::{Directory, Link, Regular, Symlink};
        let mut random = fastrand::Rng::with_seed(6);
        let names =
            ["a", "b", "a/b", "a/x", "b/secret", "..", "../secret", "a/..", ".", ".git", ".git/config", "a/config"];
        for _ in 0..400 {
            let outside = tempfile::tempdir().unwrap();
            let inside = outside.path().canonicalize().unwrap().join("inside");
            fs::create_dir_all(inside.join(".git")).unwrap();
            let guarded = [outside.path().join("secret"), inside.join(".git/config")];
            guarded.iter().for_each(|path| fs::write(path, "kept").unwrap());
            let mut entry = || {
                let kind = [Regular, Directory, Symlink, Symlink, Link][random.usize(..5)];
                (kind, names[random.usize(..names.len())], names[random.usize(..names.len())])
            };
            let entries = [entry(), entry(), entry(), entry()];
            extract(&*archive(&entries), &inside, Size::mib(1)).ok();

            guarded.iter().for_each(|path| assert_eq!(fs::read(path).unwrap(), b"kept", "{entries:?}"));
            assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 2, "{entries:?}");
            assert_eq!(fs::read_dir(inside.join(".git")).unwrap().count(), 1, "{entries:?}");
            for path in ["a", "b", "a/b", "a/x"].iter().filter_map(|name| inside.join(name).canonicalize().ok()) {
                assert!(path.starts_with(&inside), "{entries:?}");
            }
        }
    }

    #[test]
    fn a_git_that_was_there_is_kept_at_any_depth_and_a_new_one_is_copied() {
        let folder = tempfile::tempdir().unwrap();
        let (old, new) = (["vendor/lib/.git/config", "module/.git"], ["new/.git/config", "new/.git/HEAD"]);
        for path in old.map(|path| folder.path().join(path)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "kept").unwrap();
        }
        let entries: Vec<_> = old.iter().chain(&new).map(|path| (EntryType::Regular, *path, "copied")).collect();
        assert_eq!(extract(&*archive(&entries), folder.path(), Size::mib(1)).unwrap().skipped, old);
        let content = |path| fs::read_to_string(folder.path().join(path)).unwrap();
        assert_eq!(old.map(content), ["kept"; 2]);
        assert_eq!(new.map(content), ["copied"; 2]);
    }

    #[test]
    fn sizes_are_bounded_and_a_cut_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let kind = |bytes: &[u8], limit| extract(bytes, folder.path(), limit).map(drop).map_err(|error| error.kind());
        let small = archive(&[(EntryType::Regular, "a", "12345")]);
        assert_eq!(kind(&small, Size::bytes(5)), Ok(()));
        assert_eq!(kind(&small, Size::bytes(4)), Err(ErrorKind::TooLarge));
        assert_eq!(kind(&small[..514], Size::bytes(5)), Err(ErrorKind::Protocol));
        let long_name = archive(&[(EntryType::GNULongName, "././@LongLink", &"n".repeat(2 << 20))]);
        assert_eq!(kind(&long_name, Size::gib(1)), Err(ErrorKind::Protocol));
    }
}
