//! Folders of this machine as tar archives. Every access goes through a directory handle that cannot leave the folder.

mod extract;
mod pack;

use std::{
    io::{self, Read},
    sync::Weak,
};

pub use self::extract::extract;
pub(crate) use self::pack::pack;
use crate::{Error, ErrorKind, Result};

/// What a copy of a folder did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Copied {
    /// The number of files, folders and links copied.
    pub entries: u64,
    /// The size of the files' content.
    pub bytes: u64,
    /// The paths of the first thousand entries that were left out.
    pub skipped: Vec<String>,
}

impl Copied {
    fn skip(&mut self, path: &std::path::Path) {
        if self.skipped.len() < 1000 {
            self.skipped.push(path.display().to_string());
        }
    }
}

/// Starts blocking work at once, off the runtime's threads.
pub(crate) fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = tokio::task::spawn_blocking(work);
    async { task.await.map_err(|error| Error::new(ErrorKind::Other, "the copy was cut short").with_source(error))? }
}

/// A reader that fails once nobody holds the other end of the `Weak`.
pub(crate) struct WhileWanted<R>(pub(crate) R, pub(crate) Weak<()>);

impl<R: Read> Read for WhileWanted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.strong_count() == 0 { Err(io::ErrorKind::BrokenPipe.into()) } else { self.0.read(buffer) }
    }
}
