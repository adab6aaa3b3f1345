//! Templates, their builds, and the listing of snapshots.

use serde_json::{Value, json};

use super::{Query, Reply, page};
use crate::Dialect::{Cube, E2b};
use crate::cluster::{Build, Cluster, Template, random_name};
use crate::http;

const STEPS: [&str; 2] = ["Pulling the image", "Starting envd"];
const TIME: &str = "2026-01-01T00:00:00Z";

fn not_found(id: &str) -> (u16, String) {
    (404, format!("template '{id}' not found"))
}

fn status_word(build: &Build) -> &'static str {
    match build {
        Build::Waiting => "waiting",
        Build::Running(_) => "building",
        Build::Ready => "ready",
        Build::Failed(_) => "error",
    }
}

fn describe(cluster: &Cluster, template: &Template) -> Value {
    let Template { id, name, build_id, build, .. } = template;
    if cluster.dialect == E2b {
        return json!({
            "templateID": id, "buildID": build_id, "buildStatus": status_word(build), "names": [format!("team/{name}")],
            "aliases": [name], "public": false, "cpuCount": template.cpus, "memoryMB": template.memory_mib,
            "diskSizeMB": 1024, "envdVersion": "0.6.13", "createdAt": TIME, "updatedAt": TIME, "createdBy": null,
            "lastSpawnedAt": null, "spawnCount": 0, "buildCount": 1,
        });
    }
    let (status, error) = match build {
        Build::Waiting => ("PENDING", ""),
        Build::Running(_) => ("CREATING", ""),
        Build::Ready => ("READY", ""),
        Build::Failed(error) => ("FAILED", error.as_str()),
    };
    json!({
        "templateID": id, "status": status, "aliases": [name], "public": false, "imageInfo": template.image,
        "lastError": error, "jobID": build_id, "createdAt": TIME,
    })
}

pub(super) fn describe_snapshot(cluster: &Cluster, snapshot: &Template) -> Value {
    match cluster.dialect {
        E2b => json!({"snapshotID": snapshot.id, "names": [snapshot.id]}),
        Cube => json!({
            "snapshotID": snapshot.id, "names": [snapshot.name], "status": "READY",
            "originSandboxID": snapshot.origin, "createdAt": TIME, "updatedAt": TIME,
        }),
    }
}

pub(super) fn list(cluster: &Cluster, query: &Query) -> Reply {
    let state = cluster.state();
    let templates = state.templates.iter().filter(|template| template.origin.is_none());
    page(cluster, &state.settings, query, templates.map(|template| describe(cluster, template)).collect())
}

pub(super) fn snapshots(cluster: &Cluster, query: &Query) -> Reply {
    let state = cluster.state();
    let wanted = |origin: &String| query.get("sandboxID").is_none_or(|id| id == origin);
    let snapshots = state.templates.iter().filter(|template| template.origin.as_ref().is_some_and(wanted));
    page(cluster, &state.settings, query, snapshots.map(|snapshot| describe_snapshot(cluster, snapshot)).collect())
}

pub(super) fn get(cluster: &Cluster, id: &str) -> Reply {
    let mut state = cluster.state();
    let template = state.template(id).ok_or_else(|| not_found(id))?;
    let mut detail = describe(cluster, template);
    if cluster.dialect == E2b {
        detail["builds"] = json!([{
            "buildID": template.build_id, "status": status_word(&template.build), "createdAt": TIME, "updatedAt": TIME,
            "cpuCount": template.cpus, "memoryMB": template.memory_mib, "diskSizeMB": 1024,
        }]);
    } else {
        detail["createRequest"] = json!({"cube_network_config": {"allowOut": template.request["allowOut"]}});
    }
    Ok(http::json(200, &detail))
}

/// Only E2B is known to protect a template that is in use.
pub(super) fn delete(cluster: &Cluster, id: &str) -> Reply {
    let mut state = cluster.state();
    let id = state.template(id).ok_or_else(|| not_found(id))?.id.clone();
    if cluster.dialect == E2b && state.sandboxes.iter().any(|sandbox| sandbox.template.id == id) {
        return Err((400, format!("cannot delete template '{id}' because there are sandboxes using it")));
    }
    state.templates.retain(|template| template.id != id);
    Ok(http::empty(204))
}

/// The first half of an E2B build. An existing name gets a new build.
pub(super) fn declare(cluster: &Cluster, body: &Value) -> Reply {
    let name = body["name"].as_str().ok_or((400, "name is required".to_owned()))?;
    let mut state = cluster.state();
    if state.template(name).is_none() {
        state.templates.push(Template::new(E2b, name));
    }
    let template = state.template(name).expect("it was just added");
    template.cpus = body["cpuCount"].as_u64().unwrap_or(2);
    template.memory_mib = body["memoryMB"].as_u64().unwrap_or(1024);
    (template.build, template.build_id) = (Build::Waiting, random_name());
    let reply = json!({
        "templateID": template.id, "buildID": template.build_id, "names": [name], "tags": ["default"],
        "aliases": [name], "public": false,
    });
    Ok(http::json(202, &reply))
}

pub(super) fn start_build(cluster: &Cluster, id: &str, body: Value) -> Reply {
    let mut state = cluster.state();
    let template = state.template(id).ok_or_else(|| not_found(id))?;
    if template.build != Build::Waiting {
        return Err((400, "build is not in waiting state".into()));
    }
    template.image = body["fromImage"].as_str().ok_or((400, "fromImage is required".to_owned()))?.to_owned();
    (template.build, template.request) = (Build::Running(0), body);
    Ok(http::empty(202))
}

pub(super) fn create_from_image(cluster: &Cluster, body: Value) -> Reply {
    let name = body["name"].as_str().or(body["alias"].as_str()).unwrap_or("");
    let plain = name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
    if !plain || name.len() > 64 || ["-", "tpl-", "snap-"].iter().any(|prefix| name.starts_with(prefix)) {
        return Err((400, format!("invalid alias {name:?}")));
    }
    let template = Template {
        image: body["image"].as_str().ok_or((400, "image is required".to_owned()))?.to_owned(),
        cpus: body["cpu"].as_u64().unwrap_or(2000) / 1000,
        memory_mib: body["memory"].as_u64().unwrap_or(2000),
        build: Build::Running(0),
        request: body.clone(),
        ..Template::new(Cube, name)
    };
    let reply = json!({
        "jobID": template.build_id, "templateID": template.id, "status": "PENDING", "phase": "PULLING", "progress": 0,
        "errorMessage": "",
    });
    cluster.state().templates.push(template);
    Ok(http::json(202, &reply))
}

pub(super) fn status(cluster: &Cluster, id: &str, build: &str, query: &Query) -> Reply {
    let mut state = cluster.state();
    let template = state.template(id).filter(|template| template.build_id == build).ok_or_else(|| not_found(id))?;
    if let Build::Running(done) = template.build {
        template.build = if done < STEPS.len() {
            Build::Running(done + 1)
        } else if template.image.contains("missing") {
            Build::Failed(format!("failed to pull {}: manifest unknown", template.image))
        } else if cluster.dialect == Cube && template.image.contains("no-envd") {
            Build::Failed("probe :49983/health failed: connection refused".into())
        } else {
            Build::Ready
        };
    }
    let (done, error) = match &template.build {
        Build::Waiting => (0, None),
        Build::Running(done) => (*done, None),
        Build::Ready => (STEPS.len(), None),
        Build::Failed(error) => (STEPS.len(), Some(error.as_str())),
    };
    let mut reply = json!({"templateID": template.id, "buildID": build, "status": status_word(&template.build)});
    if cluster.dialect == Cube {
        reply["progress"] = (done * 100 / STEPS.len()).into();
        reply["message"] = error.or(STEPS[..done].last().copied()).unwrap_or("").into();
    } else {
        let offset = query.get("logsOffset").and_then(|offset| offset.parse().ok()).unwrap_or(0);
        let entry = |message| json!({"timestamp": TIME, "level": "info", "message": message});
        reply["logs"] = json!([]);
        reply["logEntries"] = STEPS[..done].iter().skip(offset).map(entry).collect();
        if let Some(error) = error {
            reply["reason"] = json!({"message": error, "step": "base"});
        }
    }
    Ok(http::json(200, &reply))
}
