//! Adding, changing and deleting profiles.
//!
//! Each write names the revision that it read. One that loses a race reads again and starts over, and some other
//! write has then succeeded, so the loops here cannot all stall.

use super::{Actor, AuditEvent, AuditKind, Base, Catalog, Profile, ProfileForm, Write, validate};
use crate::{Error, ErrorKind, Result};

impl Catalog {
    /// Adds a custom profile. An id that is taken is a [`Conflict`](ErrorKind::Conflict).
    pub async fn create(&self, actor: &Actor, form: ProfileForm) -> Result<Profile> {
        actor.require_writer()?;
        let profile = validate::profile(&form, None, &self.config)?;
        let message = format!("the profile `{}` exists already; edit it, or choose another id", profile.id);
        self.save(actor, None, profile).await?.ok_or_else(|| Error::new(ErrorKind::Conflict, message))
    }

    /// Replaces all of a profile's settings with the form's.
    ///
    /// With the [`revision`](Profile::revision) that the form was filled from, a change that someone has made since
    /// is a [`Conflict`](ErrorKind::Conflict) and is not overwritten. A new recipe clears the image; new runtime
    /// settings do not. On a built-in profile, a resource that the form leaves out returns to its shipped value.
    pub async fn update(&self, actor: &Actor, id: &str, form: ProfileForm, revision: Option<u64>) -> Result<Profile> {
        self.rewrite(actor, id, revision, |_| form.clone()).await
    }

    /// Changes some settings and keeps the others, those that someone else changes at the same time included.
    ///
    /// `change` gets the profile's current form, and is called again if another write comes first.
    ///
    /// ```
    /// # use sandbox_core::{Size, catalog::{Actor, Catalog}};
    /// # async fn example(catalog: Catalog, admin: Actor) -> sandbox_core::Result<()> {
    /// catalog.edit(&admin, "node", |form| form.memory(Size::gib(4))).await?;
    /// # Ok(()) }
    /// ```
    pub async fn edit(
        &self,
        actor: &Actor,
        id: &str,
        change: impl FnMut(ProfileForm) -> ProfileForm,
    ) -> Result<Profile> {
        self.rewrite(actor, id, None, change).await
    }

    /// Deletes a custom profile, and keeps its history and its images.
    ///
    /// A built-in profile, or a `revision` that is not the current one, is a [`Conflict`](ErrorKind::Conflict).
    pub async fn delete(&self, actor: &Actor, id: &str, revision: Option<u64>) -> Result<()> {
        actor.require_writer()?;
        loop {
            let current = self.get_at(id, revision).await?;
            if current.builtin {
                let message = format!("the profile `{id}` is built in and cannot be deleted; leave it unbuilt instead");
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            let event = AuditEvent::now(AuditKind::Deleted, actor, &current);
            if self.commit(Write::Delete { revision: current.revision }, event).await?.is_some() {
                return Ok(());
            }
        }
    }

    pub(super) async fn seed(&self) -> Result<()> {
        let system = Actor::writer("system");
        for &base in Base::ALL {
            loop {
                let shipped = base.profile();
                let current = self.store.get(&shipped.id).await?;
                let Profile { name, description, toolchains, .. } = shipped.clone();
                let profile = match current.clone() {
                    None => shipped,
                    Some(current) if current.builtin => Profile { name, description, toolchains, ..current },
                    // A custom profile that took the id before a release shipped it stays its owner's.
                    Some(_) => break,
                };
                if self.save(&system, current.as_ref(), profile).await?.is_some() {
                    break;
                }
            }
        }
        Ok(())
    }

    async fn rewrite(
        &self,
        actor: &Actor,
        id: &str,
        revision: Option<u64>,
        mut change: impl FnMut(ProfileForm) -> ProfileForm,
    ) -> Result<Profile> {
        actor.require_writer()?;
        loop {
            let current = self.get_at(id, revision).await?;
            let profile = validate::profile(&change(current.to_form()), Some(&current), &self.config)?;
            if let Some(saved) = self.save(actor, Some(&current), profile).await? {
                return Ok(saved);
            }
        }
    }

    async fn get_at(&self, id: &str, revision: Option<u64>) -> Result<Profile> {
        let current = self.get(id).await?;
        if revision.is_some_and(|revision| revision != current.revision) {
            let message = format!("the profile `{id}` has changed since it was read; load it again and redo the edit");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(current)
    }

    /// Stores a profile unless it equals the current one. `None` if another write came first.
    pub(super) async fn save(&self, actor: &Actor, current: Option<&Profile>, new: Profile) -> Result<Option<Profile>> {
        let event = match current {
            None => AuditEvent::now(AuditKind::Created, actor, &new),
            Some(current) if *current == new => return Ok(Some(new)),
            Some(current) => AuditEvent {
                changed: current.to_form().differences(&new.to_form()),
                ..AuditEvent::now(AuditKind::Updated, actor, &new)
            },
        };
        self.put(new, event).await
    }

    pub(super) async fn put(&self, profile: Profile, event: AuditEvent) -> Result<Option<Profile>> {
        let sequence = self.commit(Write::Put(Box::new(profile.clone())), event).await?;
        Ok(sequence.map(|revision| Profile { revision, ..profile }))
    }
}
