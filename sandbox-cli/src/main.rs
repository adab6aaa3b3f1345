//! The `sandbox` command.
#![forbid(unsafe_code)]

mod doctor;
mod manage;
mod mcp;
mod print;
mod profile;
mod run;
mod select;
mod serve;
mod signals;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use sandbox_runner::{Error, ErrorKind, Result};

/// Run untrusted commands on this machine, Docker, E2B or Kubernetes.
#[derive(Debug, Parser)]
#[command(name = "sandbox", version, after_help = AFTER_HELP)]
struct Cli {
    // They are accepted here too, and reach the subcommand's own copy.
    #[command(flatten)]
    _global: select::Global,
    #[command(subcommand)]
    action: Action,
}

const AFTER_HELP: &str = "\
Examples:
  sandbox run -- python3 -c 'print(6 * 7)'
  sandbox run --workspace . --allow packages.example.com -- make test
  sandbox profile build node && sandbox shell --backend docker --profile node

Settings come from flags, then SANDBOX_* variables, then sandbox.toml.";

#[derive(Debug, Subcommand)]
enum Action {
    /// Run one command in a fresh sandbox
    Run(run::RunArgs),
    /// Open a shell in a fresh sandbox, or in a detached one
    Shell(run::ShellArgs),
    /// Keep the catalogue of environments, and build their images
    Profile(Box<profile::Args>),
    /// Say what works on this machine, and how to mend the rest
    Doctor(doctor::Args),
    /// List sandboxes
    Ps(manage::PsArgs),
    /// Remove sandboxes, named workspaces or project caches
    Rm(manage::RmArgs),
    /// Remove the sandboxes that have expired or lost their owner
    Gc(manage::GcArgs),
    /// Serve the catalogue API, the admin page and terminals on loopback
    Serve(serve::Args),
    /// Serve a sandbox's tools to an MCP client, on stdin and stdout
    Mcp(mcp::Args),
    /// Print the completion script for a shell
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
}

impl Action {
    async fn perform(self) -> Result<ExitCode> {
        match self {
            Self::Run(args) => run::run(args).await,
            Self::Shell(args) => run::shell(args).await,
            Self::Profile(args) => profile::run(*args).await,
            Self::Doctor(args) => doctor::run(args).await,
            Self::Ps(args) => manage::ps(args).await,
            Self::Rm(args) => manage::rm(args).await,
            Self::Gc(args) => manage::gc(args).await,
            Self::Serve(args) => serve::run(args).await,
            Self::Mcp(args) => mcp::run(args).await,
            Self::Completions { shell } => {
                // The generator panics if it cannot write, so it gets a buffer.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "sandbox", &mut script);
                print::out(String::from_utf8_lossy(&script).trim_end());
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

fn main() -> ExitCode {
    // These are read from the raw arguments, since they also decide how arguments that do not parse are reported.
    let arguments: Vec<_> = std::env::args_os().skip(1).take_while(|argument| argument != "--").collect();
    let json = arguments.iter().any(|argument| argument == "--json");
    let runs_a_command = subcommand(&arguments).is_some_and(|action| action == "run" || action == "shell");

    let action = match Cli::try_parse() {
        Ok(cli) => cli.action,
        Err(usage) if !usage.use_stderr() => usage.exit(),
        Err(usage) => {
            if json {
                let text = usage.to_string();
                let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
                print::failure(&Error::invalid(cause), true);
            } else {
                usage.print().ok();
            }
            return ExitCode::from(if runs_a_command { run::OWN_FAILURE } else { 2 });
        }
    };
    block_on(action, runs_a_command).unwrap_or_else(|error| {
        print::failure(&error, json);
        ExitCode::from(match error.kind() {
            _ if !runs_a_command => 1,
            ErrorKind::ProgramNotFound => 127,
            ErrorKind::NotExecutable => 126,
            _ => run::OWN_FAILURE,
        })
    })
}

/// The first argument after the flags that every subcommand takes.
fn subcommand(arguments: &[OsString]) -> Option<&OsString> {
    match arguments {
        [flag, _, rest @ ..] if flag == "--backend" || flag == "--config" => subcommand(rest),
        [flag, rest @ ..] if flag.as_encoded_bytes().starts_with(b"-") => subcommand(rest),
        _ => arguments.first(),
    }
}

fn block_on(action: Action, one_thread: bool) -> Result<ExitCode> {
    use tokio::runtime::Builder;
    let mut builder = if one_thread { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let runtime = builder.enable_all().build().map_err(|error| Error::io("cannot start the runtime", error))?;
    let outcome = runtime.block_on(action.perform());
    // A read of stdin or a write to a stalled pipe cannot be cancelled, and must not keep the process alive.
    runtime.shutdown_background();
    outcome
}
