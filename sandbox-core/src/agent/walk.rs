//! Lists a tree through the file API, which needs nothing from the image, and matches paths against globs.

use futures::{StreamExt, stream};
use globset::{GlobBuilder, GlobMatcher};

use crate::util::excerpt;
use crate::{Error, ErrorKind, FileKind, Metadata, Result, Sandbox};

/// How many file operations are in flight at once, which hides a remote backend's latency.
pub(super) const AT_ONCE: usize = 8;
pub(super) const MOST_VISITED: usize = 100_000;

#[derive(Debug)]
pub(super) struct Found {
    /// From the root of the walk.
    pub(super) path: String,
    pub(super) metadata: Metadata,
}

#[derive(Debug, Default)]
pub(super) struct Tree {
    /// Sorted by path.
    pub(super) found: Vec<Found>,
    pub(super) unreadable: Vec<String>,
    /// Whether it stopped at [`MOST_VISITED`].
    pub(super) cut: bool,
}

pub(super) fn joined(folder: &str, name: &str) -> String {
    if matches!(folder, "" | ".") { name.to_owned() } else { format!("{}/{name}", folder.trim_end_matches('/')) }
}

/// Lists `root` a level at a time, entering the folders whose paths `enter` accepts and following no link below it.
pub(super) async fn walk(sandbox: &Sandbox, root: &str, enter: impl Fn(&str) -> bool) -> Result<Tree> {
    let (mut tree, mut level) = (Tree::default(), vec![String::new()]);
    'levels: while !level.is_empty() {
        let list = |folder: String| async move {
            let listed = if folder.is_empty() { root.to_owned() } else { joined(root, &folder) };
            (folder, sandbox.list(&listed).await)
        };
        let mut listings = stream::iter(std::mem::take(&mut level)).map(list).buffered(AT_ONCE);
        while let Some((folder, entries)) = listings.next().await {
            let entries = match entries {
                Ok(entries) => entries,
                Err(error) if !folder.is_empty() && concerns_one_path(&error) => {
                    tree.unreadable.push(folder);
                    continue;
                }
                Err(error) => return Err(error),
            };
            for entry in entries {
                if tree.found.len() == MOST_VISITED {
                    tree.cut = true;
                    break 'levels;
                }
                let path = joined(&folder, &entry.name);
                if entry.metadata.kind == FileKind::Folder && enter(&path) {
                    level.push(path.clone());
                }
                tree.found.push(Found { path, metadata: entry.metadata });
            }
        }
    }
    tree.found.sort_by(|a, b| a.path.split('/').cmp(b.path.split('/')));
    Ok(tree)
}

/// Whether the other paths of the sandbox are worth trying after this error.
pub(super) fn concerns_one_path(error: &Error) -> bool {
    use ErrorKind::{InvalidInput, NotFound, PermissionDenied, TooLarge, WrongFileType};
    matches!(error.kind(), NotFound | PermissionDenied | WrongFileType | TooLarge | InvalidInput)
}

/// A glob as in `.gitignore`: one without a `/` matches a name in any folder.
#[derive(Clone, Debug)]
pub(super) struct Glob {
    matcher: GlobMatcher,
    /// The folders before the first wildcard.
    fixed: Vec<String>,
}

impl Glob {
    pub(super) fn new(text: &str) -> Result<Self> {
        let invalid = |why: &dyn std::fmt::Display| Error::invalid(format!("the glob {} {why}", excerpt(text)));
        if text.len() > 1024 || text.matches('{').count() > 16 {
            return Err(invalid(&"is too long; it may have 1,024 bytes and 16 `{`"));
        }
        if text.starts_with('/') || text.split('/').any(|part| part == "..") {
            return Err(invalid(&"must be relative, with no `..`"));
        }
        let pattern = if text.contains('/') { text.trim_start_matches("./").to_owned() } else { format!("**/{text}") };
        let glob = GlobBuilder::new(&pattern).literal_separator(true).backslash_escape(true).build();
        let matcher = glob.map_err(|error| invalid(&format_args!("is malformed: {}", error.kind())))?.compile_matcher();
        let fixed = pattern.split('/').take_while(|part| !part.contains(['*', '?', '[', '{', '\\']));
        Ok(Self { matcher, fixed: fixed.map(String::from).collect() })
    }

    pub(super) fn matches(&self, path: &str) -> bool {
        self.matcher.is_match(path)
    }

    /// Whether anything in this folder could match.
    pub(super) fn may_match_in(&self, folder: &str) -> bool {
        folder.split('/').zip(&self.fixed).all(|(part, fixed)| part == fixed)
    }

    /// Whether the glob spells this folder out.
    pub(super) fn names(&self, folder: &str) -> bool {
        self.may_match_in(folder) && folder.split('/').count() <= self.fixed.len()
    }
}
