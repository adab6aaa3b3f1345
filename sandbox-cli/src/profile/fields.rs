//! The flags that fill in a profile. Their values go to the catalogue as text, which checks them all together.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use sandbox_runner::catalog::{Dockerfile, Profile, ProfileForm};
use sandbox_runner::util::excerpt;
use sandbox_runner::{Error, Problem, Result};
use serde_json::Value;

#[derive(Debug, Args)]
pub(super) struct Fields {
    /// Build on this base: base, node, python or browser-e2e
    #[arg(long)]
    base: Option<String>,
    /// The packages to install on the base
    #[arg(long, alias = "package", value_name = "A,B", value_delimiter = ',')]
    packages: Option<Vec<String>>,
    /// Build from this Dockerfile, or - for stdin
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    dockerfile: Option<PathBuf>,
    /// Run this image, given by its digest (see `sandbox profile pin`)
    #[arg(long, value_name = "PINNED")]
    image: Option<String>,
    /// A title for people
    #[arg(long)]
    name: Option<String>,
    /// What the profile is for
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// Tags such as node,browser
    #[arg(long, alias = "toolchain", value_name = "A,B", value_delimiter = ',')]
    toolchains: Option<Vec<String>>,
    /// Limit memory, such as 512m or 2g
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Limit CPU time, such as 0.5 or 2
    #[arg(long, value_name = "COUNT")]
    cpus: Option<String>,
    /// The size of /scratch
    #[arg(long, alias = "scratch", value_name = "SIZE")]
    scratch_size: Option<String>,
    /// The size of /tmp
    #[arg(long, alias = "tmp", value_name = "SIZE")]
    tmp_size: Option<String>,
    /// The size of /dev/shm
    #[arg(long, alias = "shm", value_name = "SIZE")]
    shm_size: Option<String>,
    /// Point a variable at a path under /cache; an empty path removes it (repeatable)
    #[arg(long, value_name = "K=PATH", value_parser = assignment)]
    cache_env: Vec<(String, String)>,
    /// Hand the Docker socket, which is root on the host, to its sandboxes
    #[arg(long)]
    docker_socket: bool,
    #[arg(skip)]
    dockerfile_text: Option<String>,
}

#[derive(Debug, Args)]
pub(super) struct Changes {
    #[command(flatten)]
    fields: Fields,
    /// Install these packages as well
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    add_packages: Vec<String>,
    /// No longer install these packages
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    remove_packages: Vec<String>,
    /// Clear these fields, such as memory, docker_socket or, to change the source, base,packages
    #[arg(long, value_name = "FIELD,FIELD", value_delimiter = ',')]
    unset: Vec<String>,
}

fn assignment(text: &str) -> Result<(String, String)> {
    let malformed = || Error::invalid(format!("{} is not like NPM_CONFIG_CACHE=/cache/npm", excerpt(text)));
    text.split_once('=').map(|(name, path)| (name.to_owned(), path.to_owned())).ok_or_else(malformed)
}

fn names(items: &[String]) -> impl Iterator<Item = &str> {
    items.iter().map(|item| item.trim()).filter(|item| !item.is_empty())
}

fn packages(form: &ProfileForm) -> impl Iterator<Item = &str> {
    form.get("packages").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

impl Fields {
    /// Reads the Dockerfile, once, since [`Self::apply`] may be called again.
    pub(super) fn load(self) -> Result<Self> {
        let read = |path: &PathBuf| Dockerfile::read(super::files::open(path)?).map(|text| text.to_string());
        Ok(Self { dockerfile_text: self.dockerfile.as_ref().map(read).transpose()?, ..self })
    }

    pub(super) fn apply(&self, mut form: ProfileForm) -> ProfileForm {
        let texts = [
            ("base", &self.base),
            ("dockerfile_override", &self.dockerfile_text),
            ("image", &self.image),
            ("name", &self.name),
            ("description", &self.description),
            ("memory", &self.memory),
            ("cpus", &self.cpus),
            ("scratch_size", &self.scratch_size),
            ("tmp_size", &self.tmp_size),
            ("shm_size", &self.shm_size),
        ];
        for (field, text) in texts {
            form = text.iter().fold(form, |form, text| form.set(field, text.as_str()));
        }
        form = self.packages.iter().fold(form, |form, packages| form.packages(names(packages)));
        form = self.toolchains.iter().fold(form, |form, tags| form.toolchains(names(tags)));
        form = self.cache_env.iter().fold(form, |form, (name, path)| form.cache_env(name, path));
        if self.docker_socket { form.docker_socket(true) } else { form }
    }
}

impl Changes {
    pub(super) fn load(self) -> Result<Self> {
        Ok(Self { fields: self.fields.load()?, ..self })
    }

    /// Refuses to remove a package that the profile does not list, since it would stay in the image unnoticed.
    pub(super) fn check(&self, profile: &Profile) -> Result<()> {
        let form = self.fields.apply(profile.to_form());
        let unlisted = names(&self.remove_packages).filter(|name| packages(&form).all(|listed| listed != *name));
        let problem = |name| {
            let remedy = format!("`sandbox profile show {}` lists those that can be removed", profile.id);
            Problem::new(format!("{} is not among its packages; {remedy}", excerpt(name))).in_field("packages")
        };
        let problems: Vec<_> = unlisted.map(problem).collect();
        if problems.is_empty() { Ok(()) } else { Err(Error::from_problems(problems)) }
    }

    pub(super) fn apply(&self, form: ProfileForm) -> ProfileForm {
        let cleared = names(&self.unset).fold(form, |form, flag| match flag {
            "dockerfile" => form.unset("dockerfile_override"),
            _ => form.unset(&flag.replace('-', "_")),
        });
        let form = self.fields.apply(cleared);
        let kept = packages(&form).filter(|package| names(&self.remove_packages).all(|removed| removed != *package));
        let packages: Vec<_> = kept.chain(names(&self.add_packages)).map(str::to_owned).collect();
        form.packages(packages)
    }
}
