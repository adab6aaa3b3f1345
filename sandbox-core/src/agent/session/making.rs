//! Gives a session its sandbox, once.
//!
//! Three things keep it to one. A slot lets one replica work at a time. If the slot fails, as when its holder dies or
//! the store restarts, the sandbox's key and labels lead the next replica to the same sandbox. If two are made all the
//! same, only one can be bound, and the other is destroyed before any caller has seen it.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::binding::{Binding, Making, Name, Stored};
use super::{OnChange, Origin, Session, Shared};
use crate::agent::Slot;
use crate::{
    Capabilities, Capability, Error, ErrorKind, Result, Sandbox, SandboxInfo, SandboxSpec, SandboxState, Workspace,
};

/// How long a caller waits while another replica, still alive, works on the session.
const LONGEST_WAIT: Duration = Duration::from_mins(10);
const MOST_ATTEMPTS: usize = 10;

/// Whether sessions keep their files in a named workspace. On the host, a fresh one would be a temporary folder.
pub(super) fn keeps_workspaces(offered: Capabilities) -> bool {
    offered.contains(Capability::NamedWorkspace)
        && !(offered.contains(Capability::Detach) && offered.contains(Capability::Images))
}

impl Shared {
    pub(super) async fn open(&self, name: &Name, spec: SandboxSpec) -> Result<Session> {
        let spec = self.session_spec(name, spec)?;
        let fingerprint = Making::new(0, &spec).fingerprint;
        let _turn = self.turns.take(name.as_str()).await;
        let mut slot = None;
        let mut origin = Origin::Reused;
        for _ in 0..MOST_ATTEMPTS {
            let stored = self.load(name).await?;
            let mut live = None;
            if let Some(Stored { binding, text }) = &stored {
                let current = binding.making.fingerprint == fingerprint;
                live = self.attach(name, binding).await?;
                if let Some(sandbox) = live.take_if(|_| current || self.config.on_change == OnChange::NewSessions) {
                    // Storing it again starts its retention anew, and shows that nobody has replaced it meanwhile.
                    if self.save(name, Some(text), text).await? {
                        return Ok(Session { sandbox, origin });
                    }
                    continue;
                }
            }
            if slot.is_none() {
                slot = Some(self.wait_for_slot(name).await?);
                continue;
            }
            if let Some(step) = self.replace(name, &spec, stored, live).await? {
                origin = if origin.is_rebuilt() && !step.lost_files() { origin } else { step };
            }
        }
        let message = "the session keeps changing or its sandboxes keep ending; give every replica the same spec";
        Err(Error::new(ErrorKind::Conflict, message))
    }

    fn session_spec(&self, name: &Name, spec: SandboxSpec) -> Result<SandboxSpec> {
        if spec.details().key.is_some() {
            return Err(Error::invalid("a session chooses its sandbox's key; leave the spec's unset"));
        }
        let offered = self.runner.capabilities();
        let detached = spec.details().detached || offered.contains(Capability::Detach);
        let spec = spec.detached(detached);
        Ok(if spec.details().workspace == Workspace::Fresh && keeps_workspaces(offered) {
            spec.workspace(Workspace::Named(name.as_str().into()))
        } else {
            spec
        })
    }

    pub(super) async fn wait_for_slot(&self, name: &Name) -> Result<Slot> {
        let (asked, mut pause) = (Instant::now(), Duration::from_millis(5));
        while asked.elapsed() < LONGEST_WAIT {
            if let Some(slot) = Slot::acquire(self.store.clone(), name.as_str(), self.config.lease).await? {
                return Ok(slot);
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(200));
        }
        let message = "another replica has been making this session's sandbox for 10 minutes; look at its log";
        Err(Error::new(ErrorKind::DeadlineExceeded, message))
    }

    /// Binds a sandbox that the store does not know of, if the backend has one.
    pub(super) async fn rediscover(&self, name: &Name) -> Result<()> {
        if let Some(binding) = self.unbound(name, &self.runner.list(&name.filter()).await?, None).await? {
            self.save(name, None, &binding.text()).await?;
        }
        Ok(())
    }

    /// The latest live sandbox among those listed, other than the bound one.
    async fn unbound(&self, name: &Name, listed: &[SandboxInfo], bound: Option<&Binding>) -> Result<Option<Binding>> {
        for info in listed.iter().rev() {
            if matches!(info.state, SandboxState::Running | SandboxState::Paused)
                && bound.is_none_or(|bound| bound.sandbox != info.id)
                && let Some(making) = Making::from_labels(info)
            {
                let binding = Binding { sandbox: info.id.clone(), location: self.location(), making };
                if self.attach(name, &binding).await?.is_some() {
                    return Ok(Some(binding));
                }
            }
        }
        Ok(None)
    }

    /// Binds another sandbox in place of `stored`, and says how it came about. `None` means that a race was lost.
    async fn replace(
        &self,
        name: &Name,
        spec: &SandboxSpec,
        stored: Option<Stored>,
        outdated: Option<Sandbox>,
    ) -> Result<Option<Origin>> {
        let earlier = stored.as_ref().map(|stored| &stored.binding);
        let listed = self.runner.list(&name.filter()).await?;
        let adopted = if outdated.is_none() { self.unbound(name, &listed, earlier).await? } else { None };
        let lasting = earlier.is_some_and(|earlier| earlier.making.workspace.is_some());
        let mut origin = match (earlier, &adopted) {
            (Some(earlier), adopted) => Origin::Expired {
                files_kept: adopted
                    .as_ref()
                    .is_some_and(|adopted| adopted.making.shares_workspace_with(&earlier.making)),
            },
            (None, Some(_)) => Origin::Reused,
            (None, None) => Origin::Created,
        };
        let binding = match adopted {
            Some(binding) => binding,
            None => {
                // One that is still starting is not counted, so that its key comes up again and finds it.
                let settled = listed.iter().filter(|info| info.state != SandboxState::Starting);
                let generation = match earlier {
                    Some(earlier) => Some(earlier.making.generation),
                    None => settled.filter_map(Making::from_labels).map(|making| making.generation).max(),
                };
                let making = Making::new(generation.map_or(0, |last| last.saturating_add(1)), spec);
                let (location, sandbox) = (self.location(), self.runner.create(making.mark(name, spec.clone())).await?);
                let same_files = earlier.is_some_and(|earlier| making.shares_workspace_with(&earlier.making));
                if let Some(outdated) = &outdated {
                    let fresh = spec.details().workspace == Workspace::Fresh;
                    let files_kept = same_files || (fresh && !lasting && carry_over(outdated, &sandbox).await);
                    origin = Origin::Changed { files_kept };
                } else if earlier.is_some() {
                    origin = Origin::Expired { files_kept: same_files };
                }
                let binding = Binding { sandbox: sandbox.id().clone(), location, making };
                self.handles.keep(name, &binding, &sandbox);
                binding
            }
        };

        if !self.save(name, stored.as_ref().map(|stored| stored.text.as_str()), &binding.text()).await? {
            match self.load(name).await? {
                // The write did arrive, or another replica bound the same sandbox. The earlier ones must still go.
                Some(winner) if winner.binding.sandbox == binding.sandbox => {}
                Some(_) => return self.destroy(name, &binding.sandbox).await.map(|()| None),
                // With no binding at all, the next attempt finds this sandbox by its labels.
                None => return Ok(Some(origin).filter(|origin| origin.is_rebuilt())),
            }
        }
        let others = listed.iter().map(|info| &info.id).chain(outdated.as_ref().map(Sandbox::id));
        for id in others.filter(|id| **id != binding.sandbox).collect::<std::collections::BTreeSet<_>>() {
            if let Err(error) = self.runner.destroy(id).await {
                tracing::warn!(sandbox = %id, "a session's earlier sandbox is left to expire: {error:#}");
            }
        }
        Ok(Some(origin))
    }
}

async fn carry_over(from: &Sandbox, to: &Sandbox) -> bool {
    let copied = async { to.unpack(".", from.pack(".").await?).await }.await;
    copied.inspect_err(|error| tracing::warn!(sandbox = %from.id(), "cannot carry the files over: {error:#}")).is_ok()
}
