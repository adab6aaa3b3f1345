//! What a process holds.

use std::fmt;
use std::path::Path;

use crate::{Result, ensure, eventually};

/// An allocator's arenas grow by about this much before they level off.
const MEMORY_SLACK_KIB: usize = 2048;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Gauges {
    /// Resident memory that is not a file's, so that code which is paged in does not count.
    memory_kib: usize,
    descriptors: usize,
    /// Tokio's, in this process; threads, in another.
    tasks: usize,
}

impl Gauges {
    /// What two of the guest's workers may differ by, far less than any leak for each command.
    pub(crate) const WORKER_SLACK: Self = Self { memory_kib: 0, descriptors: 8, tasks: 0 };

    pub(crate) fn of(process: &Path) -> Result<Self> {
        let status = std::fs::read_to_string(process.join("status"))?;
        let field = |name: &str| -> Result<usize> {
            let value = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
            Ok(value.ok_or("a field is missing from /proc")?.parse()?)
        };
        let descriptors = std::fs::read_dir(process.join("fd"))?.count();
        Ok(Self { memory_kib: field("RssAnon:")?, descriptors, tasks: field("Threads:")? })
    }

    pub(crate) fn own() -> Result<Self> {
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        Ok(Self { tasks, ..Self::of("/proc/self".as_ref())? })
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            memory_kib: self.memory_kib + other.memory_kib,
            descriptors: self.descriptors + other.descriptors,
            tasks: self.tasks + other.tasks,
        }
    }

    /// Waits until `read` shows no more descriptors and tasks than this, and returns that reading.
    pub(crate) async fn regained(self, read: impl Fn() -> Result<Self>) -> Result<Self> {
        eventually(async || {
            let now = read()?;
            ensure(now.descriptors <= self.descriptors && now.tasks <= self.tasks, || format!("{self} became {now}"))?;
            Ok(now)
        })
        .await
    }

    pub(crate) fn memory_is_flat(self, later: Self) -> Result {
        ensure(later.memory_kib <= self.memory_kib + MEMORY_SLACK_KIB, || format!("{self} became {later}"))
    }
}

impl fmt::Display for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} KiB, {} descriptors, {} tasks", self.memory_kib, self.descriptors, self.tasks)
    }
}
