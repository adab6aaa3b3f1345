//! What to run, and how.

use std::{fmt, time::Duration};

use bytes::Bytes;

use crate::{
    Env, Error, ErrorKind, Result, Size,
    backend::{Program, SpawnRequest},
    env::{MAX_STRING, MAX_TOTAL},
    sandbox::absolute_path,
};

const MAX_SCRIPT: usize = 16 << 20;
const MAX_ARGUMENTS: usize = 32 << 10;

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TerminalSize {
    /// Its width.
    pub columns: u16,
    /// Its height.
    pub rows: u16,
}

impl Default for TerminalSize {
    fn default() -> Self {
        Self { columns: 80, rows: 24 }
    }
}

impl TerminalSize {
    pub(crate) fn check(self) -> Result<()> {
        if self.columns == 0 || self.rows == 0 {
            return Err(Error::invalid("a terminal needs at least one column and one row"));
        }
        Ok(())
    }
}

/// A signal to send to a command. Backends translate it to the number that their system uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// `SIGHUP`: the terminal has gone.
    Hangup,
    /// `SIGINT`, as from Ctrl-C.
    Interrupt,
    /// `SIGQUIT`.
    Quit,
    /// `SIGKILL`.
    Kill,
    /// `SIGUSR1`.
    User1,
    /// `SIGUSR2`.
    User2,
    /// `SIGTERM`.
    Terminate,
    /// `SIGCONT`.
    Continue,
    /// `SIGSTOP`.
    Stop,
}

impl Signal {
    /// The name that `kill -s` takes, such as `TERM`.
    pub fn name(self) -> &'static str {
        self.facts().0
    }

    /// The number on Linux (x86-64, Arm and RISC-V).
    pub fn linux_number(self) -> i32 {
        self.facts().1
    }

    fn facts(self) -> (&'static str, i32) {
        match self {
            Self::Hangup => ("HUP", 1),
            Self::Interrupt => ("INT", 2),
            Self::Quit => ("QUIT", 3),
            Self::Kill => ("KILL", 9),
            Self::User1 => ("USR1", 10),
            Self::User2 => ("USR2", 12),
            Self::Terminate => ("TERM", 15),
            Self::Continue => ("CONT", 18),
            Self::Stop => ("STOP", 19),
        }
    }
}

#[derive(Clone)]
pub(crate) enum Input {
    Null,
    Fixed(Bytes),
    Piped,
}

/// A command. By default it starts in the workspace with no stdin and no terminal, has 10 minutes, and 1 MiB of
/// each output stream is kept.
///
/// ```
/// # use std::time::Duration;
/// # use sandbox_core::Command;
/// let test = Command::new(["cargo", "test"]).current_dir("crates/parser").timeout(Duration::from_secs(90));
/// let count = Command::shell("sort | uniq -c").stdin("b\na\nb\n");
/// ```
#[derive(Clone)]
#[must_use]
pub struct Command {
    program: Program,
    directory: Option<String>,
    env: Env,
    pub(crate) input: Input,
    terminal: Option<TerminalSize>,
    timeout: Option<Duration>,
    pub(crate) output_limit: Size,
}

impl Command {
    /// A program, looked up in `PATH`, and its arguments. No shell reads them.
    ///
    /// An argument may take 128 KiB, and all of them 512 KiB.
    pub fn new<S: Into<String>>(argv: impl IntoIterator<Item = S>) -> Self {
        Self::of(Program::Argv(argv.into_iter().map(Into::into).collect()))
    }

    /// A script of up to 16 MiB for a non-login shell: bash where present, else sh. It is in no process's argv.
    pub fn shell(script: impl Into<String>) -> Self {
        Self::of(Program::Shell(script.into()))
    }

    fn of(program: Program) -> Self {
        Self {
            program,
            directory: None,
            env: Env::default(),
            input: Input::Null,
            terminal: None,
            timeout: Some(Duration::from_mins(10)),
            output_limit: Size::mib(1),
        }
    }

    /// Starts in this directory. A relative one starts at the workspace.
    pub fn current_dir(mut self, path: impl Into<String>) -> Self {
        self.directory = Some(path.into());
        self
    }

    /// Sets a variable for this command, over the sandbox's.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.set(name, value);
        self
    }

    /// Feeds these bytes to stdin and then closes it.
    pub fn stdin(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.input = Input::Fixed(bytes.into().into());
        self
    }

    /// Keeps stdin open for [`Process::write`](crate::Process::write).
    pub fn stdin_piped(mut self) -> Self {
        self.input = Input::Piped;
        self
    }

    /// Runs in a terminal, which takes input and shows both output streams as stdout.
    pub fn terminal(mut self, size: TerminalSize) -> Self {
        self.terminal = Some(size);
        self
    }

    /// Ends the command's whole tree this long after it has started.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Lets the command run for as long as the sandbox lives.
    pub fn no_timeout(mut self) -> Self {
        self.timeout = None;
        self
    }

    /// Keeps this much of each stream in an [`Output`](crate::Output): half from its start and half from its end.
    pub fn output_limit(mut self, limit: Size) -> Self {
        self.output_limit = limit;
        self
    }

    /// Checks the command and turns it into what a backend reads.
    pub(crate) fn into_request(self, workspace: &str) -> Result<SpawnRequest> {
        check_program(&self.program)?;
        self.env.check()?;
        if self.timeout == Some(Duration::ZERO) {
            return Err(Error::invalid("a timeout of zero leaves no time to run; give a longer one, or none"));
        }
        let mut request = SpawnRequest::new(self.program);
        request.directory = absolute_path(workspace, self.directory.as_deref().unwrap_or("."))?;
        request.env = self.env;
        request.stdin = self.terminal.is_some() || !matches!(self.input, Input::Null);
        request.terminal = self.terminal;
        request.timeout = self.timeout;
        if let Some(size) = self.terminal {
            size.check()?;
            if request.env.get("TERM").is_none() {
                request.env.set("TERM", "xterm-256color");
            }
        }
        Ok(request)
    }
}

fn check_program(program: &Program) -> Result<()> {
    let (texts, too_large, remedy) = match program {
        Program::Argv(argv) if argv.first().is_none_or(String::is_empty) => {
            return Err(Error::invalid("the command names no program; give one as the first argument"));
        }
        Program::Argv(argv) => (
            argv.as_slice(),
            argv.len() > MAX_ARGUMENTS
                || argv.iter().any(|argument| argument.len() > MAX_STRING)
                || argv.iter().map(String::len).sum::<usize>() > MAX_TOTAL,
            "a command may have 32,768 arguments of 128 KiB each and 512 KiB in all; pass the data on stdin",
        ),
        Program::Shell(script) => (
            std::slice::from_ref(script),
            script.len() > MAX_SCRIPT,
            "a script may take 16 MiB; write its data to a file first",
        ),
    };
    if too_large {
        return Err(Error::new(ErrorKind::TooLarge, remedy));
    }
    if texts.iter().any(|text| text.contains('\0')) {
        return Err(Error::invalid("the command has a NUL, which no program can take; pass binary data on stdin"));
    }
    Ok(())
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Command")
            .field("program", &self.program)
            .field("directory", &self.directory)
            .field("env", &self.env)
            .field("terminal", &self.terminal)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
