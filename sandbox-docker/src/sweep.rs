//! Removes what has expired or lost its owner, and never what some process is still making.

use std::time::SystemTime;

use futures::{StreamExt, stream};
use sandbox_core::{Filter, Result, SandboxId, SandboxState};

use crate::claim::Claim;
use crate::daemon::Daemon;
use crate::inventory::{self, Container};
use crate::names::{self, Role};
use crate::volumes::{self, Purpose};
use crate::{kit, remove};

const AT_ONCE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Keep,
    Remove,
    /// A start that its dead maker asked for may still go through, and then others may use the sandbox.
    RemoveUnlessStarted,
}

pub(crate) async fn sweep(daemon: &Daemon) -> Result<Vec<SandboxId>> {
    let now = SystemTime::now();
    let (helpers, others): (Vec<_>, Vec<_>) = inventory::containers(daemon, &Filter::new())
        .await?
        .into_iter()
        .partition(|container| matches!(container.role, Role::Helper(_)));
    let mut outcomes = Vec::new();
    // Helpers go last, since one may be all that holds a starting sandbox's volumes.
    for containers in [others, helpers] {
        let removals = stream::iter(containers).map(|container| sweep_container(daemon, container, now));
        outcomes.extend(removals.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await);
    }
    let swept_volumes = sweep_volumes(daemon, now).await;
    let removed = outcomes.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
    swept_volumes.map(|()| removed)
}

async fn sweep_container(daemon: &Daemon, container: Container, now: SystemTime) -> Result<Option<SandboxId>> {
    let removed = match judge(&container, now) {
        Verdict::Keep => false,
        Verdict::Remove => remove::container(daemon, &container.id).await.map(|()| true)?,
        Verdict::RemoveUnlessStarted => remove::unless_started(daemon, &container.id).await?,
    };
    (removed && container.sandbox().is_some()).then(|| names::sandbox_id(&daemon.facts, &container.id)).transpose()
}

fn judge(container: &Container, now: SystemTime) -> Verdict {
    let (claim, detached, expires) = match (&container.role, container.sandbox()) {
        (Role::Setup(claim) | Role::Helper(claim), _) => (Some(claim.clone()), false, None),
        (_, Some(record)) => (record.claim.parse::<Claim>().ok(), record.detached, record.expires()),
        (Role::Sandbox, None) => return Verdict::Keep,
    };
    let is_abandoned = claim.as_ref().is_some_and(|claim| claim.is_abandoned(now));
    match container.state {
        SandboxState::Stopped => Verdict::Remove,
        SandboxState::Starting if !is_abandoned => Verdict::Keep,
        SandboxState::Starting if detached => Verdict::RemoveUnlessStarted,
        SandboxState::Starting => Verdict::Remove,
        _ if expires.is_some_and(|end| end <= now) => Verdict::Remove,
        _ if !detached && claim.is_some_and(|claim| claim.maker_is_dead()) => Verdict::Remove,
        _ => Verdict::Keep,
    }
}

async fn sweep_volumes(daemon: &Daemon, now: SystemTime) -> Result<()> {
    let mut outcome = Ok(());
    for volume in volumes::unused(daemon).await?.iter().filter(|volume| volume.is(Purpose::Throwaway)) {
        // Docker makes a volume for a container in one step, so an unused one has lost its container, as happens when
        // the daemon restarts. Podman takes two steps.
        if !daemon.facts.podman || volume.claim().is_some_and(|claim| claim.is_abandoned(now)) {
            outcome = outcome.and(volumes::remove_unless_used(daemon, &volume.name).await.map(drop));
        }
    }
    outcome.and(kit::sweep(daemon, &volumes::all(daemon).await?, now).await)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;
    use crate::claim::GRACE;
    use crate::record::{Record, milliseconds, tests::example};

    fn sandbox(state: SandboxState, claim: &Claim, detached: bool) -> Container {
        let created_ms = milliseconds(UNIX_EPOCH.elapsed().unwrap());
        let record = Record { claim: claim.to_string(), detached, created_ms, ..example() };
        Container { id: "1".into(), role: Role::Sandbox, state, record: Some(record) }
    }

    #[test]
    fn only_what_nobody_can_be_using_is_removed() {
        use SandboxState::{Paused, Running, Starting, Stopped};
        use Verdict::{Keep, Remove, RemoveUnlessStarted};
        let (alive, dead) = (Claim::now(), Claim::of_a_dead_process());
        let (soon, days) = (Duration::ZERO, Duration::from_hours(48));
        for (state, claim, detached, later, expected) in [
            (Starting, &alive, false, soon, Keep),
            (Starting, &alive, false, GRACE * 2, Remove),
            (Starting, &dead, false, soon, Remove),
            (Starting, &dead, true, soon, RemoveUnlessStarted),
            (Running, &alive, false, GRACE * 2, Keep),
            (Running, &dead, false, soon, Remove),
            (Running, &dead, true, GRACE * 2, Keep),
            (Paused, &dead, true, days, Remove),
            (Stopped, &alive, true, soon, Remove),
        ] {
            let verdict = judge(&sandbox(state, claim, detached), SystemTime::now() + later);
            assert_eq!(verdict, expected, "{state:?} by {claim}, detached: {detached}, after {later:?}");
        }
    }

    #[test]
    fn a_name_without_our_label_is_not_enough() {
        let lookalike = Container { record: None, ..sandbox(SandboxState::Stopped, &Claim::now(), false) };
        assert_eq!(judge(&lookalike, SystemTime::now()), Verdict::Keep);
    }
}
