//! Choosing a mechanism by trying it, and saying what is wrong with the others.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use sandbox_core::backend::{ExitStatus, Instance, Program, RawEvent, SpawnRequest};
use sandbox_core::util::excerpt;
use sandbox_core::{Capability, Check, CheckStatus, Error, ErrorKind, Result, SandboxSpec};

use super::{Engine, Host, Purpose, blocking};
use crate::Mechanism;
use crate::state::{Name, janitor::SYSTEM_PATH};

/// This system's mechanisms, the strongest first.
const CANDIDATES: &[Mechanism] =
    if cfg!(target_os = "macos") { &[Mechanism::Seatbelt] } else { &[Mechanism::Bubblewrap, Mechanism::Landlock] };

const PROBE_LIMIT: Duration = Duration::from_mins(2);

pub(crate) async fn strongest(host: &Arc<Host>) -> Result<Engine> {
    let required = host.config.mechanism;
    let mut reasons = Vec::new();
    for &mechanism in if required.is_some() { required.as_slice() } else { CANDIDATES } {
        match probe(host, mechanism).await {
            Ok(engine) => return Ok(engine),
            // A busy moment or a full disk says nothing about the mechanism, and must not choose a weaker one.
            Err(error)
                if matches!(error.kind(), ErrorKind::Busy | ErrorKind::NoSpace | ErrorKind::DeadlineExceeded) =>
            {
                return Err(error);
            }
            Err(error) => {
                tracing::info!(%mechanism, "passed over: {error:#}");
                reasons.push(format!("{mechanism}: {error:#}"));
            }
        }
    }
    Err(Error::new(
        ErrorKind::Unavailable,
        format!("commands cannot be confined on this machine. {}", reasons.join(". ")),
    ))
}

pub(crate) async fn diagnose(host: &Arc<Host>, engine: &Engine) -> Vec<Check> {
    let mut checks = Vec::new();
    for &mechanism in CANDIDATES {
        let in_use = mechanism == engine.mechanism();
        let (status, detail) = match probe(host, mechanism).await {
            Ok(_) if !in_use => (CheckStatus::Passed, "works, and is not in use".to_owned()),
            Ok(engine) => describe(&engine),
            Err(error) => (if in_use { CheckStatus::Failed } else { CheckStatus::Limited }, format!("{error:#}")),
        };
        checks.push(Check::new(mechanism.to_string(), status, detail));
    }

    let offered = host.limit_capabilities();
    let limits =
        [(Capability::MemoryLimit, "memory"), (Capability::CpuLimit, "CPU"), (Capability::PidsLimit, "process")];
    let missing: Vec<_> = limits.iter().filter(|(limit, _)| !offered.contains(limit)).map(|(_, name)| *name).collect();
    let remedy = if cfg!(target_os = "macos") {
        "macOS has none; use Docker where they matter"
    } else {
        "they need a cgroup of this user's; start the program with `systemd-run --user --scope`, name a delegated \
         one in the setting `cgroup`, or, in a container, limit the container instead"
    };
    checks.push(match missing.as_slice() {
        [] => Check::new("limits", CheckStatus::Passed, "memory, CPU and process limits are enforced by cgroups"),
        _ => Check::new("limits", CheckStatus::Limited, format!("{} limits are refused: {remedy}", missing.join(", "))),
    });
    checks.push(Check::new("state", CheckStatus::Passed, host.state.root.display().to_string()));
    checks
}

fn describe(engine: &Engine) -> (CheckStatus, String) {
    match engine {
        #[cfg(target_os = "linux")]
        Engine::Bubblewrap(bubblewrap) => (CheckStatus::Passed, format!("in use: {}", bubblewrap.program.display())),
        #[cfg(target_os = "linux")]
        Engine::Landlock { version } => {
            use crate::linux::landlock::{SCOPED, UNIX_SOCKETS};
            let mut gaps = "no allow-list, ports, loopback or protected `.git`, and `chmod` works outside".to_owned();
            if *version < UNIX_SOCKETS {
                gaps += "; Unix sockets are off";
            }
            if *version < SCOPED {
                gaps += "; commands can signal this user's other processes";
            }
            (
                CheckStatus::Limited,
                format!("in use, version {version}: {gaps}. A working bubblewrap lifts all of these"),
            )
        }
        #[cfg(target_os = "macos")]
        Engine::Seatbelt => {
            (CheckStatus::Passed, "in use; a process that leaves its session can outlive its command".into())
        }
    }
}

/// Makes a real sandbox and runs `true` in it, because a mechanism that is installed may still be forbidden.
async fn probe(host: &Arc<Host>, mechanism: Mechanism) -> Result<Engine> {
    let shared = host.clone();
    let engine = blocking(move || Engine::find(mechanism, &shared)).await?;
    let attached = engine.create(host, &SandboxSpec::new(), Purpose::Probe).await?;
    let late =
        |_| Err(Error::new(ErrorKind::DeadlineExceeded, format!("`true` did not finish under {mechanism}; try again")));
    let ran = tokio::time::timeout(PROBE_LIMIT, run_true(&*attached.instance)).await.unwrap_or_else(late);
    if let Some(site) = Name::parse(attached.info.id.name()).and_then(|name| host.owned(name)) {
        site.end().await?;
    }
    ran.map(|()| engine)
}

async fn run_true(instance: &dyn Instance) -> Result<()> {
    let mut request = SpawnRequest::new(Program::Argv(vec!["true".into()]));
    request.env.set("PATH", SYSTEM_PATH);
    let (mut events, mut printed) = (instance.spawn(request).await?.events, String::new());
    while let Some(event) = events.next().await {
        match event? {
            RawEvent::Exit(exit) if exit.status == ExitStatus::Code(0) => return Ok(()),
            RawEvent::Exit(_) => break,
            RawEvent::Stdout(bytes) | RawEvent::Stderr(bytes) => printed += &String::from_utf8_lossy(&bytes),
        }
    }
    let remedy = if printed.contains("sandbox_apply") {
        "this program is itself in a sandbox, and macOS allows no second one; start it outside"
    } else {
        "check that the system's programs are in the usual folders"
    };
    Err(Error::new(
        ErrorKind::Unavailable,
        format!("`true` failed in a sandbox ({}): {remedy}", excerpt(printed.trim())),
    ))
}
