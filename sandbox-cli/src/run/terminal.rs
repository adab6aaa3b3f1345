//! The user's terminal, handed to a shell in a sandbox.

pub(super) use self::system::Terminal;

#[cfg(unix)]
mod system {
    use std::io::{IsTerminal, stdin, stdout};

    use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
    use sandbox_runner::{Command, Error, Process, Result, TerminalSize};
    use tokio::signal::unix::{SignalKind, signal};

    use crate::run::stdio::{self, Ending};

    /// Restores the terminal's modes when it is dropped.
    pub(in crate::run) struct Terminal(Termios);

    fn size() -> TerminalSize {
        match tcgetwinsize(stdout()) {
            Ok(size) if size.ws_col > 0 && size.ws_row > 0 => TerminalSize { columns: size.ws_col, rows: size.ws_row },
            _ => TerminalSize::default(),
        }
    }

    impl Terminal {
        pub(in crate::run) fn detect() -> Option<Self> {
            tcgetattr(stdin()).ok().filter(|_| stdout().is_terminal() && stdio::has_input()).map(Self)
        }

        pub(in crate::run) fn describe(&self, command: Command) -> Command {
            command.terminal(size())
        }

        /// Passes every key on as it is typed, Ctrl-C included, and follows the window's size.
        pub(in crate::run) async fn run(self, process: Process) -> Result<Ending> {
            let failed = |error| Error::io("cannot take over the terminal", error);
            let mut resized = signal(SignalKind::window_change()).map_err(failed)?;
            let mut raw = self.0.clone();
            raw.make_raw();
            tcsetattr(stdin(), OptionalActions::Now, &raw).map_err(|error| failed(error.into()))?;

            let handle = process.handle();
            let follow = async {
                // The first pass covers a change that came while the shell was starting.
                loop {
                    handle.resize(size()).await.ok();
                    resized.recv().await;
                }
            };
            tokio::select! {
                ending = stdio::stream(process) => ending,
                never = follow => never,
            }
        }
    }

    impl Drop for Terminal {
        fn drop(&mut self) {
            tcsetattr(stdin(), OptionalActions::Now, &self.0).ok();
        }
    }
}

/// Elsewhere the shell reads lines from stdin, with no terminal.
#[cfg(not(unix))]
mod system {
    use sandbox_runner::{Command, Process, Result};

    pub(in crate::run) enum Terminal {}

    impl Terminal {
        pub(in crate::run) fn detect() -> Option<Self> {
            None
        }

        pub(in crate::run) fn describe(&self, _: Command) -> Command {
            match *self {}
        }

        pub(in crate::run) async fn run(self, _: Process) -> Result<crate::run::stdio::Ending> {
            match self {}
        }
    }
}
