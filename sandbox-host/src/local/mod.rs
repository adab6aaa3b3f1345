//! One confined local process for each command: the code path of Landlock and Seatbelt.
//!
//! Only [`confine`] and the finding of a command's descendants differ between the two. File operations are the
//! core's defaults, which run commands, so they can do nothing that a command could not.

mod confine;
#[cfg(any(target_os = "macos", test))]
pub(crate) mod groups;
mod idle;
mod lookup;
mod output;
mod process;
mod stdio;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use sandbox_core::backend::{Instance, Program, RawProcess, SpawnRequest};
use sandbox_core::util::{excerpt, lock};
use sandbox_core::{Error, ErrorKind, Network, Result};
use sandbox_egress::{Listener, Proxy};
use tokio::runtime::Handle;

use self::confine::Confinement;
use self::idle::Idle;
use self::stdio::Stdio;
use crate::host::{Engine, Site, blocking};
use crate::launch::{Failure, Step};
use crate::state::janitor::Until;

/// These read the script from descriptor 3, so that its text is in no argv and stdin stays free.
const BASH_LOADER: &str = r#"IFS= read -rd '' __script <&3; exec 3<&-; eval "unset __script; $__script""#;
const SH_LOADER: &str = ". /dev/fd/3";

/// How often a caller of a detached sandbox looks for a list that another has set.
const LIST_INTERVAL: Duration = Duration::from_millis(250);

/// A sandbox whose commands are children of this process.
#[derive(Clone, Debug)]
pub(crate) struct Local {
    pub(crate) site: Arc<Site>,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    confinement: Confinement,
    egress: Option<(Proxy, Listener)>,
    /// Keeps a list that was read before a change from being applied after it.
    changing_list: Mutex<()>,
    idle: Option<Idle>,
}

impl Local {
    /// Readies a new sandbox. This blocks.
    pub(crate) fn start(site: Arc<Site>, engine: &Engine) -> Result<Self> {
        site.furnish().map_err(|error| Error::io("cannot make the sandbox's folders", error))?;
        let local = Self::open(site, engine)?;
        if local.site.record.detached.is_some() {
            let handed = local.site.hand_over(Until::Time(local.site.record.expires));
            handed.map_err(|error| Error::io("cannot start the sandbox's janitor", error))?;
        }
        Ok(local)
    }

    /// Attaches to a sandbox. This blocks.
    pub(crate) fn open(site: Arc<Site>, engine: &Engine) -> Result<Self> {
        let open = || -> io::Result<_> {
            let egress = match &site.network {
                Network::Allow(rules) => {
                    let proxy = Proxy::new(rules.clone());
                    let listener = Handle::current().block_on(proxy.listen())?;
                    Some((proxy, listener))
                }
                _ => None,
            };
            let confinement = Confinement::new(&site, engine, egress.as_ref().map(|(_, listener)| listener.port()))?;
            Ok(Arc::new(Shared { confinement, egress, changing_list: Mutex::default(), idle: Idle::open(&site)? }))
        };
        let shared = open().map_err(|error| Error::io("cannot prepare the confinement", error))?;
        let local = Self { site, shared };
        if local.shared.egress.is_some() && local.site.record.detached.is_some() {
            local.follow_saved_list();
        }
        Ok(local)
    }

    fn environment(&self, request: &SpawnRequest) -> BTreeMap<String, String> {
        let mut variables = self.site.policy.environment.clone();
        if request.terminal.is_some() {
            variables.insert("TERM".into(), "xterm-256color".into());
        }
        variables.extend(self.shared.egress.iter().flat_map(|(_, listener)| listener.environment()));
        let given = self.site.environment.iter().chain(request.env.iter());
        variables.extend(given.map(|(name, value)| (name.into(), value.into())));
        variables
    }

    /// Another caller of a detached sandbox may have changed the list.
    fn adopt_saved_list(&self) {
        let Some((proxy, _)) = &self.shared.egress else { return };
        let _turn = lock(&self.shared.changing_list);
        if let Some(Network::Allow(rules)) = self.site.saved_network() {
            proxy.set_rules(rules);
        }
    }

    /// Applies other callers' changes to commands that are already running, until the last handle is gone.
    fn follow_saved_list(&self) {
        let (site, shared) = (Arc::downgrade(&self.site), Arc::downgrade(&self.shared));
        tokio::spawn(async move {
            while let Some((site, shared)) = site.upgrade().zip(shared.upgrade()) {
                Self { site, shared }.adopt_saved_list();
                tokio::time::sleep(LIST_INTERVAL).await;
            }
        });
    }

    /// Starts a command. This blocks until its program is running.
    fn run(&self, request: &SpawnRequest) -> Result<RawProcess> {
        self.site.check_alive()?;
        self.adopt_saved_list();
        let policy = &self.site.policy;
        let mut environment = self.environment(request);
        let directory = Path::new(&request.directory);
        lookup::check_directory(policy, directory)?;

        let (program, arguments, script) = match &request.program {
            Program::Argv(argv) => {
                let search = environment.get("PATH").map_or("", String::as_str);
                (lookup::program(policy, &argv[0], search, directory)?, argv.clone(), None)
            }
            Program::Shell(text) => {
                let (shell, name) = lookup::shell(policy)?;
                environment.entry("SHELL".into()).or_insert_with(|| shell.to_string_lossy().into_owned());
                let loader = if name == "bash" { BASH_LOADER } else { SH_LOADER };
                (shell, [name, "-c", loader].map(String::from).to_vec(), Some(text.as_str()))
            }
        };
        let failed = |failure| explain(failure, &arguments[0], &request.directory);
        let (stdio, ends) = Stdio::new(&self.site, request, script).map_err(|error| failed(error.into()))?;
        let watch = process::Watch::begin(self);
        let command =
            confine::Command { program: &program, arguments: &arguments, environment, directory, stdio: &stdio };
        let tree = self.shared.confinement.start(&self.site, command).map_err(failed)?;
        drop(stdio);
        process::supervise(self.clone(), tree, ends, watch)
    }
}

#[async_trait]
impl Instance for Local {
    async fn spawn(&self, request: SpawnRequest) -> Result<RawProcess> {
        let local = self.clone();
        // A sandbox that ends meanwhile takes its folders along, which must not pass for a wrong directory or program.
        let cause = |error: Error, site: &Site| match site.check_alive() {
            Err(gone) if !error.may_have_started() => gone,
            _ => error,
        };
        blocking(move || local.run(&request).map_err(|error| cause(error, &local.site))).await
    }

    async fn keep_alive(&self) -> Result<()> {
        self.shared.idle.as_ref().inspect(|idle| idle.touch());
        self.site.check_alive()
    }

    async fn set_network(&self, network: &Network) -> Result<()> {
        let (proxy, rules) = match (&self.shared.egress, network) {
            (Some((proxy, _)), Network::Allow(rules)) => (proxy, rules.clone()),
            (Some((proxy, _)), Network::None) => (proxy, Vec::new()),
            _ if *network == self.site.network => return Ok(()),
            _ => {
                let message = "only an allow-list can be changed, into another or none; make the sandbox with one";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        };
        let _turn = lock(&self.shared.changing_list);
        proxy.set_rules(rules);
        self.site.save_network(network)
    }

    async fn stop_all(&self) -> Result<()> {
        let site = self.site.clone();
        blocking(move || site.check_alive().and_then(|()| site.host.state.kill(site.name))).await
    }
}

fn explain(Failure { step, error }: Failure, program: &str, directory: &str) -> Error {
    let program = excerpt(program);
    match (step, error.raw_os_error().unwrap_or(0)) {
        (_, libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE) => {
            Error::new(ErrorKind::Busy, format!("there is no room to start {program} ({error}); stop other commands"))
        }
        (Step::Directory, _) => lookup::no_directory(directory),
        (Step::Execute, libc::E2BIG) => {
            Error::new(ErrorKind::TooLarge, format!("the arguments of {program} are too long; pass them in a file"))
        }
        // The program was found a moment ago, so one that is missing now is its interpreter.
        (Step::Execute, _) => {
            let message = format!("{program} cannot be executed ({error}); check its format and its `#!` line");
            Error::new(ErrorKind::NotExecutable, message)
        }
        (Step::Prepare, _) => {
            Error::new(ErrorKind::Unavailable, format!("cannot confine {program} ({error}); run `sandbox doctor`"))
        }
    }
}
