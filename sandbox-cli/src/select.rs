//! The flags that choose a backend and describe a sandbox. Each is a key of the settings.

use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use clap::{Args, ValueHint};
use sandbox_runner::util::excerpt;
use sandbox_runner::{BackendKind, Error, Result, Runner, SandboxSpec, Settings};

/// The flags that every subcommand takes.
#[derive(Clone, Debug, Args)]
pub(crate) struct Global {
    /// Where sandboxes run [default: host]
    #[arg(long, global = true, value_parser = PossibleValuesParser::new(BackendKind::ALL.iter().map(|kind| kind.as_str())))]
    pub(crate) backend: Option<String>,
    /// Read settings from this file, not from the user's sandbox.toml
    #[arg(long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub(crate) config: Option<PathBuf>,
}

impl Global {
    pub(crate) fn settings(&self) -> Result<Settings> {
        let settings = self.config.as_ref().map_or_else(Settings::load, Settings::load_from)?;
        self.backend.iter().try_fold(settings, |settings, backend| settings.set("backend", backend))
    }
}

/// The flags of the subcommands that make a sandbox.
#[derive(Clone, Debug, Args)]
pub(crate) struct Selection {
    #[command(flatten)]
    pub(crate) global: Global,
    /// Use this profile of the catalogue
    #[arg(long, value_name = "ID", conflicts_with = "image")]
    profile: Option<String>,
    /// Use this image, given by its digest (see `sandbox profile pin`)
    #[arg(long, value_name = "PINNED")]
    image: Option<String>,
    /// Work in this folder [default: a fresh, temporary one]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    workspace: Option<String>,
    /// Make the workspace read-only
    #[arg(long)]
    read_only: bool,
    /// Make the workspace's .git writable
    #[arg(long)]
    allow_commits: bool,
    /// Keep the package caches under this key, for later runs
    #[arg(long, value_name = "KEY")]
    project: Option<String>,
    /// Close the network, or open it entirely [default: none]
    #[arg(long, value_parser = ["none", "open"])]
    network: Option<String>,
    /// Allow HTTP and HTTPS to this host: name, *.suffix, name:port or name+private (repeatable)
    #[arg(long, value_name = "HOST")]
    allow: Vec<String>,
    /// End a command after this long, such as 30s or 1h [default: 10m; none for a shell]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<String>,
    /// Limit memory, such as 512m or 2g
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Limit CPU time, such as 0.5 or 2
    #[arg(long, value_name = "COUNT")]
    cpus: Option<String>,
    /// Limit the number of processes and threads
    #[arg(long, value_name = "COUNT")]
    pids: Option<String>,
    /// Set a variable; without a value, pass on this process's own (repeatable)
    #[arg(long, value_name = "K[=V]")]
    env: Vec<String>,
}

impl Selection {
    pub(crate) fn settings(&self) -> Result<Settings> {
        if let (Some(network), [_, ..]) = (&self.network, &*self.allow) {
            return Err(Error::invalid(format!("`--network {network}` contradicts `--allow`; keep one of them")));
        }
        let switch = |on: bool| on.then(|| "true".to_owned());
        let flags = [
            ("profile", &self.profile),
            ("image", &self.image),
            ("workspace", &self.workspace),
            ("read_only", &switch(self.read_only)),
            ("allow_commits", &switch(self.allow_commits)),
            ("project", &self.project),
            ("network", &self.network),
            ("allow", &(!self.allow.is_empty()).then(|| self.allow.join(","))),
            ("timeout", &self.timeout),
            ("memory", &self.memory),
            ("cpus", &self.cpus),
            ("pids", &self.pids),
        ];
        let mut settings = self.global.settings()?;
        for (key, value) in flags {
            settings = value.iter().try_fold(settings, |settings, value| settings.set(key, value))?;
        }
        self.variables()?
            .iter()
            .try_fold(settings, |settings, (name, value)| settings.set(&format!("env.{name}"), value))
    }

    /// The variables of `--env`. One that is passed on, and that this process lacks, stays unset.
    pub(crate) fn variables(&self) -> Result<Vec<(&str, String)>> {
        let found = self.env.iter().filter_map(|flag| match flag.split_once('=') {
            Some((name, value)) => Some(Ok((name, value.to_owned()))),
            None => Some(match std::env::var_os(flag)?.into_string() {
                Ok(value) => Ok((flag.as_str(), value)),
                Err(_) => Err(Error::invalid(format!("the variable {} is not UTF-8", excerpt(flag)))),
            }),
        });
        found.collect()
    }

    /// The backend, and the sandbox to make on it.
    pub(crate) async fn open(&self) -> Result<(Runner, SandboxSpec)> {
        let settings = self.settings()?;
        let runner = settings.runner().await?;
        let spec = settings.spec(&runner).await?;
        Ok((runner, spec))
    }
}
