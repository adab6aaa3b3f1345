//! The handles that this process has, so that a turn costs a round trip and not a new connection.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::binding::{Binding, Name};
use crate::util::lock;
use crate::{Sandbox, SandboxId};

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Handles {
    held: Arc<Mutex<HashMap<Name, Held>>>,
    sweeper: Once,
}

#[derive(Debug)]
struct Held {
    sandbox: Sandbox,
    used: Instant,
    idle_limit: Duration,
}

impl Default for Handles {
    fn default() -> Self {
        Self { held: Arc::default(), sweeper: Once::new() }
    }
}

impl Handles {
    pub(super) fn get(&self, name: &Name, id: &SandboxId) -> Option<Sandbox> {
        lock(&self.held).get(name).map(|held| &held.sandbox).filter(|sandbox| sandbox.id() == id).cloned()
    }

    /// Holds a handle until it has gone unused for its idle limit. For an owned sandbox that is what enforces it.
    pub(super) fn keep(&self, name: &Name, binding: &Binding, sandbox: &Sandbox) {
        let held = Held { sandbox: sandbox.clone(), used: Instant::now(), idle_limit: binding.making.idle_limit() };
        lock(&self.held).insert(name.clone(), held);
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
