//! A workspace saved in a file of this machine.

mod archive;
mod changes;
mod restore;

use std::io::{self, SeekFrom};
use std::path::{Path, PathBuf};

use tokio::fs::{File, OpenOptions};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufReader, BufWriter};

pub use self::changes::{Change, ChangeKind};
use super::transfer::Bounded;
use crate::util::{CHUNK, random_hex};
use crate::{Error, ErrorKind, Result, Runner, Sandbox, SandboxSpec, Size, Workspace};

/// A global pax header and its one record, which `tar` passes over.
const PREAMBLE: usize = 1024;

/// A workspace's files, with their modes, links and empty folders, saved in a tar file on this machine.
///
/// It needs no git, streams in flat memory, and can be restored on another backend. What it holds came out of a
/// sandbox, so do not extract it outside one.
///
/// ```no_run
/// # use sandbox_core::{Command, Result, Sandbox, Size, agent::Checkpoint};
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// let checkpoint = Checkpoint::save(&sandbox, "before-refactoring.tar", Size::gib(1)).await?;
/// if !sandbox.exec(Command::shell("./refactor.sh && make test")).await?.success() {
///     println!("undoing {} changes", checkpoint.changes(&sandbox).await?.len());
///     checkpoint.restore(&sandbox).await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoint {
    path: PathBuf,
    size: u64,
}

impl Checkpoint {
    /// Saves the workspace at `path`, which is replaced only once all is written. An archive over `limit` is
    /// [`TooLarge`](ErrorKind::TooLarge). Running commands are not stopped, so save between them.
    pub async fn save(sandbox: &Sandbox, path: impl AsRef<Path>, limit: Size) -> Result<Self> {
        let path = absolute(path.as_ref())?;
        let _turn = restore::settle(sandbox).await?;
        let archive = Bounded::new(sandbox.pack(".").await?, limit, "the workspace");
        let size = write(archive, &path).await;
        Ok(Self { size: size.map_err(|error| Error::io(format!("cannot save {}", path.display()), error))?, path })
    }

    /// A checkpoint that was saved earlier, by any process.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = absolute(path.as_ref())?;
        Ok(Self { size: read(&path).await?.1, path })
    }

    /// Its file. Deleting that is all it takes to delete the checkpoint.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The size of the archive.
    pub fn size(&self) -> Size {
        Size::bytes(self.size)
    }

    /// Makes the workspace what it was, removing what has been added since.
    ///
    /// The files are unpacked beside the present ones and exchanged by renames, so a restore that fails or is dropped
    /// loses nothing. A user's own folder is [`Forbidden`](ErrorKind::Forbidden): see
    /// [`restore_over_folder`](Self::restore_over_folder).
    pub async fn restore(&self, sandbox: &Sandbox) -> Result<()> {
        if sandbox.has_host_folder() {
            return Err(users_folder());
        }
        self.restore_over_folder(sandbox).await
    }

    /// Like [`restore`](Self::restore), even in a user's own folder, where it undoes the user's edits too. The folder's
    /// `.git` is left as it is.
    pub async fn restore_over_folder(&self, sandbox: &Sandbox) -> Result<()> {
        restore::restore(sandbox, read(&self.path).await?.0).await
    }

    /// What differs in the workspace now, sorted by path. Every file is read, so no change can hide behind its time.
    ///
    /// A workspace that has grown by more than 64 GiB is [`TooLarge`](ErrorKind::TooLarge).
    pub async fn changes(&self, sandbox: &Sandbox) -> Result<Vec<Change>> {
        let (saved, size) = read(&self.path).await?;
        let _turn = restore::settle(sandbox).await?;
        let limit = Size::bytes(size.saturating_add(Size::gib(64).as_bytes()));
        let present = Bounded::new(sandbox.pack(".").await?, limit, "the workspace");
        let (before, after) = tokio::try_join!(
            async {
                changes::manifest(saved).await.map_err(|error| unreadable("checkpoint", ErrorKind::Corrupt, error))
            },
            async {
                changes::manifest(present).await.map_err(|error| unreadable("workspace", ErrorKind::Protocol, error))
            },
        )?;
        Ok(changes::between(before, after))
    }

    /// Makes a sandbox from `spec` whose workspace starts as this checkpoint.
    pub async fn fork(&self, runner: &Runner, spec: SandboxSpec) -> Result<Sandbox> {
        let details = spec.details();
        if matches!(details.workspace, Workspace::Folder(_)) {
            return Err(users_folder());
        }
        if details.key.is_some() || details.read_only {
            return Err(Error::invalid("a fork is a new sandbox that must be written to; unset `key` and `read_only`"));
        }
        let (fresh, (archive, _)) = (details.workspace == Workspace::Fresh, read(&self.path).await?);
        let sandbox = runner.create(spec).await?;
        let filled = if fresh { sandbox.unpack(".", archive).await } else { restore::restore(&sandbox, archive).await };
        if filled.is_err() {
            sandbox.clone().discard().await;
        }
        filled.map(|()| sandbox)
    }
}

fn users_folder() -> Error {
    let message = "the workspace is a user's own folder, and a restore would undo their edits too; \
                   call `restore_over_folder` if that is wanted";
    Error::new(ErrorKind::Forbidden, message)
}

fn unreadable(what: &str, malformed: ErrorKind, error: io::Error) -> Error {
    let error = Error::io(format!("cannot read the {what}"), error);
    if error.kind() == ErrorKind::Other { Error::new(malformed, error.to_string()) } else { error }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|error| Error::io("a checkpoint needs a file's path", error))
}

/// The format's version and the archive's size, by which a file that was cut short is known before it does harm.
fn preamble(size: u64) -> Vec<u8> {
    let record = format!("66 comment=sandbox-runner checkpoint 1 size {size:021}\n");
    let mut header = tar::Header::new_ustar();
    header.as_old_mut().name[..17].copy_from_slice(b"pax_global_header");
    header.set_entry_type(tar::EntryType::XGlobalHeader);
    header.set_mode(0o600);
    header.set_size(record.len() as u64);
    header.set_cksum();
    let mut bytes = [header.as_bytes(), record.as_bytes()].concat();
    bytes.resize(PREAMBLE, 0);
    bytes
}

async fn write(archive: impl AsyncRead + Unpin, path: &Path) -> io::Result<u64> {
    struct Unfinished(PathBuf);
    impl Drop for Unfinished {
        fn drop(&mut self) {
            let _ = std::fs::remove_file(&self.0);
        }
    }

    if let Some(folder) = path.parent() {
        tokio::fs::create_dir_all(folder).await?;
    }
    let unfinished = Unfinished(path.with_file_name(format!(".checkpoint-{}", random_hex(8))));
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    options.mode(0o600);
    let mut file = BufWriter::with_capacity(4 * CHUNK, options.write(true).create_new(true).open(&unfinished.0).await?);
    file.write_all(&[0; PREAMBLE]).await?;
    let size = tokio::io::copy_buf(&mut BufReader::with_capacity(CHUNK, archive), &mut file).await?;
    file.seek(SeekFrom::Start(0)).await?;
    file.write_all(&preamble(size)).await?;
    file.flush().await?;
    tokio::fs::rename(&unfinished.0, path).await?;
    Ok(size)
}

/// The archive after its preamble, and its size.
async fn read(path: &Path) -> Result<(BufReader<File>, u64)> {
    let failure = |error| Error::io(format!("cannot read the checkpoint {}", path.display()), error);
    let metadata = tokio::fs::metadata(path).await.map_err(failure)?;
    if let Some(size) = metadata.len().checked_sub(PREAMBLE as u64).filter(|_| metadata.is_file()) {
        let mut file = BufReader::with_capacity(CHUNK, File::open(path).await.map_err(failure)?);
        let mut start = [0; PREAMBLE];
        file.read_exact(&mut start).await.map_err(failure)?;
        if start[..] == preamble(size) {
            return Ok((file, size));
        }
    }
    let message = format!("{} is cut short, is no checkpoint, or is of a later release; use another", path.display());
    Err(Error::new(ErrorKind::Corrupt, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checkpoints outlive an upgrade, and are recognised by these exact bytes.
    #[test]
    fn the_preamble_is_a_stable_pax_header() {
        let bytes = preamble(u64::MAX);
        let mut archive = tar::Archive::new(&bytes[..]);
        let mut entry = archive.entries().unwrap().next().unwrap().unwrap();
        let record = entry.pax_extensions().unwrap().unwrap().next().unwrap().unwrap();
        assert_eq!(record.value().unwrap(), "sandbox-runner checkpoint 1 size 018446744073709551615");
        assert_eq!(crate::util::sha256_hex(&bytes), "6065a8ed81b121c493c5f320d12899fdf6caf9d8c60e8ff62f659a8f75c3e007");
    }
}
