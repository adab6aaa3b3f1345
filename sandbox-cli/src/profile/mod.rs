//! `sandbox profile`: the catalogue of environments.

mod fields;
mod files;
mod history;
mod images;
mod view;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Subcommand, ValueHint};
use sandbox_runner::catalog::{Actor, Catalog, ProfileForm};
use sandbox_runner::{BackendKind, Result, Runner};
use serde_json::json;

use self::fields::{Changes, Fields};
use crate::print;
use crate::select::Global;

const AFTER_HELP: &str = "\
Examples:
  sandbox profile add reports --base python --packages poppler-utils --memory 1g
  sandbox profile build reports
  sandbox run --backend docker --profile reports -- pdftotext -v

Images are looked for on the chosen backend, and on Docker where that is the host.";

#[derive(Debug, clap::Args)]
#[command(after_help = AFTER_HELP)]
pub(crate) struct Args {
    #[command(flatten)]
    global: Global,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// List the profiles, and whether each can run
    #[command(alias = "ls")]
    List,
    /// Show one profile
    Show {
        /// The profile
        id: String,
        /// Print only the Dockerfile that it is built from
        #[arg(long)]
        dockerfile: bool,
    },
    /// Add a profile: give one of --base, --dockerfile and --image
    Add {
        /// Its name: lower-case letters, digits and hyphens
        id: String,
        #[command(flatten)]
        fields: Fields,
    },
    /// Change some of a profile's settings; a new recipe needs a new build
    Edit {
        /// The profile
        id: String,
        #[command(flatten)]
        changes: Changes,
    },
    /// Delete a profile; its history and its images stay
    Rm {
        /// The profile
        id: String,
    },
    /// Build a profile's image, check that it runs, and pin it
    Build {
        /// The profile
        id: String,
        /// Run every step again, so that packages get their updates
        #[arg(long)]
        no_cache: bool,
    },
    /// Fetch a profile's external or pushed image by its digest
    Pull {
        /// The profile
        id: String,
    },
    /// Publish a profile's image, so that other machines, E2B and Kubernetes can run it
    Push {
        /// The profile
        id: String,
        /// Where to, such as registry.example.com/team/node:1
        tag: String,
    },
    /// Print the digest that a tag points to, fetching the image if it is absent
    Pin {
        /// An image, such as node:22
        tag: String,
        /// Ask the registry even if the tag is present
        #[arg(long)]
        pull: bool,
    },
    /// Check a Dockerfile, or a .toml file of profiles; exits with 1 if it has problems
    Check {
        /// The file, or - for a Dockerfile on stdin
        #[arg(value_hint = ValueHint::FilePath)]
        file: PathBuf,
    },
    /// Add and update the profiles of a TOML file
    Import {
        /// The file, or - for stdin
        #[arg(value_hint = ValueHint::FilePath)]
        file: PathBuf,
        /// Say what would change, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Print profiles as TOML for `import`
    Export {
        /// The profiles [default: all]
        ids: Vec<String>,
    },
    /// Show who changed and built what
    Log(history::Args),
}

pub(crate) async fn run(args: Args) -> Result<ExitCode> {
    let cli = Context { global: args.global, json: args.json, actor: Actor::writer(user_name()) };
    match args.action {
        Action::List => view::list(&cli).await?,
        Action::Show { id, dockerfile: false } => view::show(&cli, &id).await?,
        Action::Show { id, dockerfile: true } => view::dockerfile(&cli, &id).await?,
        Action::Add { id, fields } => {
            let form = fields.load()?.apply(ProfileForm::new(id));
            view::saved(&cli, "added", &cli.catalog().await?.create(&cli.actor, form).await?);
        }
        Action::Edit { id, changes } => {
            let (changes, catalog) = (changes.load()?, cli.catalog().await?);
            changes.check(&catalog.get(&id).await?)?;
            view::saved(&cli, "saved", &catalog.edit(&cli.actor, &id, |form| changes.apply(form)).await?);
        }
        Action::Rm { id } => {
            cli.catalog().await?.delete(&cli.actor, &id, None).await?;
            cli.print(&json!({ "deleted": id }), format!("deleted {id}"));
        }
        Action::Build { id, no_cache } => return images::build(&cli, &id, no_cache).await,
        Action::Pull { id } => images::pull(&cli, &id).await?,
        Action::Push { id, tag } => images::push(&cli, &id, &tag).await?,
        Action::Pin { tag, pull } => images::pin(&cli, &tag, pull).await?,
        Action::Check { file } => return files::check(&cli, &file).await,
        Action::Import { file, dry_run } => files::import(&cli, &file, dry_run).await?,
        Action::Export { ids } => files::export(&cli, &ids).await?,
        Action::Log(args) => history::run(&cli, args).await?,
    }
    Ok(ExitCode::SUCCESS)
}

struct Context {
    global: Global,
    json: bool,
    /// Whoever can write the catalogue's file is a writer anyway.
    actor: Actor,
}

impl Context {
    /// The catalogue without a backend, so that editing works while the daemon is down.
    async fn catalog(&self) -> Result<Catalog> {
        self.global.settings()?.catalog().await
    }

    async fn runner(&self) -> Result<Runner> {
        let settings = self.global.settings()?;
        match settings.backend() {
            None | Some(BackendKind::Host) if self.global.backend.is_none() => {
                settings.set("backend", BackendKind::Docker.as_str())?.runner().await
            }
            _ => settings.runner().await,
        }
    }

    async fn catalog_with_images(&self) -> Result<Catalog> {
        Ok(self.catalog().await?.with_runner(self.runner().await?))
    }

    fn print(&self, value: &impl serde::Serialize, text: impl std::fmt::Display) {
        if self.json { print::json(value) } else { print::out(text) }
    }
}

fn user_name() -> String {
    let mut named =
        ["SUDO_USER", "USER", "LOGNAME", "USERNAME"].into_iter().filter_map(|name| std::env::var(name).ok());
    let usable = |name: &String| (1..=256).contains(&name.len()) && !name.contains(char::is_control);
    named.find(usable).unwrap_or_else(|| "command line".to_owned())
}
