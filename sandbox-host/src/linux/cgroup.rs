//! Limits on memory, CPU time and processes, where this user can make a cgroup.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use sandbox_core::{Capability, Cpus, Error, Limits, Result};

use crate::state::Name;

const CONTROLLERS: [(&str, Capability); 3] =
    [("memory", Capability::MemoryLimit), ("cpu", Capability::CpuLimit), ("pids", Capability::PidsLimit)];

const CPU_PERIOD_MICROSECONDS: u64 = 100_000;

/// Room for a parallel build, and none for a fork loop.
const DEFAULT_PIDS: u32 = 4096;

/// The folder under which one controller's cgroups are made.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Parent {
    limit: Capability,
    folder: PathBuf,
    unified: bool,
}

/// Where limits can be set on this machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cgroups(Vec<Parent>);

impl Cgroups {
    /// Fails if the `chosen` folder cannot be used, because the user may count on the limits that it has itself.
    pub(crate) fn find(chosen: Option<&Path>) -> Result<Self> {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        let found = Self::from_tables(&read("/proc/self/mountinfo"), &read("/proc/self/cgroup"), chosen);
        match chosen.filter(|_| !found.0.iter().any(|parent| parent.unified)) {
            Some(folder) => Err(Error::invalid(format!(
                "{} is not a cgroup v2 folder that this user may write and that hands down memory, cpu or pids; \
                 correct the setting `cgroup`",
                folder.display()
            ))),
            None => Ok(found),
        }
    }

    fn from_tables(mounts: &str, memberships: &str, chosen: Option<&Path>) -> Self {
        // A process is in one cgroup of version 2, so all its controllers must come from one parent. That parent must
        // already hand them down, which a cgroup with processes in it cannot, so it is usually an ancestor of ours.
        let own = own_cgroup(mounts, memberships, None);
        let candidates: Vec<&Path> = match (chosen, &own) {
            (Some(folder), _) => vec![folder],
            (None, Some((mount, own))) => own.ancestors().take_while(|folder| folder.starts_with(mount)).collect(),
            (None, None) => Vec::new(),
        };
        let unified = candidates.into_iter().filter(|folder| is_ours(folder)).find_map(|folder| {
            let offered = std::fs::read_to_string(folder.join("cgroup.subtree_control")).ok()?;
            CONTROLLERS.iter().any(|(name, _)| offered.contains(name)).then_some((folder, offered))
        });
        let parent = |(name, limit): (&str, Capability)| match &unified {
            Some((folder, offered)) if offered.split_whitespace().any(|offer| offer == name) => {
                Some(Parent { limit, folder: folder.to_path_buf(), unified: true })
            }
            _ => {
                let (_, folder) = own_cgroup(mounts, memberships, Some(name))?;
                is_ours(&folder).then_some(Parent { limit, folder, unified: false })
            }
        };
        Self(CONTROLLERS.into_iter().filter_map(parent).collect())
    }

    pub(crate) fn capabilities(&self) -> impl Iterator<Item = Capability> {
        let limits = self.0.iter().map(|parent| parent.limit);
        limits.clone().chain(limits.filter(|limit| *limit == Capability::MemoryLimit).map(|_| Capability::OomReport))
    }

    pub(crate) fn parents(&self) -> Vec<PathBuf> {
        let mut folders: Vec<_> = self.0.iter().map(|parent| parent.folder.clone()).collect();
        folders.dedup();
        folders
    }

    /// The limits that a sandbox gets when it asks for `asked`.
    pub(crate) fn limits(&self, mut asked: Limits) -> Limits {
        let cores = || std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
        asked.cpus = asked.cpus.map(|cpus| cpus.min(Cpus::cores(cores())));
        // Moving a process in version 2 stalls it for an RCU grace period, so there only a wanted cgroup is made.
        let free = |parent: &Parent| !parent.unified || asked.memory.is_some() || asked.cpus.is_some();
        if self.0.iter().any(|parent| parent.limit == Capability::PidsLimit && free(parent)) {
            asked.pids = asked.pids.or(Some(DEFAULT_PIDS));
        }
        asked
    }

    /// The cgroups that `limits` need.
    pub(crate) fn folders(&self, name: Name, limits: &Limits) -> Vec<PathBuf> {
        let needed = self.0.iter().filter(|parent| !settings(parent, limits).is_empty());
        let mut folders: Vec<_> = needed.map(|parent| folder(parent, name)).collect();
        folders.dedup();
        folders
    }

    pub(crate) fn make(&self, name: Name, limits: &Limits) -> io::Result<()> {
        self.folders(name, limits).iter().try_for_each(std::fs::create_dir)?;
        for parent in &self.0 {
            for (file, value) in settings(parent, limits) {
                let written = File::options()
                    .write(true)
                    .open(folder(parent, name).join(file))
                    .and_then(|mut file| file.write_all(value.as_bytes()));
                match written {
                    // A kernel that does not count swap lacks these files.
                    Err(error) if error.kind() == io::ErrorKind::NotFound && file.contains("sw") => {}
                    other => other?,
                }
            }
        }
        Ok(())
    }
}

/// A sandbox's cgroups, ready for a new process to join.
#[derive(Debug, Default)]
pub(crate) struct Membership {
    pub(crate) entries: Vec<File>,
    pub(crate) oom_counter: Option<File>,
}

impl Membership {
    pub(crate) fn open(folders: &[PathBuf], limits: &Limits) -> io::Result<Self> {
        let mut membership = Self::default();
        for folder in folders {
            // In version 1 a thread that moves only itself takes no global lock, and the child has one thread.
            let entry = |name| File::options().write(true).open(folder.join(name));
            membership.entries.push(entry("tasks").or_else(|_| entry("cgroup.procs"))?);
            if limits.memory.is_some() && membership.oom_counter.is_none() {
                let counter = |name| File::open(folder.join(name)).ok();
                membership.oom_counter = counter("memory.events").or_else(|| counter("memory.oom_control"));
            }
        }
        Ok(membership)
    }

    /// How many of the sandbox's processes the kernel has killed for want of memory.
    pub(crate) fn oom_kills(&self) -> Option<u64> {
        let mut buffer = [0; 512];
        let length = self.oom_counter.as_ref()?.read_at(&mut buffer, 0).ok()?;
        str::from_utf8(&buffer[..length]).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    }
}

fn folder(parent: &Parent, name: Name) -> PathBuf {
    parent.folder.join(format!("sandbox-runner-{name}"))
}

fn settings(parent: &Parent, limits: &Limits) -> Vec<(&'static str, String)> {
    let memory = limits.memory.map(|size| size.as_bytes().to_string());
    let quota = limits.cpus.map(|cpus| u64::from(cpus.as_millis()) * CPU_PERIOD_MICROSECONDS / 1000);
    let settings = match (parent.limit, parent.unified) {
        (Capability::MemoryLimit, true) => {
            memory.map(|bytes| vec![("memory.max", bytes), ("memory.swap.max", "0".into())])
        }
        (Capability::MemoryLimit, false) => memory.map(|bytes| {
            let no_swap = [("memory.memsw.limit_in_bytes", bytes.clone()), ("memory.swappiness", "0".into())];
            [("memory.limit_in_bytes", bytes)].into_iter().chain(no_swap).collect()
        }),
        (Capability::CpuLimit, true) => {
            quota.map(|quota| vec![("cpu.max", format!("{quota} {CPU_PERIOD_MICROSECONDS}"))])
        }
        (Capability::CpuLimit, false) => quota.map(|quota| {
            vec![("cpu.cfs_period_us", CPU_PERIOD_MICROSECONDS.to_string()), ("cpu.cfs_quota_us", quota.to_string())]
        }),
        _ => limits.pids.map(|count| vec![("pids.max", count.to_string())]),
    };
    settings.unwrap_or_default()
}

/// The mount point of a hierarchy and this process's folder in it. Version 2 has no controller name.
fn own_cgroup(mounts: &str, memberships: &str, controller: Option<&str>) -> Option<(PathBuf, PathBuf)> {
    let names = |list: &str| list.split(',').any(|name| name == controller.unwrap_or(""));
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        names(controllers).then_some(Path::new(path))
    })?;
    mounts.lines().find_map(|line| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let (mut mount, mut filesystem) = (mount.split(' '), filesystem.split(' '));
        let (root, point) = (mount.nth(3)?, Path::new(mount.next()?));
        let wanted = match filesystem.next()? {
            "cgroup2" => controller.is_none(),
            "cgroup" => controller.is_some() && names(filesystem.nth(1)?),
            _ => false,
        };
        let below = own.strip_prefix(root).ok().filter(|below| wanted && !below.starts_with(".."))?;
        Some((point.to_owned(), point.components().chain(below.components()).collect()))
    })
}

/// Making a cgroup needs the folder, and moving a process into it the `cgroup.procs` above both.
fn is_ours(folder: &Path) -> bool {
    [folder, &folder.join("cgroup.procs")].iter().all(|path| rustix::fs::access(*path, Access::WRITE_OK).is_ok())
}

#[cfg(test)]
mod tests {
    use sandbox_core::Size;

    use super::*;

    fn cgroup(root: &Path, path: &str, subtree: &str) {
        std::fs::create_dir_all(root.join(path)).unwrap();
        std::fs::write(root.join(path).join("cgroup.procs"), "").unwrap();
        std::fs::write(root.join(path).join("cgroup.subtree_control"), subtree).unwrap();
    }

    #[test]
    fn version_2_uses_the_nearest_ancestor_that_hands_down_controllers() {
        let root = tempfile::tempdir().unwrap();
        cgroup(root.path(), "user@1000.service", "cpu memory pids\n");
        cgroup(root.path(), "user@1000.service/app.slice", "cpuset memory pids\n");
        cgroup(root.path(), "user@1000.service/app.slice/term.scope", "\n");
        let mounts = format!("35 24 0:30 / {} rw shared:9 - cgroup2 cgroup2 rw,nsdelegate\n", root.path().display());
        let found = Cgroups::from_tables(&mounts, "0::/user@1000.service/app.slice/term.scope\n", None);

        assert_eq!(found.parents(), [root.path().join("user@1000.service/app.slice")]);
        let expected = [Capability::MemoryLimit, Capability::PidsLimit, Capability::OomReport];
        assert_eq!(found.capabilities().collect::<Vec<_>>(), expected);
        assert_eq!(found.limits(Limits::default()), Limits::default());

        let mut asked = Limits::default();
        asked.memory = Some(Size::mib(64));
        let limits = found.limits(asked);
        assert_eq!(found.folders(Name::random(), &limits).len(), 1);
        let written: Vec<_> = found.0.iter().flat_map(|parent| settings(parent, &limits)).collect();
        let expected = [("memory.max", "67108864"), ("memory.swap.max", "0"), ("pids.max", "4096")];
        assert_eq!(written, expected.map(|(file, value)| (file, value.to_owned())));
    }

    #[test]
    fn a_chosen_folder_is_used_or_refused() {
        let root = tempfile::tempdir().unwrap();
        cgroup(root.path(), "delegated", "cpu memory pids\n");
        cgroup(root.path(), "leaf", "\n");
        let find = |name| Cgroups::find(Some(&root.path().join(name)));
        assert_eq!(find("delegated").unwrap().parents(), [root.path().join("delegated")]);
        for name in ["leaf", "absent"] {
            assert!(find(name).unwrap_err().to_string().contains("the setting `cgroup`"), "{name}");
        }
    }

    #[test]
    fn version_1_in_a_container_is_found_below_the_mount_s_root() {
        let root = tempfile::tempdir().unwrap();
        cgroup(root.path(), "job", "");
        let mounts = format!("40 30 0:31 /docker/abc {} rw - cgroup cgroup rw,cpu,cpuacct\n", root.path().display());
        let found = Cgroups::from_tables(&mounts, "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc/job\n", None);
        assert_eq!(found.0, [Parent { limit: Capability::CpuLimit, folder: root.path().join("job"), unified: false }]);
        assert_eq!(Cgroups::from_tables("", "0::/\n", None), Cgroups::default());
    }
}
