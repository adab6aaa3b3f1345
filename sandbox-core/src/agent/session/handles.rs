//! The handles that this process has, so that a turn costs a round trip and not a new connection.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::binding::{Binding, Name};
use crate::util::lock;
use crate::{Network, Sandbox, SandboxId};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Handles {
    held: Arc<Mutex<HashMap<Name, Held>>>,
    sweeper: Once,
}

#[derive(Debug)]
struct Held {
    sandbox: Sandbox,
    allowed: Option<Network>,
    used: Instant,
    idle_limit: Duration,
}

impl Default for Handles {
    fn default() -> Self {
        Self { held: Arc::default(), sweeper: Once::new() }
    }
}

impl Handles {
    /// The handle of this sandbox, and the allow-list that it was last given.
    pub(super) fn get(&self, name: &Name, id: &SandboxId) -> Option<(Sandbox, Option<Network>)> {
        let held = lock(&self.held);
        held.get(name).filter(|held| held.sandbox.id() == id).map(|held| (held.sandbox.clone(), held.allowed.clone()))
    }

    /// Holds a handle until it has gone unused for its idle limit. For an owned sandbox that is what enforces it.
    pub(super) fn keep(&self, name: &Name, binding: &Binding, sandbox: &Sandbox) {
        let (allowed, idle_limit) = (binding.allowed.clone(), binding.making.idle_limit());
        lock(&self.held)
            .insert(name.clone(), Held { sandbox: sandbox.clone(), allowed, used: Instant::now(), idle_limit });
        self.sweeper.call_once(|| {
            let held = Arc::downgrade(&self.held);
            tokio::spawn(async move {
                loop {
                    sleep(SWEEP_INTERVAL).await;
                    let Some(held) = held.upgrade() else { break };
                    lock(&held).retain(|_, held| held.used.elapsed() < held.idle_limit);
                }
            });
        });
    }

    pub(super) fn remove(&self, name: &Name, id: &SandboxId) -> Option<Sandbox> {
        let mut held = lock(&self.held);
        held.get(name).filter(|held| held.sandbox.id() == id)?;
        held.remove(name).map(|held| held.sandbox)
    }
}
