//! Starts a container's first process and opens the way by which commands reach it.

use bollard::models::ContainerCreateBody;
use sandbox_core::backend::{Attached, Env, Instance};
use sandbox_core::{Capability, Error, ErrorKind, Network, Result, SandboxState};

use crate::config::Transport;
use crate::daemon::{Daemon, Upgraded};
use crate::error::{failed, gone};
use crate::exec::{self, ExecInstance};
use crate::guest::{self, Line};
use crate::inventory::{self, Container};
use crate::plan::{self, Plan};
use crate::record::Record;
use crate::{names, remove};
use sandbox_guest::Client;

/// What a new container turned out to be.
pub(crate) enum Opened {
    Ready(Box<Attached>),
    /// The guest's self-test failed, for these reasons.
    GuestUnfit(String),
}

/// Sets the entrypoint. The image's own command is then not used.
pub(crate) fn set_first_process(plan: &Plan<'_>, body: &mut ContainerCreateBody) {
    match plan.record.transport {
        Transport::Guest => guest::set_first_process(&plan.record, plan.set_up, body),
        Transport::Exec => exec::set_first_process(&plan.record, plan.set_up, body),
    }
}

/// Holds the container's standard streams. Done before the start, it misses nothing.
pub(crate) async fn attach(daemon: &Daemon, container: &str) -> Result<Upgraded> {
    let path = format!("/containers/{container}/attach?stream=true&stdin=true&stdout=true&stderr=true");
    daemon.upgrade(&path, "").await.map_err(|error| failed("attach to the container", error))
}

/// Opens a container that has just been started with `stream` attached.
pub(crate) async fn open_new(daemon: &Daemon, container: &str, plan: &Plan<'_>, stream: Upgraded) -> Result<Opened> {
    let (record, env) = (&plan.record, if plan.set_up { plan.environment() } else { Env::default() });
    let attached = match record.transport {
        Transport::Exec => open_exec(daemon, container, record, Some(stream), env).await?,
        Transport::Guest => {
            let client = Line::new(daemon, container, record).connect(Some(stream), &record.network, env).await?;
            if !client.report().failed_checks.is_empty() {
                client.close().await;
                return Ok(Opened::GuestUnfit(client.report().failed_checks.join("; ")));
            }
            describe_guest(daemon, container, record, client)?
        }
    };
    Ok(Opened::Ready(Box::new(attached)))
}

/// Opens a sandbox that any process made. If it has an allow-list, `asked` takes the place of the one it was made with.
pub(crate) async fn open_existing(daemon: &Daemon, container: &Container, asked: Option<&Network>) -> Result<Attached> {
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
        Transport::Guest => rejoin_guest(daemon, &container.id, record, asked).await,
    };
    match opened {
        Err(_) if inventory::has_ended(daemon, &container.id).await => Err(gone(&id)),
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
    describe(daemon, container, record, counts_oom_kills, instance)
}

async fn rejoin_guest(daemon: &Daemon, container: &str, record: &Record, asked: Option<&Network>) -> Result<Attached> {
    let network = match (&record.network, asked) {
        (Network::Allow(_), Some(Network::Allow(rules))) => Network::Allow(rules.clone()),
        (Network::Allow(_), Some(Network::None)) => Network::Allow(Vec::new()),
        (made_with, _) => made_with.clone(),
    };
    let client = Line::new(daemon, container, record).connect(None, &network, Env::default()).await?;
    if !client.report().failed_checks.is_empty() {
        // Its maker is about to replace it, or died before it could.
        client.close().await;
        remove::container(daemon, container).await?;
        return Err(gone(&names::sandbox_id(&daemon.facts, container)?));
    }
    describe_guest(daemon, container, record, client)
}

fn describe_guest(daemon: &Daemon, container: &str, record: &Record, client: Client) -> Result<Attached> {
    let counts_oom_kills = client.report().oom_counter;
    describe(daemon, container, record, counts_oom_kills, client)
}

fn describe(
    daemon: &Daemon,
    container: &str,
    record: &Record,
    counts_oom_kills: bool,
    instance: impl Instance,
) -> Result<Attached> {
    let mut capabilities = plan::capabilities(&daemon.facts, record.transport);
    if !counts_oom_kills {
        capabilities = capabilities.without(Capability::OomReport);
    }
    if record.network == Network::Open {
        capabilities = capabilities.without(Capability::NetworkUpdate);
    }
    let info = record.info(names::sandbox_id(&daemon.facts, container)?, SandboxState::Running);
    let mut attached = Attached::new(info, capabilities, instance);
    attached.limits = record.limits;
    attached.host_folder = record.host_folder;
    Ok(attached)
}
