//! The control plane: authentication, routes and paging.

mod create;
mod sandboxes;
mod templates;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::Dialect::{Cube, E2b};
use crate::cluster::Cluster;
use crate::http::{self, Request, Response, header};
use crate::{API_KEY, Settings};

/// An error's status and message.
type Reply = Result<Response, (u16, String)>;
type Query = HashMap<String, String>;

pub(crate) async fn handle(cluster: Arc<Cluster>, request: Request) -> Response {
    let reply = route(&cluster, request).await;
    reply.unwrap_or_else(|(status, message)| http::json(status, &json!({"code": status, "message": message})))
}

async fn route(cluster: &Cluster, request: Request) -> Reply {
    let (parts, body) = request.into_parts();
    let dialect = cluster.dialect;
    let segments: Vec<String> = parts.uri.path().split('/').skip(1).map(http::percent_decode).collect();
    let segments: Vec<&str> = segments.iter().map(String::as_str).collect();
    if segments == ["health"] {
        let health = json!({"status": "ok", "sandboxes": 0});
        return Ok(if dialect == Cube { http::json(200, &health) } else { http::empty(204) });
    }
    let bearer = header(&parts.headers, "authorization").strip_prefix("Bearer ").filter(|_| dialect == Cube);
    if bearer.unwrap_or(header(&parts.headers, "x-api-key")) != API_KEY {
        return Err((401, "Invalid API key or token".into()));
    }
    let is_json = header(&parts.headers, "content-type").starts_with("application/json");
    let bytes = axum::body::to_bytes(body, 1 << 20).await.map_err(|error| (400, error.to_string()))?;
    let body = match &bytes[..] {
        [] => Value::Null,
        bytes => serde_json::from_slice(bytes).map_err(|error| (400, error.to_string()))?,
    };
    let query = http::query(&parts.uri);

    match (dialect, parts.method.as_str(), &segments[..]) {
        (Cube, "POST", ["sandboxes"] | ["sandboxes", _, "connect" | "timeout"]) if !is_json => {
            Ok(http::text(415, "Expected request with `Content-Type: application/json`"))
        }
        (_, "POST", ["sandboxes"]) => create::create(cluster, body).await,
        (E2b, "POST", ["v2", "sandboxes"]) => {
            let mut body = with_default_timeout(body);
            body["secure"] = true.into();
            create::create(cluster, body).await
        }
        (Cube, "POST", ["v2", "sandboxes"]) => Ok(http::empty(405)),
        (_, "GET", ["v2", "sandboxes"]) => sandboxes::list(cluster, &query),
        (_, "GET", ["sandboxes", id]) => sandboxes::get(cluster, id),
        (_, "DELETE", ["sandboxes", id]) => sandboxes::kill(cluster, id).await,
        (_, "POST", ["sandboxes", id, "connect"]) => sandboxes::connect(cluster, id, &body),
        (E2b, "POST", ["v2", "sandboxes", id, "connect"]) => {
            sandboxes::connect(cluster, id, &with_default_timeout(body))
        }
        (_, "POST", ["sandboxes", id, "pause"]) => sandboxes::pause(cluster, id),
        (_, "POST", ["sandboxes", id, "timeout"]) => sandboxes::set_timeout(cluster, id, &body["timeout"], false),
        (_, "POST", ["sandboxes", id, "refreshes"]) => sandboxes::set_timeout(cluster, id, &body["duration"], true),
        (E2b, "POST", ["sandboxes", id, "fork"]) => create::fork(cluster, id, &body).await,
        (_, "POST", ["sandboxes", id, "snapshots"]) => create::snapshot(cluster, id, &body).await,
        (_, "GET", ["snapshots"]) => templates::snapshots(cluster, &query),
        (Cube, "GET", ["templates"]) | (E2b, "GET", ["v2", "templates"]) => templates::list(cluster, &query),
        (_, "GET", ["templates", id]) => templates::get(cluster, id),
        (_, "DELETE", ["templates", id]) => templates::delete(cluster, id),
        (E2b, "POST", ["v3", "templates"]) => templates::declare(cluster, &body),
        (E2b, "POST", ["v2", "templates", id, "builds", _]) => templates::start_build(cluster, id, body),
        (Cube, "POST", ["templates"]) => templates::create_from_image(cluster, body),
        (Cube, "PATCH", ["templates", _]) => {
            Err((501, "template metadata update is not supported; use POST /templates/{id} to rebuild".into()))
        }
        (_, "GET", ["templates", id, "builds", build, "status"]) => templates::status(cluster, id, build, &query),
        (Cube, ..) => Ok(http::empty(404)),
        (E2b, ..) => Err((404, "no matching operation was found".into())),
    }
}

fn with_default_timeout(mut body: Value) -> Value {
    body["timeout"] = body["timeout"].as_i64().unwrap_or(300).into();
    body
}

/// One page of a listing. Cube has no paging.
fn page(cluster: &Cluster, settings: &Settings, query: &Query, items: Vec<Value>) -> Reply {
    if cluster.dialect == Cube {
        return Ok(http::json(200, &items.into()));
    }
    let number = |name: &str| query.get(name).and_then(|text| text.parse::<usize>().ok());
    let limit = number("limit").unwrap_or(100);
    if !(1..=100).contains(&limit) {
        return Err((400, "parameter \"limit\" in query has an error".into()));
    }
    let start = number("nextToken").unwrap_or(0).min(items.len());
    let end = items.len().min(start + limit.min(settings.page_size));
    let mut response = http::json(200, &items[start..end].into());
    if end < items.len() || (settings.empty_last_page && start < end) {
        response.headers_mut().insert("x-next-token", end.into());
    }
    Ok(response)
}
