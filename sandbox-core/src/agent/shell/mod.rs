//! A shell whose state lasts from one command to the next.

mod live;
mod protocol;

use std::time::Duration;

use self::live::{Live, Outcome};
use crate::{Command, Error, ErrorKind, Output, Result, Sandbox, Size};

/// A shell in a sandbox whose directory, variables and functions carry over from one command to the next.
///
/// It starts with its first command. Commands have no terminal and their stdin is `/dev/null`. Their stdout and stderr
/// are exact and apart, and their status travels on a stream that they do not have. Dropping the shell ends it with its
/// background jobs; until then it counts as activity in its sandbox.
///
/// ```no_run
/// # use sandbox_core::{Result, Sandbox, agent::Shell};
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// let mut shell = Shell::new(&sandbox);
/// shell.run("python3 -m venv venv && . venv/bin/activate").await?;
/// let result = shell.run("python -m unittest").await?;
/// println!("{}: {}", result.output.termination, result.output.stderr);
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use]
pub struct Shell {
    sandbox: Sandbox,
    program: Vec<String>,
    timeout: Duration,
    output_limit: Size,
    live: Option<Live>,
    /// Whether the caller has reason to think that the state of earlier commands is there.
    has_state: bool,
}

/// The result of a command in a [`Shell`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShellOutput {
    /// How it ended and what it wrote. As in any shell, a program killed by signal n reads `Exited(128 + n)`.
    pub output: Output,
    /// Whether the shell was lost since the last result, and with it the directory, variables and functions.
    ///
    /// Either this command ended it (`exit`, a failure under `set -e`, a timeout), or it had gone before (a cancelled
    /// command, an error). The next command works either way.
    pub reset: bool,
}

impl Shell {
    /// A shell that is bash where present, else sh. A command has 10 minutes, and 1 MiB of each stream is kept.
    pub fn new(sandbox: &Sandbox) -> Self {
        Self {
            sandbox: sandbox.clone(),
            program: ["sh", "-c", protocol::DEFAULT_SHELL].map(String::from).into(),
            timeout: Duration::from_mins(10),
            output_limit: Size::mib(1),
            live: None,
            has_state: false,
        }
    }

    /// Uses another POSIX shell, such as `["dash"]` or `["busybox", "sh"]`.
    pub fn program<S: Into<String>>(self, argv: impl IntoIterator<Item = S>) -> Self {
        Self { program: argv.into_iter().map(Into::into).collect(), ..self }
    }

    /// Gives each command of [`run`](Self::run) this long.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Keeps this much of each stream: half from its start and half from its end.
    pub fn output_limit(self, output_limit: Size) -> Self {
        Self { output_limit, ..self }
    }

    /// Runs a script of up to 16 MiB. A timeout, or dropping the future, ends the shell and every job in it.
    pub async fn run(&mut self, script: &str) -> Result<ShellOutput> {
        self.run_within(script, self.timeout).await
    }

    /// Like [`run`](Self::run), with a timeout for this command alone.
    pub async fn run_within(&mut self, script: &str, timeout: Duration) -> Result<ShellOutput> {
        // A script is held to the rules of any other.
        Command::shell(script).timeout(timeout).into_request("/").map(drop)?;
        let mut lost_before = false;
        for _ in 0..2 {
            // The shell is out of `self` while it runs, so that a dropped future takes it along.
            let mut live = match self.live.take() {
                Some(live) => live,
                None => {
                    lost_before = self.has_state;
                    Live::start(&self.sandbox, &self.program).await?
                }
            };
            self.has_state = true;
            let (output, survived) = match live.run(script, timeout, self.output_limit).await? {
                Outcome::Finished(output) => (output, true),
                Outcome::EndedTheShell(output) => (output, false),
                Outcome::NotStarted => continue,
            };
            (self.live, self.has_state) = (survived.then_some(live), survived);
            return Ok(ShellOutput { output, reset: lost_before || !survived });
        }
        let message = format!("the shell `{}` ends as soon as it starts; choose a POSIX shell", self.program.join(" "));
        Err(Error::new(ErrorKind::Other, message))
    }
}
