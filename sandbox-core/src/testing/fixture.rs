//! What a case works with.

use std::{
    fmt::Debug,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use crate::{
    Capability, Command, ErrorKind, Event, Filter, Output, Process, Result, Runner, Sandbox, SandboxId, SandboxSpec,
    util::{lock, random_hex},
};

const LABEL: &str = "conformance-case";
/// Long enough for a machine that is badly overloaded. Nothing waits this long unless it fails.
const PATIENCE: Duration = Duration::from_mins(2);

/// One case's access to the backend. Sandboxes made from its spec are destroyed when the case ends.
#[derive(Clone, Debug)]
pub struct Fixture {
    runner: Runner,
    spec: SandboxSpec,
    name: String,
    fixed_sizes: bool,
    made: Arc<Mutex<Vec<SandboxId>>>,
}

impl Fixture {
    pub(super) fn new(runner: Runner, spec: SandboxSpec, fixed_sizes: bool) -> Self {
        let name = format!("case-{}", random_hex(8));
        Self { runner, spec: spec.label(LABEL, &name), name, fixed_sizes, made: Arc::default() }
    }

    /// The target's runner, which other cases use at the same time.
    pub fn runner(&self) -> &Runner {
        &self.runner
    }

    /// The target's spec, labelled as this case's.
    pub fn spec(&self) -> SandboxSpec {
        self.spec.clone()
    }

    /// Chooses the sandboxes of this case alone.
    pub fn filter(&self) -> Filter {
        Filter::new().label(LABEL, &self.name)
    }

    /// A name that no other case or run has, for keys, projects and workspaces.
    pub fn unique_name(&self) -> &str {
        &self.name
    }

    /// A sandbox of the target's spec.
    pub async fn sandbox(&self) -> Sandbox {
        self.create(self.spec()).await
    }

    /// A sandbox of this spec. It panics if there is none to be had.
    pub async fn create(&self, spec: SandboxSpec) -> Sandbox {
        let sandbox = self.runner.create(spec).await.unwrap_or_else(|error| panic!("no sandbox: {error:#}"));
        lock(&self.made).push(sandbox.id().clone());
        sandbox
    }

    /// A sandbox of `spec` that has these capabilities or, if the backend lacks one, `None` once it has refused.
    pub async fn create_with(&self, capabilities: &[Capability], spec: SandboxSpec) -> Option<Sandbox> {
        let spec = capabilities.iter().fold(spec, |spec, capability| spec.require(*capability));
        let (asked, usual) = (spec.details().limits, self.spec.details().limits);
        let odd_size = self.fixed_sizes && (asked.memory, asked.cpus) != (usual.memory, usual.cpus);
        if !odd_size && capabilities.iter().all(|capability| self.runner.capabilities().contains(*capability)) {
            return Some(self.create(spec).await);
        }
        assert_eq!(kind(self.runner.create(spec).await), ErrorKind::Unsupported);
        None
    }

    pub(super) async fn sandbox_with(&self, capabilities: &[Capability]) -> Option<Sandbox> {
        self.create_with(capabilities, self.spec()).await
    }

    pub(super) async fn clean_up(&self) -> Result<()> {
        let mut ids = std::mem::take(&mut *lock(&self.made));
        ids.extend(self.runner.list(&self.filter()).await?.into_iter().map(|info| info.id));
        ids.sort();
        ids.dedup();
        futures::future::try_join_all(ids.iter().map(|id| self.runner.destroy(id))).await.map(drop)
    }
}

/// The kind of the error that a call must have failed with.
#[track_caller]
pub(super) fn kind<T: Debug>(result: Result<T>) -> ErrorKind {
    result.expect_err("the call must fail").kind()
}

/// Runs a script to whatever end.
pub(super) async fn run(sandbox: &Sandbox, script: &str) -> Output {
    sandbox.exec(Command::shell(script)).await.unwrap_or_else(|error| panic!("`{script}`: {error:#}"))
}

/// The stdout of a script that must succeed.
pub(super) async fn stdout(sandbox: &Sandbox, script: &str) -> String {
    let output = run(sandbox, script).await;
    assert!(output.success(), "`{script}`: {output:?}");
    output.stdout.text().into_owned()
}

/// Waits until a condition holds.
pub(super) async fn eventually<F: Future<Output = bool>>(what: &str, mut holds: impl FnMut() -> F) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < PATIENCE, "it never happened that {what}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Reads stdout until it holds `wanted`, and returns all that was read.
pub(super) async fn read_until(process: &mut Process, wanted: &str) -> String {
    let mut seen = Vec::new();
    loop {
        let text = String::from_utf8_lossy(&seen);
        if text.contains(wanted) {
            return text.into_owned();
        }
        match tokio::time::timeout(PATIENCE, process.next()).await {
            Ok(Ok(Some(Event::Stdout(bytes)))) => seen.extend_from_slice(&bytes),
            Ok(Ok(Some(Event::Stderr(_)))) => {}
            other => panic!("{wanted:?} never came, but {other:?} after {text:?}"),
        }
    }
}

/// Seeded bytes of every value.
pub(super) fn noise(length: usize) -> Vec<u8> {
    // The block's length is prime, so a chunk that is lost or repeated shifts what follows.
    let block: Vec<u8> =
        (0..65_521u32).map(|index| (index.wrapping_mul(index).wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let mut bytes = block.repeat(length.div_ceil(block.len()));
    bytes.truncate(length);
    bytes
}

/// Tells whether any process of a tree is left, with no `ps`, pid or clock.
///
/// A FIFO keeps its content only while a process has it open. The tree's root opens one and writes to it, and all
/// of its descendants inherit the descriptor.
pub(super) struct Witness(pub(super) &'static str);

impl Witness {
    /// Shell text that marks the rest of the script.
    pub(super) fn mark(&self) -> String {
        format!(r#"{}; [ -p "$w" ] || mkfifo "$w"; exec 7<>"$w"; echo held >&7;"#, self.path())
    }

    pub(super) async fn is_alive(&self, sandbox: &Sandbox) -> bool {
        let probe = r#"[ -p "$w" ] || exit; exec 7<>"$w"; echo free >&7; read -r first <&7
            [ "$first" = free ] || { read -r _ <&7; echo held >&7; }; echo "$first""#;
        stdout(sandbox, &format!("{}; {probe}", self.path())).await == "held\n"
    }

    fn path(&self) -> String {
        format!(r#"w="${{TMPDIR:-/tmp}}/witness-{}""#, self.0)
    }
}
