//! The kernel's out-of-memory killer: counting its kills, and steering it away from the guest.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::options::OomSource;
use crate::sys;

const OWN_SCORE: &str = "/proc/self/oom_score_adj";

pub(super) struct Oom {
    counter: Option<File>,
    /// The guest's score adjustment, and the value that it started with.
    score: Option<(File, Vec<u8>)>,
}

impl Oom {
    pub(super) fn open(source: Option<&OomSource>) -> Self {
        let counter = source.and_then(|source| match source {
            OomSource::OwnCgroup => own_counter(),
            OomSource::File(path) => File::open(path).ok(),
            OomSource::Descriptor(fd) => sys::inherit(*fd).ok().map(File::from),
        });
        Self { counter, score: File::options().write(true).open(OWN_SCORE).ok().zip(fs::read(OWN_SCORE).ok()) }
    }

    pub(super) fn kills(&self) -> Option<u64> {
        kills(self.counter.as_ref()?)
    }

    /// Forks a child that the kernel kills in preference to the guest.
    ///
    /// The child cannot raise its own score without becoming traceable for a moment, with a copy of the guest's
    /// memory, so it inherits the score instead.
    pub(super) fn fork_victim(&self) -> std::io::Result<sys::Pid> {
        let Some((file, original)) = &self.score else { return sys::fork() };
        let _ = sys::write(file, b"1000");
        let forked = sys::fork();
        if !matches!(forked, Ok(0)) {
            let _ = sys::write(file, original);
        }
        forked
    }
}

/// The line is the same in cgroup v1's `memory.oom_control` and v2's `memory.events`.
fn kills(file: &File) -> Option<u64> {
    let mut text = [0; 512];
    let length = file.read_at(&mut text, 0).ok()?;
    std::str::from_utf8(&text[..length]).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// A runtime mounts either the container's own cgroup, or the whole tree with the container somewhere in it.
fn own_counter() -> Option<File> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let places =
        [(":memory:", "/sys/fs/cgroup/memory", "/memory.oom_control"), ("0::", "/sys/fs/cgroup", "/memory.events")];
    places.into_iter().find_map(|(marker, mount, name)| {
        let (_, group) = memberships.lines().find_map(|line| line.split_once(marker))?;
        let counts = |group| File::open([mount, group, name].concat()).ok().filter(|file| kills(file).is_some());
        counts(group).or_else(|| counts(""))
    })
}
