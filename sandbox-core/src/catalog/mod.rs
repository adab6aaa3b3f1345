//! A catalogue of environments. An administrator keeps it; an agent names a profile, and gets exactly that image or
//! an error.
//!
//! ```
//! use sandbox_core::ErrorKind;
//! use sandbox_core::catalog::{Actor, Base, Catalog, CatalogConfig, MemoryCatalogStore, ProfileForm};
//!
//! # tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
//! let catalog = Catalog::open(MemoryCatalogStore::new(), CatalogConfig::new()).await?;
//! let form = ProfileForm::new("reports").base(Base::Python).packages(["poppler-utils"]);
//! catalog.create(&Actor::writer("admin"), form).await?;
//!
//! // Until `catalog.build` has pinned an image, nothing runs under this name.
//! assert_eq!(catalog.resolve("reports").await.unwrap_err().kind(), ErrorKind::ProfileNotBuilt);
//! # Ok::<_, sandbox_core::Error>(()) }).unwrap();
//! ```

mod audit;
mod base;
mod build;
mod config;
mod dockerfile;
mod edit;
mod file;
mod form;
mod memory;
mod packages;
mod profile;
mod resolve;
mod spelling;
mod store;
#[cfg(test)]
mod tests;
mod validate;
mod wizard;

use std::{collections::BTreeSet, sync::Arc};

use tokio::sync::watch;

pub use self::{
    audit::{Actor, AuditEvent, AuditKind, BuildOutcome, BuildRecord, Role},
    base::Base,
    config::{CatalogConfig, Mirror},
    dockerfile::{BuilderNeed, Dockerfile},
    file::{ImportOutcome, Imported, ProfileFile},
    form::ProfileForm,
    memory::MemoryCatalogStore,
    packages::PackageManager,
    profile::{Profile, ProfileId, Source},
    resolve::{ProfileState, ProfileStatus},
    store::{CatalogStore, Change, Write},
    wizard::{Draft, Model, Workload},
};
use crate::{Error, ErrorKind, Result, Runner, util::excerpt};

/// The profiles of an installation, and every rule about them. Cheap to clone.
///
/// A call that changes something takes an [`Actor`], who must be a writer, and is recorded in the audit log in the
/// same transaction. Invalid input is an [`InvalidInput`](ErrorKind::InvalidInput) error whose
/// [`problems`](Error::problems) name each field at fault.
#[derive(Clone, Debug)]
pub struct Catalog {
    store: Arc<dyn CatalogStore>,
    config: Arc<CatalogConfig>,
    runner: Option<Runner>,
    allowed: Option<Arc<BTreeSet<String>>>,
    /// Wakes the audit streams of this process.
    changed: watch::Sender<()>,
}

impl Catalog {
    /// Opens the catalogue in `store`, and adds or refreshes the built-in profiles. Their edits and images stay.
    pub async fn open(store: impl CatalogStore, config: CatalogConfig) -> Result<Self> {
        config.check()?;
        let (store, config) = (Arc::new(store), Arc::new(config));
        let catalog = Self { store, config, runner: None, allowed: None, changed: watch::Sender::new(()) };
        catalog.seed().await?;
        Ok(catalog)
    }

    /// Builds and looks for images on this runner's backend, whichever that is at the time.
    ///
    /// Without a runner, profiles can be edited and resolved, and a missing image shows only when it is run.
    #[must_use]
    pub fn with_runner(self, runner: Runner) -> Self {
        Self { runner: Some(runner), ..self }
    }

    /// A view in which only these profiles can be [resolved](Self::resolve) or [assigned](Self::check_assignment).
    ///
    /// Restricting a view again can only narrow it.
    #[must_use]
    pub fn restricted_to(&self, ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let allowed = ids.into_iter().map(Into::into).filter(|id: &String| self.allows(id)).collect();
        Self { allowed: Some(Arc::new(allowed)), ..self.clone() }
    }

    /// The installation's settings.
    pub fn config(&self) -> &CatalogConfig {
        &self.config
    }

    /// One profile. If there is none of that id, the error is [`UnknownProfile`](ErrorKind::UnknownProfile).
    pub async fn get(&self, id: &str) -> Result<Profile> {
        ProfileId::refuse_reserved(id)?;
        if let Ok(id) = id.parse()
            && let Some(profile) = self.store.get(&id).await?
        {
            return Ok(profile);
        }
        let profiles = self.list().await?;
        let known: Vec<_> = profiles.iter().map(|profile| profile.id.as_str()).filter(|id| self.allows(id)).collect();
        let remedy =
            if known.is_empty() { "ask for one to be allowed".into() } else { spelling::suggestion(id, &known) };
        Err(Error::new(ErrorKind::UnknownProfile, format!("there is no profile {}; {remedy}", excerpt(id))))
    }

    /// Every profile: the built-in ones first, and by id.
    pub async fn list(&self) -> Result<Vec<Profile>> {
        let mut profiles = self.store.list().await?;
        profiles.sort_by(|a, b| (!a.builtin, &a.id).cmp(&(!b.builtin, &b.id)));
        Ok(profiles)
    }

    fn allows(&self, id: &str) -> bool {
        self.allowed.as_ref().is_none_or(|allowed| allowed.contains(id))
    }

    /// Stores a change and returns its sequence number, or `None` if someone else's came first.
    async fn commit(&self, write: Write, event: AuditEvent) -> Result<Option<u64>> {
        let sequence = self.store.commit(Change { write, event }).await?;
        if sequence.is_some() {
            self.changed.send_replace(());
        }
        Ok(sequence)
    }
}

/// An error about one field.
fn field_error(field: &str, message: impl Into<String>) -> Error {
    Error::from_problems(vec![crate::Problem::new(message).in_field(field)])
}
