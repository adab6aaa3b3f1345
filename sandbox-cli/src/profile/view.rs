//! `list` and `show`.

use sandbox_runner::Result;
use sandbox_runner::catalog::{Catalog, Profile, ProfileStatus, Source};
use serde_json::json;

use super::Context;
use crate::print;

/// Without a backend the profiles are still worth seeing, with their state as `unchecked`.
async fn catalog(cli: &Context) -> Result<Catalog> {
    let catalog = cli.catalog().await?;
    Ok(match cli.runner().await {
        Ok(runner) => catalog.with_runner(runner),
        Err(error) => {
            print::note(format!("images were not looked for: {error}"));
            catalog
        }
    })
}

pub(super) async fn list(cli: &Context) -> Result<()> {
    let statuses = catalog(cli).await?.statuses().await?;
    if cli.json {
        print::json(&statuses);
        return Ok(());
    }
    let rows = statuses.iter().map(|status| {
        let profile = &status.profile;
        let toolchains = Some(profile.toolchains.join(",")).filter(|tags| !tags.is_empty());
        let (memory, cpus) = (or_dash(profile.memory), or_dash(profile.cpus));
        [profile.id.to_string(), state(status), source(profile), or_dash(toolchains), memory, cpus, image(profile)]
    });
    print::table(["ID", "STATE", "SOURCE", "TOOLCHAINS", "MEMORY", "CPUS", "IMAGE"], rows);
    Ok(())
}

pub(super) async fn show(cli: &Context, id: &str) -> Result<()> {
    let catalog = catalog(cli).await?;
    let status = catalog.status(catalog.get(id).await?).await;
    let profile = &status.profile;
    let packages = match &profile.source {
        Source::Base { packages, .. } => packages.join(" "),
        _ => String::new(),
    };
    let cache_env: Vec<_> = profile.cache_env.iter().map(|(name, path)| format!("{name}={path}")).collect();
    let fields = [
        ("id", profile.id.to_string()),
        ("name", profile.name.clone()),
        ("description", profile.description.clone()),
        ("toolchains", profile.toolchains.join(" ")),
        ("source", source(profile)),
        ("packages", packages),
        ("state", state(&status)),
        ("image", or_empty(profile.image.as_ref())),
        ("published", or_empty(profile.published.as_ref())),
        ("memory", or_empty(profile.memory)),
        ("cpus", or_empty(profile.cpus)),
        ("scratch_size", or_empty(profile.scratch_size)),
        ("tmp_size", or_empty(profile.tmp_size)),
        ("shm_size", or_empty(profile.shm_size)),
        ("cache_env", cache_env.join("\n")),
        ("docker_socket", or_empty(profile.docker_socket.then_some("yes: its commands are root on the host"))),
        ("revision", profile.revision.to_string()),
    ];
    let mut text = String::new();
    for (label, value) in &fields {
        for (index, line) in value.lines().enumerate() {
            text += &format!("{:15}{}\n", if index == 0 { label } else { "" }, print::printable(line, "\t"));
        }
    }
    cli.print(&status, text.trim_end());
    Ok(())
}

pub(super) async fn dockerfile(cli: &Context, id: &str) -> Result<()> {
    let catalog = cli.catalog().await?;
    let text = catalog.preview(&catalog.get(id).await?.to_form())?.to_string();
    // A carriage return of its own could hide part of a line from whoever reviews the recipe.
    let shown = print::printable(&text.replace("\r\n", "\n"), "\n\t");
    cli.print(&json!({ "dockerfile": text }), shown.strip_suffix('\n').unwrap_or(&shown));
    Ok(())
}

pub(super) fn saved(cli: &Context, verb: &str, profile: &Profile) {
    let id = &profile.id;
    let next =
        if profile.image.is_none() { format!("; build it with `sandbox profile build {id}`") } else { String::new() };
    cli.print(profile, format!("{verb} {id}{next}"));
}

/// The start of the digest, which is enough to tell images apart.
pub(super) fn image(profile: &Profile) -> String {
    or_dash(profile.image.as_ref().map(short))
}

pub(super) fn short(image: &sandbox_runner::PinnedImage) -> &str {
    &image.digest()[.."sha256:".len() + 12]
}

fn state(status: &ProfileStatus) -> String {
    status.state.to_string().replace('_', " ") + if status.outdated { ", outdated" } else { "" }
}

fn source(profile: &Profile) -> String {
    match &profile.source {
        _ if profile.builtin => "built-in".to_owned(),
        Source::Base { base, packages, .. } if packages.is_empty() => base.to_string(),
        Source::Base { base, packages, .. } => format!("{base} +{}", packages.len()),
        Source::Dockerfile { .. } => "Dockerfile".to_owned(),
        _ => "image".to_owned(),
    }
}

fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}
