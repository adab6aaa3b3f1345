//! Finding the git folders that belong to a workspace.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::paths::{Kind, resolve};

/// More than any pointer file or submodule configuration needs.
const MAX_FILE: u64 = 64 * 1024;

/// The folder that holds the history of a linked worktree or a submodule, whose `.git` is a file.
///
/// An earlier command may have written that file, and the folder that it names is about to be opened to the sandbox.
/// So the folder counts only if it points back at this workspace, as git's own do.
pub(super) fn external_folder(workspace: &Path) -> Option<PathBuf> {
    let pointer = workspace.join(".git");
    let git_dir = follow(workspace, read(&pointer)?.strip_prefix("gitdir:")?)?;

    if let Some(back) = read(&git_dir.join("gitdir")) {
        // `commondir` is not consulted: the layout says the same, and cannot be forged.
        let worktrees = git_dir.parent().filter(|parent| parent.ends_with("worktrees"))?;
        let common = worktrees.parent().filter(|common| is_repository(common))?;
        return (follow(&git_dir, &back)? == pointer).then(|| common.to_owned());
    }
    let config = read(&git_dir.join("config"))?;
    let worktree = config.lines().find_map(|line| line.trim().strip_prefix("worktree")?.trim().strip_prefix('='))?;
    (is_repository(&git_dir) && follow(&git_dir, worktree)? == workspace).then_some(git_dir)
}

fn is_repository(folder: &Path) -> bool {
    folder.join("HEAD").is_file() && folder.join("objects").is_dir()
}

fn follow(base: &Path, text: &str) -> Option<PathBuf> {
    resolve(&base.join(text.trim())).ok().filter(|found| found.kind != Kind::Missing).map(|found| found.path)
}

/// Reads a small regular file. A FIFO in its place must not block the caller.
fn read(path: &Path) -> Option<String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    let mut text = String::new();
    file.metadata().ok()?.is_file().then_some(())?;
    file.take(MAX_FILE).read_to_string(&mut text).ok()?;
    Some(text)
}
