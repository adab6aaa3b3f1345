//! The quick check of the control plane, and the full one through a real sandbox.

use std::sync::Arc;

use reqwest::Method;
use sandbox_core::{
    Check, CheckStatus, Command, Error, ErrorKind, Result, Runner, SandboxId, SandboxSpec,
    util::{excerpt, finish_even_if_dropped, random_hex},
};
use serde_json::Value;

use crate::{Dialect, E2bBackend, TemplateState, create::Plan, http::Repeat};

/// Findings so far. A stage that fails is the last.
#[derive(Default)]
struct Findings(Vec<Check>);

impl Findings {
    fn stage<T>(&mut self, name: &str, outcome: Result<T>, describe: impl FnOnce(&T) -> String) -> Option<T> {
        self.0.push(match &outcome {
            Ok(value) => Check::new(name, CheckStatus::Passed, describe(value)),
            Err(error) => Check::new(name, CheckStatus::Failed, format!("{error:#}")),
        });
        outcome.ok()
    }

    fn limited(&mut self, name: &str, detail: impl Into<String>) {
        self.0.push(Check::new(name, CheckStatus::Limited, detail));
    }
}

impl E2bBackend {
    /// Checks the control plane, the key and the default template, without making a sandbox.
    ///
    /// Each finding is named after its stage. One that failed gives the likely cause, and is the last.
    pub(crate) async fn quick_check(&self) -> Vec<Check> {
        let mut findings = Findings::default();
        self.check_control_plane(&mut findings).await;
        findings.0
    }

    /// After the quick check, makes a sandbox, runs a command in it, moves a file both ways and deletes it.
    ///
    /// Only this shows that the gateway, the sandbox domain and the template's envd work. The sandbox is deleted
    /// whatever fails, and also if the future is dropped.
    pub(crate) async fn full_check(&self) -> Vec<Check> {
        let backend = self.clone();
        finish_even_if_dropped(async move {
            let mut findings = Findings::default();
            if backend.check_control_plane(&mut findings).await.is_some() {
                backend.check_sandbox(&mut findings).await;
            }
            findings.0
        })
        .await
    }

    async fn check_control_plane(&self, findings: &mut Findings) -> Option<()> {
        let cluster = &self.cluster;
        let found = cluster.detect().await.and_then(|found| match found == cluster.dialect {
            true => Ok(found),
            false => {
                Err(Error::new(ErrorKind::Mismatch, format!("the cluster answers like {found:?}; correct `dialect`")))
            }
        });
        findings.stage("control plane", found, |dialect| format!("{dialect:?} at {}", cluster.location()))?;

        let listed = async {
            let mut url = cluster.route(&["v2", "sandboxes"]);
            url.set_query(Some("limit=1"));
            cluster.expect::<Option<Vec<Value>>>(
                "list sandboxes",
                &cluster.call(Method::GET, url, None, Repeat::Safe).await?,
            )
        };
        let accepted =
            if cluster.config.api_key.is_some() { "the key was not refused" } else { "the cluster needs no key" };
        findings.stage("credentials", listed.await, |_| accepted.into())?;
        if cluster.url.scheme() == "http" || cluster.gateway.as_ref().is_some_and(|url| url.scheme() == "http") {
            findings
                .limited("encryption", "the key and tokens travel without TLS; use https outside a trusted network");
        }
        if cluster.dialect == Dialect::Cube {
            findings.limited("allow-list", "Cube cannot limit a host to some ports, so rules have to be `HOST:*`");
        }

        let name = cluster.default_template();
        let state =
            cluster.find_template(&name).await.and_then(|found| match found.as_ref().map(|found| found.state) {
                Some(TemplateState::Building) => {
                    Err(Error::new(ErrorKind::Busy, format!("{} is still building", excerpt(&name))))
                }
                Some(TemplateState::Failed) => {
                    let said = excerpt(found.and_then(|found| found.error).as_deref().unwrap_or("no reason given"));
                    Err(Error::new(
                        ErrorKind::BuildFailed,
                        format!("the build of {} failed ({said}); build it again", excerpt(&name)),
                    ))
                }
                None if cluster.dialect == Dialect::Cube => Err(crate::templates::no_default(&name)),
                state => Ok(state.is_some()),
            });
        findings.stage("template", state, |own| match own {
            true => format!("{} is ready", excerpt(&name)),
            false => format!("{} is not among the account's own, so it has to be a public one", excerpt(&name)),
        })?;
        Some(())
    }

    async fn check_sandbox(&self, findings: &mut Findings) -> Option<()> {
        let spec = SandboxSpec::new().label("purpose", "check");
        let made = async {
            let plan = Plan::new(&self.cluster, &spec, false).await?;
            plan.make().await.map(|made| (made, plan))
        };
        let (made, plan) =
            findings.stage("create", made.await, |(made, _)| format!("made {}", excerpt(&made.grant.id)))?;
        let attached = findings.stage("data plane", plan.finish(made).await, |_| "envd answers".into())?;
        let id = &attached.info.id;
        findings
            .stage("command and files", self.probe(id).await, |()| format!("work as `{}`", self.cluster.config.user));
        findings.stage("delete", self.cluster.kill(id.name()).await, |()| "the sandbox is gone".into())
    }

    /// Goes through `connect`, so that a token which cannot be stored shows here.
    async fn probe(&self, id: &SandboxId) -> Result<()> {
        let sandbox = Runner::from_shared(Arc::new(self.clone())).connect(id).await?;
        let text = random_hex(8);
        sandbox.write("sent", text.clone()).await?;
        let output = sandbox.exec(Command::shell("cp sent copied")).await?;
        if output.success() && sandbox.read("copied").await? == text.as_bytes() {
            return Ok(());
        }
        let message = format!("`cp` {}: {}; check the template", output.termination, excerpt(&output.stderr.text()));
        Err(Error::new(ErrorKind::Other, message))
    }
}
