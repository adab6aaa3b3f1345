//! Users' files into a sandbox, and results out of it, within limits.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

use super::turns::Turns;
use super::walk::{Glob, MOST_VISITED, concerns_one_path, joined, walk};
use crate::util::excerpt;
use crate::{Error, ErrorKind, FileKind, Result, Sandbox, Size};

/// A reader that fails, rather than ends, at its limit.
pub(super) struct Bounded<R> {
    inner: Pin<Box<R>>,
    read: u64,
    limit: Size,
    what: String,
}

impl<R> Bounded<R> {
    pub(super) fn new(inner: R, limit: Size, what: impl Into<String>) -> Self {
        Self { inner: Box::pin(inner), read: 0, limit, what: what.into() }
    }
}

impl<R: AsyncRead> AsyncRead for Bounded<R> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(self.inner.as_mut().poll_read(cx, buffer))?;
        self.read += (buffer.filled().len() - before) as u64;
        if self.read > self.limit.as_bytes() {
            buffer.set_filled(before);
            let message = format!("{} is larger than the limit of {}", self.what, self.limit);
            return Poll::Ready(Err(Error::new(ErrorKind::TooLarge, message).into()));
        }
        Poll::Ready(Ok(()))
    }
}

/// Reads a whole file, whatever its size was said to be.
pub(super) async fn read_within(sandbox: &Sandbox, path: &str, limit: Size) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    let read = Bounded::new(sandbox.reader(path).await?, limit, excerpt(path)).read_to_end(&mut content).await;
    read.map(|_| content).map_err(|error| Error::io(format!("cannot read {}", excerpt(path)), error))
}

/// Puts files that users have uploaded into one folder of a sandbox, under names that are safe to use.
///
/// ```no_run
/// # use sandbox_core::{Result, Sandbox, agent::Attachments};
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// let path = Attachments::new().add(&sandbox, "../Q3 report.csv", &b"a,b\n"[..]).await?;
/// assert_eq!(path, "attachments/Q3_report.csv");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Attachments {
    folder: String,
    max_file: Size,
    max_total: Size,
}

impl Default for Attachments {
    fn default() -> Self {
        Self { folder: "attachments".into(), max_file: Size::mib(100), max_total: Size::gib(1) }
    }
}

impl Attachments {
    /// The folder `attachments`, with 100 MiB for a file and 1 GiB for all.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts them in this folder.
    pub fn folder(self, folder: impl Into<String>) -> Self {
        Self { folder: folder.into(), ..self }
    }

    /// Limits one file.
    pub fn max_file(self, max_file: Size) -> Self {
        Self { max_file, ..self }
    }

    /// Limits all the files of the folder together.
    pub fn max_total(self, max_total: Size) -> Self {
        Self { max_total, ..self }
    }

    /// Stores a file and returns its path. A name that is taken gets a number, as in `report-2.csv`.
    ///
    /// One that would pass a limit is [`TooLarge`](ErrorKind::TooLarge), and nothing of it stays.
    pub async fn add(&self, sandbox: &Sandbox, name: &str, content: impl AsyncRead + Send + 'static) -> Result<String> {
        static FOLDERS: Turns = Turns::new();
        let _turn = FOLDERS.take(&sandbox.id().to_string()).await;
        let present = match sandbox.list(&self.folder).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            listed => listed?,
        };
        let files = present.iter().filter(|entry| entry.metadata.kind == FileKind::File);
        let room = files.fold(self.max_total.as_bytes(), |room, entry| room.saturating_sub(entry.metadata.size));
        // A Mac's file system takes names that differ only in case for the same.
        let taken: std::collections::HashSet<_> = present.iter().map(|entry| entry.name.to_lowercase()).collect();
        let safe = safe_name(name);
        let (stem, extension) = safe.split_at(safe.find('.').unwrap_or(safe.len()));
        let (mut name, mut number) = (safe.clone(), 1);
        while taken.contains(&name.to_lowercase()) {
            number += 1;
            name = format!("{stem}-{number}{extension}");
        }
        let (limit, what) = if room < self.max_file.as_bytes() {
            (Size::bytes(room), "the attachment, after the earlier ones,")
        } else {
            (self.max_file, "the attachment")
        };
        let path = joined(&self.folder, &name);
        sandbox.write_from(&path, Bounded::new(content, limit, what)).await?;
        Ok(path)
    }
}

/// The last part of a path from any system, as a word that a shell leaves alone and no tool takes for an option.
fn safe_name(name: &str) -> String {
    let last = name.rsplit(['/', '\\']).next().unwrap_or_default();
    let plain = last.replace(|letter: char| !letter.is_alphanumeric() && !"._-".contains(letter), "_");
    // A name that is too long loses its start, since its extension says more.
    let end = plain[plain.ceil_char_boundary(plain.len().saturating_sub(200))..].trim_start_matches(['.', '-']);
    if end.is_empty() { "attachment".into() } else { end.into() }
}

/// Takes the files that match some globs out of a sandbox's workspace.
///
/// A glob without a `/` matches a name in any folder, as in `.gitignore`. Links are not followed.
///
/// ```no_run
/// # use sandbox_core::{Result, Sandbox, Size, agent::Artefacts};
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// let collected = Artefacts::matching(["out/**/*.png", "*.pdf"])?.max_file(Size::mib(5)).collect(&sandbox).await?;
/// for file in collected.files {
///     println!("{}: {} bytes", file.path, file.content.len());
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Artefacts {
    globs: Vec<Glob>,
    max_file: Size,
    max_total: Size,
    max_files: usize,
}

/// A file from a sandbox. Its name and content are as untrusted as the sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Artefact {
    /// Its path from the workspace, with no `..`.
    pub path: String,
    /// Its bytes.
    pub content: Vec<u8>,
}

/// What [`Artefacts::collect`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Collected {
    /// The files within the limits, sorted by path.
    pub files: Vec<Artefact>,
    /// The paths that were left out, each with the reason: a limit, a link, or no access.
    pub skipped: Vec<(String, Error)>,
}

impl Artefacts {
    /// Files that match any of these, up to 25 MiB each, 100 MiB in all and 1,000 in number.
    pub fn matching<S: AsRef<str>>(globs: impl IntoIterator<Item = S>) -> Result<Self> {
        let globs = globs.into_iter().map(|glob| Glob::new(glob.as_ref())).collect::<Result<_>>()?;
        Ok(Self { globs, max_file: Size::mib(25), max_total: Size::mib(100), max_files: 1000 })
    }

    /// Limits one file.
    pub fn max_file(self, max_file: Size) -> Self {
        Self { max_file, ..self }
    }

    /// Limits all files together.
    pub fn max_total(self, max_total: Size) -> Self {
        Self { max_total, ..self }
    }

    /// Limits their number.
    pub fn max_files(self, max_files: usize) -> Self {
        Self { max_files, ..self }
    }

    /// Reads the matching files. Having to look at over 100,000 entries is [`TooLarge`](ErrorKind::TooLarge).
    pub async fn collect(&self, sandbox: &Sandbox) -> Result<Collected> {
        let tree = walk(sandbox, ".", |folder| self.globs.iter().any(|glob| glob.may_match_in(folder))).await?;
        if tree.cut {
            let message =
                format!("the globs cover over {MOST_VISITED} entries; start each with a folder, as in `out/**`");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let unreadable = Error::new(ErrorKind::PermissionDenied, "the folder cannot be listed");
        let skipped = tree.unreadable.into_iter().map(|folder| (folder, unreadable.clone())).collect();
        let (mut collected, mut room) = (Collected { files: Vec::new(), skipped }, self.max_total.as_bytes());
        for found in tree.found {
            if found.metadata.kind == FileKind::Folder || !self.globs.iter().any(|glob| glob.matches(&found.path)) {
                continue;
            }
            let limit = self.max_file.min(Size::bytes(room));
            let content = if found.metadata.kind != FileKind::File {
                Err(Error::new(ErrorKind::WrongFileType, "it is a link or a special file"))
            } else if collected.files.len() >= self.max_files {
                Err(Error::new(ErrorKind::TooLarge, format!("the limit of {} files is reached", self.max_files)))
            } else if found.metadata.size > limit.as_bytes() {
                Err(Error::new(ErrorKind::TooLarge, format!("it is larger than the {limit} that the limits leave")))
            } else {
                read_within(sandbox, &found.path, limit).await
            };
            match content {
                Ok(content) => {
                    room -= content.len() as u64;
                    collected.files.push(Artefact { path: found.path, content });
                }
                Err(error) if concerns_one_path(&error) => collected.skipped.push((found.path, error)),
                Err(error) => return Err(error),
            }
        }
        Ok(collected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_becomes_one_plain_word() {
        for (name, expected) in [
            ("../../etc/passwd", "passwd"),
            (r"C:\Users\me\Отчёт 1.xlsx", "Отчёт_1.xlsx"),
            ("-rf $(x);\n.sh", "rf___x___.sh"),
            (".bashrc", "bashrc"),
            ("..", "attachment"),
            ("", "attachment"),
        ] {
            assert_eq!(safe_name(name), expected);
        }
        assert_eq!(safe_name(&format!("{}.csv", "я".repeat(500))), format!("{}.csv", "я".repeat(98)));
    }
}
