//! A service that gives each conversation a sandbox of its own: `cargo run --features redis --example session_service`.
//!
//! ```sh
//! curl -H "Authorization: Bearer $TOKEN" -d 'date >>turns; cat turns' $URL/chats/7
//! curl -H "Authorization: Bearer $TOKEN" -X DELETE $URL/chats/7
//! ```
//!
//! It prints its URL and token. With `REDIS_URL` set, several replicas share their sessions. The backend comes from
//! `sandbox.toml` and `SANDBOX_*` variables.

use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use sandbox_runner::agent::{MemorySessionStore, SessionStore, Sessions};
use sandbox_runner::store::RedisSessionStore;
use sandbox_runner::{Command, Error, ErrorKind, SandboxSpec, Settings};
use serde_json::{Value, json};

#[derive(Clone)]
struct Service {
    sessions: Sessions,
    spec: SandboxSpec,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let settings = Settings::load()?;
    let runner = settings.runner().await?;
    let spec = settings.spec(&runner).await?;
    let store: Arc<dyn SessionStore> = match std::env::var("REDIS_URL") {
        Ok(url) => Arc::new(RedisSessionStore::connect(&url).await?),
        Err(_) => Arc::new(MemorySessionStore::new()),
    };

    let mut secret = [0; 16];
    getrandom::fill(&mut secret)?;
    let token = format!("{:032x}", u128::from_le_bytes(secret));
    let router = Router::new()
        .route("/chats/{id}", post(take_turn).delete(end))
        .layer(middleware::from_fn_with_state(format!("Bearer {token}"), authorise))
        .with_state(Service { sessions: Sessions::new(runner, store), spec });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("URL=http://{} TOKEN={token}", listener.local_addr()?);
    Ok(axum::serve(listener, router).await?)
}

/// A real service signs its users in here, and checks that the conversation is theirs.
async fn authorise(State(expected): State<String>, request: Request, next: Next) -> Response {
    match request.headers().get(header::AUTHORIZATION) {
        Some(given) if *given == expected => next.run(request).await,
        _ => StatusCode::UNAUTHORIZED.into_response(),
    }
}

async fn take_turn(State(service): State<Service>, Path(id): Path<String>, script: String) -> Reply<Json<Value>> {
    let session = service.sessions.open(&id, service.spec).await.map_err(failure)?;
    let output = session.sandbox.exec(Command::shell(script)).await.map_err(failure)?;
    Ok(Json(json!({
        "sandbox": session.sandbox.id(),
        "files_lost": session.origin.lost_files(),
        "ended": output.termination.to_string(),
        "stdout": output.stdout.text(),
        "stderr": output.stderr.text(),
    })))
}

async fn end(State(service): State<Service>, Path(id): Path<String>) -> Reply<StatusCode> {
    service.sessions.end(&id).await.map(|()| StatusCode::NO_CONTENT).map_err(failure)
}

type Reply<T> = Result<T, (StatusCode, String)>;

fn failure(error: Error) -> (StatusCode, String) {
    let status = match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::TooLarge => StatusCode::BAD_REQUEST,
        ErrorKind::Unavailable | ErrorKind::Busy => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (status, error.to_string())
}
