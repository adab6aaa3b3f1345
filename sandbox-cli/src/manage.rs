//! `sandbox ps`, `rm` and `gc`.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use clap::{ArgGroup, Args};
use sandbox_runner::{Filter, Result, SandboxId, SandboxInfo};
use serde_json::json;

use crate::print;
use crate::select::Global;

#[derive(Debug, Args)]
pub(crate) struct PsArgs {
    #[command(flatten)]
    global: Global,
    /// Show only the sandboxes with this label (repeatable)
    #[arg(long, value_name = "K=V", value_parser = label)]
    label: Vec<(String, String)>,
    /// Print only the ids
    #[arg(long, short, conflicts_with = "json")]
    quiet: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("what").required(true).multiple(true))]
pub(crate) struct RmArgs {
    #[command(flatten)]
    global: Global,
    /// The sandboxes, as `sandbox ps` shows them. Each id names its own backend
    #[arg(value_name = "ID", group = "what")]
    ids: Vec<SandboxId>,
    /// Delete this named workspace and its files (repeatable)
    #[arg(long, value_name = "NAME", group = "what")]
    named_workspace: Vec<String>,
    /// Delete this project's cache (repeatable)
    #[arg(long, value_name = "KEY", group = "what")]
    cache: Vec<String>,
}

#[derive(Debug, Args)]
pub(crate) struct GcArgs {
    #[command(flatten)]
    global: Global,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write it as name=value")
}

pub(crate) async fn ps(args: PsArgs) -> Result<ExitCode> {
    let filter = args.label.into_iter().fold(Filter::new(), |filter, (name, value)| filter.label(name, value));
    let sandboxes = args.global.settings()?.runner().await?.list(&filter).await?;
    if args.json {
        print::json(&sandboxes.iter().map(object).collect::<Vec<_>>());
    } else if args.quiet {
        sandboxes.iter().for_each(|info| print::out(&info.id));
    } else {
        print::table(["ID", "STATE", "KIND", "RUNS", "AGE", "EXPIRES IN", "LABELS"], sandboxes.iter().map(row));
    }
    Ok(ExitCode::SUCCESS)
}

fn object(info: &SandboxInfo) -> serde_json::Value {
    // A provider's clock is not ours to trust, and the formatter takes only the years 1970 to 9999.
    let time = |time: Option<SystemTime>| {
        let sane = time?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs() < 253_402_300_800;
        sane.then_some(humantime::format_rfc3339_seconds(time?)).map(|text| text.to_string())
    };
    json!({
        "id": info.id,
        "state": info.state,
        "detached": info.detached,
        "image": info.image,
        "profile": info.profile,
        "created": time(info.created),
        "expires": time(info.expires),
        "labels": info.labels,
    })
}

fn row(info: &SandboxInfo) -> [String; 7] {
    let now = SystemTime::now();
    let image = info.image.as_ref().map(|image| image.digest().chars().take(19).collect());
    let labels: Vec<_> = info.labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
    [
        info.id.to_string(),
        json!(info.state).as_str().unwrap_or_default().to_owned(),
        if info.detached { "detached" } else { "owned" }.to_owned(),
        info.profile.clone().or(image).unwrap_or_else(|| "-".to_owned()),
        roughly(info.created.map(|created| now.duration_since(created).unwrap_or_default())),
        roughly(info.expires.map(|expires| expires.duration_since(now).unwrap_or_default())),
        labels.join(","),
    ]
}

fn roughly(duration: Option<Duration>) -> String {
    match duration.map(|duration| duration.as_secs()) {
        None => "-".to_owned(),
        Some(seconds @ ..120) => format!("{seconds}s"),
        Some(seconds @ ..7200) => format!("{}m", seconds / 60),
        Some(seconds @ ..172_800) => format!("{}h", seconds / 3600),
        Some(seconds) => format!("{}d", seconds / 86_400),
    }
}

/// Goes on past what it cannot remove, and fails at the end.
pub(crate) async fn rm(args: RmArgs) -> Result<ExitCode> {
    let settings = args.global.settings()?;
    let mut status = ExitCode::SUCCESS;
    let mut report = |name: &str, removed: Result<()>| match removed {
        Ok(()) => print::out(name),
        Err(error) => {
            print::note(format!("cannot remove {name}: {error:#}"));
            status = ExitCode::FAILURE;
        }
    };

    let mut by_backend = BTreeMap::<_, Vec<_>>::new();
    args.ids.iter().for_each(|id| by_backend.entry(id.backend()).or_default().push(id));
    for (backend, ids) in by_backend {
        let runner = async { settings.clone().set("backend", backend)?.runner().await }.await;
        for id in ids {
            report(&id.to_string(), async { runner.clone()?.destroy(id).await }.await);
        }
    }
    if !args.named_workspace.is_empty() || !args.cache.is_empty() {
        let runner = settings.runner().await?;
        for name in &args.named_workspace {
            report(name, runner.remove_workspace(name).await);
        }
        for key in &args.cache {
            report(key, runner.remove_cache(key).await);
        }
    }
    Ok(status)
}

pub(crate) async fn gc(args: GcArgs) -> Result<ExitCode> {
    let removed = args.global.settings()?.runner().await?.sweep().await?;
    if args.json {
        print::json(&json!({ "removed": removed }));
    } else {
        removed.iter().for_each(print::out);
    }
    Ok(ExitCode::SUCCESS)
}
