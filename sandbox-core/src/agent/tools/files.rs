//! The tools that read, write and list files.

use std::fmt::Write;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, BufReader};

use super::definition::Arguments;
use super::text::{counted, is_binary, shown};
use super::{Tools, edit};
use crate::agent::transfer::{Bounded, read_within};
use crate::agent::walk::{Glob, MOST_VISITED, Tree, joined, walk};
use crate::util::{CHUNK, excerpt};
use crate::{Error, FileKind, Result, Size};

const LARGEST_EDITED: Size = Size::mib(16);
/// How far into a file a line may be.
const LARGEST_READ: Size = Size::gib(1);
const LONGEST_LINE: usize = 2000;

/// Folders that are large and are seldom what a model is looking for.
const NOT_ENTERED: &[&str] = &[
    ".git",
    ".hg",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".svn",
    ".tox",
    ".venv",
    "__pycache__",
    "node_modules",
    "target",
    "venv",
];

impl Tools {
    pub(super) async fn read_file(&self, arguments: &Arguments) -> Result<String> {
        let path = arguments.text("path");
        let (first, last) =
            (arguments.number("start_line").unwrap_or(1), arguments.number("end_line").unwrap_or(u64::MAX));
        if last < first {
            return Err(Error::invalid("`end_line` is before `start_line`."));
        }
        let failure = |error| Error::io(format!("cannot read {}", excerpt(path)), error);
        let file = Bounded::new(self.sandbox.reader(path).await?, LARGEST_READ, excerpt(path));
        let mut file = BufReader::with_capacity(CHUNK, file);
        if is_binary(file.fill_buf().await.map_err(failure)?) {
            return Err(Error::invalid(format!("{} is not text. Use run_command to inspect it.", excerpt(path))));
        }

        let (mut text, mut line, mut number) = (String::new(), Vec::new(), 0);
        while number < last {
            let Some(left_out) = next_line(&mut file, &mut line).await.map_err(failure)? else { break };
            number += 1;
            if number < first {
                continue;
            }
            if !text.is_empty() && text.len() + line.len() > self.output_limit {
                return Ok(format!("{text}[The file goes on. Continue with start_line={number}.]"));
            }
            let _ = write!(text, "{number}\t{}", String::from_utf8_lossy(line.strip_suffix(b"\r").unwrap_or(&line)));
            text += &if left_out > 0 { format!("[… {left_out} more bytes]\n") } else { "\n".into() };
        }
        match text.pop() {
            Some(_) => Ok(text),
            None if number == 0 => Ok("[The file is empty.]".into()),
            None => Err(Error::invalid(format!("The file has only {}.", counted(number as usize, "line")))),
        }
    }

    pub(super) async fn write_file(&self, arguments: &Arguments) -> Result<String> {
        let (path, content) = (arguments.text("path"), arguments.text("content"));
        let _editing = self.editing.lock().await;
        self.sandbox.write(path, content).await?;
        Ok(format!("Wrote {} to {}.", counted(content.lines().count(), "line"), shown(path)))
    }

    pub(super) async fn edit_file(&self, arguments: &Arguments) -> Result<String> {
        let (path, old, new) = (arguments.text("path"), arguments.text("old_text"), arguments.text("new_text"));
        let _editing = self.editing.lock().await;
        let content = read_within(&self.sandbox, path, LARGEST_EDITED).await?;
        let limit = 2 * LARGEST_EDITED.as_bytes() as usize;
        let edited = edit::replace(&content, old, new, arguments.flag("replace_all"), limit).map_err(Error::invalid)?;
        self.sandbox.write(path, &edited.content).await?;
        Ok(match edited.replacements {
            1 => format!("Edited {} at line {}.", shown(path), edited.first_line),
            count => format!("Edited {} in {count} places, from line {}.", shown(path), edited.first_line),
        })
    }

    pub(super) async fn list_files(&self, arguments: &Arguments) -> Result<String> {
        let root = arguments.non_empty("path").unwrap_or(".");
        let glob = arguments.non_empty("glob").map(Glob::new).transpose()?;
        let depth = arguments.number("depth").unwrap_or(if glob.is_some() { u64::MAX } else { 2 });
        let tree = self.tree(root, glob.as_ref(), depth).await?;

        // When not all fit, the upper levels say more than the whole of the first few folders.
        let mut by_depth: Vec<_> = tree.found.iter().enumerate().collect();
        by_depth.sort_by_cached_key(|(_, found)| found.path.matches('/').count());
        let (mut lines, mut size) = (Vec::new(), 0);
        for (position, found) in by_depth {
            let suffix = match found.metadata.kind {
                FileKind::File => format!(" ({})", counted(found.metadata.size as usize, "byte")),
                FileKind::Folder => "/".into(),
                FileKind::Link => " (link)".into(),
                FileKind::Other => " (special)".into(),
            };
            let line = format!("{}{suffix}", shown(&joined(root, &found.path)));
            size += line.len() + 1;
            if size > self.output_limit {
                break;
            }
            lines.push((position, line));
        }
        lines.sort();
        let mut lines: Vec<_> = lines.into_iter().map(|(_, line)| line).collect();
        match tree.found.len() - lines.len() {
            0 if lines.is_empty() => lines.push(if glob.is_some() { "[No path matches.]" } else { "[Empty.]" }.into()),
            0 => {}
            more => lines.push(format!("[{more} more are not shown. Narrow `path`, `depth` or `glob`.]")),
        }
        lines.extend(gaps(&tree));
        Ok(lines.join("\n"))
    }

    /// What is under `root` and matches the glob.
    pub(super) async fn tree(&self, root: &str, glob: Option<&Glob>, depth: u64) -> Result<Tree> {
        let enter = |folder: &str| {
            let avoided = folder.rsplit('/').next().is_some_and(|name| NOT_ENTERED.contains(&name));
            (folder.split('/').count() as u64) < depth
                && glob.map_or(!avoided, |glob| glob.may_match_in(folder) && (!avoided || glob.names(folder)))
        };
        let mut tree = walk(&self.sandbox, root, enter).await?;
        tree.found.retain(|found| glob.is_none_or(|glob| glob.matches(&found.path)));
        Ok(tree)
    }
}

/// Notes on the parts of a tree that were not seen.
pub(super) fn gaps(tree: &Tree) -> Vec<String> {
    let cut = tree.cut.then(|| format!("[Only the first {MOST_VISITED} entries were looked at. Narrow `path`.]"));
    let unreadable = tree.unreadable.first().map(|first| {
        format!("[{} could not be listed, such as {}.]", counted(tree.unreadable.len(), "folder"), excerpt(first))
    });
    cut.into_iter().chain(unreadable).collect()
}

/// Reads the start of the next line into `line`, and returns how many of its bytes were left out.
async fn next_line(file: &mut (impl AsyncBufRead + Unpin), line: &mut Vec<u8>) -> std::io::Result<Option<usize>> {
    line.clear();
    let mut length = None;
    loop {
        let available = file.fill_buf().await?;
        let end = memchr::memchr(b'\n', available);
        if !available.is_empty() {
            let piece = &available[..end.unwrap_or(available.len())];
            line.extend_from_slice(&piece[..piece.len().min(LONGEST_LINE - line.len())]);
            *length.get_or_insert(0) += piece.len();
        }
        let taken = end.map_or(available.len(), |end| end + 1);
        file.consume(taken);
        if end.is_some() || taken == 0 {
            return Ok(length.map(|length| length - line.len()));
        }
    }
}
