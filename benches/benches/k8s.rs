//! A warm command over the held stream, against a Kubernetes exec for each command, in the same Pod.
//!
//! ```text
//! SANDBOX_TEST_K8S_IMAGE=registry.example/busybox@sha256:… cargo bench -p sandbox-runner-benches --bench k8s
//! ```
//!
//! It uses the kubeconfig's current context. `scripts/k8s-up.sh` starts a cluster and prints both variables.

use benches::Outcome;
use benches::measure::{Aim, race, report, report_ratio, time};
use futures::FutureExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, ListParams};
use kube::{Api, ResourceExt};
use sandbox_runner::k8s::{K8sBackend, K8sConfig};
use sandbox_runner::{Command, Network, Runner, Sandbox, SandboxSpec};

const ARGV: [&str; 3] = ["sh", "-c", "true"];

#[tokio::main]
async fn main() -> Outcome {
    let Ok(image) = std::env::var("SANDBOX_TEST_K8S_IMAGE") else {
        println!("Kubernetes was not measured: set SANDBOX_TEST_K8S_IMAGE to an image that the cluster has");
        return Ok(());
    };
    let runner = Runner::new(K8sBackend::new(K8sConfig::new()).await?);
    let spec = SandboxSpec::new().image(image.parse()?).network(Network::Open);
    let sandbox = runner.create(spec.clone()).await?;
    let compared = compare(&sandbox).await;
    sandbox.destroy().await?;
    compared?;

    let mut starts = Vec::new();
    for _ in 0..5 {
        let mut made = None;
        starts.push(time(async { warm(made.insert(runner.create(spec.clone()).await?)).await }).await?);
        made.ok_or("no sandbox")?.destroy().await?;
    }
    let start = benches::measure::median(starts);
    report("Kubernetes: create to first result", start.as_secs_f64(), " s", Aim::None, "median of 5");
    Ok(())
}

async fn compare(sandbox: &Sandbox) -> Outcome {
    // One client serves every exec, so the baseline pays neither for starting kubectl nor for reading a kubeconfig.
    let pods: Api<Pod> = Api::default_namespaced(kube::Client::try_default().await?);
    let ours = ListParams::default().labels(&format!("batch.kubernetes.io/job-name={}", sandbox.id().name()));
    let pod = pods.list(&ours).await?.items.first().ok_or("the sandbox has no Pod")?.name_any();
    let [stream, exec] =
        race(10, 10, [&|| warm(sandbox).boxed_local(), &|| by_exec(&pods, &pod).boxed_local()]).await?;
    report_ratio("Kubernetes: an exec ÷ a warm command", exec, stream, Aim::AtLeast(30.0));
    Ok(())
}

async fn warm(sandbox: &Sandbox) -> Outcome {
    let output = sandbox.exec(Command::new(ARGV)).await?;
    if output.success() { Ok(()) } else { Err(format!("{output:?}").into()) }
}

async fn by_exec(pods: &Api<Pod>, pod: &str) -> Outcome {
    let mut process = pods.exec(pod, ARGV, &AttachParams::default().container("sandbox")).await?;
    let status = process.take_status().ok_or("no status")?.await.ok_or("no status")?;
    if status.status.as_deref() == Some("Success") { Ok(()) } else { Err(format!("{status:?}").into()) }
}
