//! The conformance suite and the backend's own cases, on a real cluster that the first case starts.
//!
//! Every backend here acts as the manifest's service account, in a namespace under PodSecurity `restricted`.

mod failures;
mod isolation;
mod lifetime;
mod support;

use std::process::ExitCode;

use sandbox_core::testing::{Suite, Target};
use sandbox_core::{Network, Runner, SandboxSpec};
use sandbox_k8s::K8sBackend;

use self::support::{ENFORCED, UNENFORCED, cluster};

macro_rules! with_cases {
    ($target:expr, $($module:ident::$case:ident),* $(,)?) => {
        $target$(.case(concat!(stringify!($module), "::", stringify!($case)), $module::$case))*
    };
}

/// The cluster as it comes: it enforces no network policy, so sandboxes must have an open network.
fn unenforced() -> Target {
    let target = Target::with_spec("open", || async {
        let cluster = cluster().await;
        let backend = K8sBackend::new(cluster.config(UNENFORCED)).await?;
        let spec = SandboxSpec::new().image(cluster.debian.clone()).network(Network::Open);
        assert!(!backend.enforces_network_policy(&spec).await?);
        Ok((Runner::new(backend), spec))
    });
    with_cases!(
        target.toolchains(true).in_readme(include_str!("../../../README.md"), "Kubernetes"),
        isolation::unenforced_policy_is_detected_and_refused,
        isolation::missing_policy_is_refused,
        isolation::pod_has_no_privileges_token_or_service_variables,
        isolation::commands_cannot_reach_the_guest,
        isolation::account_can_do_no_more_than_it_needs,
        failures::missing_and_local_images_are_refused,
        failures::unschedulable_has_the_schedulers_reason,
        failures::claim_without_a_volume_is_explained,
        failures::quota_and_admission_refusals_are_typed,
        failures::missing_rights_are_named,
        failures::eviction_in_mid_command_is_typed,
        failures::tampered_guest_is_refused,
        failures::guest_of_several_config_maps_runs,
        lifetime::deleted_pod_is_lost_and_the_session_rebuilds,
        lifetime::broken_stream_reconnects_and_any_replica_connects,
        lifetime::killed_owner_leaves_no_job,
        lifetime::twenty_sandboxes_run_at_once,
    )
}

/// A namespace in which a stand-in for a network plugin cuts closed Pods off.
fn enforced() -> Target {
    let target = Target::with_spec("closed", || async {
        let cluster = cluster().await;
        let backend = K8sBackend::new(cluster.config(ENFORCED)).await?;
        Ok((Runner::new(backend), SandboxSpec::new().image(cluster.busybox.clone())))
    });
    with_cases!(
        target.only(["network::"]),
        isolation::closed_pod_cannot_reach_another,
        isolation::another_replica_keeps_the_allow_list,
    )
}

fn main() -> ExitCode {
    if std::env::var_os(lifetime::OWNER).is_some() {
        lifetime::be_an_owner();
    }
    let code = Suite::new().target(unenforced().ignored(true)).target(enforced().ignored(true)).run();
    support::stop_cluster();
    code
}
