//! The `search` tool. The regex is matched on our side, so it means the same on every image.

use std::collections::HashSet;
use std::time::Duration;

use futures::{StreamExt, stream};
use regex::bytes::{Regex, RegexBuilder};
use tokio::time::{Instant, timeout_at};

use super::definition::Arguments;
use super::files::gaps;
use super::text::{counted, is_binary, shown};
use super::{Tools, literals};
use crate::agent::transfer::read_within;
use crate::agent::walk::{AT_ONCE, Glob, Tree, concerns_one_path, joined};
use crate::{Command, Error, ErrorKind, FileKind, Result, Size, Termination};

const LARGEST_SEARCHED: Size = Size::mib(16);
const LONGEST_PATTERN: usize = 4096;
/// How much of a long line is shown, around its match.
const SHOWN_OF_A_LINE: usize = 300;
/// Fewer files are read sooner than `grep` is asked about them.
const WORTH_NARROWING: usize = 2 * AT_ONCE;

impl Tools {
    pub(super) async fn search(&self, arguments: &Arguments) -> Result<String> {
        let deadline = Instant::now() + self.timeout.clamp(Duration::from_mins(1), Duration::from_hours(1));
        let (pattern, ignore_case) = (arguments.text("pattern"), arguments.flag("ignore_case"));
        let regex = compile(pattern, ignore_case)?;
        let root = arguments.non_empty("path").unwrap_or(".");
        let glob = arguments.non_empty("glob").map(Glob::new).transpose()?;
        let (mut paths, tree) = match self.tree(root, glob.as_ref(), u64::MAX).await {
            Ok(tree) => {
                let files = tree.found.iter().filter(|found| found.metadata.kind == FileKind::File);
                (files.map(|found| joined(root, &found.path)).collect(), tree)
            }
            Err(error) if error.kind() == ErrorKind::WrongFileType => (vec![root.to_owned()], Tree::default()),
            Err(error) => return Err(error),
        };
        let searched = paths.len();
        if let Some(literals) = literals::required(pattern, ignore_case).filter(|_| searched > WORTH_NARROWING) {
            self.narrow(&mut paths, &literals, ignore_case).await;
        }

        let read = |path: String| async move { (read_within(&self.sandbox, &path, LARGEST_SEARCHED).await, path) };
        let mut files = stream::iter(paths).map(read).buffered(AT_ONCE);
        let (mut lines, mut size, mut unread) = (Vec::new(), 0, Vec::new());
        let stop = 'files: loop {
            let (content, path) = match timeout_at(deadline, files.next()).await {
                Ok(Some((Ok(content), path))) => (content, path),
                Ok(Some((Err(error), path))) if concerns_one_path(&error) => {
                    unread.push(path);
                    continue;
                }
                Ok(Some((Err(error), _))) => return Err(error),
                Ok(None) => break lines.is_empty().then(|| format!("[No match in {}.]", counted(searched, "file"))),
                Err(_) => break Some("[The search ran out of time. Narrow `path` or `glob`.]".into()),
            };
            for (number, text) in matches(&regex, &content) {
                let line = format!("{}:{number}:{text}", shown(&path));
                size += line.len() + 1;
                if size > self.output_limit {
                    break 'files Some("[There are more matches. Narrow `pattern`, `path` or `glob`.]".into());
                }
                lines.push(line);
            }
        };
        lines.extend(stop);
        lines.extend(unread.first().map(|first| {
            let (count, first) = (counted(unread.len(), "file"), shown(first));
            format!("[Not searched, being unreadable or over 16 MiB: {count}, such as {first}.]")
        }));
        lines.extend(gaps(&tree));
        Ok(lines.join("\n"))
    }

    /// Drops the files that hold none of `literals`, to save fetching them. If `grep` fails in any way, all stay.
    async fn narrow(&self, paths: &mut Vec<String>, literals: &[String], ignore_case: bool) {
        let argument = |path: &str| if path.starts_with('/') { path.to_owned() } else { format!("./{path}") };
        let argv = ["xargs", "-0", "grep", if ignore_case { "-Fli" } else { "-Fl" }].into_iter();
        let command = Command::new(argv.chain(literals.iter().flat_map(|literal| ["-e", literal])))
            .env("LC_ALL", "C")
            .stdin(paths.iter().map(|path| argument(path) + "\0").collect::<String>())
            .timeout(Duration::from_secs(30))
            .output_limit(Size::mib(16));
        let Ok(output) = self.sandbox.exec(command).await else { return };
        // `xargs` gives 123, or 1 on a Mac, when a batch had no match.
        let finished = matches!(output.termination, Termination::Exited(0 | 1 | 123));
        if finished && output.stderr.is_empty() && output.stdout.omitted() == 0 {
            let listed = output.stdout.text();
            let holding: HashSet<_> = listed.split('\n').collect();
            paths.retain(|path| path.contains('\n') || holding.contains(argument(path).as_str()));
        }
    }
}

fn compile(pattern: &str, ignore_case: bool) -> Result<Regex> {
    if pattern.is_empty() || pattern.len() > LONGEST_PATTERN {
        return Err(Error::invalid(format!("`pattern` must be 1 to {LONGEST_PATTERN} bytes.")));
    }
    RegexBuilder::new(pattern).case_insensitive(ignore_case).build().map_err(|error| {
        Error::invalid(format!(
            "{error}\nTo match one of ( ) [ ] {{ }} . * + ? | ^ $ \\ itself, put a backslash before it."
        ))
    })
}

/// The numbers and texts of the matching lines.
fn matches<'a>(regex: &'a Regex, content: &'a [u8]) -> impl Iterator<Item = (usize, String)> + 'a {
    let text = if is_binary(content) { &[] } else { content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content) };
    text.split_inclusive(|byte| *byte == b'\n').zip(1..).filter_map(|(line, number)| {
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let found = regex.find(line)?.start();
        let start = found.saturating_sub(SHOWN_OF_A_LINE / 3).min(line.len().saturating_sub(SHOWN_OF_A_LINE));
        let end = line.len().min(start + SHOWN_OF_A_LINE);
        let ellipsis = |cut: bool| if cut { "…" } else { "" };
        let text = String::from_utf8_lossy(&line[start..end]);
        Some((number, format!("{}{text}{}", ellipsis(start > 0), ellipsis(end < line.len()))))
    })
}
