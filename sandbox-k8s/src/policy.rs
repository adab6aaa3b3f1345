//! Makes sure that a Pod labelled as closed really is.
//!
//! An API server accepts a NetworkPolicy whether or not anything enforces it. So three Pods of our own try it: one
//! listens, a control must reach it, and a closed one must not.

use std::net::SocketAddr;

use futures::StreamExt;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use sandbox_core::backend::{ExitStatus, Instance, Program, RawEvent, RawProcess, SpawnRequest};
use sandbox_core::{Cpus, Error, ErrorKind, Network, PinnedImage, Result, SandboxSpec, Size};
use sandbox_guest::Launch;

use crate::cluster::{Cluster, call, unless};
use crate::job::guest_command;
use crate::launch::{Live, Shared};
use crate::lifecycle;
use crate::record::{CLOSED, NETWORK};

const POLICY: &str = "sandbox-runner-closed";
const PORT: u16 = 7447;
/// A network plugin can take a moment to admit a new Pod's traffic.
const CONTROL_ATTEMPTS: usize = 8;

pub(crate) fn not_enforced() -> Error {
    let message = "this cluster accepts a NetworkPolicy and does not enforce it: a closed Pod reached another Pod. \
                   Install a network plugin that enforces policies, remove any policy that admits sandboxes' \
                   traffic, or open the spec's network";
    Error::new(ErrorKind::Unsupported, message)
}

/// Fails unless the deny-all policy is in place, as the manifest has it.
pub(crate) async fn check_present(cluster: &Cluster) -> Result<()> {
    let found = call("read the NetworkPolicy", cluster.api::<NetworkPolicy>().get(POLICY)).await;
    if unless(ErrorKind::NotFound, found)?.as_ref().is_some_and(denies_all) {
        return Ok(());
    }
    let message = format!(
        "the namespace {} lacks the deny-all NetworkPolicy {POLICY}, so a network cannot be closed; \
         apply the backend's manifest.yaml",
        cluster.namespace
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

fn denies_all(policy: &NetworkPolicy) -> bool {
    let Some(spec) = &policy.spec else { return false };
    let LabelSelector { match_expressions, match_labels } = spec.pod_selector.clone().unwrap_or_default();
    let covers = |direction| spec.policy_types.iter().flatten().any(|covered| covered == direction);
    match_expressions.is_none_or(|expressions| expressions.is_empty())
        && match_labels.iter().flatten().all(|(name, value)| name == NETWORK && value == CLOSED)
        && covers("Ingress")
        && covers("Egress")
        && spec.ingress.as_ref().is_none_or(Vec::is_empty)
        && spec.egress.as_ref().is_none_or(Vec::is_empty)
}

/// Whether the cluster enforces the policy. The Pods run only the guest, so any image will do.
pub(crate) async fn probe(shared: &Shared, image: &PinnedImage) -> Result<bool> {
    let spec = SandboxSpec::new().image(image.clone()).memory(Size::mib(64)).cpus(Cpus::millis(250));
    let open = spec.clone().network(Network::Open);
    let start = |spec| Box::pin(shared.launch(spec, true));
    let (listener, control, closed) = tokio::join!(start(&open), start(&open), start(&spec));
    let verdict = match (&listener, &control, &closed) {
        (Ok(listener), Ok(control), Ok(closed)) => compare(listener, control, closed).await,
        (Err(error), _, _) | (_, Err(error), _) | (_, _, Err(error)) => Err(error.clone()),
    };
    // They would otherwise count against the quota of the sandbox that is about to be made.
    let made = [listener, control, closed];
    futures::future::join_all(made.iter().flatten().map(|live| lifecycle::destroy(&shared.cluster, &live.job))).await;
    verdict
}

async fn compare(listener: &Live, control: &Live, closed: &Live) -> Result<bool> {
    let address = listener.pod.status.as_ref().and_then(|status| status.pod_ip.as_ref()?.parse().ok());
    let address = SocketAddr::new(address.ok_or_else(|| inconclusive("the listening Pod has no address"))?, PORT);
    let mut server = run(listener, Launch::listen_arguments(PORT)).await?;
    if !matches!(server.events.next().await.transpose()?, Some(RawEvent::Stdout(_))) {
        return Err(inconclusive("the listening Pod could not listen"));
    }
    // Silence proves something only between two calls that got through.
    for _ in 0..CONTROL_ATTEMPTS {
        if reaches(closed, address).await? {
            return Ok(false);
        }
        if !reaches(control, address).await? {
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        } else if reaches(closed, address).await? {
            return Ok(false);
        } else if reaches(control, address).await? {
            return Ok(true);
        }
    }
    Err(inconclusive("a Pod that is not closed could not reach the listening one"))
}

fn inconclusive(reason: &str) -> Error {
    let message = format!(
        "cannot tell whether the cluster enforces network policies, because {reason}; \
         check that the NetworkPolicy sandbox-runner-probe of the backend's manifest.yaml is applied"
    );
    Error::new(ErrorKind::Unavailable, message)
}

async fn run(live: &Live, arguments: Vec<String>) -> Result<RawProcess> {
    live.client.spawn(SpawnRequest::new(Program::Argv(guest_command(arguments)))).await
}

async fn reaches(live: &Live, address: SocketAddr) -> Result<bool> {
    let mut events = run(live, Launch::dial_arguments(address)).await?.events;
    while let Some(event) = events.next().await {
        match event? {
            RawEvent::Exit(exit) if exit.status == ExitStatus::Code(0) => return Ok(true),
            RawEvent::Exit(exit) if exit.status == ExitStatus::Code(1) => return Ok(false),
            _ => {}
        }
    }
    Err(inconclusive("the calling program was killed"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::object;

    #[test]
    fn a_policy_that_was_loosened_does_not_count() {
        let sound =
            json!({ "podSelector": { "matchLabels": { NETWORK: "closed" } }, "policyTypes": ["Ingress", "Egress"] });
        assert!(denies_all(&object(json!({ "spec": sound }))));
        for (field, value) in [
            ("egress", json!([{}])),
            ("policyTypes", json!(["Ingress"])),
            ("podSelector", json!({ "matchLabels": { NETWORK: "closed", "team": "a" } })),
        ] {
            let mut spec = sound.clone();
            spec[field] = value;
            assert!(!denies_all(&object(json!({ "spec": spec }))), "{field}");
        }
    }
}
