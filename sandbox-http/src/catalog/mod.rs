//! The catalogue's routes. They translate; the rules are the catalogue's own.

mod history;
mod jobs;

use std::sync::Arc;

use axum::extract::{FromRef, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use sandbox_core::catalog::{Base, Catalog, Model, Profile, ProfileForm, ProfileStatus, Source};
use sandbox_core::{Error, ErrorKind};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;

use self::jobs::Jobs;
use crate::HttpConfig;
use crate::access::{Gate, Reader, Writer};
use crate::extract::{Id, Object, query};
use crate::refusal::Refusal;

const ROOT: &str = "/v1/workspace/sandbox-profiles";
const MAX_DRAFTS: usize = 4;
/// What a profile's JSON has and a form does not. They are ignored, so that a client can send back what it got.
const DERIVED: &[&str] =
    &["source", "builtin", "published", "built_from", "state", "available", "outdated", "building"];

type Answer<T = Json<Value>> = Result<T, Refusal>;

#[derive(Clone)]
struct Api {
    gate: Gate,
    catalog: Catalog,
    model: Option<Arc<dyn Model>>,
    jobs: Arc<Jobs>,
    drafts: Arc<Semaphore>,
}

impl FromRef<Api> for Gate {
    fn from_ref(api: &Api) -> Self {
        api.gate.clone()
    }
}

pub(crate) fn routes<S>(gate: Gate, catalog: Catalog, model: Option<Arc<dyn Model>>, config: &HttpConfig) -> Router<S> {
    let (jobs, drafts) = (Arc::new(Jobs::new(config.max_builds)), Arc::new(Semaphore::new(MAX_DRAFTS)));
    let path = |rest: &str| format!("{ROOT}/{rest}");
    // A profile may be called `builder`, and the fixed path must not make it impossible to change or delete.
    let also_a_profile = |id: &'static str, methods: MethodRouter<Api>| {
        methods
            .put(move |api, writer, body| update(api, writer, Id(id.into()), body))
            .delete(move |api, writer, request| delete(api, writer, Id(id.into()), request))
    };
    Router::new()
        .route(ROOT, get(list).post(create))
        .route(&path("preview"), also_a_profile("preview", post(preview)))
        .route(&path("builder"), also_a_profile("builder", post(builder)))
        .route(&path("audit"), also_a_profile("audit", get(history::audit)))
        .route(&path("{profile}"), get(show).put(update).delete(delete))
        .route(&path("{profile}/build"), post(build).get(follow).delete(stop))
        .route(&path("{profile}/pull"), post(pull))
        .route(&path("{profile}/builds"), get(history::builds))
        .with_state(Api { gate, catalog, model, jobs, drafts })
}

/// `running` must have been read before the profile was. A build that ends in between would otherwise show as over
/// with its old image, and a client that polls until `building` is false would keep that.
fn describe(status: &ProfileStatus, running: &[String]) -> Value {
    let mut value = json!(status);
    value["building"] = running.iter().any(|id| id == status.profile.id.as_str()).into();
    value
}

impl Api {
    async fn answer(&self, profile: impl Future<Output = sandbox_core::Result<Profile>>) -> Answer {
        let running = self.jobs.running();
        Ok(Json(describe(&self.catalog.status(profile.await?).await, &running)))
    }
}

fn form(mut fields: Map<String, Value>) -> Answer<ProfileForm> {
    fields.retain(|name, _| name != "revision" && !DERIVED.contains(&name.as_str()));
    serde_json::from_value(fields.into()).map_err(|error| Error::invalid(error.to_string()).into())
}

async fn list(State(api): State<Api>, Reader(actor): Reader) -> Answer {
    let running = api.jobs.running();
    let profiles: Vec<_> = api.catalog.statuses().await?.iter().map(|status| describe(status, &running)).collect();
    Ok(Json(json!({
        "profiles": profiles,
        "actor": actor.name(),
        "role": actor.role(),
        "bases": Base::ALL,
        "docker_socket_enabled": api.catalog.config().allows_docker_socket(),
        "builder_enabled": api.model.is_some(),
    })))
}

async fn show(State(api): State<Api>, _: Reader, Id(id): Id) -> Answer {
    api.answer(api.catalog.get(&id)).await
}

async fn create(
    State(api): State<Api>,
    Writer(actor): Writer,
    Object(fields): Object,
) -> Answer<(StatusCode, Json<Value>)> {
    Ok((StatusCode::CREATED, api.answer(api.catalog.create(&actor, form(fields)?)).await?))
}

async fn update(State(api): State<Api>, Writer(actor): Writer, Id(id): Id, Object(mut fields): Object) -> Answer {
    let revision = Option::<u64>::deserialize(fields.get("revision").unwrap_or(&Value::Null))
        .map_err(|_| Refusal::invalid("revision", "give the number that the profile had when it was read"))?;
    // A recipe's image is derived too. Any other value is left in for the catalogue to refuse.
    let current = api.catalog.get(&id).await?;
    let has_recipe = fields.get("base").into_iter().chain(fields.get("dockerfile_override")).any(Value::is_string);
    if current.source != Source::Image && has_recipe && fields.get("image") == Some(&json!(current.image)) {
        fields.remove("image");
    }
    api.answer(api.catalog.update(&actor, &id, form(fields)?, revision)).await
}

async fn delete(State(api): State<Api>, Writer(actor): Writer, Id(id): Id, request: Parts) -> Answer<StatusCode> {
    #[derive(Deserialize)]
    struct Options {
        revision: Option<u64>,
    }
    api.catalog.delete(&actor, &id, query::<Options>(&request)?.revision).await?;
    api.jobs.forget(&id).await;
    Ok(StatusCode::NO_CONTENT)
}

async fn preview(State(api): State<Api>, _: Writer, Object(fields): Object) -> Answer {
    Ok(Json(json!({ "dockerfile": api.catalog.preview(&form(fields)?)?.as_str() })))
}

async fn builder(State(api): State<Api>, Writer(actor): Writer, Object(fields): Object) -> Answer {
    let Some(model) = &api.model else {
        let message = "no model is configured; set `[model]` in sandbox.toml, or give the router one";
        return Err(Refusal::new(StatusCode::CONFLICT, "no_model", message));
    };
    let description = fields.get("description").and_then(Value::as_str).unwrap_or_default();
    let busy = |_| Error::new(ErrorKind::Busy, format!("{MAX_DRAFTS} drafts are being made already; try again soon"));
    let _turn = api.drafts.try_acquire().map_err(busy)?;
    let draft = api.catalog.draft(&actor, &**model, description).await?;
    Ok(Json(json!({
        "draft": draft.to_form(),
        "workload": draft.workload,
        "reasons": draft.reasons,
        "adjustments": draft.adjustments,
    })))
}

async fn build(State(api): State<Api>, Writer(actor): Writer, Id(id): Id, request: Parts) -> Answer<Response> {
    #[derive(Deserialize)]
    struct Options {
        #[serde(default)]
        no_cache: bool,
    }
    let Options { no_cache } = query(&request)?;
    let (profile, catalog) = (api.catalog.get(&id).await?.id, api.catalog.clone());
    let work = |log: jobs::Reporter| async move {
        let progress = |line: &str| log.line(line);
        if no_cache { catalog.rebuild(&actor, &id, progress).await } else { catalog.build(&actor, &id, progress).await }
    };
    api.jobs.start(profile.as_str(), work)?.answer().await
}

async fn pull(State(api): State<Api>, Writer(actor): Writer, Id(id): Id) -> Answer<Response> {
    let (profile, catalog) = (api.catalog.get(&id).await?.id, api.catalog.clone());
    let work = |log: jobs::Reporter| async move { catalog.pull(&actor, &id, |line| log.line(line)).await };
    api.jobs.start(profile.as_str(), work)?.answer().await
}

async fn follow(State(api): State<Api>, _: Reader, Id(id): Id) -> Answer<Response> {
    let message = "this server has no recent build or pull of that profile; its `builds` has the history";
    api.jobs.follow(&id).ok_or_else(|| Refusal::not_found(message))
}

async fn stop(State(api): State<Api>, _: Writer, Id(id): Id) -> Answer<StatusCode> {
    let message = "this server is not building or pulling that profile";
    api.jobs.stop(&id).await.then_some(StatusCode::NO_CONTENT).ok_or_else(|| Refusal::not_found(message))
}
