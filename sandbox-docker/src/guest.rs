//! The guest as a container's first process, and the streams to it.

use std::time::Duration;

use bollard::exec::CreateExecOptions;
use bollard::models::ContainerCreateBody;
use sandbox_core::backend::Env;
use sandbox_core::{Error, ErrorKind, Network, Result};
use sandbox_guest::{Client, ClientConfig, Launch, OomCounter, Transport};

use crate::container::guest_path;
use crate::daemon::{Attached, Daemon, Upgraded};
use crate::error::{failed, gone};
use crate::folder::User;
use crate::record::Record;
use crate::{inventory, names};

pub(crate) fn set_first_process(record: &Record, set_up: bool, body: &mut ContainerCreateBody) {
    let launch = Launch::new().oom_counter(OomCounter::OwnCgroup);
    let launch = if record.detached {
        let launch = launch.detached(record.idle_limit(), record.max_lifetime()).relay_uid(relay_user(record).uid);
        // A short idle limit must not end it while its maker is still waiting for the daemon.
        launch.first_contact(Duration::from_mins(1))
    } else {
        launch.lifetime(record.max_lifetime())
    };
    body.entrypoint = Some([guest_path(set_up)].into_iter().chain(launch.arguments()).collect());
}

/// The guest admits only this user's connections, so that no command can pose as a caller.
fn relay_user(record: &Record) -> User {
    let id = if record.user.uid == 10002 { 10003 } else { 10002 };
    User { uid: id, gid: id }
}

/// The way to one container's guest.
#[derive(Clone, Debug)]
pub(crate) struct Line {
    daemon: Daemon,
    container: String,
    /// A detached sandbox takes further streams, each through a relay that runs as this user.
    relay: Option<User>,
}

impl Line {
    pub(crate) fn new(daemon: &Daemon, container: &str, record: &Record) -> Self {
        Self {
            daemon: daemon.clone(),
            container: container.to_owned(),
            relay: record.detached.then(|| relay_user(record)),
        }
    }

    /// Uses the container's own streams if they are `held`, else a relay. `env` is what the container's variables lack.
    pub(crate) async fn connect(self, held: Option<Upgraded>, network: &Network, env: Env) -> Result<Client> {
        let mut config = ClientConfig::new(names::BACKEND).network(network).env(env);
        if self.relay.is_some() {
            let line = self.clone();
            config = config.redial(move || line.clone().redial());
        }
        let stream = match held {
            Some(stream) => stream,
            None => self.start_relay().await?,
        };
        shake_hands(stream, config).await
    }

    async fn redial(self) -> Result<Transport> {
        // A stream most often ends because its sandbox has. Only a handshake tells, and the client would report its
        // failure as a passing one, so one is tried here first.
        let probe = async { shake_hands(self.start_relay().await?, ClientConfig::new(names::BACKEND)).await };
        match probe.await {
            Ok(client) => client.close().await,
            Err(_) if inventory::has_ended(&self.daemon, &self.container).await => {
                return Err(gone(&names::sandbox_id(&self.daemon.facts, &self.container)?));
            }
            Err(error) => return Err(error),
        }
        Ok(transport(Attached::new(self.start_relay().await?)))
    }

    async fn start_relay(&self) -> Result<Upgraded> {
        let options = CreateExecOptions {
            cmd: Some([guest_path(false)].into_iter().chain(Launch::relay_arguments()).collect()),
            user: self.relay.map(|user| user.to_string()),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let started = async {
            let exec = self.daemon.api.create_exec(&self.container, options).await?;
            self.daemon.upgrade(&format!("/exec/{}/start", exec.id), r#"{"Detach":false,"Tty":false}"#).await
        };
        started.await.map_err(|error| failed("connect to the container", error))
    }
}

fn transport(stream: Attached) -> Transport {
    let (reader, writer) = tokio::io::split(stream);
    Transport::new(reader, writer)
}

async fn shake_hands(stream: Upgraded, config: ClientConfig) -> Result<Client> {
    let stream = Attached::new(stream);
    let complaints = stream.complaints();
    Client::connect(transport(stream), config).await.map_err(|error| match (error.kind(), complaints.text()) {
        // The daemon reports an exec that could not start on the exec's own output.
        (ErrorKind::Protocol, _) => {
            let message = "the sandbox's guest cannot be reached; it may be out of processes or memory, so try again";
            Error::new(ErrorKind::Unavailable, message).with_source(error)
        }
        (_, said) if said.is_empty() => error,
        (kind, said) => Error::new(kind, format!("{error} (it said: {said})")),
    })
}
