//! `sandbox doctor`.

use std::process::ExitCode;
use std::time::Duration;

use sandbox_runner::util::{config_dir, state_dir};
use sandbox_runner::{BackendKind, Capability, Check, CheckStatus, Result, Settings};
use serde::Serialize;
use serde_json::json;

use crate::print;
use crate::select::Global;

const PATIENCE: Duration = Duration::from_secs(60);
const WIDTH: usize = 110;

#[derive(Debug, clap::Args)]
#[command(after_help = "Without --backend it looks at all four. It exits with 0 if the backend in use works.")]
pub(crate) struct Args {
    #[command(flatten)]
    global: Global,
    /// On E2B and CubeSandbox, also make a sandbox, probe it and delete it
    #[arg(long)]
    full: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    backend: &'static str,
    selected: bool,
    works: bool,
    checks: Vec<Check>,
    capabilities: Vec<&'static str>,
}

pub(crate) async fn run(args: Args) -> Result<ExitCode> {
    let settings = args.global.settings()?;
    let selected = settings.backend().unwrap_or_default();
    let kinds = BackendKind::ALL.iter().copied().filter(|kind| args.global.backend.is_none() || *kind == selected);
    let findings =
        futures::future::join_all(kinds.map(|kind| examine(&settings, kind, kind == selected, args.full))).await;

    let file = settings.file().map(|file| file.display().to_string());
    let state = state_dir().map_or_else(|error| error.to_string(), |folder| folder.display().to_string());
    if args.json {
        print::json(&json!({ "settings": file, "state": state, "backends": findings }));
    } else {
        let usual = config_dir().unwrap_or_default().join("sandbox.toml");
        print::out(format!("settings  {}", file.unwrap_or_else(|| format!("none; they go in {}", usual.display()))));
        print::out(format!("state     {state}"));
        findings.iter().for_each(show);
    }
    Ok(ExitCode::from(u8::from(findings.iter().any(|finding| finding.selected && !finding.works))))
}

async fn examine(settings: &Settings, kind: BackendKind, selected: bool, full: bool) -> Finding {
    let patience = if full { PATIENCE * 5 } else { PATIENCE };
    let probe = async {
        let runner = settings.clone().set("backend", kind.as_str())?.runner().await?;
        let backend = runner.backend();
        Result::<_>::Ok((
            if full { backend.diagnose_fully().await } else { backend.diagnose().await },
            runner.capabilities().iter().map(Capability::as_str).collect(),
        ))
    };
    let failed = |detail| (vec![Check::new("set-up", CheckStatus::Failed, detail)], Vec::new());
    let (checks, capabilities) = match tokio::time::timeout(patience, probe).await {
        Ok(Ok(found)) => found,
        Ok(Err(error)) => failed(format!("{error:#}")),
        Err(_) => failed(format!("no answer in {} s; check that it is running and reachable", patience.as_secs())),
    };
    let works = checks.iter().all(|check| check.status != CheckStatus::Failed);
    Finding { backend: kind.as_str(), selected, works, checks, capabilities }
}

fn show(finding: &Finding) {
    let verdict = if finding.works { "works" } else { "not available" };
    print::out(format!("\n{}{}: {verdict}", finding.backend, if finding.selected { " (in use)" } else { "" }));
    for check in &finding.checks {
        let mark = match check.status {
            CheckStatus::Passed => "ok",
            CheckStatus::Limited => "limited",
            _ => "failed",
        };
        paragraph(mark, &format!("{}: {}", check.name, check.detail));
    }
    if finding.works {
        let missing =
            Capability::ALL.iter().map(|each| each.as_str()).filter(|name| !finding.capabilities.contains(name));
        paragraph("has", &finding.capabilities.join(", "));
        paragraph("lacks", &missing.collect::<Vec<_>>().join(", "));
    }
}

/// Wraps text beside a mark, but never inside backticks, so that a command can still be copied.
fn paragraph(mut mark: &str, text: &str) {
    for source in print::printable(text, "\n").lines() {
        let mut line = String::new();
        for word in source.split(' ') {
            if line.len() + word.len() > WIDTH - 11 && line.matches('`').count().is_multiple_of(2) && !line.is_empty() {
                print::out(format!("  {:8} {}", std::mem::take(&mut mark), std::mem::take(&mut line).trim_end()));
            }
            line.extend([word, " "]);
        }
        print::out(format!("  {:8} {}", std::mem::take(&mut mark), line.trim_end()));
    }
}
