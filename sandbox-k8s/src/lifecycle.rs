//! Follows a Job's Pod as it starts, ends and is removed.

use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, Preconditions};
use sandbox_core::{Error, ErrorKind, Result};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, call, unless};
use crate::config::K8sConfig;
use crate::trouble::{self, gone, printable};

pub(crate) const REMOVAL_LIMIT: Duration = Duration::from_mins(2);
/// A kubelet reports a container's end a second or two late. A Pod that looks well for longer has only lost a stream.
const REPORT_DELAY: Duration = Duration::from_secs(10);

/// By the Job's uid, since a keyed sandbox takes the name of the one before it.
fn pods_of(job: &Job) -> ListParams {
    ListParams::default().labels(&format!("batch.kubernetes.io/controller-uid={}", job.uid().unwrap_or_default()))
}

fn warnings_of(uid: Option<String>) -> ListParams {
    ListParams::default().fields(&format!("involvedObject.uid={},type=Warning", uid.unwrap_or_default()))
}

/// Waits until the Job's Pod runs, and fails as soon as the cluster shows that it will not.
pub(crate) async fn started(cluster: &Cluster, config: &K8sConfig, job: &Job) -> Result<Box<Pod>> {
    let latest = watch::Sender::new(None::<Box<Pod>>);
    let ready = cluster.watch(pods_of(job), |pods: &[Pod]| {
        let was_there = latest.send_replace(pods.first().cloned().map(Box::new)).is_some();
        match pods.first() {
            Some(pod) if trouble::is_ready(pod) => Some(Ok(Box::new(pod.clone()))),
            Some(pod) => trouble::failed_start(pod).map(Err),
            None => was_there.then(|| Err(gone())),
        }
    });
    // A quota or an admission rule refuses the Pod and not the Job, and says so only in an event.
    let refused = async {
        let mut latest = latest.subscribe();
        let refusal =
            cluster.watch(warnings_of(job.uid()), |events: &[Event]| events.iter().find_map(trouble::refused_pod));
        tokio::select! {
            biased;
            () = async { drop(latest.wait_for(Option::is_some).await) } => {}
            refusal = refusal => return refusal.unwrap_or_else(|error| error),
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        pod = ready => pod?,
        error = refused => Err(error),
        error = no_node(latest.subscribe(), config.scheduling_timeout) => Err(error),
        () = sleep(config.start_timeout) => {
            let pod = latest.borrow().clone();
            Err(too_slow(cluster, job, pod).await)
        }
    }
}

/// Returns once the Pod has fitted no node for `limit`.
async fn no_node(mut latest: watch::Receiver<Option<Box<Pod>>>, limit: Duration) -> Error {
    let finding = |pod: &Option<Box<Pod>>| trouble::unschedulable(pod.as_deref()?).filter(|(_, binding)| !binding);
    loop {
        drop(latest.wait_for(|pod| finding(pod).is_some()).await);
        if timeout(limit, latest.wait_for(|pod| finding(pod).is_none())).await.is_err()
            && let Some((error, _)) = finding(&latest.borrow())
        {
            return error;
        }
    }
}

async fn too_slow(cluster: &Cluster, job: &Job, pod: Option<Box<Pod>>) -> Error {
    if let Some((error, _)) = pod.as_deref().and_then(trouble::unschedulable) {
        return error;
    }
    let (api, about) = (cluster.api::<Event>(), warnings_of(pod.map_or_else(|| job.uid(), |pod| pod.uid())));
    let warnings = call("list events", api.list(&about)).await.map(|list| list.items).unwrap_or_default();
    let reason = match warnings.into_iter().max_by(|a, b| a.last_timestamp.cmp(&b.last_timestamp)) {
        Some(warning) => printable(&warning.message.unwrap_or_default()),
        None => "the cluster gave no warning".into(),
    };
    let message = format!("the sandbox did not start in time ({reason}); mend that, or lengthen `start_timeout`");
    Error::new(ErrorKind::DeadlineExceeded, message)
}

/// The Job's Pod as it is now, if the Job has made one that is still there.
pub(crate) async fn pod_of(cluster: &Cluster, job: &Job) -> Result<Option<Box<Pod>>> {
    cluster.watch(pods_of(job), |pods: &[Pod]| Some(pods.first().cloned().map(Box::new))).await
}

/// What became of a Pod whose stream broke.
pub(crate) enum Fate {
    /// It was evicted, or ran out of memory.
    Violent(Error),
    Ended,
    /// It seems to run, or the cluster cannot be asked.
    Unknown,
}

pub(crate) async fn fate(cluster: &Cluster, pod: &str) -> Fate {
    let itself = ListParams::default().fields(&format!("metadata.name={pod}"));
    let end = cluster.watch(itself, |pods: &[Pod]| match pods.first() {
        Some(pod) => trouble::violent_end(pod).map(Fate::Violent).or(trouble::is_ending(pod).then_some(Fate::Ended)),
        None => Some(Fate::Ended),
    });
    timeout(REPORT_DELAY, end).await.ok().and_then(Result::ok).unwrap_or(Fate::Unknown)
}

/// Deletes this very Job, and not a later one of its name. The cluster then removes its Pod.
pub(crate) async fn delete(cluster: &Cluster, job: &Job) -> Result<()> {
    let preconditions = Preconditions { uid: job.uid(), resource_version: None };
    let how = DeleteParams::background().preconditions(preconditions);
    match call("delete the Job", cluster.api::<Job>().delete(&job.name_any(), &how)).await {
        Err(error) if error.kind() == ErrorKind::Conflict => Ok(()),
        other => unless(ErrorKind::NotFound, other).map(drop),
    }
}

/// Deletes the Job, and waits until nothing of it runs.
pub(crate) async fn destroy(cluster: &Cluster, job: &Job) -> Result<()> {
    delete(cluster, job).await?;
    let ended = cluster.watch(pods_of(job), |pods: &[Pod]| pods.iter().all(trouble::has_ended).then_some(()));
    timeout(REMOVAL_LIMIT, ended).await.unwrap_or_else(|_| {
        let message = "the sandbox is deleted, but its node has not confirmed that it has stopped; check the node";
        Err(Error::new(ErrorKind::DeadlineExceeded, message))
    })
}
