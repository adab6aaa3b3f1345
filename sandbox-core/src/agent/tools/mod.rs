//! Tools for a model to call, tied to no framework.

mod commands;
mod definition;
mod edit;
mod files;
mod literals;
mod search;
mod table;
mod text;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;

use self::definition::Arguments;
pub use self::definition::ToolDefinition;
use super::walk::concerns_one_path;
use super::{Background, Shell};
use crate::util::excerpt;
use crate::{Error, Result, Sandbox, Size};

/// The tools of a coding agent, in one sandbox: commands, files, search and background processes.
///
/// Give a model the [`definitions`](Self::definitions) and pass its calls to [`call`](Self::call). No tool shows or
/// changes the sandbox's profile, image, limits or network. Calls may run at once, and clones share everything.
///
/// ```no_run
/// # use sandbox_core::{Result, Sandbox, agent::Tools};
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// let tools = Tools::new(&sandbox);
/// for tool in tools.definitions() {
///     println!("{}: {} {:?}", tool.name(), tool.description(), tool.schema());
/// }
/// let result = tools.call("run_command", serde_json::json!({"command": "make test"})).await?;
/// println!("{}", result.text);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Tools {
    sandbox: Sandbox,
    timeout: Duration,
    max_timeout: Duration,
    output_limit: usize,
    persistent_shell: bool,
    shell: Arc<tokio::sync::Mutex<Option<Shell>>>,
    background: Background,
    /// How far each background process has been read.
    cursors: Arc<Mutex<HashMap<u64, u64>>>,
    /// Models ask for several edits of one file at once, and each must see the one before.
    editing: Arc<tokio::sync::Mutex<()>>,
}

/// What a model is told in answer to a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolOutput {
    /// Short text. What it quotes from the sandbox is untrusted.
    pub text: String,
    /// Whether the call could not be carried out. A command that ran and failed is not an error.
    pub is_error: bool,
}

impl Tools {
    /// Tools whose commands have 2 minutes, or up to 10 if the model asks, and whose results take about 16 KiB.
    pub fn new(sandbox: &Sandbox) -> Self {
        Self {
            sandbox: sandbox.clone(),
            timeout: Duration::from_mins(2),
            max_timeout: Duration::from_mins(10),
            output_limit: 16 << 10,
            persistent_shell: false,
            shell: Arc::default(),
            background: Background::new(sandbox),
            cursors: Arc::default(),
            editing: Arc::default(),
        }
    }

    /// Gives a command this long when the model names no timeout.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Caps every command's timeout.
    pub fn max_timeout(self, max_timeout: Duration) -> Self {
        Self { max_timeout, ..self }
    }

    /// Keeps a result to about this size, from 1 KiB to 1 MiB. A command's stdout and stderr each have as much.
    pub fn output_limit(self, limit: Size) -> Self {
        Self { output_limit: limit.as_bytes().clamp(1 << 10, 1 << 20) as usize, ..self }
    }

    /// Runs commands in one [`Shell`], one at a time, so that `cd` and `export` last. Without it each has its own.
    pub fn persistent_shell(self, persistent_shell: bool) -> Self {
        Self { persistent_shell, ..self }
    }

    /// The sandbox that the tools work in. When a [`Session`](super::Session) has another, it needs new tools.
    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// The name, description and JSON Schema of each tool.
    pub fn definitions(&self) -> impl Iterator<Item = &'static ToolDefinition> + use<> {
        Self::definitions_with(self.persistent_shell)
    }

    /// The [`definitions`](Self::definitions) for a setting of [`persistent_shell`](Self::persistent_shell), for
    /// where they are needed before there is a sandbox.
    pub fn definitions_with(persistent_shell: bool) -> impl Iterator<Item = &'static ToolDefinition> {
        [if persistent_shell { &table::RUN_IN_SHELL } else { &table::RUN_COMMAND }].into_iter().chain(table::OTHERS)
    }

    /// Carries out a call, whose arguments are a JSON object or a string that holds one.
    ///
    /// Whatever the model can mend is an `Ok` with [`is_error`](ToolOutput::is_error). An `Err` means that the sandbox
    /// itself has failed. Dropping the future ends a command that it was running.
    pub async fn call(&self, name: &str, arguments: Value) -> Result<ToolOutput> {
        match self.dispatch(name, arguments).await {
            Ok(text) => Ok(ToolOutput { text, is_error: false }),
            Err(error) if concerns_one_path(&error) || self.sandbox.keep_alive().await.is_ok() => {
                Ok(ToolOutput { text: text::shortened(&error.to_string(), self.output_limit).into(), is_error: true })
            }
            Err(error) => Err(error),
        }
    }

    async fn dispatch(&self, name: &str, arguments: Value) -> Result<String> {
        let unknown = || {
            let names: Vec<_> = self.definitions().map(ToolDefinition::name).collect();
            Error::invalid(format!("There is no tool {}. The tools are: {}.", excerpt(name), names.join(", ")))
        };
        let definition = self.definitions().find(|definition| definition.name == name).ok_or_else(unknown)?;
        let arguments: &Arguments = &definition.check(arguments).map_err(Error::invalid)?;
        // Taken as it is, `~/notes` would make a folder called `~`, which is dangerous to remove in a shell.
        if ["path", "cwd"].iter().any(|name| arguments.text(name).split('/').next() == Some("~")) {
            return Err(Error::invalid("`~` is not expanded. Give an absolute path, or one from the workspace."));
        }
        match name {
            "run_command" => self.run_command(arguments).await,
            "read_file" => self.read_file(arguments).await,
            "write_file" => self.write_file(arguments).await,
            "edit_file" => self.edit_file(arguments).await,
            "list_files" => self.list_files(arguments).await,
            "search" => self.search(arguments).await,
            "start_process" => self.start_process(arguments).await,
            "read_process" => self.read_process(arguments).await,
            "write_process" => self.write_process(arguments).await,
            "stop_process" => self.stop_process(arguments).await,
            "list_processes" => Ok(self.list_processes()),
            _ => Err(unknown()),
        }
    }
}
