//! The command contract over a transport that can only run an argv, such as Docker's exec or E2B's envd.
//!
//! Each command runs under one POSIX `sh` script, `run.sh`, which reports in band that the command has started,
//! why it could not, and how it ended. So the end of a command does not wait for its background jobs to close the
//! pipes. A second script, `sweep.sh`, finds a command's processes by a mark that they inherit, and signals them.
//!
//! The sandbox needs Linux's `/proc` and `/bin/sh`. What a shell cannot do:
//!
//! - tell death by signal n from an exit code of 128 + n, or measure peak memory;
//! - find a process that on purpose sheds the mark and leaves both its parent and its session;
//! - learn the status of a command that kills the wrapper. The rest of that command is killed too, and it is
//!   reported as ended by the wrapper's signal.
//!
//! This module is for the backends of this library and promises nothing to others.

mod control;
mod events;
mod launch;
mod report;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod transport;

use std::{sync::Arc, time::Duration};

use self::{
    control::{Handle, Identity},
    events::Events,
};
pub use self::{
    launch::{SWEEP, compact},
    transport::{Channel, Input, Launch, Order, Raw, Transport},
};
use crate::{
    Error, Result,
    backend::{Env, Program, RawProcess, SpawnRequest},
};

/// How long the error of an unconfirmed start waits for the command to be killed.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(5);

/// Runs one sandbox's commands through a [`Transport`].
#[derive(Clone, Debug)]
pub struct Wrapper {
    transport: Arc<dyn Transport>,
    /// The digits with which the marks of this sandbox's commands start.
    scope: String,
    env: Env,
    oom_counters: String,
    parks: bool,
}

impl Wrapper {
    /// `sandbox` is any name that is the same in every process which uses the sandbox. Every command gets `env`.
    pub fn new(transport: Arc<dyn Transport>, sandbox: &str, env: Env) -> Self {
        Self { transport, scope: control::scope_of(sandbox), env, oom_counters: String::new(), parks: false }
    }

    /// Takes out-of-memory kills from the first of these files that has an `oom_kill` line. No path holds a space.
    #[must_use]
    pub fn oom_counters(mut self, paths: &[&str]) -> Self {
        self.oom_counters = paths.join(" ");
        self
    }

    /// Keeps each wrapper alive after its command, for a transport that cuts the output when its process exits.
    ///
    /// [`Transport::obey`] must then know two more verbs. `release` kills the wrapper once the command has no
    /// processes left, and `hang-up` kills it at once.
    #[must_use]
    pub fn parked(mut self) -> Self {
        self.parks = true;
        self
    }

    /// Does what [`Instance::spawn`](crate::backend::Instance::spawn) must, with one call of [`Transport::start`].
    ///
    /// A script of more than 96 KiB takes a second call, which puts it in a temporary file.
    pub async fn spawn(&self, request: SpawnRequest) -> Result<RawProcess> {
        let staged = match &request.program {
            Program::Shell(script) if script.len() > launch::MAX_INLINE_SCRIPT => Some(self.stage(script).await?),
            _ => None,
        };
        let (token, mark) = (crate::util::random_hex(8), control::new_mark(&self.scope));
        let starting = async {
            let Channel { events, input } = self.transport.start(self.launch(&request, staged, &token, &mark)).await?;
            let mut events = Events::new(events, &token, request.terminal.is_some());
            Ok::<_, Error>((events.start(&request).await?, events, input))
        };
        match starting.await {
            Ok((started, events, input)) => Ok(self.process(events, input, Identity { token, mark, started })),
            Err(error) if error.may_have_started() => {
                // Nobody has a handle on it, so no deadline would ever stop it. The error stands either way.
                let order = Order::new(format!("kill {mark} 0 0 0 either"));
                let _ = tokio::time::timeout(ORPHAN_PATIENCE, self.transport.obey(order)).await;
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    /// Does what [`Instance::reattach`](crate::backend::Instance::reattach) must, through [`Transport::reattach`].
    pub async fn reattach(&self, key: &str) -> Result<RawProcess> {
        let (identity, rest) = Identity::from_key(key, &self.scope)
            .ok_or_else(|| Error::invalid("that key names no terminal of this sandbox; pass the one that it gave"))?;
        let Channel { events, input } = self.transport.reattach(rest).await?;
        Ok(self.process(Events::new(events, &identity.token, true), input, identity))
    }

    /// Kills every process that a command of this sandbox started, and returns when they are gone.
    pub async fn stop_all(&self) -> Result<()> {
        control::kill(&*self.transport, Order::new(format!("kill {} 0 0 0 either", self.scope))).await
    }

    fn process(&self, events: Events, input: Arc<dyn Input>, identity: Identity) -> RawProcess {
        let handle = Arc::new(Handle::new(self.transport.clone(), input, identity));
        RawProcess::new(events.into_stream(handle.clone(), self.parks), handle)
    }
}
