//! Making a sandbox exactly once, and attaching to one that exists.
//!
//! The API has no idempotency key. So each request carries a random mark by which its sandbox can be found, and
//! every sandbox starts on the short lease: one that its maker never gets hold of expires by itself.

use std::sync::Arc;

use reqwest::Method;
use sandbox_core::{
    Error, ErrorKind, Limits, Network, Result, SandboxSpec,
    backend::{Attached, Env},
    util::{excerpt, random_hex},
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{
    Dialect,
    api::{Cluster, Detail, Grant, gone, is_missing, seconds},
    envd::Envd,
    http::{NoReply, Repeat, backoff},
    instance::{self, Interior, Vm},
    network,
    record::{ATTEMPT, KEY, Record},
};

/// A sandbox that is about to be made.
pub(crate) struct Plan<'a> {
    cluster: &'a Arc<Cluster>,
    spec: &'a SandboxSpec,
    user: &'a str,
    template: String,
    request: Value,
    /// A set-up run's variables must not reach its disk.
    is_set_up: bool,
}

/// A sandbox that exists and is not ready yet.
pub(crate) struct Made {
    pub grant: Grant,
    record: Record,
}

impl<'a> Plan<'a> {
    pub(crate) async fn new(cluster: &'a Arc<Cluster>, spec: &'a SandboxSpec, is_set_up: bool) -> Result<Self> {
        let mut request = network::fields(cluster.dialect, &spec.details().network)?;
        let template = cluster.template_for(spec).await?;
        request["templateID"] = template.as_str().into();
        request["timeout"] = seconds(cluster.config.lease.min(spec.details().max_lifetime)).into();
        request["secure"] = true.into();
        // A paused sandbox has no time to live and stays until it is swept. That is worth it only for one with a
        // key, whose next use finds it again with its files.
        let pauses = spec.details().key.is_some();
        match cluster.dialect {
            Dialect::E2b => request["autoPause"] = pauses.into(),
            Dialect::Cube => {
                request["lifecycle"] = json!({"onTimeout": if pauses { "pause" } else { "kill" }, "autoResume": false})
            }
        }
        let user = if is_set_up { "root" } else { &cluster.config.user };
        let plan = Self { cluster, spec, user, template, request, is_set_up };
        if cluster.dialect == Dialect::Cube && !matches!(spec.details().network, Network::Open) {
            plan.check_cube_template().await?;
        }
        Ok(plan)
    }

    async fn check_cube_template(&self) -> Result<()> {
        let url = self.cluster.route(&["templates", &self.template]);
        let reply = self.cluster.call(Method::GET, url, None, Repeat::Safe).await?;
        if is_missing(&reply) {
            return Err(self.no_template());
        }
        let template = self.cluster.expect("read the template's network rules", &reply)?;
        network::check_cube_template(&self.template, &template, &self.request)
    }

    fn record(&self) -> Record {
        Record::new(self.spec, self.user, self.cluster.config.lease)
    }

    pub(crate) async fn carry_out(&self) -> Result<Attached> {
        match self.record().key {
            Some(key) => self.find_or_make(&key).await,
            None => self.finish(self.make().await?).await,
        }
    }

    /// The control plane's part.
    pub(crate) async fn make(&self) -> Result<Made> {
        let cluster = self.cluster;
        let mut may_replace = true;
        loop {
            let (record, attempt) = (self.record(), random_hex(16));
            let mut request = self.request.clone();
            request["metadata"] = json!(record.metadata(&attempt));
            let sent = cluster.call(Method::POST, cluster.route(&["sandboxes"]), Some(&request), Repeat::Never).await;
            let (doubt, is_over) = match sent {
                Err(NoReply { error, sent: false }) => return Err(error),
                Err(NoReply { error, sent: true }) => (error, false),
                // Cube passes its scheduler's "not found" on as a 500.
                Ok(reply) if is_missing(&reply) || (reply.status == 500 && reply.message().contains("130404")) => {
                    return Err(self.no_template());
                }
                Ok(reply) => match cluster.expect("make a sandbox", &reply) {
                    Ok(grant) => return Ok(Made { grant, record }),
                    Err(error) if (300..500).contains(&reply.status) && reply.status != 408 => return Err(error),
                    Err(error) => (error, matches!(reply.status, 500 | 503) || reply.is_page() && reply.is_success()),
                },
            };
            let Some(found) = self.look_for(&attempt, is_over).await else { return Err(doubt) };
            if cluster.dialect == Dialect::E2b {
                return match cluster.connect(&found.id, cluster.config.lease).await {
                    Ok(grant) => Ok(Made { grant, record }),
                    Err(error) => self.fail(&found.id, error).await,
                };
            }
            // Cube tells the token only in the reply that was lost. The replacement waits until this one is gone.
            cluster.kill(&found.id).await?;
            if !std::mem::take(&mut may_replace) {
                return Err(doubt);
            }
        }
    }

    /// Looks once if the cluster itself said that the request is over, else for as long as it may still be at work.
    async fn look_for(&self, attempt: &str, is_over: bool) -> Option<Detail> {
        let (began, mut looks) = (Instant::now(), 0);
        loop {
            looks += 1;
            let found = self.cluster.find(ATTEMPT, attempt).await.ok().and_then(|mut found| found.pop());
            if found.is_some() || is_over || began.elapsed() > self.patience() {
                return found;
            }
            sleep(backoff(looks.min(3))).await;
        }
    }

    fn patience(&self) -> std::time::Duration {
        self.cluster.config.request_timeout.min(self.cluster.config.lease) / 6
    }

    fn no_template(&self) -> Error {
        let details = self.spec.details();
        let message = match (&details.snapshot, &details.image) {
            (Some(snapshot), _) => format!("the cluster no longer has the snapshot `{}`; make it again", snapshot.name),
            (None, Some(image)) => return crate::templates::not_built(image, &self.template),
            (None, None) => {
                format!("the cluster has no template {}; build it, or set `template`", excerpt(&self.template))
            }
        };
        Error::new(ErrorKind::ImageMissing, message)
    }

    async fn fail<T>(&self, id: &str, error: Error) -> Result<T> {
        self.cluster.withdraw(id).await;
        Err(error)
    }

    /// The data plane's part. If it fails, the sandbox is taken back.
    pub(crate) async fn finish(&self, made: Made) -> Result<Attached> {
        match self.prepare(&made).await {
            Ok(attached) => Ok(attached),
            // No command of the caller's has started, whatever became of ours.
            Err(error) => {
                let kind = if error.kind() == ErrorKind::Lost { ErrorKind::Unavailable } else { error.kind() };
                self.fail(&made.grant.id, Error::new(kind, format!("{error:#}"))).await
            }
        }
    }

    async fn prepare(&self, Made { grant, record }: &Made) -> Result<Attached> {
        let cluster = self.cluster;
        let envd = Envd::new(cluster, grant, None, self.user)?;
        if let (Dialect::Cube, [_, Some(token)]) = (cluster.dialect, grant.tokens()) {
            match cluster.store.keep_token(&grant.id, &token).await {
                Err(error) if !record.detached && !self.is_set_up => {
                    tracing::debug!("only its owner can use it: {error}")
                }
                kept => kept?,
            }
        }
        let detail = cluster.detail(&grant.id).await?.ok_or_else(|| gone(&grant.id))?;
        check_size(self.spec.details().limits, instance::limits(&detail))?;
        let env = self.spec.details().environment("/cache");
        let kept = if self.is_set_up { Env::default() } else { env.clone() };
        // The proxy can learn of a sandbox a moment after the control plane has.
        let (began, mut attempt) = (Instant::now(), 0);
        let mut interior = loop {
            attempt += 1;
            match Interior::prepare(&envd, self.user, &kept).await {
                Err(error) if is_passing(&error) && began.elapsed() < self.patience() => sleep(backoff(attempt)).await,
                interior => break interior?,
            }
        };
        interior.env = env;
        Vm::attach(envd, &detail, record.clone(), interior, !record.detached).await
    }

    /// Nothing makes two creates exclude each other. So a maker that then sees a rival takes its own sandbox back,
    /// and only one that saw none prepares it. Nobody attaches to a sandbox that is not prepared.
    async fn find_or_make(&self, key: &str) -> Result<Attached> {
        let cluster = self.cluster;
        let (began, mut round) = (Instant::now(), 0);
        loop {
            round += 1;
            let holders = cluster.find(KEY, key).await?;
            let mut obstacle = Error::new(ErrorKind::Busy, "others are making a sandbox with this key; try again");
            for holder in &holders {
                match attach(cluster, holder).await {
                    Ok(Some(attached)) => return Ok(attached),
                    Err(error) if error.kind() == ErrorKind::SandboxGone => {}
                    Ok(None) if self.is_abandoned(holder) => cluster.kill(&holder.id).await?,
                    Ok(None) => {}
                    // Its maker may be about to store the token, or to take it back.
                    Err(error) if !self.is_abandoned(holder) => obstacle = error,
                    Err(error) => return Err(error),
                }
            }
            if holders.is_empty() {
                let made = self.make().await?;
                match cluster.find(KEY, key).await {
                    Ok(rivals) if rivals.iter().all(|rival| rival.id == made.grant.id) => {
                        return self.finish(made).await;
                    }
                    Ok(_) => cluster.kill(&made.grant.id).await?,
                    Err(error) => return self.fail(&made.grant.id, error).await,
                }
            }
            if began.elapsed() > self.longest_making() + cluster.config.lease {
                return Err(obstacle);
            }
            sleep(backoff(round.min(4))).await;
        }
    }

    /// A sandbox that is not ready by then has lost its maker, or would have expired but for our own requests.
    fn longest_making(&self) -> std::time::Duration {
        self.cluster.config.request_timeout + self.cluster.config.lease
    }

    fn is_abandoned(&self, holder: &Detail) -> bool {
        Record::of(holder).is_none_or(|record| record.created().elapsed().unwrap_or_default() > self.longest_making())
    }
}

fn is_passing(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Busy | ErrorKind::Lost)
}

/// A microVM has the size of its template, whatever was asked.
fn check_size(asked: Limits, got: Limits) -> Result<()> {
    fn differs<T: PartialEq + std::fmt::Display>(what: &str, asked: Option<T>, got: Option<T>) -> Option<String> {
        let asked = asked.filter(|asked| got.as_ref() != Some(asked))?;
        Some(format!(
            "the template's {what} is {} and not {asked}",
            got.map_or("unknown".into(), |got| got.to_string())
        ))
    }
    match differs("memory", asked.memory, got.memory).or_else(|| differs("CPU count", asked.cpus, got.cpus)) {
        None => Ok(()),
        Some(cause) => {
            let remedy = "leave the limit out, or build a template of that size from a pinned image";
            Err(Error::new(ErrorKind::Unsupported, format!("{cause}, and a sandbox cannot change that; {remedy}")))
        }
    }
}

/// Resumes one of our sandboxes if it is paused, and opens the way into it.
pub(crate) async fn reach(cluster: &Arc<Cluster>, detail: &Detail) -> Result<(Envd, Record)> {
    let id = &detail.id;
    let record = Record::of(detail).ok_or_else(|| {
        let message = format!("the sandbox e2b:{id} was not made by this release of the library; make one that is");
        Error::new(ErrorKind::Mismatch, message)
    })?;
    if record.time_left().is_zero() {
        cluster.kill(id).await?;
        return Err(gone(id));
    }
    let mut kept = None;
    if cluster.dialect == Dialect::Cube {
        kept = Some(cluster.store.token(id).await?.ok_or_else(|| {
            let message = format!(
                "Cube tells a sandbox's token only to its maker, and that of e2b:{id} is not stored here; \
                 give every process the same `state_dir`, or destroy the sandbox"
            );
            Error::new(ErrorKind::Forbidden, message)
        })?);
    }
    let grant = cluster.connect(id, record.lease()).await?;
    Ok((Envd::new(cluster, &grant, kept, &record.user)?, record))
}

/// `None` if the sandbox is not ready yet.
pub(crate) async fn attach(cluster: &Arc<Cluster>, detail: &Detail) -> Result<Option<Attached>> {
    let (envd, record) = reach(cluster, detail).await?;
    let Some(interior) = Interior::inspect(&envd).await? else { return Ok(None) };
    // Resuming has started a new run.
    let resumed = if detail.is_paused() { cluster.detail(&detail.id).await? } else { None };
    Vm::attach(envd, resumed.as_ref().unwrap_or(detail), record, interior, false).await.map(Some)
}
