//! Following a command's descendants by process group, on a system that has nothing better.
//!
//! A descendant that starts a session and loses its parent before it is looked for is missed, though still confined.
//! Each known group is an empty file beside the record, so that the janitor and other processes can stop it too.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use sandbox_core::util::lock;

#[derive(Debug)]
pub(crate) struct Tree {
    pub(crate) leader: Pid,
    /// A group's file is this with its id appended.
    prefix: PathBuf,
    groups: Mutex<BTreeSet<i32>>,
}

impl Tree {
    pub(crate) fn new(prefix: PathBuf, leader: Pid) -> Self {
        let tree = Self { leader, prefix, groups: Mutex::default() };
        tree.record(&mut lock(&tree.groups), leader);
        tree
    }

    /// Sends `signal`, if any, to all that is known to live of the tree, and returns whether anything does.
    pub(crate) fn signal(&self, signal: Option<Signal>) -> bool {
        let mut groups = lock(&self.groups);
        let mut pending: Vec<_> = groups.iter().flat_map(|&group| members(group)).collect();
        while let Some(pid) = pending.pop() {
            if let Some(group) = Pid::from_raw(pid).and_then(|pid| rustix::process::getpgid(Some(pid)).ok()) {
                self.record(&mut groups, group);
            }
            pending.extend(children(pid));
        }
        // An empty group is forgotten at once, because its id may be given to a stranger.
        groups.retain(|&group| {
            let lives = Pid::from_raw(group).is_some_and(|group| match signal {
                Some(signal) => rustix::process::kill_process_group(group, signal).is_ok(),
                None => rustix::process::test_kill_process_group(group).is_ok(),
            });
            if !lives {
                _ = std::fs::remove_file(self.file(group));
            }
            lives
        });
        !groups.is_empty()
    }

    /// Keeps track of the background jobs that the leader left, and returns when they have ended.
    pub(crate) fn forget_when_empty(&self) {
        while self.signal(None) {
            std::thread::sleep(Duration::from_secs(1));
        }
    }

    fn record(&self, groups: &mut BTreeSet<i32>, group: Pid) {
        if group != rustix::process::getpgrp() && groups.insert(group.as_raw_pid()) {
            _ = std::fs::File::create(self.file(group.as_raw_pid()));
        }
    }

    fn file(&self, group: i32) -> PathBuf {
        format!("{}{group}", self.prefix.display()).into()
    }
}

/// Kills every group recorded under `prefix`. Returns `false` if one is left after `patience`.
pub(crate) fn kill_recorded(prefix: &Path, patience: Duration) -> bool {
    let entries = prefix.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
    let group = |path: PathBuf| {
        Pid::from_raw(path.to_str()?.strip_prefix(prefix.to_str()?)?.parse().ok().filter(|id| *id > 1)?)
    };
    let trees: Vec<_> =
        entries.filter_map(|entry| group(entry.path())).map(|group| Tree::new(prefix.to_owned(), group)).collect();
    let deadline = Instant::now() + patience;
    while trees.iter().filter(|tree| tree.signal(Some(Signal::KILL))).count() > 0 {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

#[cfg(target_os = "macos")]
fn members(group: i32) -> Vec<i32> {
    list(libc::proc_listpgrppids, group)
}

#[cfg(target_os = "macos")]
fn children(parent: i32) -> Vec<i32> {
    list(libc::proc_listchildpids, parent)
}

#[cfg(target_os = "macos")]
fn list(call: unsafe extern "C" fn(i32, *mut libc::c_void, i32) -> i32, of: i32) -> Vec<i32> {
    let mut pids = vec![0; 4096];
    // SAFETY: the call writes at most the given number of bytes.
    unsafe { call(of, pids.as_mut_ptr().cast(), size_of_val(pids.as_slice()) as i32) };
    pids.retain(|pid| *pid > 0);
    pids
}

// The same two questions put to `/proc`, so that the rest of this file is tested on Linux.
#[cfg(target_os = "linux")]
use tests::{children, members};

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::{BufRead, BufReader, Read};
    use std::os::unix::process::CommandExt;
    use std::process::{Command, Stdio};

    use super::*;

    fn with_field(index: usize, value: i32) -> Vec<i32> {
        let matching = |entry: std::fs::DirEntry| {
            let status = std::fs::read_to_string(entry.path().join("stat")).ok()?;
            let field = status.rsplit_once(") ")?.1.split(' ').nth(index)?;
            entry.file_name().to_str()?.parse().ok().filter(|_| field == value.to_string())
        };
        std::fs::read_dir("/proc").unwrap().flatten().filter_map(matching).collect()
    }

    pub(super) fn children(parent: i32) -> Vec<i32> {
        with_field(1, parent)
    }

    pub(super) fn members(group: i32) -> Vec<i32> {
        with_field(2, group)
    }

    #[test]
    fn a_recorded_group_is_killed_with_a_child_that_left_it() {
        let folder = tempfile::tempdir().unwrap();
        let prefix = folder.path().join("name.group-");
        let script = "setsid sh -c 'echo up; exec sleep 300' & wait";
        let mut shell =
            Command::new("sh").args(["-c", script]).process_group(0).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(shell.stdout.take().unwrap());
        output.read_line(&mut String::new()).unwrap();
        let tree = Tree::new(prefix.clone(), Pid::from_child(&shell));
        assert!(tree.file(tree.leader.as_raw_pid()).exists());

        // Linux counts a zombie as a member, and an orphan's may never be reaped, so only the deaths are checked.
        kill_recorded(&prefix, Duration::ZERO);
        shell.wait().unwrap();
        assert_eq!(output.read(&mut [0]).unwrap(), 0, "the pipe ends only when the sleep has");
        tree.forget_when_empty();
        assert!(!tree.file(tree.leader.as_raw_pid()).exists());
    }
}
