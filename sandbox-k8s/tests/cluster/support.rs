//! The test cluster, as its administrator sees it.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use sandbox_core::util::{lock, random_hex};
use sandbox_core::{Command, Cpus, Event, Network, PinnedImage, Process, Runner, Sandbox, SandboxSpec, Size};
use sandbox_k8s::{K8sBackend, K8sConfig, MANIFEST};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::OnceCell;

pub(crate) const UNENFORCED: &str = "sandboxes";
pub(crate) const ENFORCED: &str = "enforced";
/// The cluster has no provisioner, and a volume serves one claim.
const VOLUMES: usize = 40;

static CLUSTER: OnceCell<Option<Cluster>> = OnceCell::const_new();
/// The script that keeps the cluster up until its stdin closes.
static HOLDER: Mutex<Option<Child>> = Mutex::new(None);

#[derive(Debug)]
pub(crate) struct Cluster {
    pub(crate) folder: PathBuf,
    pub(crate) busybox: PinnedImage,
    pub(crate) debian: PinnedImage,
}

pub(crate) async fn cluster() -> &'static Cluster {
    // A failure is kept, or every case would spend minutes on the same one.
    let started = CLUSTER.get_or_init(async || tokio::spawn(Cluster::start()).await.ok()).await;
    started.as_ref().expect("the cluster must start; scripts/test installs what it needs")
}

pub(crate) fn stop_cluster() {
    if let Some(mut holder) = lock(&HOLDER).take() {
        // This closes its stdin first.
        assert!(holder.wait().unwrap().success(), "the cluster could not be removed");
    }
}

fn hold_cluster() -> PathBuf {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/k8s-hold.sh");
    let root =
        std::env::var_os("SANDBOX_TEST_K8S_ROOT_TAR").expect("SANDBOX_TEST_K8S_ROOT_TAR names a root filesystem");
    let mut command = std::process::Command::new(script);
    let holder = command.arg(root).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let stdout = lock(&HOLDER).insert(holder).stdout.take().unwrap();
    BufReader::new(stdout).lines().next().expect("the script prints the cluster's folder").unwrap().into()
}

impl Cluster {
    async fn start() -> Self {
        let folder = tokio::task::spawn_blocking(hold_cluster).await.unwrap();
        let env = std::fs::read_to_string(folder.join("env")).unwrap();
        let env: HashMap<_, _> = env.lines().filter_map(|line| line.strip_prefix("export ")?.split_once('=')).collect();
        let [busybox, debian] =
            ["SANDBOX_TEST_K8S_IMAGE", "SANDBOX_TEST_K8S_FULL_IMAGE"].map(|name| env[name].parse().unwrap());
        let cluster = Self { folder, busybox, debian };
        let volumes = json!({ "apiVersion": "v1", "kind": "List", "items": (0..VOLUMES).map(|n| cluster.volume(n)).collect::<Value>() });
        tokio::join!(
            cluster.prepare(UNENFORCED),
            cluster.prepare(ENFORCED),
            cluster.apply("default", volumes.to_string())
        );
        cluster
    }

    fn volume(&self, number: usize) -> Value {
        let path = self.folder.join(format!("volumes/{number}"));
        std::fs::create_dir_all(&path).unwrap();
        let node = json!({ "key": "kubernetes.io/hostname", "operator": "Exists" });
        json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": format!("volume-{number}") },
            "spec": {
                "capacity": { "storage": "10Gi" }, "accessModes": ["ReadWriteOnce"], "local": { "path": path },
                "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [node] }] } },
            },
        })
    }

    /// Does what the manual tells an operator to, and writes a kubeconfig for the service account.
    async fn prepare(&self, namespace: &str) {
        let labels = json!({ "pod-security.kubernetes.io/enforce": "restricted" });
        let object =
            json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": namespace, "labels": labels } });
        self.apply(namespace, format!("---\n{object}\n---\n{MANIFEST}")).await;
        let token = self.kubectl(namespace, "create token sandbox-runner --duration=6h").await;
        let mut config: Value =
            serde_json::from_str(&self.kubectl(namespace, "config view --output=json").await).unwrap();
        config["users"][0]["user"] = json!({ "token": token });
        config["contexts"][0]["context"]["namespace"] = namespace.into();
        std::fs::write(self.kubeconfig(namespace), config.to_string()).unwrap();
        self.until_allowed(namespace, "create jobs", true).await;
    }

    /// The authoriser learns of a change a moment after it is stored.
    pub(crate) async fn until_allowed(&self, namespace: &str, action: &str, allowed: bool) {
        eventually("the rights have changed", || async { self.may(namespace, action).await == allowed }).await;
    }

    pub(crate) async fn may(&self, namespace: &str, action: &str) -> bool {
        let question = format!("auth can-i {action} --as=system:serviceaccount:{namespace}:sandbox-runner");
        match String::from_utf8_lossy(&self.run(namespace, &question, String::new()).await.stdout).trim() {
            "yes" => true,
            answer if answer.starts_with("no") => false,
            answer => panic!("{question}: {answer}"),
        }
    }

    /// A namespace for one case alone.
    pub(crate) async fn namespace(&self) -> String {
        let name = format!("case-{}", random_hex(4));
        self.prepare(&name).await;
        name
    }

    pub(crate) fn kubeconfig(&self, namespace: &str) -> PathBuf {
        self.folder.join(format!("kubeconfig-{namespace}"))
    }

    pub(crate) fn config(&self, namespace: &str) -> K8sConfig {
        small_requests(K8sConfig::new().kubeconfig(self.kubeconfig(namespace)))
    }

    /// A small sandbox that needs no network policy.
    pub(crate) fn spec(&self) -> SandboxSpec {
        SandboxSpec::new().image(self.busybox.clone()).memory(Size::mib(64)).network(Network::Open)
    }

    async fn run(&self, namespace: &str, words: &str, input: String) -> std::process::Output {
        let tools = std::env::var_os("SANDBOX_TEST_K8S_TOOLS").unwrap_or_default();
        let mut child = tokio::process::Command::new(Path::new(&tools).join("kubectl"))
            .env("KUBECONFIG", self.folder.join("kubeconfig"))
            .env("KUBECACHEDIR", self.folder.join("cache"))
            .args(["--namespace", namespace])
            .args(words.split(' '))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
        child.wait_with_output().await.unwrap()
    }

    /// Runs kubectl with these words, which must succeed, and returns what it printed.
    pub(crate) async fn kubectl(&self, namespace: &str, words: &str) -> String {
        self.kubectl_with(namespace, words, String::new()).await
    }

    pub(crate) async fn kubectl_with(&self, namespace: &str, words: &str, input: String) -> String {
        let output = self.run(namespace, words, input).await;
        assert!(output.status.success(), "kubectl {words}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    pub(crate) async fn apply(&self, namespace: &str, manifest: String) {
        self.kubectl_with(namespace, "apply --validate=false --filename=-", manifest).await;
    }

    pub(crate) async fn pod_of(&self, namespace: &str, sandbox: &Sandbox) -> Value {
        let query = format!("get pods --output=json --selector=batch.kubernetes.io/job-name={}", sandbox.id().name());
        serde_json::from_str::<Value>(&self.kubectl(namespace, &query).await).unwrap()["items"][0].take()
    }

    pub(crate) async fn until_empty(&self, namespace: &str) {
        let empty = || async { self.kubectl(namespace, "get jobs,pods --output=name").await.is_empty() };
        eventually("no Job or Pod is left", empty).await;
    }
}

/// Many sandboxes must fit on one small node.
pub(crate) fn small_requests(config: K8sConfig) -> K8sConfig {
    config.max_cpus(Cpus::cores(1)).cpu_request_percent(1).memory_request_percent(2)
}

pub(crate) async fn runner(config: K8sConfig) -> Runner {
    Runner::new(K8sBackend::new(config).await.unwrap())
}

/// The stdout of a script that must succeed.
pub(crate) async fn stdout(sandbox: &Sandbox, script: &str) -> String {
    let output = sandbox.exec(Command::shell(script)).await.unwrap();
    assert!(output.success(), "`{script}`: {output:?}");
    output.stdout.text().trim_end().to_owned()
}

pub(crate) async fn succeeds(sandbox: &Sandbox, script: &str) -> bool {
    sandbox.exec(Command::shell(script)).await.unwrap().success()
}

/// A command that is known to be running, and will be for long.
pub(crate) async fn long_command(sandbox: &Sandbox) -> Process {
    let mut process = sandbox.spawn(Command::shell("echo ready; exec sleep 3000")).await.unwrap();
    assert!(matches!(process.next().await.unwrap(), Some(Event::Stdout(_))));
    process
}

/// Waits until `condition` holds, for long enough on a very busy machine.
pub(crate) async fn eventually<F: Future<Output = bool>>(what: &str, condition: impl Fn() -> F) {
    let began = Instant::now();
    while !condition().await {
        assert!(began.elapsed() < Duration::from_mins(5), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
