//! A policy as a Landlock ruleset and a system-call filter.
//!
//! Landlock only adds rights. A hidden path inside a readable folder is kept out by granting its siblings one by one.
//! Inside a writable folder that would stop commands from making files, so such a policy is refused.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, Scope, make_bitflags,
};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use sandbox_core::{Error, ErrorKind, Result};

use super::seccomp::{self, Instruction};
use crate::policy::{Access, Kind, Policy, Reach};

/// Before this version, any file that the user may write could be truncated.
const OLDEST: u8 = 3;
/// From this version, signals and abstract sockets stay inside.
pub(crate) const SCOPED: u8 = 6;
/// From this version, socket files follow the file rules.
pub(crate) const UNIX_SOCKETS: u8 = 9;

const READ: BitFlags<AccessFs> = make_bitflags!(AccessFs::{Execute | ReadFile | ReadDir});
const DEVICE: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate | IoctlDev});

/// What every command needs of the kernel's own file systems. `/dev/pts` is left out, because the user's other
/// terminals are in it. POSIX semaphores need `/dev/shm`, whose listing stays closed.
const KERNEL: &[(&str, BitFlags<AccessFs>)] = &[
    ("/dev/full", DEVICE),
    ("/dev/null", DEVICE),
    ("/dev/random", DEVICE),
    ("/dev/tty", DEVICE),
    ("/dev/urandom", DEVICE),
    ("/dev/zero", DEVICE),
    ("/dev/shm", make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate | MakeReg | RemoveFile})),
    ("/proc", READ),
    ("/sys/devices/system/cpu", READ),
];

/// The version of Landlock to use, or why there is none.
pub(crate) fn version(cap: Option<u8>) -> Result<u8> {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag and no attributes, the call only returns a number.
    let found =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0usize, ASK_VERSION) };
    let problem = match u8::try_from(found).map(|version| version.min(cap.unwrap_or(u8::MAX))) {
        Ok(version) if version >= OLDEST => return Ok(version),
        Ok(version) => format!("version {version} cannot stop a file from being truncated; use Linux 6.2 or later"),
        Err(_) if io::Error::last_os_error().raw_os_error() == Some(libc::EOPNOTSUPP) => {
            "it is switched off; add `landlock` to the kernel's `lsm=` boot option".to_owned()
        }
        Err(_) => "the kernel lacks it or a container's filter blocks it; use Linux 6.2 or later".to_owned(),
    };
    Err(Error::new(ErrorKind::Unavailable, problem))
}

/// Refuses a policy that takes away rights inside a writable folder.
pub(crate) fn check(policy: &Policy) -> Result<()> {
    let mut narrowed =
        policy.rules().filter(|(path, rule)| rule.kind != Kind::Missing && policy.inherited(path) == Access::Write);
    let Some((path, _)) = narrowed.next() else { return Ok(()) };
    let remedy =
        if path.ends_with(".git") { "allow commits, make the workspace read-only" } else { "move it out of there" };
    let message = format!(
        "Landlock cannot protect {} inside a writable folder; {remedy}, or install bubblewrap (see `sandbox doctor`)",
        path.display()
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

/// What each command of one sandbox applies to itself.
#[derive(Debug)]
pub(crate) struct Confinement {
    rules: Rules,
    pub(crate) ruleset: OwnedFd,
    pub(crate) filter: Vec<Instruction>,
}

impl Confinement {
    pub(crate) fn new(policy: &Policy, version: u8) -> io::Result<Self> {
        let rules = Rules::new(version).map_err(io::Error::other)?;
        let writable = rules.handled & !make_bitflags!(AccessFs::{MakeBlock | MakeChar});
        for (path, rule) in policy.rules() {
            match rule.access {
                Access::Write => rules.grant_path(path, writable)?,
                Access::Read => rules.grant_around_hidden(policy, path)?,
                Access::Hidden => {}
            }
        }
        for (path, rights) in
            KERNEL.iter().filter(|(path, _)| policy.rules().all(|(listed, _)| listed != Path::new(path)))
        {
            rules.grant_path(Path::new(path), *rights)?;
        }
        let scope = seccomp::Scope::Shared {
            internet: policy.network == Reach::Everything,
            unix_sockets: version >= UNIX_SOCKETS,
        };
        let unsupported =
            || io::Error::new(io::ErrorKind::Unsupported, "this kernel or architecture cannot enforce it");
        let ruleset = Option::<OwnedFd>::from(rules.created.try_clone()?).ok_or_else(unsupported)?;
        Ok(Self { rules, ruleset, filter: seccomp::program(scope).ok_or_else(unsupported)? })
    }

    /// Lets commands open this terminal by name, as `/dev/stderr` does. The rule ends with the terminal.
    pub(crate) fn admit_terminal(&self, terminal: impl AsFd) -> io::Result<()> {
        self.rules.grant(terminal, DEVICE)
    }
}

#[derive(Debug)]
struct Rules {
    created: RulesetCreated,
    handled: BitFlags<AccessFs>,
}

impl Rules {
    fn new(version: u8) -> Result<Self, landlock::RulesetError> {
        // Later versions may handle rights that the grants here know nothing of.
        let abi = ABI::from(i32::from(version.min(UNIX_SOCKETS)));
        let handled = AccessFs::from_all(abi);
        let mut ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(handled)?;
        if version >= SCOPED {
            ruleset = ruleset.scope(Scope::from_all(abi))?;
        }
        Ok(Self { created: ruleset.create()?, handled })
    }

    fn grant_around_hidden(&self, policy: &Policy, path: &Path) -> io::Result<()> {
        let is_hidden_below = |(inner, rule): (&Path, crate::policy::Rule)| {
            rule.access == Access::Hidden && rule.kind != Kind::Missing && inner.starts_with(path)
        };
        if !policy.rules().any(is_hidden_below) {
            return self.grant_path(path, READ);
        }
        // Listing the folder would let commands list a hidden folder in it too, so only hidden files allow that.
        if !policy.rules().any(|listed| is_hidden_below(listed) && listed.1.kind == Kind::Folder) {
            self.grant_path(path, AccessFs::ReadDir.into())?;
        }
        for entry in path.read_dir().into_iter().flatten().flatten() {
            let inner = entry.path();
            if policy.access(&inner) == Access::Read && entry.file_type().is_ok_and(|kind| !kind.is_symlink()) {
                self.grant_around_hidden(policy, &inner)?;
            }
        }
        Ok(())
    }

    /// A path that has vanished, or has gained a link since it was resolved, is granted nothing.
    fn grant_path(&self, path: &Path, rights: BitFlags<AccessFs>) -> io::Result<()> {
        match rustix::fs::openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
            Ok(target) => self.grant(target, rights),
            Err(Errno::NOENT | Errno::LOOP | Errno::ACCESS | Errno::NOTDIR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    fn grant(&self, target: impl AsFd, mut rights: BitFlags<AccessFs>) -> io::Result<()> {
        if FileType::from_raw_mode(rustix::fs::fstat(&target)?.st_mode) != FileType::Directory {
            rights &= AccessFs::from_file(ABI::V9);
        }
        // A clone is another descriptor for the same ruleset.
        let added = self.created.try_clone()?.add_rule(PathBeneath::new(target, rights & self.handled));
        added.map(drop).map_err(io::Error::other)
    }
}
