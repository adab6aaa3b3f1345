//! The server's sandbox, made again if it is lost, as a client may stay open for days.

use std::time::Duration;

use sandbox_runner::agent::{ToolDefinition, Tools};
use sandbox_runner::{Error, ErrorKind, Result, Runner, Sandbox, SandboxSpec, Workspace};
use serde_json::Value;
use tokio::sync::Mutex;

pub(super) struct Workbench {
    runner: Runner,
    spec: SandboxSpec,
    timeout: Option<Duration>,
    persistent_shell: bool,
    state: Mutex<State>,
}

enum State {
    Open(Sandbox, Tools),
    Lost,
    Closed,
}

impl Workbench {
    pub(super) async fn open(
        runner: Runner,
        spec: SandboxSpec,
        timeout: Option<Duration>,
        persistent_shell: bool,
    ) -> Result<Self> {
        let workbench = Self { runner, spec, timeout, persistent_shell, state: Mutex::new(State::Lost) };
        workbench.current().await.map(drop)?;
        Ok(workbench)
    }

    pub(super) fn definitions(&self) -> impl Iterator<Item = &'static ToolDefinition> {
        Tools::definitions_with(self.persistent_shell)
    }

    /// The text for the model, as `Err` if the call could not be carried out. A call is never repeated.
    pub(super) async fn call(&self, name: &str, arguments: Value) -> Result<String, String> {
        let (sandbox, tools) = self.current().await.map_err(|error| {
            eprintln!("error: {error:#}");
            format!("There is no sandbox at present ({}). Ask the user to look at this server's log.", error.kind())
        })?;
        let error = match tools.call(name, arguments).await {
            Ok(output) => return if output.is_error { Err(output.text) } else { Ok(output.text) },
            Err(error) => error,
        };
        eprintln!("lost {}: {error:#}", sandbox.id());
        let mut state = self.state.lock().await;
        if matches!(&*state, State::Open(current, _) if current.id() == sandbox.id()) {
            *state = State::Lost;
        }
        let ran = if error.may_have_started() { "may have run in part" } else { "was not carried out" };
        let files = if self.spec.details().workspace == Workspace::Fresh { "no" } else { "the workspace's" };
        Err(format!(
            "The sandbox was lost, and this call {ran}. The next call gets a new one, with no processes and {files} files."
        ))
    }

    pub(super) async fn close(&self) -> Result<()> {
        match std::mem::replace(&mut *self.state.lock().await, State::Closed) {
            State::Open(sandbox, _tools) => sandbox.destroy().await,
            State::Lost | State::Closed => Ok(()),
        }
    }

    async fn current(&self) -> Result<(Sandbox, Tools)> {
        let mut state = self.state.lock().await;
        match &*state {
            State::Open(sandbox, tools) => return Ok((sandbox.clone(), tools.clone())),
            State::Closed => return Err(Error::new(ErrorKind::SandboxGone, "the server is closing")),
            State::Lost => {}
        }
        let sandbox = self.runner.create(self.spec.clone()).await?;
        eprintln!("serving {}", sandbox.id());
        let mut tools = Tools::new(&sandbox).persistent_shell(self.persistent_shell);
        if let Some(timeout) = self.timeout {
            tools = tools.timeout(timeout).max_timeout(timeout);
        }
        *state = State::Open(sandbox.clone(), tools.clone());
        Ok((sandbox, tools))
    }
}
