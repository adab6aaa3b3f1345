//! A folder as a tar archive. Links are not followed, and sockets, FIFOs and devices are left out.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use super::failure::Failure;
use super::stream::Stream;
use super::tar::{self, BLOCK, Header, path};
use crate::sys;

pub(super) fn pack(root: &Path, out: &mut Stream) -> Result<(), Failure> {
    // Names relative to the root, the next one last.
    let mut waiting = Vec::new();
    push_children(root, b"", &mut waiting)?;
    while let Some(name) = waiting.pop() {
        match add(&root.join(path(&name)), &name, &mut waiting, out) {
            // A command has removed it since its folder was listed.
            Err(error) if sys::code(&error) == sys::ENOENT => {}
            added => added.map_err(Failure::at(path(&name)))?,
        }
    }
    Ok(out.write_all(&[0; 2 * BLOCK])?)
}

/// Sorted, so that the same folder gives the same archive.
fn push_children(folder: &Path, prefix: &[u8], waiting: &mut Vec<Vec<u8>>) -> io::Result<()> {
    let names = fs::read_dir(folder)?.map(|entry| Ok([prefix, entry?.file_name().as_bytes()].concat()));
    let names: std::collections::BinaryHeap<_> = names.collect::<io::Result<_>>()?;
    waiting.extend(names.into_sorted_vec().into_iter().rev());
    Ok(())
}

fn add(source: &Path, name: &[u8], waiting: &mut Vec<Vec<u8>>, out: &mut Stream) -> io::Result<()> {
    let found = fs::symlink_metadata(source)?;
    let (mode, modified) = (found.mode() & 0o7777, found.mtime().max(0) as u64);
    let header = Header { name: name.to_vec(), mode, modified, ..Header::default() };
    if found.is_dir() {
        let name = [name, b"/"].concat();
        push_children(source, &name, waiting)?;
        Header { kind: tar::FOLDER, name, ..header }.write(out)
    } else if found.is_symlink() {
        Header { kind: tar::LINK, link: fs::read_link(source)?.into_os_string().into_vec(), ..header }.write(out)
    } else if found.is_file() {
        let file = File::options().read(true).custom_flags(sys::O_NOFOLLOW | sys::O_NONBLOCK).open(source)?;
        Header { kind: tar::FILE, size: found.size(), ..header }.write(out)?;
        let mut content = file.take(found.size());
        while content.limit() > 0 {
            if out.send_from(&mut content)? == 0 {
                // The file has shrunk under the size in its header; padding it would pass off zeros as its content.
                return Err(io::Error::from_raw_os_error(sys::EAGAIN));
            }
        }
        out.write_all(tar::padding(found.size()))
    } else {
        Ok(())
    }
}
