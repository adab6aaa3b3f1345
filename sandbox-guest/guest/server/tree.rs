//! Finds and signals the guest's descendants through `/proc`.

use std::fs::{self, File};

use crate::sys::{self, Pid};

#[derive(Clone, Copy)]
struct Process {
    pid: Pid,
    parent: Pid,
    group: Pid,
}

fn inspect(pid: Pid, stat: &mut Vec<u8>) -> Option<Process> {
    stat.clear();
    sys::read(&File::open(format!("/proc/{pid}/stat")).ok()?, stat, 256).ok()?;
    // The process chooses its name, which ends at the last parenthesis.
    let fields = std::str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let mut numbers = fields.split(' ').skip(2).map(|field| field.parse().ok());
    Some(Process { pid, parent: numbers.next()??, group: numbers.next()?? })
}

/// Asks `choose(root, pid)` about each descendant, where `root` is the child of the guest that it descends from or
/// is, and sends the signal that it answers (0 for none). Returns how many were chosen.
///
/// Each is signalled as soon as it is seen and with its whole process group, which the kernel does atomically, so a
/// process that keeps forking cannot stay ahead. No group spans two commands, as each starts a session.
pub(super) fn signal(mut choose: impl FnMut(Pid, Pid) -> Option<i32>) -> usize {
    let (own, own_group) = (sys::getpid(), sys::getpgid(0));
    // Each descendant with its root, sorted.
    let mut roots: Vec<(Pid, Pid)> = Vec::new();
    let (mut signalled, mut chosen) = (Vec::new(), 0);
    let mut place = |process: &Process| {
        let known = |pid| roots.binary_search_by_key(&pid, |(pid, _)| *pid);
        let root = match known(process.parent) {
            _ if process.parent == own => process.pid,
            Ok(index) => roots[index].1,
            Err(_) => return false,
        };
        let (Ok(index) | Err(index)) = known(process.pid);
        roots.insert(index, (process.pid, root));
        if let Some(signal) = choose(root, process.pid) {
            chosen += 1;
            let target = if process.group > 1 && process.group != own_group { -process.group } else { process.pid };
            if signal != 0 && !signalled.contains(&target) {
                signalled.push(target);
                send(target, signal);
            }
        }
        true
    };
    let (mut unplaced, mut stat) = (Vec::new(), Vec::new());
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let pid = entry.file_name().to_str().and_then(|name| name.parse().ok());
        unplaced.extend(pid.and_then(|pid| inspect(pid, &mut stat)).filter(|process| !place(process)));
    }
    // Once pids have wrapped around, a child can come before its parent.
    loop {
        let before = unplaced.len();
        unplaced.retain(|process| !place(process));
        if unplaced.len() == before {
            return chosen;
        }
    }
}

/// A stopped process would not act on TERM.
fn send(target: Pid, signal: i32) {
    sys::kill(target, signal);
    if signal == sys::SIGTERM {
        sys::kill(target, sys::SIGCONT);
    }
}
