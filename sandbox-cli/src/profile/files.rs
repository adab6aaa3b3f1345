//! `check`, `import` and `export`.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::ExitCode;

use sandbox_runner::catalog::{Dockerfile, ProfileFile};
use sandbox_runner::{Error, Problem, Result};
use serde_json::json;

use super::{Context, view};
use crate::print;

pub(super) fn open(path: &Path) -> Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(std::io::stdin()));
    }
    Ok(Box::new(File::open(path).map_err(|error| Error::io(format!("cannot open {}", path.display()), error))?))
}

pub(super) async fn check(cli: &Context, path: &Path) -> Result<ExitCode> {
    let is_toml = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"));
    let verdict = if is_toml {
        // The settings' own faults must not pass for the file's.
        let catalog = cli.catalog().await?;
        async { catalog.check_import(&read(path)?).await.map(drop) }.await
    } else {
        Dockerfile::read(open(path)?).map(drop)
    };
    let mut problems = match verdict {
        Ok(()) => Vec::new(),
        Err(error) if error.problems().is_empty() => return Err(error),
        Err(error) => error.problems().to_vec(),
    };
    if !is_toml {
        problems.iter_mut().for_each(|problem| problem.field = None);
    }
    let describe = |Problem { field, line, message, .. }: &Problem| {
        let field = field.as_ref().map_or_else(String::new, |field| format!("{field}: "));
        print::printable(&format!("{}:{}: {field}{message}", path.display(), line.unwrap_or(1)), "")
    };
    let lines = problems.iter().map(describe).reduce(|all, next| format!("{all}\n{next}"));
    cli.print(&json!({ "problems": problems }), lines.unwrap_or_else(|| "no problems".to_owned()));
    Ok(if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn read(path: &Path) -> Result<ProfileFile> {
    ProfileFile::read(open(path)?)
}

pub(super) async fn import(cli: &Context, path: &Path, dry_run: bool) -> Result<()> {
    let (file, catalog) = (read(path)?, cli.catalog().await?);
    let imported = if dry_run { catalog.check_import(&file).await? } else { catalog.import(&cli.actor, &file).await? };
    if cli.json {
        print::json(&imported);
    } else if imported.is_empty() {
        print::note("the file has no [profiles.ID] table, so there is nothing to import");
    } else {
        let rows = imported
            .iter()
            .map(|each| [each.profile.id.to_string(), each.outcome.to_string(), view::image(&each.profile)]);
        print::table(["ID", if dry_run { "WOULD BE" } else { "OUTCOME" }, "IMAGE"], rows);
    }
    Ok(())
}

pub(super) async fn export(cli: &Context, ids: &[String]) -> Result<()> {
    let text = cli.catalog().await?.export(&ids.iter().map(String::as_str).collect::<Vec<_>>()).await?;
    cli.print(&json!({ "toml": text }), text.trim_end_matches('\n'));
    Ok(())
}
