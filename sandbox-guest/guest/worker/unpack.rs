//! Extracts a tar archive. Nothing is written outside the folder, whether by `..`, an absolute name or a link.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use super::failure::Failure;
use super::tar::{self, BLOCK, Header, malformed, path};
use crate::sys;

pub(crate) fn unpack(root: &Path, input: &mut impl BufRead) -> Result<(), Failure> {
    fs::create_dir_all(root)?;
    let mut tree = Tree { root, checked: PathBuf::new() };
    let mut folders = Vec::new();
    while let Some(header) = Header::read(input)? {
        let name = relative(&header.name)?;
        let at = Failure::at(&name);
        match header.kind {
            // The root keeps its own mode: it may be a mount, or the user's folder.
            tar::FOLDER if name.as_os_str().is_empty() => {}
            _ if name.as_os_str().is_empty() => return Err(malformed("an entry has no name")),
            tar::FOLDER => {
                tree.make_folder(&name)?;
                folders.push((name.clone(), header.mode, header.modified));
            }
            tar::FILE => {
                let create = |to: &Path| File::options().write(true).create_new(true).mode(0o600).open(to);
                let mut file = tree.create(&name, create)?;
                copy(input, header.size, &mut file, &at)?;
                file.set_permissions(Permissions::from_mode(header.mode)).map_err(&at)?;
                let modified = UNIX_EPOCH.checked_add(Duration::from_secs(header.modified));
                file.set_modified(modified.unwrap_or(UNIX_EPOCH)).map_err(&at)?;
            }
            tar::LINK => {
                tree.create(&name, |to| std::os::unix::fs::symlink(path(&header.link), to))?;
                sys::set_modified(&root.join(&name), header.modified as i64).map_err(&at)?;
            }
            tar::HARD_LINK => {
                let original = relative(&header.link)?;
                tree.enter(original.parent().unwrap_or(&original))?;
                if original != name {
                    tree.create(&name, |to| fs::hard_link(root.join(&original), to))?;
                }
            }
            // Devices and FIFOs are left out, as in packing.
            b'3' | b'4' | b'6' => {}
            _ => return Err(malformed("an entry is sparse, or of an unknown type")),
        }
    }
    // A source that fails after the end mark is still a failure.
    while let count @ 1.. = input.fill_buf()?.len() {
        input.consume(count);
    }
    // Folders come last and children first, since filling one changes its time and may need more than its mode.
    for (name, mode, modified) in folders.iter().rev() {
        let folder = root.join(name);
        sys::set_modified(&folder, *modified as i64).map_err(Failure::at(name))?;
        fs::set_permissions(&folder, Permissions::from_mode(*mode)).map_err(Failure::at(name))?;
    }
    Ok(())
}

fn relative(name: &[u8]) -> Result<PathBuf, Failure> {
    if name.len() > 4096 {
        return Err(malformed("a name is longer than 4096 bytes"));
    }
    let parts = path(name).components().filter(|part| *part != Component::CurDir);
    let inside = |part| matches!(part, Component::Normal(_)).then_some(part);
    parts.map(inside).collect::<Option<_>>().ok_or_else(|| malformed("a name is absolute or has `..`"))
}

fn copy(
    input: &mut impl BufRead,
    size: u64,
    file: &mut File,
    at: &impl Fn(io::Error) -> Failure,
) -> Result<(), Failure> {
    let mut left = size;
    while left > 0 {
        let chunk = input.fill_buf()?;
        let count = (chunk.len() as u64).min(left) as usize;
        if count == 0 {
            return Err(tar::cut_short());
        }
        file.write_all(&chunk[..count]).map_err(at)?;
        input.consume(count);
        left -= count as u64;
    }
    tar::fill(input, &mut [0; BLOCK][..tar::padding(size).len()])
}

struct Tree<'a> {
    root: &'a Path,
    /// A path of real folders. It stays one, because no entry replaces a folder.
    checked: PathBuf,
}

impl Tree<'_> {
    /// Makes sure that `folder` is reached without a link, making what is missing.
    fn enter(&mut self, folder: &Path) -> Result<(), Failure> {
        while !folder.starts_with(&self.checked) {
            self.checked.pop();
        }
        for part in folder.components().skip(self.checked.components().count()) {
            let next = self.checked.join(part);
            let full = self.root.join(&next);
            match fs::symlink_metadata(&full) {
                Ok(found) if found.is_dir() => {}
                Ok(_) => return Err(Failure::at(&next)(io::Error::from_raw_os_error(sys::ENOTDIR))),
                Err(_) => fs::create_dir(&full).map_err(Failure::at(&next))?,
            }
            self.checked = next;
        }
        Ok(())
    }

    /// Calls `make`, which must refuse to overwrite, and once more after removing a file or link that is in its way.
    fn create<T>(&mut self, name: &Path, make: impl Fn(&Path) -> io::Result<T>) -> Result<T, Failure> {
        self.enter(name.parent().unwrap_or(name))?;
        let full = self.root.join(name);
        let made = match make(&full) {
            Err(error) if sys::code(&error) == sys::EEXIST => fs::remove_file(&full).and_then(|()| make(&full)),
            made => made,
        };
        made.map_err(Failure::at(name))
    }

    fn make_folder(&mut self, name: &Path) -> Result<(), Failure> {
        self.create(name, |folder| match fs::symlink_metadata(folder) {
            Ok(found) if found.is_dir() => match found.permissions().mode() {
                mode if mode & 0o700 == 0o700 => Ok(()),
                mode => fs::set_permissions(folder, Permissions::from_mode(mode | 0o700)),
            },
            _ => fs::create_dir(folder),
        })?;
        self.checked = name.to_owned();
        Ok(())
    }
}
