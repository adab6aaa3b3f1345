//! A backend that runs nothing and answers from a script.

mod files;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::sync::CancellationToken;

use self::files::Files;
use crate::{
    Capabilities, Capability, Entry, Error, ErrorKind, Filter, Metadata, Network, Output, Result, SandboxId,
    SandboxInfo, SandboxSpec, Signal, Swappable, TerminalSize, Termination,
    backend::{
        Attached, ByteStream, Control, Exit, ExitStatus, Instance, Program, RawEvent, RawProcess, SpawnRequest, Upload,
    },
    runner::gone,
    util::{excerpt, lock, random_hex},
};

/// A backend for unit tests of code that uses a [`Runner`](crate::Runner). It starts no process.
///
/// Commands are answered by the first rule whose text they contain, and any other is an error. Files are kept in
/// memory. Clones share everything, so keep one to see what was run.
///
/// ```
/// # use sandbox_core::{Command, Output, Runner, SandboxSpec, Termination, testing::ScriptedBackend};
/// # #[tokio::main] async fn main() -> sandbox_core::Result<()> {
/// let backend = ScriptedBackend::new().on("npm test", Output::new(Termination::Exited(1), "", "1 failing"));
/// let output = Runner::new(backend.clone()).run(SandboxSpec::new(), Command::shell("npm test")).await?;
/// assert_eq!(output.stderr.text(), "1 failing");
/// assert_eq!(backend.commands(), ["npm test"]);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct ScriptedBackend(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    rules: Vec<(String, Result<Output>)>,
    commands: Vec<String>,
    specs: Vec<SandboxSpec>,
    sandboxes: BTreeMap<SandboxId, Record>,
}

#[derive(Debug)]
struct Record {
    info: SandboxInfo,
    spec: SandboxSpec,
    files: Files,
}

impl ScriptedBackend {
    /// A backend with no rules.
    pub fn new() -> Self {
        Self::default()
    }

    /// Answers the commands that contain `text`. With [`Termination::TimedOut`], they run until they are stopped.
    #[must_use]
    pub fn on(self, text: impl Into<String>, output: Output) -> Self {
        lock(&self.0).rules.push((text.into(), Ok(output)));
        self
    }

    /// Fails the commands that contain `text`.
    #[must_use]
    pub fn fail_on(self, text: impl Into<String>, error: Error) -> Self {
        lock(&self.0).rules.push((text.into(), Err(error)));
        self
    }

    /// Every command so far: a script as it was, and arguments joined by spaces.
    pub fn commands(&self) -> Vec<String> {
        lock(&self.0).commands.clone()
    }

    /// The spec of every sandbox made so far.
    pub fn specs(&self) -> Vec<SandboxSpec> {
        lock(&self.0).specs.clone()
    }

    fn attach(&self, record: &Record) -> Attached {
        let instance = Scripted { backend: self.clone(), id: record.info.id.clone() };
        let mut attached = Attached::new(record.info.clone(), self.capabilities(), instance);
        attached.limits = record.spec.details().limits;
        attached.host_folder = matches!(record.spec.details().workspace, crate::Workspace::Folder(_));
        attached
    }
}

#[async_trait]
impl Swappable for ScriptedBackend {
    fn name(&self) -> &str {
        "scripted"
    }

    fn capabilities(&self) -> Capabilities {
        use Capability::{Desktop, Pause, Ports, Reattach, Snapshots};
        Capability::ALL
            .iter()
            .copied()
            .filter(|it| !matches!(it, Desktop | Pause | Ports | Reattach | Snapshots))
            .collect()
    }

    async fn create(&self, spec: &SandboxSpec) -> Result<Attached> {
        let state = &mut *lock(&self.0);
        let key = &spec.details().key;
        if let Some(record) = state.sandboxes.values().find(|it| key.is_some() && it.spec.details().key == *key) {
            return Ok(self.attach(record));
        }
        let info = SandboxInfo::created_from(SandboxId::new(self.name(), &random_hex(8))?, spec);
        let record = Record { info, spec: spec.clone(), files: Files::new() };
        state.specs.push(spec.clone());
        Ok(self.attach(state.sandboxes.entry(record.info.id.clone()).or_insert(record)))
    }

    async fn connect(&self, id: &SandboxId) -> Result<Attached> {
        lock(&self.0).sandboxes.get(id).map(|record| self.attach(record)).ok_or_else(|| gone(id))
    }

    async fn list(&self, _: &Filter) -> Result<Vec<SandboxInfo>> {
        Ok(lock(&self.0).sandboxes.values().map(|record| record.info.clone()).collect())
    }

    async fn destroy(&self, id: &SandboxId) -> Result<()> {
        lock(&self.0).sandboxes.remove(id);
        Ok(())
    }

    async fn remove_workspace(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn remove_cache(&self, _: &str) -> Result<()> {
        Ok(())
    }
}

#[derive(Debug)]
struct Scripted {
    backend: ScriptedBackend,
    id: SandboxId,
}

impl Scripted {
    fn files<T>(&self, act: impl FnOnce(&mut Files) -> Result<T>) -> Result<T> {
        act(&mut lock(&self.backend.0).sandboxes.get_mut(&self.id).ok_or_else(|| gone(&self.id))?.files)
    }
}

#[async_trait]
impl Instance for Scripted {
    async fn spawn(&self, request: SpawnRequest) -> Result<RawProcess> {
        self.keep_alive().await?;
        let text = match request.program {
            Program::Argv(argv) => argv.join(" "),
            Program::Shell(script) => script,
        };
        let state = &mut *lock(&self.backend.0);
        state.commands.push(text.clone());
        let Some((_, answer)) = state.rules.iter().find(|(rule, _)| text.contains(rule)) else {
            let message = format!("no rule answers {}; add one with `ScriptedBackend::on`", excerpt(&text));
            return Err(Error::new(ErrorKind::Other, message));
        };
        Ok(replay(answer.clone()?))
    }

    async fn read(&self, path: &str) -> Result<ByteStream> {
        Ok(stream::iter([Ok(self.files(|files| files.read(path))?)]).boxed())
    }

    async fn write(&self, path: &str, upload: Upload) -> Result<()> {
        let content = whole(upload).await?;
        self.files(|files| files.put(path, Some(content.into())))
    }

    async fn stat(&self, path: &str) -> Result<Metadata> {
        self.files(|files| files.stat(path))
    }

    async fn list(&self, path: &str) -> Result<Vec<Entry>> {
        self.files(|files| files.list(path))
    }

    async fn mkdir(&self, path: &str) -> Result<()> {
        self.files(|files| files.put(path, None))
    }

    async fn remove(&self, path: &str) -> Result<()> {
        self.files(|files| Ok(files.take(path))).map(drop)
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.files(|files| files.rename(from, to))
    }

    async fn pack(&self, folder: &str) -> Result<ByteStream> {
        Ok(stream::iter([Ok(self.files(|files| files.pack(folder))?)]).boxed())
    }

    async fn unpack(&self, folder: &str, archive: Upload) -> Result<()> {
        let content = whole(archive).await?;
        self.files(|files| files.unpack(folder, &content))
    }

    async fn set_network(&self, _: &Network) -> Result<()> {
        self.keep_alive().await
    }

    async fn stop_all(&self) -> Result<()> {
        self.keep_alive().await
    }
}

async fn whole(upload: Upload) -> Result<Vec<u8>> {
    Ok(upload.chunks.try_collect::<Vec<_>>().await?.concat())
}

/// The events from which the runner draws `output` again.
fn replay(output: Output) -> RawProcess {
    let Output { termination, stdout, stderr, report } = output;
    let mut exit = Exit::new(match termination {
        Termination::Exited(code) => ExitStatus::Code(code),
        Termination::Signalled(signal) => ExitStatus::Signal(signal),
        Termination::TimedOut => ExitStatus::Signal(15),
        Termination::OutOfMemory => ExitStatus::Signal(9),
    });
    exit.oom_kills = Some((termination == Termination::OutOfMemory).into());
    (exit.cpu_time, exit.peak_memory, exit.denied_hosts) = (report.cpu_time, report.peak_memory, report.denied_hosts);
    let ended = CancellationToken::new();
    if termination != Termination::TimedOut {
        ended.cancel();
    }
    let written = [
        (!stdout.is_empty()).then(|| RawEvent::Stdout(stdout.into_bytes().into())),
        (!stderr.is_empty()).then(|| RawEvent::Stderr(stderr.into_bytes().into())),
    ];
    let end = stream::once(ended.clone().cancelled_owned()).map(move |()| RawEvent::Exit(exit.clone()));
    RawProcess::new(stream::iter(written.into_iter().flatten()).chain(end).map(Ok), Arc::new(Replayed(ended)))
}

struct Replayed(CancellationToken);

#[async_trait]
impl Control for Replayed {
    async fn write(&self, _: Bytes) -> Result<()> {
        Ok(())
    }

    async fn close_stdin(&self) -> Result<()> {
        Ok(())
    }

    async fn signal(&self, _: Signal) -> Result<()> {
        Ok(())
    }

    async fn stop(&self, _: Duration) -> Result<bool> {
        let was_running = !self.0.is_cancelled();
        self.0.cancel();
        Ok(was_running)
    }

    async fn resize(&self, _: TerminalSize) -> Result<()> {
        Ok(())
    }
}
