//! From a form to a profile, or to everything that is wrong with it.

use std::{collections::BTreeMap, str::FromStr};

use serde_json::Value;

use super::{
    Base, CatalogConfig, Dockerfile, Profile, ProfileForm, ProfileId, Source, dockerfile, form::FIELDS,
    packages::is_package_name, spelling,
};
use crate::{Cpus, Env, Error, PinnedImage, Problem, Result, util::excerpt};

pub(super) const MAX_NAME: usize = 100;
pub(super) const MAX_DESCRIPTION: usize = 2000;
pub(super) const MAX_TOOLCHAINS: usize = 32;
pub(super) const MAX_PACKAGES: usize = 100;
const MAX_CACHE_VARIABLES: usize = 64;
const MAX_CACHE_TEXT: usize = 256;

/// The profile that `form` describes. Where it replaces `current` with the same recipe, it keeps that one's image.
pub(super) fn profile(form: &ProfileForm, current: Option<&Profile>, config: &CatalogConfig) -> Result<Profile> {
    let mut reader = Reader { form, problems: Vec::new() };
    reader.unknown_fields();
    let id = reader.id(current);
    let mut profile = match current {
        Some(current) if current.builtin => reader.builtin(current),
        _ => reader.custom(id),
    };
    reader.resources(&mut profile, config);
    if profile.docker_socket && !config.allow_docker_socket && !current.is_some_and(|current| current.docker_socket) {
        let message = "the Docker socket is root on the host, and this installation does not allow it; \
                       an administrator can set `allow_docker_socket`";
        reader.refuse("docker_socket", message);
    }
    if let Some(current) = current {
        profile.revision = current.revision;
        if profile.source == current.source && (profile.source != Source::Image || profile.image == current.image) {
            profile.image.clone_from(&current.image);
            profile.published.clone_from(&current.published);
            profile.built_from.clone_from(&current.built_from);
        }
    }
    reader.finish(profile)
}

/// Only the source of a form, whose other fields may be unfinished.
pub(super) fn source(form: &ProfileForm) -> Result<Source> {
    let mut reader = Reader { form, problems: Vec::new() };
    reader.unknown_fields();
    let (source, _) = reader.source();
    reader.finish(source)
}

/// Notes each fault and carries on with a stand-in, which [`finish`](Self::finish) then never returns.
struct Reader<'a> {
    form: &'a ProfileForm,
    problems: Vec<Problem>,
}

impl<'a> Reader<'a> {
    fn refuse(&mut self, field: &str, message: impl Into<String>) {
        self.problems.push(Problem::new(message).in_field(field));
    }

    fn accept<T>(&mut self, field: &str, result: Result<T>) -> Option<T> {
        match &result {
            Err(error) if error.problems().is_empty() => self.refuse(field, error.to_string()),
            Err(error) => self.problems.extend_from_slice(error.problems()),
            Ok(_) => {}
        }
        result.ok()
    }

    fn finish<T>(self, value: T) -> Result<T> {
        if self.problems.is_empty() { Ok(value) } else { Err(Error::from_problems(self.problems)) }
    }

    fn unknown_fields(&mut self) {
        for field in self.form.0.keys().filter(|field| !FIELDS.contains(&field.as_str())).take(20) {
            let name: String = field.chars().take(64).flat_map(char::escape_debug).collect();
            self.refuse(&name, format!("a profile has no such field; {}", spelling::suggestion(field, &FIELDS)));
        }
    }

    fn text(&mut self, field: &str) -> Option<&'a str> {
        let text = self.form.get(field)?.as_str();
        if text.is_none() {
            self.refuse(field, "this must be text; put it in quotes");
        }
        text
    }

    fn parsed<T: FromStr<Err = Error>>(&mut self, field: &str) -> Option<T> {
        let result = match self.form.get(field)? {
            Value::Number(number) => number.to_string().parse(),
            _ => self.text(field)?.trim().parse(),
        };
        self.accept(field, result)
    }

    fn prose(&mut self, field: &str, limit: usize, allowed_controls: &str) -> Option<String> {
        let text = self.text(field)?.trim().replace("\r\n", "\n");
        if text.chars().count() > limit {
            self.refuse(field, format!("this is longer than {limit} characters; shorten it"));
        } else if text.contains(|c: char| c.is_control() && !allowed_controls.contains(c)) {
            self.refuse(field, "this has a control character or a line break; remove it");
        }
        Some(text).filter(|text| !text.is_empty())
    }

    /// A list of names like a package's, without repeats.
    fn names(&mut self, field: &str, limit: usize) -> Vec<String> {
        let mut names = Vec::new();
        match self.form.get(field) {
            None => {}
            Some(Value::Array(items)) if items.len() > limit => {
                self.refuse(field, format!("there may be {limit} of these; drop some"));
            }
            Some(Value::Array(items)) => {
                for item in items {
                    match item.as_str().filter(|name| is_package_name(name)) {
                        Some(name) if names.iter().any(|known| known == name) => {}
                        Some(name) => names.push(name.to_owned()),
                        None => {
                            let shown = excerpt(&item.as_str().map_or_else(|| item.to_string(), str::to_owned));
                            let rule = "start with a lower-case letter or digit, and go on with those and `.+_-`";
                            self.refuse(field, format!("{shown} is not a name; {rule}"));
                        }
                    }
                }
            }
            Some(_) => self.refuse(field, "this must be a list, like [\"one\", \"two\"]"),
        }
        names
    }

    fn id(&mut self, current: Option<&Profile>) -> ProfileId {
        let given = self.parsed::<ProfileId>("id");
        match current {
            Some(current) if given.as_ref().is_some_and(|id| *id != current.id) => {
                self.refuse("id", "an id cannot change; add a profile with the new one");
            }
            None if self.form.get("id").is_none() => self.refuse("id", "a profile needs an id, like `node-22`"),
            _ => {}
        }
        current.map(|current| current.id.clone()).or(given).unwrap_or_else(|| ProfileId::of(Base::Base))
    }

    fn custom(&mut self, id: ProfileId) -> Profile {
        let name = self.prose("name", MAX_NAME, "").unwrap_or_else(|| id.to_string());
        let description = self.prose("description", MAX_DESCRIPTION, "\n\t").unwrap_or_default();
        let toolchains = self.names("toolchains", MAX_TOOLCHAINS);
        let (source, image) = self.source();
        let docker_socket = self.form.get("docker_socket").map_or(Some(false), Value::as_bool).unwrap_or_else(|| {
            self.refuse("docker_socket", "this must be true or false, without quotes");
            false
        });
        Profile { name, description, toolchains, image, docker_socket, ..Profile::bare(id, source) }
    }

    /// The profile as shipped, so that a resource which the form leaves out returns to its shipped value.
    fn builtin(&mut self, current: &Profile) -> Profile {
        let fixed = current.to_form();
        for field in
            ["name", "description", "toolchains", "base", "packages", "image", "docker_socket", dockerfile::FIELD]
        {
            if self.form.get(field).is_some_and(|value| *value != false && Some(value) != fixed.get(field)) {
                let remedy = format!("add a profile with `base = \"{}\"` instead", current.id);
                self.refuse(field, format!("only the limits and cache_env of a built-in profile can change; {remedy}"));
            }
        }
        current.id.as_str().parse().map_or_else(|_| current.clone(), Base::profile)
    }

    fn source(&mut self) -> (Source, Option<PinnedImage>) {
        let given: Vec<_> =
            ["base", dockerfile::FIELD, "image"].into_iter().filter(|field| self.form.get(field).is_some()).collect();
        match given[..] {
            [] => self.refuse("base", "a profile needs a source; give one of base, dockerfile_override and image"),
            [_] => {}
            [first, ref others @ ..] => others.iter().for_each(|field| {
                let why =
                    if *field == "image" { "a recipe gets its image by being built" } else { "there is one source" };
                self.refuse(field, format!("this cannot go with {first}, as {why}; remove one of the two"));
            }),
        }
        let base = self.parsed("base");
        let mut packages = self.names("packages", MAX_PACKAGES);
        packages.sort();
        if self.form.get("packages").is_some() && !given.contains(&"base") {
            self.refuse("packages", "packages are installed on a base; give one, or remove them");
        }
        let text = self.text(dockerfile::FIELD).filter(|text| self.accept("", Dockerfile::parse(text)).is_some());
        let source = match (base, text) {
            (Some(base), _) => Source::Base { base, packages },
            (None, Some(text)) => Source::Dockerfile { dockerfile_override: text.to_owned() },
            (None, None) => Source::Image,
        };
        (source, self.parsed("image"))
    }

    fn resources(&mut self, profile: &mut Profile, config: &CatalogConfig) {
        let before = self.problems.len();
        profile.memory = self.parsed("memory").or(profile.memory);
        profile.cpus = self.parsed("cpus").or(profile.cpus);
        profile.scratch_size = self.parsed("scratch_size").or(profile.scratch_size);
        profile.tmp_size = self.parsed("tmp_size").or(profile.tmp_size);
        profile.shm_size = self.parsed("shm_size").or(profile.shm_size);
        if self.problems.len() == before
            && let Err(error) = profile.limits_over(config.limits()).with_defaults(Cpus::cores(1))
        {
            for problem in error.problems() {
                let limit = problem.field.as_deref().unwrap_or("memory");
                self.refuse(FIELDS.iter().find(|field| field.starts_with(limit)).unwrap_or(&limit), &problem.message);
            }
        }
        if let Some(variables) = self.form.get("cache_env") {
            // A built-in profile starts with its shipped variables, which count towards the limit.
            profile.cache_env.extend(self.cache_env(variables));
            if profile.cache_env.len() > MAX_CACHE_VARIABLES {
                let message = format!("there may be {MAX_CACHE_VARIABLES} with the shipped ones; drop some");
                self.refuse("cache_env", message);
            }
        }
    }

    fn cache_env(&mut self, variables: &Value) -> BTreeMap<String, String> {
        let mut checked = BTreeMap::new();
        let Some(variables) = variables.as_object().filter(|variables| variables.len() <= MAX_CACHE_VARIABLES) else {
            let example = "like { NPM_CONFIG_CACHE = \"/cache/npm\" }";
            self.refuse(
                "cache_env",
                format!("this must be a table of up to {MAX_CACHE_VARIABLES} variables, {example}"),
            );
            return checked;
        };
        for (name, value) in variables {
            if self.accept("cache_env", Env::from_iter([(name, "")]).check()).is_none() {
                continue;
            }
            match value.as_str().and_then(cache_path).filter(|path| name.len() + path.len() <= MAX_CACHE_TEXT) {
                Some(path) => drop(checked.insert(name.clone(), path)),
                None => {
                    let rule =
                        format!("one path under /cache, like `/cache/npm`, in {MAX_CACHE_TEXT} bytes with its name");
                    self.refuse("cache_env", format!("{} must be {rule}", excerpt(name)));
                }
            }
        }
        checked
    }
}

/// The path without `.`, `..` and repeated slashes, if that lies under `/cache`.
///
/// A colon is refused because tools read it as the start of a second path.
fn cache_path(path: &str) -> Option<String> {
    let mut parts = Vec::new();
    for part in path.trim().strip_prefix('/')?.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ if part.contains(|c: char| c.is_control() || c == ':') => return None,
            _ => parts.push(part),
        }
    }
    (parts.first() == Some(&"cache")).then(|| format!("/{}", parts.join("/")))
}
