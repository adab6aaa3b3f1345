//! `build`, `pull`, `push` and `pin`. Progress goes to stderr and the pinned image to stdout, for scripts.

use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use sandbox_runner::catalog::{BuildOutcome, Catalog, Profile};
use sandbox_runner::{ErrorKind, PinnedImage, Result};
use serde_json::json;

use super::Context;
use crate::print;
use crate::signals::Signals;

fn progress(line: &str) {
    writeln!(std::io::stderr(), "{}", print::printable(line, "\t")).ok();
}

fn print_image(cli: &Context, profile: &Profile, image: Option<&PinnedImage>) {
    cli.print(profile, image.map_or("", PinnedImage::as_str));
}

pub(super) async fn build(cli: &Context, id: &str, no_cache: bool) -> Result<ExitCode> {
    let catalog = cli.catalog_with_images().await?;
    let latest = catalog.builds(id, 1).await?.first().map_or(0, |event| event.sequence);
    let mut signals = Signals::catch()?;
    let has_reported = AtomicBool::new(false);
    let progress = |line: &str| {
        has_reported.store(true, Ordering::Relaxed);
        progress(line);
    };
    let building = async {
        match no_cache {
            true => catalog.rebuild(&cli.actor, id, progress).await,
            false => catalog.build(&cli.actor, id, progress).await,
        }
    };
    let signal = tokio::select! {
        built = building => {
            let profile = built?;
            print_image(cli, &profile, profile.image.as_ref());
            return Ok(ExitCode::SUCCESS);
        }
        signal = signals.next() => signal,
    };
    // A build that has reported nothing may not have begun, and then no record will come.
    let patience = Duration::from_secs(if has_reported.into_inner() { 60 } else { 2 });
    let outcome = tokio::select! {
        outcome = tokio::time::timeout(patience, recorded(&catalog, id, latest)) => outcome.ok().flatten(),
        _ = signals.next() => None,
    };
    print::note(match outcome {
        Some(BuildOutcome::Succeeded) => "the build had already ended, and its image is pinned",
        _ => "the build was cancelled",
    });
    Ok(ExitCode::from(128 + signal.linux_number() as u8))
}

/// A cancelled build is recorded in the background, which the end of the process would cut short.
async fn recorded(catalog: &Catalog, id: &str, after: u64) -> Option<BuildOutcome> {
    let mut events = std::pin::pin!(catalog.watch(after));
    while let Some(Ok(event)) = events.next().await {
        if let Some(build) = event.build.filter(|_| event.profile.as_str() == id) {
            return Some(build.outcome);
        }
    }
    None
}

pub(super) async fn pull(cli: &Context, id: &str) -> Result<()> {
    let profile = cli.catalog_with_images().await?.pull(&cli.actor, id, progress).await?;
    print_image(cli, &profile, profile.image.iter().chain(&profile.published).find(|pin| pin.repository().is_some()));
    Ok(())
}

pub(super) async fn push(cli: &Context, id: &str, tag: &str) -> Result<()> {
    let profile = cli.catalog_with_images().await?.push(&cli.actor, id, tag, progress).await?;
    print_image(cli, &profile, profile.published.as_ref());
    Ok(())
}

pub(super) async fn pin(cli: &Context, tag: &str, pull: bool) -> Result<()> {
    let catalog = cli.catalog_with_images().await?;
    let present = if pull { None } else { Some(catalog.pin(&cli.actor, tag).await) };
    // An image id names no registry to ask.
    let is_absent =
        |error: &sandbox_runner::Error| error.kind() == ErrorKind::ImageMissing && !tag.starts_with("sha256:");
    let image = match present.filter(|pinned| !pinned.as_ref().is_err_and(is_absent)) {
        Some(pinned) => pinned?,
        None => catalog.pull_tag(&cli.actor, tag, progress).await?,
    };
    cli.print(&json!({ "image": image }), &image);
    Ok(())
}
