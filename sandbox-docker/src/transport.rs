//! Starts a container's first process and opens the way by which commands reach it.

use bollard::models::ContainerCreateBody;
use sandbox_core::backend::{Attached, Env, Instance};
use sandbox_core::{Capability, Error, ErrorKind, Network, Result, SandboxState};

use crate::config::Transport;
use crate::daemon::{Daemon, Upgraded};
use crate::error::{failed, gone};
use crate::exec::{self, ExecInstance};
use crate::inventory::{self, Container};
use crate::names;
use crate::plan::{self, Plan};
use crate::record::{NetworkMode, Record};

/// What a new container turned out to be.
pub(crate) enum Opened {
    Ready(Box<Attached>),
    /// The guest's self-test failed, for these reasons.
    GuestUnfit(String),
}

/// Sets the entrypoint. The image's own command is then not used.
pub(crate) fn set_first_process(plan: &Plan<'_>, body: &mut ContainerCreateBody) {
    if plan.record.transport == Transport::Exec {
        return exec::set_first_process(&plan.record, plan.set_up, body);
    }
    body.entrypoint = Some(vec![crate::container::guest_path(plan)]);
}

/// Holds the container's standard streams. Done before the start, it misses nothing.
pub(crate) async fn attach(daemon: &Daemon, container: &str) -> Result<Upgraded> {
    let path = format!("/containers/{container}/attach?stream=true&stdin=true&stdout=true&stderr=true");
    daemon.upgrade(&path, "").await.map_err(|error| failed("attach to the container", error))
}

/// Opens a container that has just been started with `stream` attached.
pub(crate) async fn open_new(daemon: &Daemon, container: &str, plan: &Plan<'_>, stream: Upgraded) -> Result<Opened> {
    if plan.record.transport == Transport::Exec {
        let env = if plan.set_up { plan.environment() } else { Env::default() };
        return Ok(Opened::Ready(Box::new(open_exec(daemon, container, &plan.record, Some(stream), env).await?)));
    }
    Err(no_transport(plan.record.transport))
}

/// Opens a sandbox that any process made. `network` counts only if it has an allow-list.
pub(crate) async fn open_existing(daemon: &Daemon, container: &Container, _network: &Network) -> Result<Attached> {
    let id = names::sandbox_id(&daemon.facts, &container.id)?;
    let record = container.sandbox().ok_or_else(|| {
        Error::new(ErrorKind::Corrupt, format!("{id} was not made by this release; upgrade, or destroy it"))
    })?;
    if !record.detached {
        let message = format!("{id} belongs to the process that made it; only a detached sandbox can be connected to");
        return Err(Error::new(ErrorKind::Forbidden, message));
    }
    match container.state {
        SandboxState::Stopped => return Err(gone(&id)),
        SandboxState::Starting => {
            return Err(Error::new(ErrorKind::Busy, format!("{id} is still starting; try again")));
        }
        SandboxState::Paused => {
            daemon.api.unpause_container(&container.id).await.map_err(|error| failed("resume the container", error))?;
        }
        _ => {}
    }
    let opened = match record.transport {
        Transport::Exec => open_exec(daemon, &container.id, record, None, Env::default()).await,
        Transport::Guest => Err(no_transport(record.transport)),
    };
    match opened {
        Err(_) if has_ended(daemon, &container.id).await => Err(gone(&id)),
        opened => opened,
    }
}

/// `env` is what the container's own variables lack.
async fn open_exec(
    daemon: &Daemon,
    container: &str,
    record: &Record,
    held: Option<Upgraded>,
    env: Env,
) -> Result<Attached> {
    let instance = ExecInstance::open(daemon.clone(), container, held, record.user, env).await?;
    let counts_oom_kills = instance.counts_oom_kills;
    let mut attached = describe(daemon, container, record, instance)?;
    if !counts_oom_kills {
        attached.capabilities = attached.capabilities.without(Capability::OomReport);
    }
    Ok(attached)
}

fn no_transport(transport: Transport) -> Error {
    Error::new(ErrorKind::Unsupported, format!("this build has no {transport:?} transport"))
}

/// Whether a failure to open a container is explained by its end, which the daemon notices a moment late.
async fn has_ended(daemon: &Daemon, container: &str) -> bool {
    for pause in [0, 50, 250, 1000] {
        tokio::time::sleep(std::time::Duration::from_millis(pause)).await;
        match inventory::container(daemon, container).await {
            Ok(Some(found)) if found.state != SandboxState::Stopped => {}
            found => return found.is_ok(),
        }
    }
    false
}

fn describe(daemon: &Daemon, container: &str, record: &Record, instance: impl Instance) -> Result<Attached> {
    let mut capabilities = plan::capabilities(&daemon.facts, record.transport);
    if record.network != NetworkMode::Allow {
        capabilities = capabilities.without(Capability::NetworkUpdate);
    }
    let info = record.info(names::sandbox_id(&daemon.facts, container)?, SandboxState::Running);
    let mut attached = Attached::new(info, capabilities, instance);
    attached.limits = record.limits;
    attached.host_folder = record.host_folder;
    Ok(attached)
}
