//! Reads what the cluster says of a Pod as a typed error that keeps the cluster's reason.

use k8s_openapi::api::core::v1::{ContainerState, Event, Pod, PodCondition};
use sandbox_core::{Error, ErrorKind};

use crate::job::{MAIN, RELAY};

/// Text from the cluster, or from inside a Pod, on one short line.
pub(crate) fn printable(text: &str) -> String {
    let text = text.trim().trim_end_matches('.');
    text[..text.floor_char_boundary(700)].replace(char::is_control, " ")
}

fn error(kind: ErrorKind, what: &str, reason: Option<&String>, remedy: &str) -> Error {
    let reason = reason.map(|reason| format!(" ({})", printable(reason))).unwrap_or_default();
    Error::new(kind, format!("{what}{reason}; {remedy}"))
}

pub(crate) fn gone() -> Error {
    error(ErrorKind::SandboxGone, "the sandbox was destroyed or has expired", None, "create a new one")
}

fn condition<'a>(pod: &'a Pod, name: &str, status: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|found| found.type_ == name && found.status == status)
}

fn states(pod: &Pod) -> impl Iterator<Item = (&str, &ContainerState)> {
    let lists = pod.status.iter().flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    lists.flatten().flatten().filter_map(|container| Some((&*container.name, container.state.as_ref()?)))
}

pub(crate) fn is_ready(pod: &Pod) -> bool {
    let runs = |wanted| states(pod).any(|(name, state)| name == wanted && state.running.is_some());
    runs(MAIN) && runs(RELAY) && !is_ending(pod)
}

/// Whether nothing runs in the Pod any more, or ever will.
pub(crate) fn has_ended(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")))
        || states(pod).any(|(name, state)| name == MAIN && state.terminated.is_some())
}

pub(crate) fn is_ending(pod: &Pod) -> bool {
    has_ended(pod) || pod.metadata.deletion_timestamp.is_some() || condition(pod, "DisruptionTarget", "True").is_some()
}

/// The two ends that are errors of their own, at the start or in mid-command.
pub(crate) fn violent_end(pod: &Pod) -> Option<Error> {
    let status = pod.status.as_ref()?;
    let disruption = condition(pod, "DisruptionTarget", "True");
    if disruption.is_some() || status.reason.as_deref() == Some("Evicted") {
        let reason = disruption.and_then(|condition| condition.message.as_ref()).or(status.message.as_ref());
        return Some(error(ErrorKind::Evicted, "the cluster evicted the sandbox", reason, "create a new one"));
    }
    // Some runtimes keep that reason after any one process was killed, so the container must have died by SIGKILL too.
    let mut ends = states(pod).filter_map(|(_, state)| state.terminated.as_ref());
    let end = ends.find(|end| end.reason.as_deref() == Some("OOMKilled") && end.exit_code == 137)?;
    let what = "the sandbox ran out of memory and the node ended it";
    Some(error(ErrorKind::OutOfMemory, what, end.reason.as_ref(), "create one with more"))
}

/// Why the Pod will not start, where waiting cannot help.
pub(crate) fn failed_start(pod: &Pod) -> Option<Error> {
    if let Some(error) = violent_end(pod) {
        return Some(error);
    }
    let status = pod.status.as_ref()?;
    if status.phase.as_deref() == Some("Failed") && status.reason.as_deref().is_some_and(|r| r != "DeadlineExceeded") {
        let what = "the node refused the sandbox";
        return Some(error(ErrorKind::Unschedulable, what, status.message.as_ref(), "try again, or ask for less"));
    }
    if pod.metadata.deletion_timestamp.is_some() {
        return Some(gone());
    }
    states(pod).find_map(|(name, state)| container_failure(name, state)).or_else(|| has_ended(pod).then(gone))
}

fn container_failure(name: &str, state: &ContainerState) -> Option<Error> {
    let broken = |reason| {
        let remedy = "check that the image and the runtime class fit the node";
        Some(error(ErrorKind::Other, &format!("the sandbox's container `{name}` could not run"), reason, remedy))
    };
    if let Some(end) = state.terminated.as_ref().filter(|end| end.exit_code != 0) {
        return broken(end.message.as_ref().or(end.reason.as_ref()));
    }
    let waiting = state.waiting.as_ref()?;
    let reason = waiting.message.as_ref().or(waiting.reason.as_ref());
    // A busy kubelet reports its own timeouts under the same reasons, and then tries again.
    let passing = reason.is_some_and(|text| ["timed out", "deadline exceeded", "QPS"].iter().any(|w| text.contains(w)));
    let missing = |remedy| Some(error(ErrorKind::ImageMissing, "the node cannot get the image", reason, remedy));
    match waiting.reason.as_deref()? {
        "ErrImageNeverPull" => missing("load it on the nodes, or turn on `pull_images`"),
        _ if passing => None,
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" => missing("push it, and check `pull_secrets`"),
        "CreateContainerConfigError" | "CreateContainerError" | "RunContainerError" => broken(reason),
        _ => None,
    }
}

/// The scheduler's finding that no node fits, and whether it only waits for a new volume to be bound.
pub(crate) fn unschedulable(pod: &Pod) -> Option<(Error, bool)> {
    let found = condition(pod, "PodScheduled", "False").filter(|c| c.reason.as_deref() == Some("Unschedulable"))?;
    let binding = found.message.as_ref().is_some_and(|text| text.to_lowercase().contains("persistentvolumeclaim"));
    let remedy = match binding {
        true => "check `storage_class` and `access_mode`, or provide a volume",
        false => "ask for less, add nodes, or lengthen `scheduling_timeout`",
    };
    Some((error(ErrorKind::Unschedulable, "no node can take the sandbox", found.message.as_ref(), remedy), binding))
}

/// Why the Job's controller could not create the Pod, where waiting cannot help.
pub(crate) fn refused_pod(event: &Event) -> Option<Error> {
    let text = event.message.as_ref().filter(|_| event.reason.as_deref() == Some("FailedCreate"))?;
    let has = |words: &[&str]| words.iter().any(|word| text.contains(word));
    let what = "the cluster refused the sandbox's Pod";
    if has(&["exceeded quota", "failed quota", "usage per Container", "usage per Pod", "ratio per"]) {
        Some(error(ErrorKind::QuotaExceeded, what, Some(text), "destroy sandboxes, ask for less, or raise the quota"))
    } else if has(&["status unknown for quota", "looking up service account"]) {
        // A namespace or quota that was made a moment ago.
        None
    } else if has(&["is forbidden", "denied the request", "denied request"]) {
        Some(error(ErrorKind::Forbidden, what, Some(text), "change the setting or the policy that it names"))
    } else {
        has(&["is invalid"]).then(|| error(ErrorKind::InvalidInput, what, Some(text), "check the backend's settings"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::object;

    fn pod(status: Value) -> Pod {
        object(json!({ "status": status }))
    }

    fn main_in(state: Value) -> Value {
        json!({ "containerStatuses": [{ "name": MAIN, "state": state, "image": "", "imageID": "", "ready": false }] })
    }

    #[test]
    fn each_failure_has_its_kind_and_the_clusters_reason() {
        let waiting = |reason, message| main_in(json!({ "waiting": { "reason": reason, "message": message } }));
        let preempted = json!({ "type": "DisruptionTarget", "status": "True", "message": "preempting" });
        for (status, kind, reason) in [
            (json!({ "phase": "Failed", "reason": "Evicted", "message": "low on disk" }), ErrorKind::Evicted, "disk"),
            (json!({ "conditions": [preempted] }), ErrorKind::Evicted, "preempting"),
            (json!({ "phase": "Failed", "reason": "OutOfcpu", "message": "no cpu" }), ErrorKind::Unschedulable, "cpu"),
            (
                main_in(json!({ "terminated": { "reason": "OOMKilled", "exitCode": 137 } })),
                ErrorKind::OutOfMemory,
                "OOM",
            ),
            (
                main_in(json!({ "terminated": { "exitCode": 1, "message": "exec\nformat" } })),
                ErrorKind::Other,
                "exec f",
            ),
            (waiting("ErrImagePull", "manifest unknown"), ErrorKind::ImageMissing, "manifest unknown"),
            (waiting("CreateContainerError", "no runtime"), ErrorKind::Other, "no runtime"),
        ] {
            let error = failed_start(&pod(status)).unwrap();
            assert!(error.kind() == kind && error.to_string().contains(reason), "{error:?}");
        }
        for status in [json!({}), waiting("ContainerCreating", ""), waiting("ErrImagePull", "pull QPS exceeded")] {
            assert!(failed_start(&pod(status)).is_none());
        }
    }

    #[test]
    fn an_earlier_kill_of_one_command_is_not_the_cause_of_a_clean_end() {
        assert!(
            violent_end(&pod(main_in(json!({ "terminated": { "reason": "OOMKilled", "exitCode": 0 } })))).is_none()
        );
    }

    #[test]
    fn a_refusal_that_passes_by_itself_is_waited_out() {
        let kind = |message: &str| {
            let event =
                object(json!({ "involvedObject": {}, "metadata": {}, "reason": "FailedCreate", "message": message }));
            refused_pod(&event).map(|error| error.kind())
        };
        assert_eq!(kind("pods \"a\" is forbidden: exceeded quota: q"), Some(ErrorKind::QuotaExceeded));
        assert_eq!(kind("pods \"a\" is forbidden: violates PodSecurity"), Some(ErrorKind::Forbidden));
        assert_eq!(kind("pods \"a\" is forbidden: status unknown for quota: q"), None);
        assert_eq!(kind("Internal error occurred: failed calling webhook"), None);
    }
}
