//! Profiles as a TOML file that a team can keep in git.

use std::{collections::BTreeMap, fmt, io::Read};

use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::Value;
use toml::Spanned;

use super::{Actor, Base, Catalog, Profile, ProfileForm, ProfileId, dockerfile, form::FIELDS, validate};
use crate::{Error, ErrorKind, Problem, Result, util::excerpt};

const FORMAT_VERSION: &str = "1";

/// A file of profiles that has been read. [`Catalog::import`] checks what it says.
///
/// ```
/// # use sandbox_core::catalog::ProfileFile;
/// let file = ProfileFile::parse(r#"
///     [profiles.reports]
///     base = "python"
///     packages = ["poppler-utils"]
///     memory = "1g"
/// "#)?;
/// # Ok::<_, sandbox_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ProfileFile {
    entries: Vec<Entry>,
}

#[derive(Clone, Debug)]
struct Entry {
    id: String,
    form: ProfileForm,
    line: usize,
    field_lines: BTreeMap<String, usize>,
    /// The line of the file that is the Dockerfile's first, where its lines are the file's.
    dockerfile_line: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: Option<IgnoredAny>,
    #[serde(default)]
    profiles: BTreeMap<Spanned<String>, BTreeMap<Spanned<String>, toml::Value>>,
}

/// Read first and alone, so that a later format is not reported as a list of unknown keys.
#[derive(Deserialize)]
struct Header {
    version: Option<Spanned<IgnoredAny>>,
}

/// What an import does to one profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ImportOutcome {
    /// It is new.
    Created,
    /// It differed from the file.
    Updated,
    /// It was already as the file says.
    Unchanged,
}

impl fmt::Display for ImportOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One profile of an import.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Imported {
    /// What the import does to it.
    pub outcome: ImportOutcome,
    /// The profile afterwards.
    pub profile: Profile,
}

impl ProfileFile {
    /// The longest file that is accepted, in bytes.
    pub const MAX_LEN: usize = 4 << 20;

    /// Reads the TOML. A byte order mark and CRLF line ends make no difference.
    pub fn parse(bytes: impl AsRef<[u8]>) -> Result<Self> {
        let bytes = bytes.as_ref();
        if bytes.len() > Self::MAX_LEN {
            return Err(Error::new(ErrorKind::TooLarge, "a file of profiles may take 4 MiB; split it"));
        }
        let fault = |line, message: String| Error::from_problems(vec![Problem::new(message).at_line(line)]);
        let text = str::from_utf8(bytes).map_err(|error| {
            let line = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
            fault(line, "the text is not UTF-8; save the file as UTF-8".into())
        })?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let line_ends: Vec<_> = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let line_at = |offset: usize| 1 + line_ends.partition_point(|end| *end < offset);
        let malformed = |error: toml::de::Error| {
            let line = line_at(error.span().map_or(0, |span| span.start));
            let remedy = match text.lines().nth(line - 1).is_some_and(|line| line.contains('\u{a0}')) {
                true => "the line has a no-break space, so type a plain one",
                false => "this must be TOML with a [profiles.ID] table for each profile",
            };
            fault(line, format!("{}; {remedy}", error.message()))
        };

        let Header { version } = toml::from_str(&text).map_err(malformed)?;
        if let Some(version) = version {
            let written = text[version.span()].trim_matches(['"', '\'']);
            if written != FORMAT_VERSION {
                let message =
                    format!("this release reads version {FORMAT_VERSION}, not {}; upgrade it", excerpt(written));
                return Err(fault(line_at(version.span().start), message));
            }
        }
        let Document { profiles, .. } = toml::from_str(&text).map_err(malformed)?;
        let mut entries = Vec::new();
        for (id, fields) in profiles {
            let (line, id) = (line_at(id.span().start), id.into_inner());
            let form = ProfileForm::new(&id);
            let mut entry = Entry { id, form, line, field_lines: BTreeMap::new(), dockerfile_line: None };
            for (field, value) in fields {
                if let (dockerfile::FIELD, Some(recipe)) = (field.get_ref().as_str(), value.as_str()) {
                    let written = text[field.span().end..].trim_start_matches([' ', '\t', '=']);
                    let body = written.trim_start_matches(['\'', '"']);
                    let lines = body.strip_prefix('\n').unwrap_or(body);
                    entry.dockerfile_line = lines.starts_with(recipe).then(|| line_at(text.len() - lines.len()));
                }
                entry.field_lines.insert(field.get_ref().clone(), line_at(field.span().start));
                entry.form = entry.form.set(field.get_ref(), to_json(value));
            }
            entries.push(entry);
        }
        entries.sort_by_key(|entry| entry.line);
        Ok(Self { entries })
    }

    /// Like [`parse`](Self::parse), and reads at most one byte more than [`MAX_LEN`](Self::MAX_LEN).
    pub fn read(source: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        let reading = source.take(Self::MAX_LEN as u64 + 1).read_to_end(&mut bytes);
        reading.map_err(|error| Error::io("cannot read the file of profiles", error))?;
        Self::parse(bytes)
    }
}

/// JSON has no `inf` or `nan`, and as nulls they would count as absent.
fn to_json(value: toml::Value) -> Value {
    match value {
        toml::Value::Float(number) if !number.is_finite() => number.to_string().into(),
        value => serde_json::json!(value),
    }
}

impl Entry {
    /// Moves a problem of the form to its place in the file.
    fn locate(&self, problem: &Problem) -> Problem {
        let field = problem.field.as_deref().unwrap_or("id");
        let field_line = self.field_lines.get(field).copied().unwrap_or(self.line);
        let (line, message) = match (problem.line, self.dockerfile_line) {
            (Some(line), Some(first)) => (first + line - 1, problem.message.clone()),
            (Some(line), None) => (field_line, format!("on line {line} of the Dockerfile, {}", problem.message)),
            (None, _) => (field_line, problem.message.clone()),
        };
        let id: String = self.id.chars().take(64).flat_map(char::escape_debug).collect();
        Problem::new(message).in_field(format!("profiles.{id}.{field}")).at_line(line)
    }
}

impl Catalog {
    /// What [`import`](Self::import) would do, or every fault of the file with its line. Nothing changes.
    pub async fn check_import(&self, file: &ProfileFile) -> Result<Vec<Imported>> {
        let (mut plan, mut problems) = (Vec::new(), Vec::new());
        for entry in &file.entries {
            match self.plan(entry).await {
                Ok((_, imported)) => plan.push(imported),
                Err(error) if error.problems().is_empty() => return Err(error),
                Err(error) => problems.extend(error.problems().iter().map(|problem| entry.locate(problem))),
            }
        }
        problems.sort_by_key(|problem| problem.line);
        if problems.is_empty() { Ok(plan) } else { Err(Error::from_problems(problems)) }
    }

    /// Makes the file's profiles be as it says, and leaves the others alone.
    ///
    /// A file with any fault changes nothing. A profile whose recipe is unchanged keeps its image, so importing
    /// twice is harmless, and completes an import that was interrupted.
    pub async fn import(&self, actor: &Actor, file: &ProfileFile) -> Result<Vec<Imported>> {
        actor.require_writer()?;
        self.check_import(file).await?;
        let mut done = Vec::new();
        for entry in &file.entries {
            done.push(loop {
                let (current, Imported { outcome, profile }) = self.plan(entry).await?;
                if let Some(profile) = self.save(actor, current.as_ref(), profile).await? {
                    break Imported { outcome, profile };
                }
            });
        }
        Ok(done)
    }

    /// The TOML that [`import`](Self::import) reads: these profiles, or with no ids, all of them.
    ///
    /// Of a built-in profile it has only what was changed. Built images are left out, as they belong to one daemon.
    pub async fn export(&self, ids: &[&str]) -> Result<String> {
        for id in ids {
            self.get(id).await?;
        }
        let mut text = format!("version = {FORMAT_VERSION}\n");
        for profile in self.list().await?.iter().filter(|each| ids.is_empty() || ids.contains(&each.id.as_str())) {
            let implied = match profile.id.as_str().parse::<Base>() {
                Ok(base) if profile.builtin => base.profile().to_form(),
                _ => ProfileForm::new(profile.id.as_str()).name(profile.id.as_str()),
            };
            let mut form = profile.to_form();
            for (name, path) in implied.get("cache_env").and_then(Value::as_object).into_iter().flatten() {
                if profile.cache_env.get(name).is_some_and(|own| path == own) {
                    form = form.cache_env(name, "");
                }
            }
            let said = FIELDS.iter().filter(|field| form.get(field) != implied.get(field));
            let lines: String = said.filter_map(|field| Some(assignment(field, form.get(field)?))).collect();
            if !lines.is_empty() || !ids.is_empty() {
                text += &format!("\n[profiles.{}]\n{lines}", profile.id);
            }
        }
        Ok(text)
    }

    async fn plan(&self, entry: &Entry) -> Result<(Option<Profile>, Imported)> {
        if entry.form.0.get("id").is_none_or(|id| *id != *entry.id) {
            return Err(super::field_error("id", "the table's name is the id; remove this key"));
        }
        let current = self.store.get(&entry.id.parse::<ProfileId>()?).await?;
        let profile = validate::profile(&entry.form, current.as_ref(), &self.config)?;
        let outcome = match &current {
            None => ImportOutcome::Created,
            Some(current) if *current == profile => ImportOutcome::Unchanged,
            Some(_) => ImportOutcome::Updated,
        };
        Ok((current, Imported { outcome, profile }))
    }
}

fn assignment(field: &str, value: &Value) -> String {
    let is_literal = |text: &&str| {
        text.ends_with('\n')
            && !text.contains("'''")
            && !text.contains(|c: char| c.is_control() && c != '\n' && c != '\t')
    };
    // A literal string keeps a Dockerfile's backslashes and lines as they are.
    match value.as_str().filter(is_literal) {
        Some(text) => format!("{field} = '''\n{text}'''\n"),
        None => toml::Value::try_from(value).map(|value| format!("{field} = {value}\n")).unwrap_or_default(),
    }
}
