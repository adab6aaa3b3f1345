//! The tools that run commands, in the foreground and in the background.

use std::time::Duration;

use super::Tools;
use super::definition::Arguments;
use super::text::{readable, shortened, unfinished_character};
use crate::agent::Shell;
use crate::util::lock;
use crate::{Command, Output, Report, Result, Size, Termination};

const LONGEST_WAIT: u64 = 60;
/// Output comes in bursts, and a model should get a whole one.
const REST_OF_A_BURST: Duration = Duration::from_millis(100);

impl Tools {
    pub(super) async fn run_command(&self, arguments: &Arguments) -> Result<String> {
        let asked = arguments.number("timeout_seconds").map_or(self.timeout, Duration::from_secs);
        let (timeout, limit) = (asked.min(self.max_timeout), Size::bytes(self.output_limit as u64));
        let (output, reset) = if self.persistent_shell {
            let mut shell = self.shell.lock().await;
            let shell = shell.get_or_insert_with(|| Shell::new(&self.sandbox).output_limit(limit));
            let result = shell.run_within(arguments.text("command"), timeout).await?;
            (result.output, result.reset)
        } else {
            (self.sandbox.exec(command(arguments).timeout(timeout).output_limit(limit)).await?, false)
        };

        let mut lines = streams(&output);
        lines.push(match output.termination {
            Termination::TimedOut => {
                let remedy = if timeout < self.max_timeout { "Raise timeout_seconds, or use" } else { "Use" };
                let timeout = humantime::format_duration(timeout);
                format!("[Timed out after {timeout} and was stopped. {remedy} start_process for long-running work.]")
            }
            Termination::Exited(0) if lines.is_empty() => "[Exit code 0, no output.]".into(),
            termination => format!("[{}.]", ending(termination)),
        });
        if output.stdout.omitted() + output.stderr.omitted() > 0 {
            lines.push("[The middle of the output was cut. To see it, redirect it to a file and search that.]".into());
        }
        lines.extend(causes(output.termination, &output.report));
        if reset {
            lines.push("[The shell was restarted: its directory, variables and functions are reset.]".into());
        }
        Ok(lines.join("\n"))
    }

    pub(super) async fn start_process(&self, arguments: &Arguments) -> Result<String> {
        let name = shortened(arguments.text("command").trim(), 100).replace('\n', " ");
        let id = self.background.start(name, command(arguments)).await?;
        let known: Vec<_> = self.background.list().iter().map(|process| process.id).collect();
        lock(&self.cursors).retain(|id, _| known.contains(id));
        Ok(format!("Started process {id}.\n{}", self.news(id, None, wait(arguments)).await?))
    }

    pub(super) async fn read_process(&self, arguments: &Arguments) -> Result<String> {
        self.news(id(arguments), arguments.number("cursor"), wait(arguments)).await
    }

    pub(super) async fn write_process(&self, arguments: &Arguments) -> Result<String> {
        self.background.write(id(arguments), arguments.text("input")).await?;
        if arguments.flag("close_input") {
            self.background.close_stdin(id(arguments)).await?;
        }
        self.news(id(arguments), None, wait(arguments)).await
    }

    pub(super) async fn stop_process(&self, arguments: &Arguments) -> Result<String> {
        self.background.stop(id(arguments)).await?;
        self.news(id(arguments), None, Duration::ZERO).await
    }

    pub(super) fn list_processes(&self) -> String {
        let lines = self.background.list().into_iter().map(|process| {
            let state =
                if process.running { "Running".into() } else { process.termination.map_or("Lost".into(), ending) };
            format!("{}\t{state}\t{}", process.id, process.name)
        });
        Some(lines.collect::<Vec<_>>().join("\n")).filter(|list| !list.is_empty()).unwrap_or("No processes.".into())
    }

    /// A process's unread output and its state.
    async fn news(&self, id: u64, cursor: Option<u64>, wait: Duration) -> Result<String> {
        let cursor = cursor.or_else(|| lock(&self.cursors).get(&id).copied()).unwrap_or(0);
        let limit = Size::bytes(self.output_limit as u64);
        let mut piece = self.background.read(id, cursor, limit, wait).await?;
        if !wait.is_zero() && !piece.bytes.is_empty() && piece.end.is_none() {
            tokio::time::sleep(REST_OF_A_BURST).await;
            piece = self.background.read(id, cursor, limit, Duration::ZERO).await?;
        }
        if piece.end.is_none() && piece.remaining == 0 {
            let held_back = unfinished_character(&piece.bytes);
            piece.bytes.truncate(piece.bytes.len() - held_back);
            piece.cursor -= held_back as u64;
        }
        lock(&self.cursors).insert(id, piece.cursor);

        let mut lines = Vec::new();
        if piece.missed > 0 {
            lines.push(format!("[{} earlier bytes are no longer kept.]", piece.missed));
        }
        let output = readable(&String::from_utf8_lossy(&piece.bytes));
        lines.push(if piece.bytes.is_empty() { "[No new output.]".into() } else { output });
        if piece.remaining > 0 {
            let mut note = format!("[{} more bytes are unread: call read_process again", piece.remaining);
            if let Some(skipped) = piece.remaining.checked_sub(limit.as_bytes()).filter(|skipped| *skipped > 0) {
                note += &format!(", with cursor={} for only the latest", piece.cursor + skipped);
            }
            lines.push(note + ".]");
        }
        match &piece.end {
            None => lines.push(format!("[Process {id} is running.]")),
            Some((termination, report)) => {
                lines.push(format!("[Process {id} has ended. {}.]", ending(*termination)));
                lines.extend(causes(*termination, report));
            }
        }
        Ok(lines.join("\n"))
    }
}

fn command(arguments: &Arguments) -> Command {
    Command::shell(arguments.text("command")).current_dir(arguments.non_empty("cwd").unwrap_or("."))
}

fn id(arguments: &Arguments) -> u64 {
    arguments.number("id").unwrap_or_default()
}

fn wait(arguments: &Arguments) -> Duration {
    Duration::from_secs(arguments.number("wait_seconds").unwrap_or(1).min(LONGEST_WAIT))
}

fn streams(output: &Output) -> Vec<String> {
    let streams = [("", &output.stdout), ("[stderr]\n", &output.stderr)];
    let written = streams.into_iter().filter(|(_, stream)| !stream.is_empty());
    written.map(|(heading, stream)| format!("{heading}{}", readable(&stream.text()))).collect()
}

fn ending(termination: Termination) -> String {
    match termination {
        Termination::Exited(code) => format!("Exit code {code}"),
        Termination::Signalled(signal) => format!("Killed by signal {signal}"),
        Termination::TimedOut => "Timed out".into(),
        Termination::OutOfMemory => "Killed: out of memory".into(),
    }
}

/// What the sandbox did to the command, which its own error messages seldom make clear.
fn causes(termination: Termination, report: &Report) -> Vec<String> {
    let mut notes = Vec::new();
    if report.oom_kills > Some(0) && termination != Termination::OutOfMemory {
        notes.push("[A process in the sandbox was killed for lack of memory.]".into());
    }
    if let Some(hosts) = report.denied_hosts.as_ref().filter(|hosts| !hosts.is_empty()) {
        let hosts = readable(&shortened(&hosts.join(", "), 500));
        notes.push(format!(
            "[The network policy refused: {hosts}. Retrying will not help; tell the user if it is needed.]"
        ));
    }
    notes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refused_hosts_and_memory_kills_are_explained() {
        let report =
            Report { oom_kills: Some(1), denied_hosts: Some(vec!["a.example.com".into()]), ..Report::default() };
        let notes = causes(Termination::Exited(1), &report);
        assert!(notes[0].contains("lack of memory") && notes[1].contains("refused: a.example.com."), "{notes:?}");
        assert_eq!(causes(Termination::OutOfMemory, &report).len(), 1);
        assert!(causes(Termination::Exited(1), &Report::default()).is_empty());
    }
}
