//! The Job of a sandbox. Everything that isolates it is decided here, in pure functions.

use std::collections::BTreeMap;
use std::time::Duration;

use sandbox_core::backend::Env;
use sandbox_core::{Cpus, Network, Size};
use sandbox_guest::{Launch, OomCounter};
use serde_json::{Value, json};

use crate::claims::{Claim, user_label};
use crate::config::K8sConfig;
use crate::delivery::KEY;
use crate::record::{CLOSED, NETWORK, OPEN, PROBE, RECORD, ROLE, Record, searchable};

/// The container in which commands run.
pub(crate) const MAIN: &str = "sandbox";
/// An exec cannot choose its user, and the guest accepts streams only from one that commands are not.
pub(crate) const RELAY: &str = "relay";
pub(crate) const GUEST: &str = "/.sandbox/guest";
pub(crate) const WORKSPACE: &str = "/workspace";
pub(crate) const CACHE: &str = "/cache";
const SCRATCH: &str = "/scratch";
const UID: u32 = 10001;
const RELAY_UID: u32 = 10002;

/// Long enough for a caller to read why the Pod ended.
const KEPT_AFTER_END_SECONDS: u32 = 10;

/// The kubelet sets these even with service links off.
const SERVICE_VARIABLES: [&str; 8] = [
    "KUBERNETES_PORT",
    "KUBERNETES_PORT_443_TCP",
    "KUBERNETES_PORT_443_TCP_ADDR",
    "KUBERNETES_PORT_443_TCP_PORT",
    "KUBERNETES_PORT_443_TCP_PROTO",
    "KUBERNETES_SERVICE_HOST",
    "KUBERNETES_SERVICE_PORT",
    "KUBERNETES_SERVICE_PORT_HTTPS",
];

const PASSWD: &str = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n\
                      sandbox:x:10001:10001::/scratch:/bin/sh\n";
const GROUP: &str = "root:x:0:\ntty:x:5:\nnogroup:x:65534:\nsandbox:x:10001:\n";

/// One sandbox, ready to be written down.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) name: String,
    /// Whether it is a Pod of the check of network policies, which is listed as no sandbox.
    pub(crate) probe: bool,
    pub(crate) record: Record,
    pub(crate) env: Env,
    pub(crate) read_only: bool,
    pub(crate) workspace: Option<Claim>,
    pub(crate) cache: Option<Claim>,
}

/// The Job's deadline once the sandbox has started. The guest ends itself on time, and this is for one that cannot.
pub(crate) fn final_deadline(record: &Record, config: &K8sConfig) -> u64 {
    (record.max_lifetime() + config.start_timeout).as_secs() + 1
}

impl Plan {
    /// `parts` are the guest's ConfigMaps.
    pub(crate) fn job(&self, config: &K8sConfig, parts: &[String], architecture: &str) -> Value {
        let (role, open) = if self.probe { (PROBE, PROBE) } else { ("sandbox", OPEN) };
        let network = if self.record.network == Network::Open { open } else { CLOSED };
        let mut labels = BTreeMap::from([(ROLE.to_owned(), role), (NETWORK.into(), network)]);
        labels.extend(self.claims().map(|claim| (user_label(&claim.name), "")));
        let mut job_labels = labels.clone();
        job_labels.extend(self.record.labels.iter().map(|(name, value)| (searchable(name, value), "")));
        let record = serde_json::to_string(&self.record).expect("a record has only text keys");
        json!({
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": { "name": self.name, "labels": job_labels, "annotations": { RECORD: record } },
            "spec": {
                "backoffLimit": 0,
                // Short until the sandbox has started, so that a maker which dies meanwhile leaves no waiting Pod.
                "activeDeadlineSeconds": (config.start_timeout + Duration::from_secs(10)).as_secs(),
                "ttlSecondsAfterFinished": KEPT_AFTER_END_SECONDS,
                "template": {
                    "metadata": {
                        "labels": labels,
                        "annotations": { "sandbox-runner/passwd": PASSWD, "sandbox-runner/group": GROUP },
                    },
                    "spec": self.pod(config, parts, architecture),
                },
            },
        })
    }

    fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.cache.iter().chain(&self.workspace)
    }

    fn pod(&self, config: &K8sConfig, parts: &[String], architecture: &str) -> Value {
        let mut nodes = config.node_selector.clone();
        nodes.extend(
            [("kubernetes.io/os", "linux"), ("kubernetes.io/arch", architecture)].map(|(n, v)| (n.into(), v.into())),
        );
        let tolerations = config.tolerations.iter().map(|toleration| {
            let operator = if toleration.value.is_some() { "Equal" } else { "Exists" };
            json!({ "key": toleration.key, "operator": operator, "value": toleration.value, "effect": toleration.effect })
        });
        let joiner = (parts.len() > 1).then(|| self.joiner(config));
        json!({
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "hostname": "sandbox",
            "runtimeClassName": config.runtime_class,
            "nodeSelector": nodes,
            "tolerations": tolerations.collect::<Value>(),
            "affinity": self.affinity(),
            "imagePullSecrets": config.pull_secrets.iter().map(|name| json!({ "name": name })).collect::<Value>(),
            "securityContext": {
                "runAsNonRoot": true,
                "seccompProfile": { "type": "RuntimeDefault" },
                // An emptyDir is writable without it, and would only gain a setgid bit.
                "fsGroup": self.claims().next().map(|_| UID),
                "fsGroupChangePolicy": "OnRootMismatch",
                // A System V segment would otherwise keep its memory after its process was killed for it.
                "sysctls": [{ "name": "kernel.shm_rmid_forced", "value": "1" }],
            },
            "initContainers": joiner.into_iter().collect::<Value>(),
            "containers": [self.main(config), self.relay(config)],
            "volumes": self.volumes(config, parts),
        })
    }

    /// Draws the users of a claim to the one node that can mount it.
    ///
    /// The first user matches its own term, which the scheduler takes as met. Of several required terms it would count
    /// only Pods that match them all, so just the cache's, which more sandboxes share, is required.
    fn affinity(&self) -> Value {
        let mut terms = self.claims().filter(|claim| claim.single_node).map(|claim| {
            let users = json!({ "matchLabels": { user_label(&claim.name): "" } });
            json!({ "labelSelector": users, "topologyKey": "kubernetes.io/hostname" })
        });
        let Some(required) = terms.next() else { return Value::Null };
        let preferred: Value = terms.map(|term| json!({ "weight": 100, "podAffinityTerm": term })).collect();
        json!({ "podAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [required],
            "preferredDuringSchedulingIgnoredDuringExecution": preferred,
        } })
    }

    fn container(&self, config: &K8sConfig, name: &str, uid: u32, command: Vec<String>) -> Value {
        json!({
            "name": name,
            "image": self.record.image.as_str(),
            "imagePullPolicy": if config.pull_images { "IfNotPresent" } else { "Never" },
            "command": command,
            "workingDir": "/",
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "runAsUser": uid,
                "runAsGroup": uid,
                "readOnlyRootFilesystem": true,
                "allowPrivilegeEscalation": false,
                "capabilities": { "drop": ["ALL"] },
            },
            "resources": {
                "requests": { "cpu": "10m", "memory": "8Mi" },
                "limits": { "cpu": "250m", "memory": "64Mi" },
            },
            "volumeMounts": [{ "name": "guest", "mountPath": "/.sandbox", "readOnly": true }],
        })
    }

    fn main(&self, config: &K8sConfig) -> Value {
        let env = self.environment();
        let hidden = SERVICE_VARIABLES.into_iter().filter(|name| env.get(name).is_none());
        let launch = Launch::new()
            .oom_counter(OomCounter::OwnCgroup)
            .detached(self.record.idle_limit(), self.record.max_lifetime())
            .first_contact(config.start_timeout.min(Duration::from_mins(2)))
            .relay_uid(RELAY_UID)
            .without_stdio();
        let launch = hidden.fold(launch, Launch::hide_variable);
        let mut container = self.container(config, MAIN, UID, guest_command(launch.arguments()));

        // The kubelet expands `$(NAME)` in a value, and reads `$$` as one dollar sign.
        container["env"] =
            env.iter().map(|(name, value)| json!({ "name": name, "value": value.replace('$', "$$") })).collect();
        let memory = self.record.limits.memory.map_or(0, Size::as_bytes);
        let millis = self.record.limits.cpus.map_or(0, Cpus::as_millis);
        container["resources"] = json!({
            "limits": { "cpu": format!("{millis}m"), "memory": memory.to_string() },
            "requests": {
                "cpu": format!("{}m", (millis * u32::from(config.cpu_request_percent)).div_ceil(100)),
                "memory": (memory * u64::from(config.memory_request_percent)).div_ceil(100).to_string(),
            },
        });
        container["volumeMounts"] = json!([
            container["volumeMounts"][0],
            { "name": "workspace", "mountPath": WORKSPACE, "readOnly": self.read_only },
            { "name": "cache", "mountPath": CACHE },
            { "name": "scratch", "mountPath": SCRATCH },
            { "name": "tmp", "mountPath": "/tmp" },
            { "name": "shm", "mountPath": "/dev/shm" },
            { "name": "accounts", "mountPath": "/etc/passwd", "subPath": "passwd", "readOnly": true },
            { "name": "accounts", "mountPath": "/etc/group", "subPath": "group", "readOnly": true },
        ]);
        container
    }

    fn environment(&self) -> Env {
        let mut env =
            Env::from_iter([("HOME", SCRATCH), ("TMPDIR", SCRATCH), ("USER", "sandbox"), ("LOGNAME", "sandbox")]);
        // The root of a volume belongs to root, and git refuses a repository in another user's folder.
        env.extend([
            ("GIT_CONFIG_COUNT", "1"),
            ("GIT_CONFIG_KEY_0", "safe.directory"),
            ("GIT_CONFIG_VALUE_0", WORKSPACE),
        ]);
        env.extend(self.env.iter());
        env
    }

    fn relay(&self, config: &K8sConfig) -> Value {
        self.container(config, RELAY, RELAY_UID, guest_command(Launch::companion_arguments()))
    }

    /// Only a guest that is larger than one ConfigMap needs this, and with it a shell in the image.
    fn joiner(&self, config: &K8sConfig) -> Value {
        let script = format!("cat /.sandbox-parts/part-* >{GUEST} && chmod 555 {GUEST}");
        let mut container =
            self.container(config, "join-guest", RELAY_UID, vec!["/bin/sh".into(), "-c".into(), script]);
        container["volumeMounts"] = json!([
            { "name": "guest", "mountPath": "/.sandbox" },
            { "name": "guest-parts", "mountPath": "/.sandbox-parts", "readOnly": true },
        ]);
        container
    }

    fn volumes(&self, config: &K8sConfig, parts: &[String]) -> Value {
        let storage = |name: &str, claim: &Option<Claim>| match claim {
            Some(claim) => json!({ "name": name, "persistentVolumeClaim": { "claimName": claim.name } }),
            None => json!({ "name": name, "emptyDir": { "sizeLimit": config.volume_size.as_bytes().to_string() } }),
        };
        let tmpfs = |name: &str, size: Option<Size>| {
            let size = size.map(|size| size.as_bytes().to_string());
            json!({ "name": name, "emptyDir": { "medium": "Memory", "sizeLimit": size } })
        };
        let account_file = |name: &str| json!({ "path": name, "fieldRef": { "fieldPath": format!("metadata.annotations['sandbox-runner/{name}']") } });
        let limits = &self.record.limits;
        let mut volumes = vec![
            storage("workspace", &self.workspace),
            storage("cache", &self.cache),
            tmpfs("scratch", limits.scratch),
            tmpfs("tmp", limits.tmp),
            tmpfs("shm", limits.shm),
            json!({ "name": "accounts", "downwardAPI": { "items": [account_file("passwd"), account_file("group")] } }),
        ];
        if let [whole] = parts {
            volumes.push(json!({ "name": "guest", "configMap": { "name": whole, "defaultMode": 0o555 } }));
        } else {
            let sources = parts.iter().enumerate().map(|(index, name)| {
                json!({ "configMap": { "name": name, "items": [{ "key": KEY, "path": format!("part-{index:03}") }] } })
            });
            volumes.push(json!({ "name": "guest-parts", "projected": { "sources": sources.collect::<Value>() } }));
            volumes.push(json!({ "name": "guest", "emptyDir": {} }));
        }
        volumes.into()
    }
}

pub(crate) fn guest_command(arguments: Vec<String>) -> Vec<String> {
    [GUEST.to_owned()].into_iter().chain(arguments).collect()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::batch::v1::Job;

    use super::*;
    use crate::Toleration;
    use crate::cluster::object;

    fn plan() -> Plan {
        Plan {
            name: "sandbox-1".into(),
            probe: false,
            record: crate::record::tests::example(),
            env: Env::from_iter([("PRICE", "$(HOME) $$5")]),
            read_only: false,
            workspace: Some(Claim { name: "workspace-a".into(), single_node: true }),
            cache: Some(Claim { name: "cache-b".into(), single_node: false }),
        }
    }

    fn without_nulls(value: Value) -> Value {
        match value {
            Value::Object(map) => {
                map.into_iter().filter(|(_, v)| !v.is_null()).map(|(k, v)| (k, without_nulls(v))).collect()
            }
            Value::Array(items) => items.into_iter().map(without_nulls).collect(),
            other => other,
        }
    }

    /// A misspelt field would be dropped in silence, and with it some isolation.
    #[test]
    fn every_field_is_one_that_kubernetes_knows() {
        let config = K8sConfig::new().runtime_class("kata").pull_secrets(["a"]).tolerations([Toleration::new("k")]);
        for parts in [vec!["one".to_owned()], vec!["one".into(), "two".into()]] {
            let written = plan().job(&config, &parts, "amd64");
            assert_eq!(serde_json::to_value(object::<Job>(written.clone())).unwrap(), without_nulls(written));
        }
    }

    #[test]
    fn settings_and_limits_reach_the_pod() {
        let config = K8sConfig::new()
            .runtime_class("gvisor")
            .pull_images(true)
            .pull_secrets(["registry"])
            .memory_request_percent(50)
            .node_selector([("pool", "a")])
            .tolerations([Toleration::new("k").value("v")]);
        let job = without_nulls(plan().job(&config, &["one".into()], "arm64"));
        let pod = &job["spec"]["template"]["spec"];
        assert_eq!(pod["runtimeClassName"], "gvisor");
        assert_eq!(pod["imagePullSecrets"], json!([{ "name": "registry" }]));
        assert_eq!(pod["tolerations"], json!([{ "key": "k", "operator": "Equal", "value": "v" }]));
        assert_eq!(
            pod["nodeSelector"],
            json!({ "pool": "a", "kubernetes.io/arch": "arm64", "kubernetes.io/os": "linux" })
        );
        let main = &pod["containers"][0];
        assert_eq!(main["imagePullPolicy"], "IfNotPresent");
        assert_eq!(main["resources"]["limits"], json!({ "cpu": "2000m", "memory": "2147483648" }));
        assert_eq!(main["resources"]["requests"], json!({ "cpu": "200m", "memory": "1073741824" }));
        assert!(main["env"].as_array().unwrap().contains(&json!({ "name": "PRICE", "value": "$$(HOME) $$$$5" })));
    }

    #[test]
    fn only_a_claim_of_one_node_draws_its_users_together() {
        let job = plan().job(&K8sConfig::new(), &["one".into()], "amd64");
        let (template, label) = (&job["spec"]["template"], user_label("workspace-a"));
        let terms = &template["spec"]["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let term =
            json!({ "labelSelector": { "matchLabels": { &label: "" } }, "topologyKey": "kubernetes.io/hostname" });
        assert_eq!(*terms, json!([term]));
        assert_eq!(template["metadata"]["labels"][&label], "");
    }
}
