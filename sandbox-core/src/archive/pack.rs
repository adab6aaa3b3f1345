//! Reads a local folder into an archive.

use std::{
    io::{self, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use cap_std::{
    ambient_authority,
    fs::{Dir, Metadata},
};
use futures::Stream;
use tar::{Builder, EntryType, Header};
use tokio::sync::mpsc;

use super::{Copied, blocking};
use crate::{Error, Result, util::CHUNK};

struct Chunks(mpsc::Sender<Result<Bytes>>);

impl Write for Chunks {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Ok(Bytes::copy_from_slice(data))).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The archive of a folder as it is read, and then the account of it.
pub(crate) fn pack(
    folder: &Path,
) -> Result<(impl Stream<Item = Result<Bytes>> + use<>, impl Future<Output = Result<Copied>> + use<>)> {
    let root = Dir::open_ambient_dir(folder, ambient_authority())
        .map_err(|error| Error::io(format!("cannot open {}", folder.display()), error))?;
    let (sender, mut receiver) = mpsc::channel(4);
    let packed = blocking(move || {
        let mut archive = Builder::new(BufWriter::with_capacity(CHUNK, Chunks(sender.clone())));
        // The error is sent before the builder is dropped, since that writes the mark of a complete archive.
        append_all(&root, &mut archive).inspect_err(|error| drop(sender.blocking_send(Err(error.clone()))))
    });
    Ok((futures::stream::poll_fn(move |context| receiver.poll_recv(context)), packed))
}

fn append_all(root: &Dir, archive: &mut Builder<impl Write>) -> Result<Copied> {
    let mut copied = Copied::default();
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        let failed =
            |path: &Path, error| Error::io(format!("cannot copy {}", Path::new(".").join(path).display()), error);
        for entry in root.read_dir(Path::new(".").join(&folder)).map_err(|error| failed(&folder, error))? {
            let path = folder.join(entry.map_err(|error| failed(&folder, error))?.file_name());
            if append(root, &path, archive, &mut copied).map_err(|error| failed(&path, error))? {
                folders.push(path);
            }
        }
    }
    archive.finish().and_then(|()| archive.get_mut().flush()).map_err(|error| Error::io("cannot send", error))?;
    Ok(copied)
}

/// Appends one entry, and says whether it is a folder.
fn append(root: &Dir, path: &Path, archive: &mut Builder<impl Write>, copied: &mut Copied) -> io::Result<bool> {
    let metadata = root.symlink_metadata(path)?;
    let mut header = Header::new_gnu();
    header.set_mode(mode(&metadata));
    header.set_mtime(metadata.modified()?.into_std().duration_since(std::time::UNIX_EPOCH).map_or(0, |t| t.as_secs()));
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    if metadata.is_dir() {
        header.set_entry_type(EntryType::Directory);
        archive.append_data(&mut header, path, io::empty())?;
    } else if metadata.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        archive.append_link(&mut header, path, root.read_link_contents(path)?)?;
    } else if metadata.is_file() {
        header.set_entry_type(EntryType::Regular);
        header.set_size(metadata.len());
        let mut content = root.open(path)?.take(metadata.len());
        archive.append_data(&mut header, path, &mut content)?;
        if content.limit() > 0 {
            return Err(io::Error::other("it shrank while it was read; copy it again"));
        }
        copied.bytes += metadata.len();
    } else {
        copied.skip(path);
        return Ok(false);
    }
    copied.entries += 1;
    Ok(metadata.is_dir())
}

#[cfg(unix)]
fn mode(metadata: &Metadata) -> u32 {
    cap_std::fs::MetadataExt::mode(metadata) & 0o777
}

#[cfg(not(unix))]
fn mode(metadata: &Metadata) -> u32 {
    if metadata.is_dir() { 0o755 } else { 0o644 }
}
