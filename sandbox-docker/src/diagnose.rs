//! What works on this daemon, and how to mend the rest.

use sandbox_core::CheckStatus::{Failed, Limited, Passed};
use sandbox_core::{Check, CheckStatus};

use crate::backend::Engine;
use crate::config::{DockerConfig, Transport};
use crate::daemon::facts::Facts;
use crate::error::failed;
use crate::{inventory, plan};

impl Engine {
    pub(crate) async fn diagnose(&self) -> Vec<Check> {
        let (daemon, facts) = (&self.daemon, &*self.daemon.facts);
        if let Err(error) = daemon.get::<serde_json::Value>("/version").await {
            return vec![Check::new("daemon", Failed, failed("reach the daemon", error).to_string())];
        }
        let mut checks = vec![
            Check::new("daemon", Passed, format!("{} at {}", summary(facts), daemon.endpoint())),
            check("guest", self.guest_finding()),
            check("limits", limits_finding(facts, &self.config)),
        ];
        checks.extend(remarks(facts, &self.config));
        if let Some(image) = &self.config.image {
            let found = inventory::image(daemon, image).await;
            checks.push(check(
                "image",
                found.map_or_else(|error| (Failed, error.to_string()), |_| (Passed, image.to_string())),
            ));
        }
        checks
    }

    fn guest_finding(&self) -> (CheckStatus, String) {
        let without = "commands go by exec, which is far slower and has no allow-list or ports";
        match (self.transport(), self.why_no_guest()) {
            (Transport::Guest, _) => (Passed, format!("one fits {}", self.daemon.facts.arch)),
            (_, Some(reason)) => (Limited, format!("{without}: {reason}")),
            (_, None) => (Limited, format!("{without}; remove the setting `transport`")),
        }
    }
}

fn check(name: &str, (status, detail): (CheckStatus, String)) -> Check {
    Check::new(name, status, detail)
}

fn summary(facts: &Facts) -> String {
    let traits = [
        (facts.desktop, ", Docker Desktop"),
        (facts.rootless, ", rootless"),
        (facts.containerd_store, ", containerd image store"),
    ];
    format!(
        "{} {} (API {}, {}, cgroup v{}{})",
        if facts.podman { "Podman" } else { "Docker" },
        facts.version,
        facts.api,
        facts.arch,
        if facts.cgroup_v2 { 2 } else { 1 },
        traits.into_iter().filter_map(|(holds, text)| holds.then_some(text)).collect::<String>()
    )
}

fn limits_finding(facts: &Facts, config: &DockerConfig) -> (CheckStatus, String) {
    let missing = plan::missing_limits(facts);
    if missing.is_empty() {
        return (Passed, "memory, swap, CPU and processes can be limited".into());
    }
    let detail = format!("the daemon cannot limit {}; {}", missing.join(" or "), plan::cgroup_remedy(facts));
    if config.allow_missing_limits || missing == ["CPU"] {
        (Limited, detail)
    } else {
        (Failed, format!("{detail}, or set `allow_missing_limits`"))
    }
}

fn remarks(facts: &Facts, config: &DockerConfig) -> impl Iterator<Item = Check> {
    [
        (!facts.seccomp, "seccomp", "the daemon filters no system calls; set its `seccomp-profile` to `builtin`"),
        (facts.remapped, "host folders", "`userns-remap` keeps commands from being a folder's owner; copy files in"),
        (
            config.allow_docker_socket,
            "docker socket",
            "a profile may have the socket, which is root on the daemon's machine; unset `allow_docker_socket` if none needs it",
        ),
    ]
    .into_iter()
    .filter(|(holds, ..)| *holds).map(|(_, name, detail)| Check::new(name, Limited, detail))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::recorded;

    #[test]
    fn each_shortfall_is_reported_with_its_remedy() {
        let config = DockerConfig::new();
        assert_eq!(limits_finding(&recorded::docker_20(), &config).0, Passed);
        assert_eq!(limits_finding(&recorded::rootless(), &config).0, Limited);
        let (status, detail) = limits_finding(&recorded::rootless_without_cgroups(), &config);
        assert!(status == Failed && detail.contains("delegate"), "{detail}");
        assert_eq!(remarks(&recorded::desktop(), &config).map(|check| check.name).collect::<Vec<_>>(), ["seccomp"]);
    }
}
