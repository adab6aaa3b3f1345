//! Resource limits, their defaults and their bounds.

use serde::{Deserialize, Serialize};

use crate::{Capability, Cpus, Error, Problem, Result, Size};

/// Resource limits: in a spec those asked for, from [`Sandbox::limits`](crate::Sandbox::limits) those in force.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limits {
    /// Memory of all processes and tmpfs folders together. There is no swap.
    pub memory: Option<Size>,
    /// CPU time of all processes together.
    pub cpus: Option<Cpus>,
    /// Processes and threads.
    pub pids: Option<u32>,
    /// The tmpfs that holds `HOME` and `TMPDIR`.
    pub scratch: Option<Size>,
    /// The tmpfs `/tmp`.
    pub tmp: Option<Size>,
    /// The tmpfs `/dev/shm`.
    pub shm: Option<Size>,
}

/// Files in a tmpfs outlive their writer, so the out-of-memory killer cannot win their pages back.
/// This much memory must stay free of them for the next command to run.
const HEADROOM: u64 = 16 << 20;
const LARGEST: Size = Size::gib(64 << 10);
const SMALLEST_TMPFS: Size = Size::kib(64);

impl Limits {
    /// Fills in what was not asked for, for a backend that enforces every limit.
    ///
    /// The defaults are 2 GiB, 2 CPUs, 512 pids, and 512, 128 and 64 MiB of scratch, tmp and shm, each less where
    /// the memory is small. CPUs are capped at `machine`.
    pub fn with_defaults(self, machine: Cpus) -> Result<Self> {
        let memory = self.memory.unwrap_or(Size::gib(2));
        let room = memory.as_bytes().saturating_sub(self.tmpfs_total() + HEADROOM);
        let default = |most: u64, share: u64| {
            let bytes = (most << 20).min(memory.as_bytes() / share).min(room * 2 / share);
            Some(Size::kib(bytes >> 16 << 6).max(SMALLEST_TMPFS))
        };
        let filled = Self {
            memory: Some(memory),
            cpus: Some(self.cpus.unwrap_or(Cpus::cores(2)).min(machine)),
            pids: self.pids.or(Some(512)),
            scratch: self.scratch.or_else(|| default(512, 4)),
            tmp: self.tmp.or_else(|| default(128, 16)),
            shm: self.shm.or_else(|| default(64, 32)),
        };
        Self { memory: Some(memory), ..self }.check().map(|()| filled)
    }

    /// Refuses limits that make no sense, naming each field at fault.
    pub fn check(&self) -> Result<()> {
        fn outside<T: Ord + std::fmt::Display>(field: &str, value: Option<T>, least: T, most: T) -> Option<Problem> {
            let value = value.filter(|value| *value < least || *value > most)?;
            Some(Problem::new(format!("{value} is out of range; give {least} to {most}")).in_field(field))
        }
        let mut problems: Vec<_> = [
            outside("memory", self.memory, Size::bytes(HEADROOM), LARGEST),
            outside("cpus", self.cpus, Cpus::millis(10), Cpus::cores(4096)),
            outside("pids", self.pids, 8, 1 << 22),
            outside("scratch", self.scratch, SMALLEST_TMPFS, LARGEST),
            outside("tmp", self.tmp, SMALLEST_TMPFS, LARGEST),
            outside("shm", self.shm, SMALLEST_TMPFS, LARGEST),
        ]
        .into_iter()
        .flatten()
        .collect();
        let needed = Size::bytes(self.tmpfs_total() + HEADROOM);
        if let Some(memory) = self.memory.filter(|memory| problems.is_empty() && *memory < needed) {
            let message = format!(
                "{memory} cannot hold {} of scratch, tmp and shm, which count as memory; \
                 give at least {needed}, or make them smaller",
                Size::bytes(self.tmpfs_total())
            );
            problems.push(Problem::new(message).in_field("memory"));
        }
        if problems.is_empty() { Ok(()) } else { Err(Error::from_problems(problems)) }
    }

    fn tmpfs_total(&self) -> u64 {
        [self.scratch, self.tmp, self.shm].into_iter().flatten().map(|size| size.min(LARGEST).as_bytes()).sum()
    }

    pub(crate) fn requirements(&self) -> impl Iterator<Item = Capability> {
        [
            self.memory.map(|_| Capability::MemoryLimit),
            self.cpus.map(|_| Capability::CpuLimit),
            self.pids.map(|_| Capability::PidsLimit),
            self.scratch.or(self.tmp).or(self.shm).map(|_| Capability::TmpfsLimits),
        ]
        .into_iter()
        .flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_are_the_documented_ones() {
        let limits = Limits::default().with_defaults(Cpus::cores(1)).unwrap();
        assert_eq!((limits.memory, limits.cpus, limits.pids), (Some(Size::gib(2)), Some(Cpus::cores(1)), Some(512)));
        assert_eq!([limits.scratch, limits.tmp, limits.shm], [512, 128, 64].map(|mib| Some(Size::mib(mib))));
    }

    #[test]
    fn filled_limits_leave_memory_for_processes() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let mut size = || random.bool().then(|| Size::mib(random.u64(..4096) >> random.u32(..8)));
            let asked = Limits { memory: size(), scratch: size(), tmp: size(), shm: size(), ..Limits::default() };
            if let Ok(limits) = asked.with_defaults(Cpus::cores(2)) {
                assert!(limits.tmpfs_total() + (15 << 20) <= limits.memory.unwrap().as_bytes(), "{limits:?}");
            }
        }
    }

    #[test]
    fn a_tmpfs_larger_than_the_default_memory_is_refused() {
        let asked = Limits { scratch: Some(Size::gib(2)), ..Limits::default() };
        let error = asked.with_defaults(Cpus::cores(2)).unwrap_err();
        assert_eq!(error.problems()[0].field.as_deref(), Some("memory"));
    }
}
