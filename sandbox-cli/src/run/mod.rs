//! `sandbox run` and `sandbox shell`.

mod report;
mod stdio;
mod terminal;

use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, ValueHint};
use sandbox_runner::{Command, Error, ErrorKind, ProcessHandle, Result, Sandbox, SandboxId, Settings, Signal};

use self::terminal::Terminal;
use crate::print;
use crate::select::Selection;
use crate::signals::Signals;

/// The exit status of a failure that is ours and not the command's.
pub(crate) const OWN_FAILURE: u8 = 125;
/// How long a command, or a sandbox that is still being made, gets once we are told to stop.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Debug, Args)]
#[command(after_help = "\
The exit status is the command's own, or 124 on a timeout, 128+n on a signal (137 out of memory),
126 or 127 for a program that cannot run, and 125 if sandbox itself failed.")]
pub(crate) struct RunArgs {
    #[command(flatten)]
    selection: Selection,
    /// Print one JSON object instead of streaming the output
    #[arg(long)]
    json: bool,
    /// The program and its arguments
    #[arg(value_name = "ARGV", required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    argv: Vec<String>,
}

#[derive(Debug, Args)]
pub(crate) struct ShellArgs {
    #[command(flatten)]
    selection: Selection,
    /// A detached sandbox to enter, as `sandbox ps` shows it. It stays afterwards
    #[arg(conflicts_with_all = [
        "profile", "image", "workspace", "read_only", "allow_commits", "project", "network", "allow", "memory", "cpus",
        "pids",
    ])]
    id: Option<SandboxId>,
}

/// How a command is connected to this process.
enum Mode {
    Json,
    Stream,
    Terminal(Terminal),
}

pub(crate) async fn run(args: RunArgs) -> Result<ExitCode> {
    let mode = if args.json { Mode::Json } else { Mode::Stream };
    in_fresh_sandbox(&args.selection, Command::new(args.argv), mode).await
}

pub(crate) async fn shell(args: ShellArgs) -> Result<ExitCode> {
    let command = Command::new(["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]).no_timeout();
    let mode = Terminal::detect().map_or(Mode::Stream, Mode::Terminal);
    let Some(id) = args.id else { return in_fresh_sandbox(&args.selection, command, mode).await };

    let settings = args.selection.settings()?.set("backend", id.backend())?;
    let sandbox = settings.runner().await?.connect(&id).await?;
    let command =
        args.selection.variables()?.into_iter().fold(command, |command, (name, value)| command.env(name, value));
    attend(&sandbox, &settings, command, mode, &mut Signals::catch()?).await
}

async fn in_fresh_sandbox(selection: &Selection, command: Command, mode: Mode) -> Result<ExitCode> {
    let settings = selection.settings()?;
    let runner = settings.runner().await?;
    let spec = settings.spec(&runner).await?;

    let mut signals = Signals::catch()?;
    let mut creating = pin!(runner.create(spec));
    let sandbox = tokio::select! {
        created = &mut creating => created?,
        signal = signals.next() => {
            if let Ok(Ok(sandbox)) = tokio::time::timeout(GRACE, creating).await {
                remove(sandbox).await;
            }
            return Ok(interrupted(signal, matches!(mode, Mode::Json)));
        }
    };
    let outcome = attend(&sandbox, &settings, command, mode, &mut signals).await;
    remove(sandbox).await;
    outcome
}

/// The command's result is in hand by now, so a failure here must not replace it.
async fn remove(sandbox: Sandbox) {
    let id = sandbox.id().clone();
    if let Err(error) = sandbox.destroy().await {
        print::note(format!("{id} was not removed, and `sandbox gc` will try again: {error:#}"));
    }
}

/// Runs the command on this process's streams and signals, and reports its end.
async fn attend(
    sandbox: &Sandbox,
    settings: &Settings,
    command: Command,
    mode: Mode,
    signals: &mut Signals,
) -> Result<ExitCode> {
    let command = settings.timeout().into_iter().fold(command, Command::timeout);
    let has_input = stdio::has_input();
    let command = match &mode {
        Mode::Terminal(terminal) => terminal.describe(command),
        _ if has_input => command.stdin_piped(),
        _ => command,
    };
    let process = sandbox.spawn(command).await?;
    let (handle, json) = (process.handle(), matches!(mode, Mode::Json));
    if has_input {
        stdio::forward_input(handle.clone());
    }
    let finished = async {
        let ending = match mode {
            Mode::Json => return process.wait().await.map(|output| report::json(&output)),
            Mode::Stream => stdio::stream(process).await?,
            Mode::Terminal(terminal) => terminal.run(process).await?,
        };
        // The shell shows 141 for a program that `SIGPIPE` ended, which is what a closed stdout would have meant.
        Ok(ending.map_or(ExitCode::from(141), |(termination, report)| report::notes(termination, &report)))
    };
    tokio::select! {
        status = finished => status,
        signal = relay_signals(signals, &handle) => {
            handle.kill().await?;
            Ok(interrupted(signal, json))
        }
    }
}

/// Passes a signal on to the command, and returns when it is time to stop waiting for it.
///
/// A command may take a Ctrl-C and carry on, so that needs a second one.
async fn relay_signals(signals: &mut Signals, process: &ProcessHandle) -> Signal {
    let first = signals.next().await;
    let patience = if first == Signal::Interrupt { Duration::MAX } else { GRACE };
    let waited = async {
        process.signal(first).await.ok();
        std::future::pending::<()>().await;
    };
    tokio::select! {
        second = signals.next() => second,
        _ = tokio::time::timeout(patience, waited) => first,
    }
}

fn interrupted(signal: Signal, json: bool) -> ExitCode {
    print::failure(&Error::new(ErrorKind::Other, format!("stopped by SIG{}", signal.name())), json);
    ExitCode::from(128 + signal.linux_number() as u8)
}
