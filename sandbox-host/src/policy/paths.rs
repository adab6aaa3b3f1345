//! Resolving a path the way the kernel does, while noting the links on the way.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io;
use std::path::{Component, Path, PathBuf};

use sandbox_core::Error;
use serde::{Deserialize, Serialize};

/// The kernel's own limit on the links in one path.
const MAX_LINKS: usize = 40;

/// What a path named when it was resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Folder,
    File,
    Missing,
}

/// A symbolic link at a resolved location.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Link {
    pub(crate) location: PathBuf,
    pub(crate) target: PathBuf,
}

/// A path with no link, `.` or `..` in it. Every mechanism compares its rules with this form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Resolved {
    pub(crate) path: PathBuf,
    pub(crate) kind: Kind,
    /// The links that led here, which the given spelling needs in order to work inside a sandbox.
    pub(crate) links: Vec<Link>,
}

impl Resolved {
    /// A folder whose path is known to be resolved already.
    pub(crate) fn folder(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), kind: Kind::Folder, links: Vec::new() }
    }
}

/// Puts `home` in the place of a leading `~`.
pub(crate) fn expand_home(path: &Path, home: Option<&Path>) -> Result<PathBuf, Error> {
    match (path.strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => Ok(home.join(rest)),
        (Ok(_), None) => Err(Error::invalid(format!("there is no home for {}; write it in full", path.display()))),
        (Err(_), _) => Ok(path.to_owned()),
    }
}

/// Resolves as much of `given` as exists and appends the rest.
pub(crate) fn resolve(given: &Path) -> io::Result<Resolved> {
    let mut rest = steps(&std::path::absolute(given)?);
    let mut resolved = Resolved::folder("/");
    while let Some(step) = rest.pop_front() {
        if step == ".." {
            if resolved.kind != Kind::Folder {
                return Err(io::Error::new(io::ErrorKind::NotFound, "`..` follows something that is not a folder"));
            }
            resolved.path.pop();
            continue;
        }
        resolved.path.push(step);
        resolved.kind = match resolved.path.symlink_metadata() {
            Ok(metadata) if metadata.is_symlink() => {
                if resolved.links.len() == MAX_LINKS {
                    return Err(io::Error::other("too many levels of symbolic links"));
                }
                let link = Link { location: resolved.path.clone(), target: resolved.path.read_link()? };
                resolved.path.pop();
                if link.target.is_absolute() {
                    resolved.path = PathBuf::from("/");
                }
                rest = steps(&link.target).into_iter().chain(rest).collect();
                resolved.links.push(link);
                Kind::Folder
            }
            Ok(metadata) if metadata.is_dir() => Kind::Folder,
            Ok(_) => Kind::File,
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Kind::Missing
            }
            Err(error) => return Err(error),
        };
    }
    // APFS ignores case and Unicode normalisation, so only the file system knows the spelling that rules must use.
    if cfg!(target_os = "macos") && resolved.kind != Kind::Missing {
        resolved.path = resolved.path.canonicalize()?;
    }
    Ok(resolved)
}

fn steps(path: &Path) -> VecDeque<OsString> {
    path.components()
        .filter(|component| matches!(component, Component::Normal(_) | Component::ParentDir))
        .map(|component| component.as_os_str().to_owned())
        .collect()
}
