//! The calls that make something from a template or a sandbox: create, fork and snapshot.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::Reply;
use super::sandboxes::{connection, not_found, within_cap};
use crate::Dialect::{Cube, E2b};
use crate::cluster::{Build, Cluster, Sandbox, Template, random_name};
use crate::http::{self, pairs};
use crate::machine::{Machine, Plan, copy_files};
use crate::{envd, policy};

const RESERVED_ON_CUBE: &str = "PATH PYTHONPATH NODE_PATH BASH_ENV ENV IFS LD_PRELOAD LD_AUDIT LD_LIBRARY_PATH";

pub(super) async fn create(cluster: &Cluster, request: Value) -> Reply {
    if cluster.dialect == Cube {
        if request["network"]["rules"].is_object() {
            let message = "Failed to deserialize the JSON body into the target type: network.rules: invalid type: map, \
                           expected a sequence at line 1 column 41";
            return Ok(http::text(422, message));
        }
        for (name, value) in pairs(&request["envVars"]) {
            if RESERVED_ON_CUBE.split(' ').any(|reserved| reserved.eq_ignore_ascii_case(&name)) {
                return Err((400, format!("env var name not allowed: {name}")));
            }
            if value.chars().any(|character| character.is_control() && character != '\t') {
                return Err((400, format!("env var value contains control character: {name:?}")));
            }
        }
    } else if request["network"]["allowPublicTraffic"] == false && request["secure"] != true {
        return Err((
            400,
            "You cannot create a sandbox without public access unless you enable secure envd access".into(),
        ));
    }
    if let Some(problem) = policy::problem(cluster.dialect, &request) {
        return Err((400, problem.into()));
    }
    let name = request["templateID"].as_str().unwrap_or("");
    let template = cluster.state().template(name).filter(|template| template.build == Build::Ready).cloned();
    let template = template.ok_or_else(|| match cluster.dialect {
        E2b => (404, format!("template '{name}' not found")),
        Cube => (500, "CubeMaster returned error code 130404: not found".into()),
    })?;
    let files = template.origin.as_ref().map(|_| template.build_id.clone());
    Ok(http::json(201, &boot(cluster, template, files, request).await?))
}

async fn boot(
    cluster: &Cluster,
    template: Template,
    files: Option<String>,
    request: Value,
) -> Result<Value, (u16, String)> {
    let dialect = cluster.dialect;
    let settings = cluster.state().settings.clone();
    let timeout = request["timeout"].as_u64().or((dialect == E2b).then_some(15)).map(Duration::from_secs);
    within_cap(cluster, &settings, timeout)?;
    let token = |asked: bool| (asked && settings.issue_tokens).then(random_name);
    let access_token = token(dialect == E2b && request["secure"] == true);
    let traffic_token = token(request["network"]["allowPublicTraffic"] == false);
    let id = random_name();
    let setup = envd::Setup { dialect, token: access_token.clone(), variables: pairs(&request["envVars"]) };
    let plan = Plan {
        id: id.clone(),
        files,
        desktop: template.name.contains("desktop") || template.image.contains("desktop"),
        envd: (template.name != "no-envd").then_some(setup),
        sites: policy::reachable(&request, &template.request),
    };
    let machine = Arc::new(Machine::boot(plan).await.map_err(|error| (500, format!("cannot boot: {error}")))?);
    let mut state = cluster.state();
    let now = state.now();
    let sandbox = Sandbox {
        id,
        template,
        request,
        access_token,
        traffic_token,
        started: now,
        touched: now,
        timeout,
        paused: false,
        machine,
    };
    let reply = connection(cluster, &settings, &sandbox, true);
    state.sandboxes.push(sandbox);
    Ok(reply)
}

/// A running sandbox's template and create request.
fn source(cluster: &Cluster, id: &str) -> Result<(Template, Value), (u16, String)> {
    let mut state = cluster.state();
    let sandbox = state.sandbox(id).ok_or_else(|| not_found(id))?;
    if sandbox.paused {
        return Err((409, format!("sandbox {id} is paused")));
    }
    Ok((sandbox.template.clone(), sandbox.request.clone()))
}

/// Unlike the real one, a fork or snapshot here keeps the files but not the processes.
pub(super) async fn fork(cluster: &Cluster, id: &str, body: &Value) -> Reply {
    let (template, mut request) = source(cluster, id)?;
    request["timeout"] = body["timeout"].clone();
    let mut forks = Vec::new();
    for _ in 0..body["count"].as_u64().unwrap_or(1) {
        forks.push(match boot(cluster, template.clone(), Some(id.to_owned()), request.clone()).await {
            Ok(sandbox) => json!({"sandbox": sandbox}),
            Err((code, message)) => json!({"error": {"code": code, "message": message}}),
        });
    }
    Ok(http::json(201, &forks.into()))
}

pub(super) async fn snapshot(cluster: &Cluster, id: &str, body: &Value) -> Reply {
    let (base, _) = source(cluster, id)?;
    let name = body["name"].as_str().map_or_else(random_name, str::to_owned);
    let snapshot = Template {
        id: match cluster.dialect {
            E2b => format!("team/{name}:default"),
            Cube => format!("snap-{}", random_name()),
        },
        name,
        build_id: random_name(),
        origin: Some(id.to_owned()),
        ..base
    };
    copy_files(id, &snapshot.build_id).await.map_err(|error| (500, error.to_string()))?;
    let reply = super::templates::describe_snapshot(cluster, &snapshot);
    let mut state = cluster.state();
    state.templates.retain(|other| other.id != snapshot.id);
    state.templates.push(snapshot);
    Ok(http::json(201, &reply))
}
