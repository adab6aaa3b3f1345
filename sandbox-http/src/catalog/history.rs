//! Build history and the audit log.

use axum::Json;
use axum::extract::State;
use axum::http::request::Parts;
use sandbox_core::Result;
use sandbox_core::catalog::{AuditEvent, Catalog};
use serde::Deserialize;
use serde_json::json;

use super::{Answer, Api};
use crate::access::Reader;
use crate::extract::{Id, query};
use crate::refusal::Refusal;

#[derive(Deserialize)]
struct Page {
    limit: Option<u64>,
    after: Option<u64>,
    before: Option<u64>,
}

impl Page {
    fn limit(&self) -> Answer<u64> {
        Some(self.limit.unwrap_or(50))
            .filter(|limit| (1..=200).contains(limit))
            .ok_or_else(|| Refusal::invalid("limit", "give 1 to 200"))
    }
}

pub(super) async fn builds(State(api): State<Api>, _: Reader, Id(id): Id, request: Parts) -> Answer {
    let limit = query::<Page>(&request)?.limit()?;
    Ok(Json(json!({ "builds": api.catalog.builds(&id, limit as usize).await? })))
}

/// Newest first, for a person to page back through. With `after` it is oldest first, for a program to follow.
pub(super) async fn audit(State(api): State<Api>, _: Reader, request: Parts) -> Answer {
    let page: Page = query(&request)?;
    let (limit, latest) = (page.limit()?, latest(&api.catalog).await?);
    let last = page.before.map_or(latest, |before| before.saturating_sub(1).min(latest));
    let after = page.after.map_or(last.saturating_sub(limit), |after| after.min(last));
    let mut events = api.catalog.audit(after, limit.min(last - after) as usize).await?;
    if page.after.is_none() {
        events.reverse();
    }
    let more = if page.after.is_some() { after + limit < last } else { after > 0 };
    events.iter_mut().for_each(|event: &mut AuditEvent| event.build = None);
    Ok(Json(json!({ "events": events, "more": more })))
}

/// The number of the last event. Numbers have no gaps, so it can be found by doubling and then halving.
async fn latest(catalog: &Catalog) -> Result<u64> {
    let exists = async |number: u64| catalog.audit(number - 1, 1).await.map(|found| !found.is_empty());
    let (mut present, mut absent) = (0, 64);
    while exists(absent).await? {
        (present, absent) = (absent, absent * 2);
    }
    while absent - present > 1 {
        let middle = present.midpoint(absent);
        if exists(middle).await? { present = middle } else { absent = middle }
    }
    Ok(present)
}
