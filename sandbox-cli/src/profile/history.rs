//! `log`: the audit log and the history of builds.

use futures::TryStreamExt;
use sandbox_runner::catalog::{AuditEvent, Catalog};
use sandbox_runner::{Error, ErrorKind, Result};

use super::{Context, view};
use crate::print;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Only this profile's events
    id: Option<String>,
    /// Keep printing events as they happen; with --json, one object a line
    #[arg(long, short)]
    follow: bool,
    /// Print the end of the output of the profile's latest build
    #[arg(long, requires = "id", conflicts_with = "follow")]
    last_build: bool,
}

pub(super) async fn run(cli: &Context, args: Args) -> Result<()> {
    let catalog = cli.catalog().await?;
    if let (Some(id), true) = (&args.id, args.last_build) {
        return last_build(cli, &catalog, id).await;
    }
    let is_wanted = |event: &AuditEvent| args.id.as_ref().is_none_or(|id| id == event.profile.as_str());
    if args.follow {
        let mut events = std::pin::pin!(catalog.watch(0));
        while let Some(event) = events.try_next().await? {
            if is_wanted(&event) {
                cli.print(&event, print::printable(row(&event).join("  ").trim_end(), ""));
            }
        }
        return Ok(());
    }
    let (mut events, mut after) = (Vec::new(), 0);
    loop {
        let page = catalog.audit(after, usize::MAX).await?;
        let Some(last) = page.last() else { break };
        after = last.sequence;
        events.extend(page.into_iter().filter(is_wanted));
    }
    // A deleted profile still has a history, so only an id with none is unknown.
    if let (Some(id), true) = (&args.id, events.is_empty()) {
        catalog.get(id).await?;
    }
    if cli.json {
        print::json(&events);
    } else {
        print::table(["#", "TIME", "ACTOR", "EVENT", "PROFILE", "DETAIL"], events.iter().map(row));
    }
    Ok(())
}

async fn last_build(cli: &Context, catalog: &Catalog, id: &str) -> Result<()> {
    let never =
        || Error::new(ErrorKind::NotFound, format!("`{id}` has had no build; run `sandbox profile build {id}`"));
    let build = catalog.builds(id, 1).await?.pop().and_then(|event| event.build).ok_or_else(never)?;
    let ending =
        build.error.as_ref().map_or_else(|| build.outcome.to_string(), |why| format!("{}: {why}", build.outcome));
    cli.print(&build, print::printable(&format!("{}{ending}", build.log), "\n\t"));
    Ok(())
}

fn row(event: &AuditEvent) -> [String; 6] {
    let image = event.image.as_ref().map_or("", view::short);
    let detail = match &event.build {
        Some(build) => format!("{} in {:.1} s {image}", build.outcome, build.duration_ms as f64 / 1000.0),
        None if event.changed.is_empty() => image.to_owned(),
        None => event.changed.join(", "),
    };
    [
        event.sequence.to_string(),
        humantime::format_rfc3339_seconds(event.time).to_string(),
        event.actor.clone(),
        event.kind.to_string().replace("sandbox.profile.", ""),
        event.profile.to_string(),
        detail,
    ]
}
