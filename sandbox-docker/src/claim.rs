//! Who made a container or volume, and when: what lets a sweep tell a leftover from a create in flight.

use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandbox_core::util::sha256_hex;

/// No create takes longer than this: it gives up and cleans up first.
pub(crate) const CREATE_DEADLINE: Duration = Duration::from_secs(300);

/// How long unfinished work is left alone when its maker may be alive. The margin is for clocks that differ.
pub(crate) const GRACE: Duration = Duration::from_secs(3 * CREATE_DEADLINE.as_secs());

const NO_SCOPE: &str = "none";

/// Written as `<seconds>-<scope>-<pid>`, which fits both a label and a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    seconds: u64,
    /// Stands for the boot and PID namespace in which `pid` has a meaning.
    scope: String,
    pid: u32,
}

impl Claim {
    pub(crate) fn now() -> Self {
        Self { seconds: unix_seconds(SystemTime::now()), scope: own_scope().to_owned(), pid: std::process::id() }
    }

    pub(crate) fn age(&self, now: SystemTime) -> Duration {
        Duration::from_secs(unix_seconds(now).saturating_sub(self.seconds))
    }

    /// True only with proof. A maker on another machine, or whose number has been reused, counts as alive.
    pub(crate) fn maker_is_dead(&self) -> bool {
        self.scope != NO_SCOPE && self.scope == own_scope() && !process_exists(self.pid)
    }

    /// Whether work that is still unfinished never will be.
    pub(crate) fn is_abandoned(&self, now: SystemTime) -> bool {
        self.maker_is_dead() || self.age(now) > GRACE
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.seconds, self.scope, self.pid)
    }
}

impl FromStr for Claim {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [seconds, scope, pid] = text.split('-').collect::<Vec<_>>()[..] else { return Err(()) };
        Ok(Self { seconds: seconds.parse().map_err(drop)?, scope: scope.to_owned(), pid: pid.parse().map_err(drop)? })
    }
}

pub(crate) fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn own_scope() -> &'static str {
    static SCOPE: OnceLock<String> = OnceLock::new();
    SCOPE.get_or_init(|| {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        match (boot, std::fs::read_link("/proc/self/ns/pid")) {
            (Ok(boot), Ok(namespace)) => sha256_hex(format!("{boot}{}", namespace.display()))[..16].to_owned(),
            _ => NO_SCOPE.to_owned(),
        }
    })
}

#[cfg(unix)]
fn process_exists(pid: u32) -> bool {
    use rustix::process::{Pid, test_kill_process};
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw);
    pid.is_none_or(|pid| test_kill_process(pid) != Err(rustix::io::Errno::SRCH))
}

#[cfg(not(unix))]
fn process_exists(_: u32) -> bool {
    true
}

#[cfg(test)]
impl Claim {
    /// A claim by a process of this machine that does not exist: Linux gives out no number above 2^22.
    pub(crate) fn of_a_dead_process() -> Self {
        Self { pid: 1 << 23, ..Self::now() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_survives_being_written() {
        let claim = Claim::now();
        assert_eq!(claim.to_string().parse(), Ok(claim));
        for text in ["", "1-a", "x-a-1", "1-a-1-1", "1-a--1"] {
            assert_eq!(text.parse::<Claim>(), Err(()), "{text}");
        }
    }

    #[test]
    fn a_maker_elsewhere_is_given_time() {
        let now = SystemTime::now();
        let elsewhere = Claim { scope: "elsewhere".into(), ..Claim::of_a_dead_process() };
        assert!(!elsewhere.is_abandoned(now + CREATE_DEADLINE));
        assert!(elsewhere.is_abandoned(now + GRACE * 2));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_dead_maker_here_is_known_at_once() {
        assert!(Claim::of_a_dead_process().is_abandoned(SystemTime::now()));
        assert!(!Claim::now().is_abandoned(SystemTime::now()));
    }
}
