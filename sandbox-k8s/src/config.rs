//! The installation's settings.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use sandbox_core::util::duration_text;
use sandbox_core::{Cpus, Error, PinnedImage, Problem, Result, Size};
use serde::Deserialize;

/// How the volume claims that the backend makes can be shared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum AccessMode {
    /// By the Pods of one node. Sandboxes that share such a claim are scheduled together.
    ReadWriteOnce,
    /// By Pods on any node, which the storage class must support.
    ReadWriteMany,
}

/// Lets sandboxes run on nodes that have a taint.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Toleration {
    pub(crate) key: String,
    pub(crate) value: Option<String>,
    pub(crate) effect: Option<String>,
}

impl Toleration {
    /// Tolerates the taints with this key, whatever their value and effect.
    pub fn new(key: impl Into<String>) -> Self {
        Self { key: key.into(), value: None, effect: None }
    }

    /// Tolerates only this value.
    pub fn value(self, value: impl Into<String>) -> Self {
        Self { value: Some(value.into()), ..self }
    }

    /// Tolerates only this effect: `NoSchedule`, `PreferNoSchedule` or `NoExecute`.
    pub fn effect(self, effect: impl Into<String>) -> Self {
        Self { effect: Some(effect.into()), ..self }
    }
}

/// Settings of a [`K8sBackend`](crate::K8sBackend).
///
/// It deserialises from the `[k8s]` table of `sandbox.toml`, whose keys are the names of these methods.
///
/// ```
/// # use sandbox_k8s::{K8sConfig, Toleration};
/// let config = K8sConfig::new()
///     .namespace("sandboxes")
///     .runtime_class("kata")
///     .node_selector([("pool", "sandboxes")])
///     .tolerations([Toleration::new("sandboxes").effect("NoSchedule")]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct K8sConfig {
    pub(crate) kubeconfig: Option<PathBuf>,
    pub(crate) context: Option<String>,
    pub(crate) namespace: Option<String>,
    pub(crate) image: Option<PinnedImage>,
    pub(crate) pull_images: bool,
    pub(crate) pull_secrets: Vec<String>,
    pub(crate) runtime_class: Option<String>,
    pub(crate) allow_failed_self_test: bool,
    pub(crate) node_selector: BTreeMap<String, String>,
    pub(crate) tolerations: Vec<Toleration>,
    pub(crate) architecture: Option<String>,
    pub(crate) guest: Option<PathBuf>,
    pub(crate) max_cpus: Option<Cpus>,
    pub(crate) cpu_request_percent: u8,
    pub(crate) memory_request_percent: u8,
    pub(crate) storage_class: Option<String>,
    pub(crate) access_mode: AccessMode,
    pub(crate) volume_size: Size,
    #[serde(with = "duration_text")]
    pub(crate) scheduling_timeout: Duration,
    #[serde(with = "duration_text")]
    pub(crate) start_timeout: Duration,
    #[serde(with = "duration_text")]
    pub(crate) owner_timeout: Duration,
}

impl Default for K8sConfig {
    fn default() -> Self {
        Self {
            kubeconfig: None,
            context: None,
            namespace: None,
            image: None,
            pull_images: false,
            pull_secrets: Vec::new(),
            runtime_class: None,
            allow_failed_self_test: false,
            node_selector: BTreeMap::new(),
            tolerations: Vec::new(),
            architecture: None,
            guest: None,
            max_cpus: None,
            cpu_request_percent: 10,
            memory_request_percent: 100,
            storage_class: None,
            access_mode: AccessMode::ReadWriteOnce,
            volume_size: Size::gib(10),
            scheduling_timeout: Duration::from_secs(5),
            start_timeout: Duration::from_mins(5),
            owner_timeout: Duration::from_mins(1),
        }
    }
}

impl K8sConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the kubeconfig. Without it, `KUBECONFIG`, `~/.kube/config` and the Pod's own account are tried in turn.
    pub fn kubeconfig(self, path: impl Into<PathBuf>) -> Self {
        Self { kubeconfig: Some(path.into()), ..self }
    }

    /// Chooses a context of the kubeconfig, in place of its current one.
    pub fn context(self, name: impl Into<String>) -> Self {
        Self { context: Some(name.into()), ..self }
    }

    /// Chooses the namespace of the sandboxes. The default is the context's, or the Pod's own.
    pub fn namespace(self, name: impl Into<String>) -> Self {
        Self { namespace: Some(name.into()), ..self }
    }

    /// Chooses the image for a spec that names none.
    pub fn image(self, image: PinnedImage) -> Self {
        Self { image: Some(image), ..self }
    }

    /// Lets a node pull an image that it lacks, by its digest. By default the image must be there already.
    pub fn pull_images(self, pull: bool) -> Self {
        Self { pull_images: pull, ..self }
    }

    /// Names the Secrets with which images are pulled.
    pub fn pull_secrets<S: Into<String>>(self, names: impl IntoIterator<Item = S>) -> Self {
        Self { pull_secrets: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Chooses a RuntimeClass, such as one for gVisor, Kata or Firecracker.
    pub fn runtime_class(self, name: impl Into<String>) -> Self {
        Self { runtime_class: Some(name.into()), ..self }
    }

    /// Runs under a runtime in which commands can disturb the guest. Such sandboxes lack the `tree_kill` capability.
    ///
    /// A command may then end its own sandbox, or forge the results of others in it. The Pod's isolation is unchanged.
    pub fn allow_failed_self_test(self, allow: bool) -> Self {
        Self { allow_failed_self_test: allow, ..self }
    }

    /// Keeps sandboxes to the nodes that have these labels.
    pub fn node_selector<S: Into<String>>(self, labels: impl IntoIterator<Item = (S, S)>) -> Self {
        Self { node_selector: labels.into_iter().map(|(name, value)| (name.into(), value.into())).collect(), ..self }
    }

    /// Lets sandboxes run on tainted nodes.
    pub fn tolerations(self, tolerations: impl IntoIterator<Item = Toleration>) -> Self {
        Self { tolerations: tolerations.into_iter().collect(), ..self }
    }

    /// Chooses nodes that are `amd64` or `arm64`. The default is this program's own architecture.
    pub fn architecture(self, name: impl Into<String>) -> Self {
        Self { architecture: Some(name.into()), ..self }
    }

    /// Names a static guest that was built elsewhere, in place of the embedded one. Nodes are chosen to fit it.
    pub fn guest(self, path: impl Into<PathBuf>) -> Self {
        Self { guest: Some(path.into()), ..self }
    }

    /// Caps a spec's CPUs, at a node's count for example. The backend may not read the nodes, so it knows no cap.
    pub fn max_cpus(self, cpus: Cpus) -> Self {
        Self { max_cpus: Some(cpus), ..self }
    }

    /// Reserves this share of a sandbox's CPU limit on its node: 1 to 100, and 10 by default, as most sandboxes idle.
    pub fn cpu_request_percent(self, percent: u8) -> Self {
        Self { cpu_request_percent: percent, ..self }
    }

    /// Reserves this share of a sandbox's memory limit: 1 to 100, and 100 by default. With less, it may be evicted.
    pub fn memory_request_percent(self, percent: u8) -> Self {
        Self { memory_request_percent: percent, ..self }
    }

    /// Chooses the storage class of new caches and named workspaces, in place of the cluster's default.
    pub fn storage_class(self, name: impl Into<String>) -> Self {
        Self { storage_class: Some(name.into()), ..self }
    }

    /// Chooses how new caches and named workspaces can be shared. The default is `ReadWriteOnce`.
    pub fn access_mode(self, mode: AccessMode) -> Self {
        Self { access_mode: mode, ..self }
    }

    /// Sizes each workspace and cache; 10 GiB by default. A sandbox whose fresh one outgrows it is evicted.
    pub fn volume_size(self, size: Size) -> Self {
        Self { volume_size: size, ..self }
    }

    /// Waits this long for a node once none fits; 5 seconds by default. Give minutes where nodes are added on demand.
    pub fn scheduling_timeout(self, limit: Duration) -> Self {
        Self { scheduling_timeout: limit, ..self }
    }

    /// Limits the whole start of a sandbox, with its pull: 1 second to 1 hour, and 5 minutes by default.
    pub fn start_timeout(self, limit: Duration) -> Self {
        Self { start_timeout: limit, ..self }
    }

    /// Ends an owned sandbox whose owner has been silent this long: 10 seconds to 1 hour, and 1 minute by default.
    ///
    /// A spec's shorter idle limit takes its place, down to those 10 seconds.
    pub fn owner_timeout(self, limit: Duration) -> Self {
        Self { owner_timeout: limit, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let hour = Duration::from_hours(1);
        let effects = ["NoSchedule", "PreferNoSchedule", "NoExecute"];
        let sound =
            |one: &Toleration| !one.key.is_empty() && one.effect.as_deref().is_none_or(|e| effects.contains(&e));
        let rules = [
            ("namespace", self.namespace.as_deref().is_none_or(is_dns_label), "give up to 63 of a-z, 0-9 and `-`"),
            ("cpu_request_percent", (1..=100).contains(&self.cpu_request_percent), "give 1 to 100"),
            ("memory_request_percent", (1..=100).contains(&self.memory_request_percent), "give 1 to 100"),
            ("max_cpus", self.max_cpus.is_none_or(|cpus| cpus >= Cpus::millis(10)), "give at least 0.01"),
            ("volume_size", (Size::mib(1)..=Size::gib(1 << 20)).contains(&self.volume_size), "give 1 MiB to 1 PiB"),
            ("scheduling_timeout", self.scheduling_timeout <= hour, "give at most 1 hour"),
            ("start_timeout", (Duration::from_secs(1)..=hour).contains(&self.start_timeout), "give 1 second to 1 hour"),
            ("owner_timeout", (LEAST_OWNER_TIMEOUT..=hour).contains(&self.owner_timeout), "give 10 seconds to 1 hour"),
            (
                "tolerations",
                self.tolerations.iter().all(sound),
                "give each a key, and as its effect NoSchedule, PreferNoSchedule or NoExecute",
            ),
        ];
        let broken = rules.into_iter().filter(|(_, holds, _)| !holds);
        let problems: Vec<_> = broken.map(|(field, _, remedy)| Problem::new(remedy).in_field(field)).collect();
        if problems.is_empty() { Ok(()) } else { Err(Error::from_problems(problems)) }
    }
}

/// Less would end sandboxes over a short pause of their owner or of the API server.
pub(crate) const LEAST_OWNER_TIMEOUT: Duration = Duration::from_secs(10);

/// Whether Kubernetes takes `text` as the name of any kind of object.
pub(crate) fn is_dns_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && !text.starts_with('-')
        && !text.ends_with('-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_reads_as_the_methods_build() {
        let text = "namespace = 'a'\naccess_mode = 'ReadWriteMany'\nvolume_size = '1g'\nstart_timeout = '90s'\n\
                    node_selector = { pool = 'x' }\ntolerations = [{ key = 'k', effect = 'NoSchedule' }]";
        let built = K8sConfig::new()
            .namespace("a")
            .access_mode(AccessMode::ReadWriteMany)
            .volume_size(Size::gib(1))
            .start_timeout(Duration::from_secs(90))
            .node_selector([("pool", "x")])
            .tolerations([Toleration::new("k").effect("NoSchedule")]);
        assert_eq!(toml::from_str::<K8sConfig>(text).unwrap(), built);
        built.check().unwrap();
    }

    #[test]
    fn every_senseless_setting_is_named() {
        for text in ["namespaec = 'a'", "image = 'node:22'", "tolerations = [{ value = 'v' }]"] {
            assert!(toml::from_str::<K8sConfig>(text).is_err(), "{text}");
        }
        let config = K8sConfig::new().namespace("../a").cpu_request_percent(0).owner_timeout(Duration::ZERO);
        let error = config.check().unwrap_err();
        let fields: Vec<_> = error.problems().iter().filter_map(|problem| problem.field.as_deref()).collect();
        assert_eq!(fields, ["namespace", "cpu_request_percent", "owner_timeout"]);
    }
}
