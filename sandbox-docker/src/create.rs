//! Makes a sandbox, or leaves nothing behind.

use std::time::{Duration, Instant, SystemTime};

use sandbox_core::backend::Attached;
use sandbox_core::{Error, ErrorKind, Network, Result, SandboxSpec, SandboxState};
use serde::Deserialize;

use crate::backend::Engine;
use crate::claim::{CREATE_DEADLINE, Claim};
use crate::config::Transport;
use crate::daemon::{Upgraded, or_empty, with_query};
use crate::error::{failed, status};
use crate::inventory::{self, Container, Image};
use crate::kit::{Kit, seed};
use crate::plan::Plan;
use crate::record::Record;
use crate::transport::{self, Opened};
use crate::{container, names, remove};

/// How long another creator's unstarted container may hold a key. Removing it is safe: that creator tries again.
const PATIENCE: Duration = Duration::from_secs(60);

const MOST_KITS_LOST: u32 = 5;

/// How one try at a container came out, short of an error.
enum Attempt {
    Ready(Box<Attached>),
    /// Someone else has the key's name, or took it from us.
    NameTaken,
    KitGone,
    /// The guest's self-test failed, for these reasons.
    GuestUnfit(String),
}

/// The containers of one attempt that may exist, noted before each is asked for, since an answer can be lost.
#[derive(Default)]
struct Made {
    seed: Option<String>,
    sandbox: Option<String>,
}

impl Engine {
    pub(crate) async fn create(&self, spec: &SandboxSpec, set_up: bool) -> Result<Attached> {
        let daemon = &self.daemon;
        let mut plan = Plan::new(spec.details(), set_up, &self.config, &daemon.facts, &daemon.endpoint().address)?;
        let key = plan.spec.key.as_deref();
        let deadline = tokio::time::Instant::now() + CREATE_DEADLINE;
        let mut kits_lost = 0;
        loop {
            let name = if set_up { names::setup() } else { names::sandbox(key) };
            let mut made = Made::default();
            let attempt = tokio::time::timeout_at(deadline, self.attempt(&mut plan, &name, &mut made)).await;
            let attempt = attempt.unwrap_or_else(|_| {
                let message = "Docker did not make the sandbox within 5 minutes; check the daemon and its load";
                Err(Error::new(ErrorKind::DeadlineExceeded, message))
            });
            if !matches!(attempt, Ok(Attempt::Ready(_))) {
                // The seed goes last: until a sandbox has started, only the seed's removal takes their volumes along.
                for container in [made.sandbox, made.seed].into_iter().flatten() {
                    remove::quietly(daemon, &container).await;
                }
            }
            match attempt? {
                Attempt::Ready(attached) => return Ok(*attached),
                Attempt::GuestUnfit(reasons) => self.give_up_on_the_guest(reasons)?,
                Attempt::NameTaken => tokio::time::sleep(Duration::from_millis(20)).await,
                Attempt::KitGone if kits_lost < MOST_KITS_LOST => kits_lost += 1,
                Attempt::KitGone => {
                    let message = "the volumes `sandbox-runner-kit-*` vanish as they are made; stop what prunes them";
                    return Err(Error::new(ErrorKind::Conflict, message));
                }
            }
        }
    }

    async fn attempt(&self, plan: &mut Plan<'_>, name: &str, made: &mut Made) -> Result<Attempt> {
        if plan.spec.key.is_some()
            && let Some(attached) = self.holder_of(name, &plan.record).await?
        {
            return Ok(Attempt::Ready(Box::new(attached)));
        }
        plan.record.transport = self.transport();
        let plan = &*plan;
        if matches!(plan.record.network, Network::Allow(_)) && plan.record.transport != Transport::Guest {
            return Err(sandbox_core::Capability::AllowList.refused_by(names::BACKEND));
        }
        // Podman gives new volumes to the container's user by itself.
        made.seed = (!self.daemon.facts.podman).then(names::helper);
        let seeding = async {
            let Some(seed) = &made.seed else { return Ok(()) };
            seed::create(&self.daemon, seed, plan.record.user, &container::own_volumes(plan)).await
        };
        // Neither is dropped when the other fails: a request in flight could make a container after the clean-up.
        let (kit, seeded) = tokio::join!(self.image_and_kit(plan), seeding);
        let ((image, kit), ()) = (kit?, seeded?);

        let Some(id) = self.create_container(plan, name, &image, &kit, made).await? else {
            return Ok(Attempt::NameTaken);
        };
        let (stream, kit_is_whole) = tokio::join!(transport::attach(&self.daemon, &id), kit.is_whole(&self.daemon));
        if !kit_is_whole? {
            remove::container(&self.daemon, &id).await?;
            kit.discard(&self.daemon).await?;
            return Ok(Attempt::KitGone);
        }
        match async { self.start(plan, &id, stream?, made).await }.await {
            Err(error) if plan.spec.key.is_some() && self.was_displaced(name, &id, &error).await => {
                Ok(Attempt::NameTaken)
            }
            started => started,
        }
    }

    async fn image_and_kit(&self, plan: &Plan<'_>) -> Result<(Image, Kit)> {
        let image = inventory::image(&self.daemon, &plan.record.image).await?;
        let guest = self.guest.as_ref().filter(|_| plan.record.transport == Transport::Guest);
        let kit = Kit::ensure(&self.daemon, &self.making_kit, &image, plan.record.user, guest).await?;
        Ok((image, kit))
    }

    /// Returns the container's id, or `None` if the name is taken.
    async fn create_container(
        &self,
        plan: &Plan<'_>,
        name: &str,
        image: &Image,
        kit: &Kit,
        made: &mut Made,
    ) -> Result<Option<String>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Created {
            id: String,
            #[serde(default, deserialize_with = "or_empty")]
            warnings: Vec<String>,
        }
        let mut body = container::body(plan, &self.daemon.facts, &image.id, kit, made.seed.as_deref());
        transport::set_first_process(plan, &mut body);
        let body = serde_json::to_vec(&body).expect("a request has only text keys");
        // A key's name may be someone else's, so only an id can be noted for it.
        made.sandbox = plan.spec.key.is_none().then(|| name.to_owned());
        let answer = self.daemon.post(&with_query("/containers/create", &[("name", name)]), body, None).await;
        let created: Created = match answer.and_then(|answer| Ok(serde_json::from_slice(&answer)?)) {
            // Podman refuses a name that is taken with a 500.
            Err(error) if status(&error).is_some() && error.to_string().contains("already in use") => return Ok(None),
            created => created.map_err(|error| failed("create the container", error))?,
        };
        made.sandbox = Some(created.id.clone());
        container::check_warnings(&created.warnings)?;
        Ok(Some(created.id))
    }

    async fn start(&self, plan: &Plan<'_>, id: &str, stream: Upgraded, made: &mut Made) -> Result<Attempt> {
        self.daemon.api.start_container(id, None).await.map_err(|error| failed("start the container", error))?;
        // Only a container that has started holds the volumes that it took over.
        let release_seed = async {
            if let Some(seed) = &made.seed {
                remove::quietly(&self.daemon, seed).await;
            }
        };
        let (opened, ()) = tokio::join!(transport::open_new(&self.daemon, id, plan, stream), release_seed);
        made.seed = None;
        let attached = match opened? {
            Opened::Ready(attached) => attached,
            Opened::GuestUnfit(reasons) => return Ok(Attempt::GuestUnfit(reasons)),
        };
        if let Some(folder) = &plan.folder
            && let Err(error) = folder.verify(&*attached.instance, !plan.spec.read_only).await
        {
            attached.instance.close().await;
            return Err(error);
        }
        Ok(Attempt::Ready(attached))
    }

    /// Whether the start failed because another creator ran out of [`PATIENCE`] and removed our container.
    async fn was_displaced(&self, name: &str, id: &str, error: &Error) -> bool {
        matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Conflict)
            && inventory::container(&self.daemon, name).await.is_ok_and(|holder| holder.is_some_and(|it| it.id != id))
    }

    /// Connects to the sandbox that has a key's name. It waits for one that is starting, and clears away a dead one.
    async fn holder_of(&self, name: &str, asked: &Record) -> Result<Option<Attached>> {
        let (began, mut pause) = (Instant::now(), Duration::from_millis(10));
        while let Some(holder) = inventory::container(&self.daemon, name).await? {
            match holder.state {
                SandboxState::Stopped => remove::container(&self.daemon, &holder.id).await?,
                SandboxState::Starting => {
                    let claim = holder.record.as_ref().and_then(|record| record.claim.parse::<Claim>().ok());
                    if began.elapsed() > PATIENCE || claim.is_some_and(|claim| claim.is_abandoned(SystemTime::now())) {
                        remove::unless_started(&self.daemon, &holder.id).await?;
                    }
                }
                _ => match self.join(&holder, asked).await {
                    Err(error) if error.kind() == ErrorKind::SandboxGone => {}
                    joined => return joined.map(Some),
                },
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(250));
        }
        Ok(None)
    }

    async fn join(&self, holder: &Container, asked: &Record) -> Result<Attached> {
        if let Some(power) = holder.record.as_ref().and_then(|record| record.power_beyond(asked)) {
            let message =
                format!("the sandbox with this key has {power} and the spec does not; destroy it, or use another key");
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        transport::open_existing(&self.daemon, holder, Some(&asked.network)).await
    }
}
