//! A profile as someone filled it in.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Base, Profile, Source};
use crate::{Cpus, PinnedImage, Size};

/// Every field, in the order in which they are written out.
pub(super) const FIELDS: [&str; 15] = [
    "id",
    "name",
    "description",
    "toolchains",
    "base",
    "packages",
    "image",
    "memory",
    "cpus",
    "scratch_size",
    "tmp_size",
    "shm_size",
    "cache_env",
    "docker_socket",
    "dockerfile_override",
];

/// What an administrator says about a profile. Nothing is checked until the catalogue takes it.
///
/// It reads from any JSON object, with the methods' names as keys, so that the catalogue can report all its faults
/// together and by field. A null, an empty string and an empty list count as absent.
///
/// Give exactly one source: [`base`](Self::base), [`dockerfile_override`](Self::dockerfile_override) or
/// [`image`](Self::image). Setting one does not [`unset`](Self::unset) another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
#[must_use]
pub struct ProfileForm(pub(super) Map<String, Value>);

impl ProfileForm {
    /// A form with only an id.
    pub fn new(id: impl Into<String>) -> Self {
        Self::default().set("id", id.into())
    }

    /// A title of up to 100 characters. The default is the id.
    pub fn name(self, name: impl Into<String>) -> Self {
        self.set("name", name.into())
    }

    /// What the profile is for, in up to 2000 characters.
    pub fn description(self, description: impl Into<String>) -> Self {
        self.set("description", description.into())
    }

    /// Up to 32 tags such as `node`.
    pub fn toolchains(self, tags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.set("toolchains", tags.into_iter().map(Into::into).collect::<Vec<String>>())
    }

    /// Builds the image on this base.
    pub fn base(self, base: Base) -> Self {
        self.set("base", base.as_str())
    }

    /// Up to 100 packages to install on the base, by the names of its package manager.
    pub fn packages(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.set("packages", names.into_iter().map(Into::into).collect::<Vec<String>>())
    }

    /// Builds the image from this text, which must be a valid [`Dockerfile`](super::Dockerfile).
    pub fn dockerfile_override(self, text: impl Into<String>) -> Self {
        self.set("dockerfile_override", text.into())
    }

    /// Runs an image that was made elsewhere.
    pub fn image(self, image: PinnedImage) -> Self {
        self.set("image", String::from(image))
    }

    /// The memory limit.
    pub fn memory(self, size: Size) -> Self {
        self.set("memory", size.to_string())
    }

    /// The CPU limit.
    pub fn cpus(self, cpus: Cpus) -> Self {
        self.set("cpus", cpus.to_string())
    }

    /// The size of `/scratch`.
    pub fn scratch_size(self, size: Size) -> Self {
        self.set("scratch_size", size.to_string())
    }

    /// The size of `/tmp`.
    pub fn tmp_size(self, size: Size) -> Self {
        self.set("tmp_size", size.to_string())
    }

    /// The size of `/dev/shm`.
    pub fn shm_size(self, size: Size) -> Self {
        self.set("shm_size", size.to_string())
    }

    /// Points one variable, of up to 64, at a path under `/cache`. An empty path removes the variable.
    ///
    /// The variables that ship with a base can be pointed elsewhere. Removing one restores its shipped path.
    pub fn cache_env(mut self, name: impl Into<String>, path: impl Into<String>) -> Self {
        let mut variables = match self.0.remove("cache_env") {
            Some(Value::Object(variables)) => variables,
            _ => Map::new(),
        };
        match (name.into(), path.into()) {
            (name, path) if path.is_empty() => variables.remove(&name),
            (name, path) => variables.insert(name, path.into()),
        };
        self.set("cache_env", variables)
    }

    /// Hands the Docker socket, which is root on the host, to the profile's sandboxes.
    pub fn docker_socket(self, mount: bool) -> Self {
        self.set("docker_socket", mount)
    }

    /// Sets a field by its name, to a value as it would be written in JSON.
    pub fn set(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0.insert(field.to_owned(), value.into());
        self
    }

    /// Clears a field by its name.
    pub fn unset(self, field: &str) -> Self {
        self.set(field, Value::Null)
    }

    /// A field's value, unless it is absent.
    pub fn get(&self, field: &str) -> Option<&Value> {
        self.0.get(field).filter(|value| match value {
            Value::Null => false,
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(entries) => !entries.is_empty(),
            Value::Bool(_) | Value::Number(_) => true,
        })
    }

    /// The names of the fields that differ between two forms.
    pub(super) fn differences(&self, other: &Self) -> Vec<String> {
        FIELDS.into_iter().filter(|field| self.get(field) != other.get(field)).map(str::to_owned).collect()
    }
}

impl Profile {
    /// The form that gives this profile again. It leaves out what a build recorded.
    pub fn to_form(&self) -> ProfileForm {
        let form = ProfileForm::new(self.id.as_str())
            .name(&self.name)
            .description(&self.description)
            .toolchains(&self.toolchains)
            .set("memory", json!(self.memory))
            .set("cpus", json!(self.cpus))
            .set("scratch_size", json!(self.scratch_size))
            .set("tmp_size", json!(self.tmp_size))
            .set("shm_size", json!(self.shm_size))
            .set("cache_env", json!(self.cache_env))
            .set("docker_socket", self.docker_socket.then_some(true));
        match &self.source {
            Source::Base { base, packages } => form.base(*base).packages(packages),
            Source::Dockerfile { dockerfile_override } => form.dockerfile_override(dockerfile_override),
            Source::Image => form.set("image", json!(self.image)),
        }
    }
}
