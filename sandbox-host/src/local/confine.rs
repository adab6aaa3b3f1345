//! Starting a command under Landlock or Seatbelt, and finding its descendants afterwards.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

#[cfg(target_os = "linux")]
pub(super) use self::landlock::{Confinement, Tree};
#[cfg(target_os = "macos")]
pub(super) use self::seatbelt::{Confinement, Tree};
use super::stdio::Stdio;
use crate::launch::Launch;

/// A command that has been looked up.
pub(super) struct Command<'a> {
    pub(super) program: &'a Path,
    pub(super) arguments: &'a [String],
    pub(super) environment: BTreeMap<String, String>,
    pub(super) directory: &'a Path,
    pub(super) stdio: &'a Stdio,
}

impl<'a> Command<'a> {
    fn launch(&self, program: &Path, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Launch<'a>> {
        let launch = Launch::new(program, arguments, self.stdio.streams())?.environment(&self.environment)?;
        Ok(launch
            .directory(self.directory)?
            .terminal(self.stdio.terminal)
            .pass(self.stdio.script.as_ref().map(AsFd::as_fd)))
    }
}

#[cfg(target_os = "linux")]
mod landlock {
    use std::io;
    use std::os::fd::AsFd;

    use rustix::process::{Pid, Signal};

    use super::Command;
    use crate::host::{Engine, Site};
    use crate::launch::Failure;
    use crate::linux::{cgroup::Membership, landlock, mark::Mark};
    use crate::state::random_number;

    #[derive(Debug)]
    pub(crate) struct Confinement {
        rules: landlock::Confinement,
        cgroups: Membership,
    }

    impl Confinement {
        pub(crate) fn new(site: &Site, engine: &Engine, _proxy: Option<u16>) -> io::Result<Self> {
            let Engine::Landlock { version } = engine else { return Err(io::ErrorKind::Unsupported.into()) };
            Ok(Self { rules: landlock::Confinement::new(&site.policy, *version)?, cgroups: site.membership()? })
        }

        pub(in crate::local) fn start(&self, site: &Site, command: Command<'_>) -> Result<Tree, Failure> {
            if command.stdio.terminal {
                self.rules.admit_terminal(command.stdio.streams()[0])?;
            }
            let mark = Mark { command: Some(random_number()), ..site.name.mark() };
            let launch =
                command.launch(command.program, command.arguments)?.cgroups(&self.cgroups.entries).mark(Some(mark));
            Ok(Tree { leader: launch.confine(self.rules.ruleset.as_fd(), &self.rules.filter).start()?, mark })
        }

        pub(crate) fn oom_kills(&self) -> Option<u64> {
            self.cgroups.oom_kills()
        }
    }

    #[derive(Debug)]
    pub(crate) struct Tree {
        pub(crate) leader: Pid,
        mark: Mark,
    }

    impl Tree {
        /// Sends `signal`, if any, to all that lives of the tree, and returns whether anything does.
        pub(crate) fn signal(&self, signal: Option<Signal>) -> bool {
            self.mark.signal(signal)
        }

        /// A mark needs no upkeep once the leader has gone.
        pub(crate) fn forget_when_empty(&self) {}
    }
}

#[cfg(target_os = "macos")]
mod seatbelt {
    use std::ffi::OsString;
    use std::io;
    use std::path::Path;

    use super::Command;
    use crate::host::{Engine, Site};
    use crate::launch::Failure;
    pub(crate) use crate::local::groups::Tree;
    use crate::seatbelt::{Profile, SANDBOX_EXEC};

    #[derive(Debug)]
    pub(crate) struct Confinement(Profile);

    impl Confinement {
        pub(crate) fn new(site: &Site, _engine: &Engine, proxy: Option<u16>) -> io::Result<Self> {
            Ok(Self(Profile::new(&site.policy, proxy, site.host.config.trust_service)))
        }

        pub(in crate::local) fn start(&self, site: &Site, command: Command<'_>) -> Result<Tree, Failure> {
            let mut arguments = self.0.arguments();
            arguments.push(command.program.into());
            arguments.extend(command.arguments[1..].iter().map(OsString::from));
            let leader = command.launch(Path::new(SANDBOX_EXEC), arguments)?.start()?;
            Ok(Tree::new(site.host.state.file(site.name, "group-"), leader))
        }

        pub(crate) fn oom_kills(&self) -> Option<u64> {
            None
        }
    }
}
