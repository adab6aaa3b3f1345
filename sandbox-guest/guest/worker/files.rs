//! The file operations. They run with the commands' rights, so they can do nothing that a command could not.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::failure::Failure;
use super::stream::Stream;
use super::tar::path;
use super::{pack, unpack};
use crate::sys;
use crate::wire::{Field, FileOp, Stat, Step};

const MAX_LINKS: usize = 40;

pub(super) fn run(name: &[u8], op: &FileOp, stream: &mut Stream) -> Result<(), Failure> {
    let target = path(name);
    match *op {
        FileOp::Read => read(target, stream)?,
        FileOp::Write => write(target, stream)?,
        FileOp::Stat => send_stat(b"", &fs::symlink_metadata(target)?, stream)?,
        FileOp::List => list(target, stream)?,
        FileOp::MakeDir => fs::create_dir_all(target)?,
        FileOp::Remove => remove(target)?,
        FileOp::Rename { to } => rename(target, path(to))?,
        FileOp::Pack => pack::pack(target, stream)?,
        FileOp::Unpack => unpack::unpack(target, stream)?,
        FileOp::Access { write } => {
            fs::read_dir(target)?;
            sys::check_access(target, if write { 0o7 } else { 0o5 })?;
        }
    }
    Ok(())
}

fn regular(metadata: Metadata) -> Result<Metadata, Failure> {
    if metadata.is_file() { Ok(metadata) } else { Err(Failure::new(Step::NotRegular, 0, b"")) }
}

fn read(file: &Path, stream: &mut Stream) -> Result<(), Failure> {
    const ENXIO: i32 = 6;
    // Without O_NONBLOCK, opening a FIFO would wait for a writer.
    let mut file = match File::options().read(true).custom_flags(sys::O_NONBLOCK | sys::O_NOCTTY).open(file) {
        Err(error) if sys::code(&error) == ENXIO => return Err(Failure::new(Step::NotRegular, 0, b"")),
        opened => opened?,
    };
    regular(file.metadata()?)?;
    while stream.send_from(&mut file)? > 0 {}
    Ok(())
}

fn send_stat(name: &[u8], metadata: &Metadata, stream: &mut Stream) -> io::Result<()> {
    let (mode, size, modified) = (metadata.mode(), metadata.size(), metadata.mtime());
    let mut bytes = Vec::new();
    Stat { name, mode, size, modified, modified_nanos: metadata.mtime_nsec() as u32 }.put(&mut bytes);
    stream.write_all(&bytes)
}

fn list(folder: &Path, stream: &mut Stream) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        match entry.metadata() {
            Err(error) if sys::code(&error) == sys::ENOENT => {}
            metadata => send_stat(entry.file_name().as_bytes(), &metadata?, stream)?,
        }
    }
    Ok(())
}

/// Where a write lands, and what is there now.
fn follow(file: &Path) -> io::Result<(PathBuf, Option<Metadata>)> {
    let mut file = file.to_owned();
    for _ in 0..MAX_LINKS {
        match fs::symlink_metadata(&file) {
            Ok(found) if found.is_symlink() => file.set_file_name(fs::read_link(&file)?),
            Ok(found) => return Ok((file, Some(found))),
            Err(error) if sys::code(&error) == sys::ENOENT => return Ok((file, None)),
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::from_raw_os_error(sys::ELOOP))
}

fn write(file: &Path, stream: &mut Stream) -> Result<(), Failure> {
    let (file, existing) = follow(file)?;
    let mode = existing.map(regular).transpose()?.map(|existing| existing.mode() & 0o7777);
    if mode.is_some() {
        // A rename would replace even a read-only file.
        sys::check_access(&file, 0o2)?;
    }
    let folder = file.parent().unwrap_or(&file);
    let mut draft = match Draft::create(folder, mode) {
        Err(error) if sys::code(&error) == sys::ENOENT => {
            fs::create_dir_all(folder).and_then(|()| Draft::create(folder, mode))?
        }
        draft => draft?,
    };
    while let chunk @ [_, ..] = stream.fill_buf()? {
        let count = chunk.len();
        draft.file.write_all(chunk)?;
        stream.consume(count);
    }
    if let Some(mode) = mode {
        draft.file.set_permissions(Permissions::from_mode(mode))?;
    }
    Ok(draft.publish(&file, mode.is_some())?)
}

/// A file that is being written. Where the file system allows it has no name yet, so that not even the death of the
/// sandbox leaves it behind.
struct Draft {
    file: File,
    name: Option<PathBuf>,
}

impl Draft {
    fn create(folder: &Path, mode: Option<u32>) -> io::Result<Self> {
        let mut options = File::options();
        options.write(true).mode(mode.map_or(0o666, |mode| mode & 0o777));
        if let Ok(file) = options.clone().custom_flags(sys::O_TMPFILE).open(folder) {
            return Ok(Self { file, name: None });
        }
        let name = folder.join(temporary_name());
        Ok(Self { file: options.create_new(true).open(&name)?, name: Some(name) })
    }

    fn publish(mut self, file: &Path, replaces: bool) -> io::Result<()> {
        if self.name.is_none() && !replaces && sys::link_anonymous(&self.file, file).is_ok() {
            return Ok(());
        }
        let name = match &self.name {
            Some(name) => name,
            None => {
                let name = file.with_file_name(temporary_name());
                sys::link_anonymous(&self.file, &name)?;
                self.name.insert(name)
            }
        };
        fs::rename(name, file)?;
        self.name = None;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            let _ = fs::remove_file(name);
        }
    }
}

/// The time tells apart the sandboxes that share a folder, since their pids are alike.
fn temporary_name() -> String {
    let nanos = std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64);
    format!(".sandbox-{}-{nanos}", sys::getpid())
}

fn remove(target: &Path) -> io::Result<()> {
    // A slash at the end would make the calls follow a link.
    let target = target.components().as_path();
    let removed = match fs::symlink_metadata(target) {
        Ok(_) if target.file_name().is_none() => Err(io::Error::from_raw_os_error(sys::EINVAL)),
        Ok(found) if found.is_dir() => fs::remove_dir_all(target).or_else(|_| {
            open_up(target);
            fs::remove_dir_all(target)
        }),
        Ok(_) => fs::remove_file(target),
        Err(error) if sys::code(&error) == sys::ENOTDIR => Ok(()),
        Err(error) => Err(error),
    };
    removed.or_else(|error| if sys::code(&error) == sys::ENOENT { Ok(()) } else { Err(error) })
}

/// Go's module cache and others make their folders read-only, which their owner may undo.
fn open_up(root: &Path) {
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        if let Ok(found) = fs::symlink_metadata(&folder)
            && found.mode() & 0o700 != 0o700
        {
            let _ = fs::set_permissions(&folder, Permissions::from_mode(found.mode() | 0o700));
        }
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        folders.extend(entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir())).map(|it| it.path()));
    }
}

fn rename(from: &Path, to: &Path) -> Result<(), Failure> {
    const EXDEV: i32 = 18;
    let source = fs::symlink_metadata(from)?;
    match fs::symlink_metadata(to) {
        _ if from == to => return Ok(()),
        Ok(found) if found.is_dir() => return Err(io::Error::from_raw_os_error(sys::EEXIST).into()),
        Ok(_) => {}
        Err(_) => fs::create_dir_all(to.parent().unwrap_or(to))?,
    }
    match fs::rename(from, to) {
        Err(error) if sys::code(&error) == EXDEV => {}
        renamed => return Ok(renamed?),
    }
    // Between mounts, such as the workspace and the scratch folder, the copy appears whole or not at all.
    sys::check_access(from.parent().unwrap_or(from), 0o3)?;
    let copy = to.with_file_name(temporary_name());
    if let Err(error) = copy_tree(from, &source, &copy).and_then(|()| fs::rename(&copy, to)) {
        let _ = remove(&copy);
        return Err(error.into());
    }
    Ok(remove(from)?)
}

fn copy_tree(from: &Path, source: &Metadata, to: &Path) -> io::Result<()> {
    if source.is_symlink() {
        std::os::unix::fs::symlink(fs::read_link(from)?, to)?;
    } else if source.is_dir() {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            copy_tree(&entry.path(), &entry.metadata()?, &to.join(entry.file_name()))?;
        }
        fs::set_permissions(to, source.permissions())?;
    } else if source.is_file() {
        let mut copy = File::options().write(true).create_new(true).mode(0o600).open(to)?;
        // Through `dyn`, so that std's large zero-copy code stays out of the program.
        io::copy(&mut File::open(from)? as &mut dyn Read, &mut copy as &mut dyn Write)?;
        copy.set_permissions(source.permissions())?;
    } else {
        return Err(io::Error::from_raw_os_error(sys::EINVAL));
    }
    sys::set_modified(to, source.mtime())
}
