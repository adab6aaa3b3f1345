//! Asks the cluster whether this account may do what every sandbox needs.

use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use kube::api::PostParams;
use sandbox_core::{Error, ErrorKind, Result};
use serde_json::json;

use crate::cluster::{Cluster, call, object};

/// The API group, the resource and the verbs. Claims and the network policy are needed only by some specs.
const NEEDED: [(&str, &str, &[&str]); 5] = [
    ("batch", "jobs", &["create", "get", "list", "patch", "delete"]),
    ("", "pods", &["list", "watch"]),
    ("", "events", &["list", "watch"]),
    ("", "pods/exec", &["get", "create"]),
    ("", "configmaps", &["create", "get"]),
];

pub(crate) async fn check(cluster: &Cluster) -> Result<()> {
    let each = NEEDED.iter().flat_map(|(group, path, verbs)| verbs.iter().map(move |verb| (*group, *path, *verb)));
    let questions = each.map(|(group, path, verb)| async move {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        let review: SelfSubjectAccessReview = object(json!({ "metadata": {}, "spec": { "resourceAttributes": {
            "namespace": cluster.namespace, "group": group, "resource": resource, "subresource": subresource, "verb": verb,
        } } }));
        let answer = call("review access", cluster.global().create(&PostParams::default(), &review)).await?;
        Ok::<_, Error>((!answer.status.is_some_and(|status| status.allowed)).then(|| format!("{verb} {path}")))
    });
    let missing: Vec<_> =
        futures::future::try_join_all(questions.collect::<Vec<_>>()).await?.into_iter().flatten().collect();
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!(
        "this account may not {} in the namespace {}; apply the backend's manifest.yaml there, and use its account",
        missing.join(", "),
        cluster.namespace
    );
    Err(Error::new(ErrorKind::Forbidden, message))
}
