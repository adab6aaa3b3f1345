//! An installation's choices, from `sandbox.toml` and `SANDBOX_*` variables.

mod document;
mod open;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandbox_core::util::{config_dir, excerpt};
use sandbox_core::{Error, ErrorKind, Network, Problem, Result, SandboxSpec, Workspace};

use self::document::{Document, NetworkMode};
pub use self::open::BackendKind;

const MAX_FILE: u64 = 1 << 20;

/// Which backend to use and what its sandboxes get, as the `sandbox` command reads them.
///
/// A value that is [`set`](Self::set) beats a `SANDBOX_*` variable, which beats the file. The keys are listed in
/// `docs/configuration.md`. A misspelt key is an error that names its line.
///
/// ```
/// use sandbox_runner::{BackendKind, Settings};
///
/// let settings = Settings::from_toml("backend = 'docker'\nmemory = '1g'")?.set("allow", "packages.example.com")?;
/// assert_eq!(settings.backend(), Some(BackendKind::Docker));
/// # Ok::<_, sandbox_runner::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Settings {
    /// The values as they were written, for later ones to be laid over.
    table: toml::Table,
    document: Document,
    file: Option<PathBuf>,
}

impl Settings {
    /// The defaults, whatever the files and variables say.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the file that `SANDBOX_CONFIG` names, else the user's `sandbox.toml` if there is one, then the variables.
    ///
    /// The current folder is never searched, because commands may be able to write to it.
    pub fn load() -> Result<Self> {
        if let Some(path) = std::env::var_os("SANDBOX_CONFIG").filter(|path| !path.is_empty()) {
            return Self::load_from(path);
        }
        // A link that leads nowhere counts as a file, so that a policy is not dropped in silence.
        let absent = |path: &PathBuf| path.symlink_metadata().is_err_and(|e| e.kind() == std::io::ErrorKind::NotFound);
        match config_dir().ok().map(|folder| folder.join("sandbox.toml")).filter(|path| !absent(path)) {
            Some(path) => Self::load_from(path),
            None => Self::new().with_variables(&variables()?),
        }
    }

    /// Reads this file, of up to 1 MiB, then the variables.
    pub fn load_from(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let name = path.display().to_string();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
            .map_err(|error| Error::io(format!("cannot read the settings in {name}"), error))?;
        if bytes.len() as u64 > MAX_FILE {
            return Err(Error::new(ErrorKind::TooLarge, format!("{name} is over 1 MiB; is it the settings file?")));
        }
        let text = String::from_utf8(bytes).map_err(|_| Error::invalid(format!("{name} is not UTF-8; save it so")))?;
        let (table, document) = document::parse(&text).map_err(|mut problem| {
            problem.message = format!("{} (in {name})", problem.message);
            Error::from_problems(vec![problem])
        })?;
        Self { table, document, file: std::path::absolute(path).ok() }.with_variables(&variables()?)
    }

    /// Reads the text of a `sandbox.toml`, and no variables.
    pub fn from_toml(text: &str) -> Result<Self> {
        let (table, document) = document::parse(text).map_err(|problem| Error::from_problems(vec![problem]))?;
        Ok(Self { table, document, file: None })
    }

    /// Sets a key, such as `memory` or `docker.runtime`, from text as a variable would hold it.
    ///
    /// Setting one of `profile` and `image`, or of `network` and `allow`, withdraws the other.
    pub fn set(self, key: &str, value: &str) -> Result<Self> {
        self.set_as(key, key, value)
    }

    fn set_as(self, source: &str, key: &str, value: &str) -> Result<Self> {
        let (table, document) = document::with_value(&self.table, key, value)
            .map_err(|message| Error::from_problems(vec![Problem::new(message).in_field(source)]))?;
        Ok(Self { table, document, ..self })
    }

    fn with_variables(self, variables: &BTreeMap<String, String>) -> Result<Self> {
        let found = document::from_variables(variables)?;
        found.into_iter().try_fold(self, |settings, (name, key, value)| settings.set_as(&name, &key, value))
    }

    /// The file that was read, if any.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// The backend that was chosen. With none, [`runner`](Self::runner) uses the host.
    pub fn backend(&self) -> Option<BackendKind> {
        self.document.backend
    }

    /// The deadline that was chosen for commands, to pass to [`Command::timeout`](crate::Command::timeout).
    pub fn timeout(&self) -> Option<Duration> {
        self.document.timeout
    }

    /// Whether a key, such as `sessions.redis`, has been given a value.
    pub fn is_set(&self, key: &str) -> bool {
        match key.split_once('.') {
            Some((table, key)) => self.table.get(table).is_some_and(|table| table.get(key).is_some()),
            None => self.table.contains_key(key),
        }
    }

    /// Lays everything but the profile over `spec`.
    fn apply(&self, mut spec: SandboxSpec) -> Result<SandboxSpec> {
        let chosen = &self.document;
        spec = spec.read_only(chosen.read_only).allow_commits(chosen.allow_commits);
        spec = spec.network(match (&chosen.allow, chosen.network) {
            (Some(rules), _) if !rules.is_empty() => Network::Allow(rules.clone()),
            (None, Some(NetworkMode::Open)) => Network::Open,
            _ => Network::None,
        });
        if let Some(folder) = &chosen.workspace {
            spec = spec.workspace(Workspace::Folder(self.checked_workspace(folder)?));
        }
        spec = chosen.image.iter().cloned().fold(spec, SandboxSpec::image);
        spec = chosen.project.iter().fold(spec, SandboxSpec::project);
        spec = chosen.memory.into_iter().fold(spec, SandboxSpec::memory);
        spec = chosen.cpus.into_iter().fold(spec, SandboxSpec::cpus);
        spec = chosen.pids.into_iter().fold(spec, SandboxSpec::pids);
        Ok(chosen.env.iter().fold(spec, |spec, (name, value)| spec.env(name, value)))
    }

    /// Refuses a workspace from which a command could rewrite the settings of the next run.
    fn checked_workspace(&self, folder: &Path) -> Result<PathBuf> {
        let folder = match (folder.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => folder.to_owned(),
        };
        // The runner has the better message for a folder that does not exist.
        let (Some(file), Ok(real)) = (&self.file, folder.canonicalize()) else { return Ok(folder) };
        // A link on the way to the file can be replaced as easily as the file can.
        let around_links = file.ancestors().filter(|step| step.is_symlink()).filter_map(Path::parent);
        if around_links.chain([&**file]).any(|path| path.canonicalize().is_ok_and(|path| path.starts_with(&real))) {
            let (file, real) = (file.display(), real.display());
            let message = format!("the settings file {file} is reached through the workspace {real}; move it out");
            return Err(Error::new(ErrorKind::Forbidden, message));
        }
        Ok(folder)
    }
}

/// The `SANDBOX_*` variables.
fn variables() -> Result<BTreeMap<String, String>> {
    let named = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    // These two are paths, which are read elsewhere and need not be UTF-8.
    let ours = |name: &str| name.starts_with("SANDBOX_") && !matches!(name, "SANDBOX_HOME" | "SANDBOX_CONFIG");
    (named.filter(|(name, _)| ours(name)))
        .map(|(name, value)| match value.into_string() {
            Ok(value) => Ok((name, value)),
            Err(_) => Err(Error::invalid(format!("the variable {} is not UTF-8", excerpt(&name)))),
        })
        .collect()
}

impl fmt::Debug for Settings {
    /// Leaves out the raw table, in which secrets are plain text.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings").field("file", &self.file).field("values", &self.document).finish_non_exhaustive()
    }
}
