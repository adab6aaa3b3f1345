//! Starting a template's build, and following it.

use std::time::Duration;

use reqwest::Method;
use sandbox_core::{
    Cpus, Error, ErrorKind, PinnedImage, Result, Size,
    backend::Progress,
    util::{excerpt, finish_even_if_dropped},
};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Template, TemplateState, state};
use crate::{Dialect, api::Cluster, http::Repeat};

/// The most log entries in one of E2B's replies.
const LOG_PAGE: usize = 100;

/// A template to have.
#[derive(Clone)]
pub(super) struct Order {
    pub name: String,
    pub image: PinnedImage,
    pub cores: u32,
    pub mib: u64,
}

#[derive(Deserialize)]
struct Build {
    #[serde(rename = "templateID")]
    template: String,
    #[serde(rename = "buildID", alias = "jobID")]
    id: String,
}

/// E2B sends log entries and a reason, and Cube a percentage and one message.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    status: String,
    log_entries: Option<Vec<Said>>,
    reason: Option<Said>,
    progress: Option<f64>,
    message: Option<String>,
}

#[derive(Deserialize)]
struct Said {
    #[serde(default)]
    message: String,
}

impl Cluster {
    pub(super) async fn ensure(self: &std::sync::Arc<Self>, order: &Order, progress: Progress<'_>) -> Result<Template> {
        let running = match self.find_template(&order.name).await? {
            Some(template) if template.state == TemplateState::Ready => return Ok(template),
            Some(Template { id, state: TemplateState::Building, build: Some(build), .. }) => {
                let build = Build { template: id, id: build };
                // An E2B build takes two calls to start, and one that is still waiting never got the second.
                Some(self.status(&build, 0).await?).filter(|status| status.status != "waiting").map(|_| build)
            }
            Some(failed) if self.dialect == Dialect::Cube && failed.state == TemplateState::Failed => {
                // It holds the alias, and building it in place would repeat its old request.
                let reply =
                    self.call(Method::DELETE, self.route(&["templates", &failed.id]), None, Repeat::Safe).await?;
                self.expect_done("delete the failed template", &reply).map(|()| None)?
            }
            _ => None,
        };
        let build = match running {
            Some(build) => build,
            None => {
                let (cluster, order) = (self.clone(), order.clone());
                finish_even_if_dropped(async move { cluster.start(&order).await }).await?
            }
        };
        self.follow(&build, order, progress).await?;
        // The listing can lag behind the build, so it is not asked again.
        Ok(Template {
            id: build.template,
            names: vec![order.name.clone()],
            state: TemplateState::Ready,
            cpus: Some(Cpus::cores(order.cores)),
            memory: Some(Size::mib(order.mib)),
            error: None,
            build: Some(build.id),
        })
    }

    async fn start(&self, order: &Order) -> Result<Build> {
        const ACTION: &str = "start the template's build";
        let Order { name, image, cores, mib } = order;
        let config = &self.config;
        let login =
            config.registry_username.as_ref().zip(config.registry_password.as_ref().map(ExposeSecret::expose_secret));
        if self.dialect == Dialect::Cube {
            // Any other exposed port would be mapped on the node, past the proxy and its token.
            let mut request = json!({
                "name": name, "image": image, "cpu": cores * 1000, "memory": mib,
                "writableLayerSize": format!("{}G", config.disk.as_bytes().div_ceil(1 << 30).max(1)),
                "exposedPorts": [49983], "probePort": 49983, "probePath": "/health",
            });
            if !config.dns.is_empty() {
                request["dns"] = json!(config.dns);
            }
            if let Some((username, password)) = login {
                (request["registryUsername"], request["registryPassword"]) = (json!(username), json!(password));
            }
            return self.expect(
                ACTION,
                &self.call(Method::POST, self.route(&["templates"]), Some(&request), Repeat::Never).await?,
            );
        }
        let request = json!({"name": name, "cpuCount": cores, "memoryMB": mib});
        let reply = self.call(Method::POST, self.route(&["v3", "templates"]), Some(&request), Repeat::Never).await?;
        let build: Build = self.expect(ACTION, &reply)?;
        let mut request = json!({"fromImage": image, "steps": []});
        if let Some((username, password)) = login {
            request["fromImageRegistry"] = json!({"type": "registry", "username": username, "password": password});
        }
        let url = self.route(&["v2", "templates", &build.template, "builds", &build.id]);
        self.expect_done(ACTION, &self.call(Method::POST, url, Some(&request), Repeat::Never).await?).map(|()| build)
    }

    async fn status(&self, build: &Build, offset: usize) -> Result<Status> {
        let mut url = self.route(&["templates", &build.template, "builds", &build.id, "status"]);
        url.query_pairs_mut().append_pair("logsOffset", &offset.to_string());
        self.expect("follow the template's build", &self.call(Method::GET, url, None, Repeat::Safe).await?)
    }

    async fn follow(&self, build: &Build, order: &Order, progress: Progress<'_>) -> Result<()> {
        let report = |text: &str| {
            self.http.scrub(text).lines().for_each(|line| progress(&line.replace(char::is_control, " ")));
        };
        let (began, mut pause) = (Instant::now(), Duration::from_millis(50));
        let (mut offset, mut summary) = (0, String::new());
        while began.elapsed() < self.config.build_timeout {
            let status = self.status(build, offset).await?;
            let entries = status.log_entries.unwrap_or_default();
            entries.iter().for_each(|entry| report(&entry.message));
            offset += entries.len();
            let line = status.progress.map(|percent| format!("{percent}% {}", status.message.as_deref().unwrap_or("")));
            if let Some(line) = line.filter(|line| *line != summary) {
                report(&line);
                summary = line;
            }
            match state(&status.status) {
                _ if entries.len() >= LOG_PAGE => continue,
                TemplateState::Ready => return Ok(()),
                TemplateState::Failed => {
                    let reason = status.reason.map(|reason| reason.message).or(status.message).unwrap_or_default();
                    let message = format!(
                        "the cluster could not build the template `{}`: {}; check that it can fetch {}, \
                         that the architecture fits and, on Cube, that the image has envd",
                        order.name,
                        excerpt(&self.http.scrub(&reason)),
                        order.image
                    );
                    return Err(Error::new(ErrorKind::BuildFailed, message));
                }
                TemplateState::Building => sleep(pause).await,
            }
            pause = (pause * 2).min(Duration::from_secs(2));
        }
        let message =
            format!("the template `{}` is still building; call again to wait, or raise `build_timeout`", order.name);
        Err(Error::new(ErrorKind::DeadlineExceeded, message))
    }
}
