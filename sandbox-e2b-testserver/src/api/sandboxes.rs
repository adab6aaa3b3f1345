//! The calls on sandboxes that exist.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::{Query, Reply, page};
use crate::Dialect::{Cube, E2b};
use crate::Settings;
use crate::cluster::{Cluster, Sandbox};
use crate::http::{self, percent_decode};

pub(super) fn not_found(id: &str) -> (u16, String) {
    (404, format!("sandbox {id} not found"))
}

pub(super) fn within_cap(
    cluster: &Cluster,
    settings: &Settings,
    timeout: Option<Duration>,
) -> Result<(), (u16, String)> {
    if cluster.dialect == E2b && timeout > Some(settings.lifetime_cap) {
        return Err((400, format!("Timeout cannot be greater than {} hours", settings.lifetime_cap.as_secs() / 3600)));
    }
    Ok(())
}

fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    object
}

fn envd_version(cluster: &Cluster) -> &'static str {
    if cluster.dialect == Cube { "0.2.0" } else { "0.6.13" }
}

/// The reply to create and connect. Cube tells the traffic token only once.
pub(super) fn connection(cluster: &Cluster, settings: &Settings, sandbox: &Sandbox, is_new: bool) -> Value {
    without_nulls(json!({
        "templateID": sandbox.template.id,
        "sandboxID": sandbox.id,
        "clientID": "r",
        "envdVersion": envd_version(cluster),
        "envdAccessToken": sandbox.access_token,
        "trafficAccessToken": sandbox.traffic_token.as_ref().filter(|_| is_new || cluster.dialect == E2b),
        "domain": settings.domain,
    }))
}

fn describe(cluster: &Cluster, sandbox: &Sandbox) -> Value {
    let time = |time: SystemTime| humantime::format_rfc3339_nanos(time).to_string();
    let mut description = without_nulls(json!({
        "templateID": sandbox.template.id,
        "alias": sandbox.template.name,
        "sandboxID": sandbox.id,
        "clientID": "r",
        "envdVersion": envd_version(cluster),
        "startedAt": time(sandbox.started),
        "endAt": sandbox.ends().map(time),
        "cpuCount": sandbox.template.cpus,
        "memoryMB": sandbox.template.memory_mib,
        "diskSizeMB": 1024,
        "state": if sandbox.paused { "paused" } else { "running" },
        "metadata": sandbox.request["metadata"],
    }));
    if cluster.dialect == E2b {
        // Newer than the published specification, but the SDK insists on them.
        description["pausedRetentionSeconds"] = Value::Null;
        description["expiresAt"] = Value::Null;
    }
    description
}

pub(super) fn get(cluster: &Cluster, id: &str) -> Reply {
    let mut state = cluster.state();
    let domain = state.settings.domain.clone();
    let sandbox = state.sandbox(id).ok_or_else(|| not_found(id))?;
    let mut detail = describe(cluster, sandbox);
    detail["domain"] = domain.into();
    if let Some(token) = &sandbox.access_token {
        detail["envdAccessToken"] = token.as_str().into();
    }
    Ok(http::json(200, &detail))
}

pub(super) fn list(cluster: &Cluster, query: &Query) -> Reply {
    // After the URL itself, E2B decodes the whole filter and then each of its parts.
    let decode = |text: &str| if cluster.dialect == E2b { percent_decode(text) } else { text.to_owned() };
    let filter = decode(query.get("metadata").map_or("", String::as_str));
    let wanted: Vec<_> = filter.split('&').filter_map(|pair| pair.split_once('=')).collect();
    let states = query.get("state").filter(|states| cluster.dialect == E2b || !states.contains(','));
    let state = cluster.state();
    let items = state.sandboxes.iter().rev().map(|sandbox| describe(cluster, sandbox)).filter(|item| {
        wanted.iter().all(|(name, value)| item["metadata"][decode(name)] == decode(value))
            && states.is_none_or(|states| states.split(',').any(|state| item["state"] == state))
    });
    page(cluster, &state.settings, query, items.collect())
}

pub(super) async fn kill(cluster: &Cluster, id: &str) -> Reply {
    let sandbox = cluster.state().sandboxes.extract_if(.., |sandbox| sandbox.id == id).next();
    sandbox.ok_or_else(|| not_found(id))?.machine.shut_down().await;
    Ok(http::empty(204))
}

pub(super) fn connect(cluster: &Cluster, id: &str, body: &Value) -> Reply {
    let mut state = cluster.state();
    let (now, settings) = (state.now(), state.settings.clone());
    let timeout = body["timeout"].as_u64().map(Duration::from_secs);
    if cluster.dialect == E2b && timeout.is_none() {
        return Err((400, "property \"timeout\" is missing".into()));
    }
    within_cap(cluster, &settings, timeout)?;
    let sandbox = state.sandbox(id).ok_or_else(|| not_found(id))?;
    let resumed = sandbox.paused;
    if resumed {
        sandbox.set_paused(false);
        (sandbox.started, sandbox.touched, sandbox.timeout) = (now, now, timeout.or(sandbox.timeout));
    } else if cluster.dialect == E2b {
        reschedule(cluster, &settings, sandbox, now, timeout, true);
    }
    let status = if resumed && cluster.dialect == E2b { 201 } else { 200 };
    Ok(http::json(status, &connection(cluster, &settings, sandbox, false)))
}

pub(super) fn pause(cluster: &Cluster, id: &str) -> Reply {
    let mut state = cluster.state();
    let sandbox = state.sandbox(id).ok_or_else(|| not_found(id))?;
    if sandbox.paused {
        return Err((409, format!("sandbox {id} is already paused")));
    }
    sandbox.set_paused(true);
    Ok(http::empty(204))
}

pub(super) fn set_timeout(cluster: &Cluster, id: &str, seconds: &Value, only_longer: bool) -> Reply {
    let mut state = cluster.state();
    let (now, settings) = (state.now(), state.settings.clone());
    let highest = if only_longer { 3600 } else { i32::MAX.into() };
    if seconds.as_i64().is_none_or(|seconds| seconds > highest) {
        return Err((400, "the duration is missing or out of range".into()));
    }
    let sandbox = state.sandbox(id).filter(|sandbox| !sandbox.paused).ok_or_else(|| not_found(id))?;
    reschedule(cluster, &settings, sandbox, now, seconds.as_u64().map(Duration::from_secs), only_longer);
    Ok(http::empty(204))
}

/// E2B cuts a timeout down to the account's cap without saying so.
fn reschedule(
    cluster: &Cluster,
    settings: &Settings,
    sandbox: &mut Sandbox,
    now: SystemTime,
    mut timeout: Option<Duration>,
    only_longer: bool,
) {
    if cluster.dialect == E2b {
        let left = (sandbox.started + settings.lifetime_cap).duration_since(now).unwrap_or_default();
        timeout = Some(timeout.unwrap_or_default().min(left));
    }
    if !only_longer || timeout.map(|timeout| now + timeout) > sandbox.ends() {
        (sandbox.touched, sandbox.timeout) = (now, timeout);
    }
}
