//! An image's kit: read-only volumes, made once, that all its sandboxes share.
//!
//! One is the image's `/etc` with the commands' user and the guest added. The others hold what the image has at its
//! `VOLUME` paths, where the daemon would otherwise put a writable mount.
//!
//! Processes make a kit without a lock. Each fills volumes under a name of its own and then creates a marker, whose
//! name is the kit's key and whose label points to them. The daemon keeps the first marker, so a reader sees a whole
//! kit or none.

mod accounts;
mod archive;
pub(crate) mod seed;

use std::time::{Duration, SystemTime};

use bollard::models::{ContainerCreateBody, HostConfig, Mount};
use bollard::query_parameters::{CreateContainerOptions, DownloadFromContainerOptions, UploadToContainerOptions};
use futures::TryStreamExt;
use futures::future::try_join_all;
use sandbox_core::util::{random_hex, sha256_hex};
use sandbox_core::{Error, ErrorKind, Result};
use sandbox_guest::Binary;

use self::archive::{Archive, Downloaded};
use crate::container::{HOSTNAME, OWN_MOUNTS};
use crate::daemon::Daemon;
use crate::error::{failed, invalid, is_missing};
use crate::folder::User;
use crate::inventory::{self, Image};
use crate::names::{self, PREFIX};
use crate::remove;
use crate::volumes::{self, Purpose, Volume};

pub(crate) const ETC: &str = "/etc";
/// The guest's name in the first volume.
pub(crate) const GUEST_FILE: &str = "sandbox-runner-guest";

/// No image can have a program there.
const NO_PROGRAM: &str = "/dev/null/cannot-run";
const STEM_LABEL: &str = "sandbox-runner.kit";
const IMAGE_LABEL: &str = "sandbox-runner.image";
/// Raised when what a kit holds changes.
const FORMAT: u32 = 1;
const LARGEST_ACCOUNT_FILE: usize = 8 << 20;
const MOST_IMAGE_VOLUMES: usize = 32;
/// An unused kit is swept at this age, or the guests of old releases would pile up. Making it again takes a moment.
const SHELF_LIFE: Duration = Duration::from_hours(7 * 24);

#[derive(Clone, Debug)]
pub(crate) struct Kit {
    marker: String,
    /// Begins the names of its volumes.
    stem: String,
    /// Where each volume's content comes from in the image, `/etc` first.
    paths: Vec<String>,
}

impl Kit {
    /// Finds the kit or makes it. `making` keeps the tasks of one process from all making the same one.
    pub(crate) async fn ensure(
        daemon: &Daemon,
        making: &tokio::sync::Mutex<()>,
        image: &Image,
        user: User,
        guest: Option<&Binary>,
    ) -> Result<Self> {
        let key = sha256_hex(format!("{FORMAT} {} {user} {}", image.id, guest.map_or("", Binary::digest)));
        let marker = format!("{PREFIX}kit-{}", &key[..24]);
        let own = Self { stem: format!("{marker}-{}", random_hex(4)), marker, paths: paths(image)? };
        if let Some(marker) = volumes::find(daemon, &own.marker).await? {
            return Ok(own.named_by(&marker));
        }
        let _making = making.lock().await;
        if let Some(marker) = volumes::find(daemon, &own.marker).await? {
            return Ok(own.named_by(&marker));
        }
        let helper = names::helper();
        let made = own.make(daemon, &helper, image, user, guest).await;
        remove::quietly(daemon, &helper).await;
        if !made.as_ref().is_ok_and(|kit| kit.stem == own.stem) {
            own.discard(daemon).await.ok();
        }
        made
    }

    async fn make(
        &self,
        daemon: &Daemon,
        helper: &str,
        image: &Image,
        user: User,
        guest: Option<&Binary>,
    ) -> Result<Self> {
        // A mount would make them too, but Podman would drop their labels.
        for (name, _) in self.volumes() {
            volumes::create(daemon, &name, Purpose::Kit.labels()).await?;
        }
        let mounts: Vec<_> = self.volumes().map(|(name, path)| Purpose::Kit.mount(Some(name), path)).collect();
        create_helper(daemon, helper, &image.id, &mounts).await?;
        if daemon.facts.podman {
            // Podman fills volumes only on the way to a start, which then fails for want of a program.
            match daemon.api.start_container(helper, None).await {
                Err(error) if !error.to_string().contains(NO_PROGRAM) => return Err(failed("prepare volumes", error)),
                _ => {}
            }
        }
        let (passwd, group) =
            (download(daemon, helper, "/etc/passwd").await?, download(daemon, helper, "/etc/group").await?);
        // The daemon writes the last three only for a container that has a network.
        let mut files = Archive::new()
            .file("passwd", 0o644, accounts::passwd(&passwd, user).as_bytes())
            .file("group", 0o644, accounts::group(&group, user).as_bytes())
            .file("hosts", 0o644, format!("127.0.0.1\tlocalhost {HOSTNAME}\n::1\tlocalhost\n").as_bytes())
            .file("hostname", 0o644, format!("{HOSTNAME}\n").as_bytes())
            .file("resolv.conf", 0o644, b"");
        if let Some(guest) = guest {
            files = files.file(GUEST_FILE, 0o755, guest.bytes());
        }
        let options = UploadToContainerOptions { path: ETC.to_owned(), ..Default::default() };
        let uploaded = daemon.api.upload_to_container(helper, Some(options), bollard::body_full(files.finish().into()));
        uploaded.await.map_err(|error| failed("prepare the image's /etc", error))?;

        let mut labels = Purpose::KitMarker.labels();
        labels.extend([(STEM_LABEL.to_owned(), self.stem.clone()), (IMAGE_LABEL.to_owned(), image.id.clone())]);
        let created = volumes::create(daemon, &self.marker, labels).await;
        // Whether ours was the first or not, and however the daemon puts that, the marker that exists now counts.
        match (volumes::find(daemon, &self.marker).await?, created) {
            (Some(marker), _) => Ok(self.clone().named_by(&marker)),
            (None, created) => created.map(|()| self.clone()),
        }
    }

    fn named_by(self, marker: &Volume) -> Self {
        Self { stem: marker.label(STEM_LABEL).map_or(self.stem, str::to_owned), ..self }
    }

    fn volumes(&self) -> impl Iterator<Item = (String, &str)> {
        self.paths.iter().enumerate().map(|(index, path)| (format!("{}-{index}", self.stem), path.as_str()))
    }

    /// Its mounts, with the first volume at `first`.
    pub(crate) fn mounts(&self, first: &str) -> impl Iterator<Item = Mount> {
        self.volumes().map(move |(name, path)| {
            // The label is used only if the volume has gone and the daemon makes an empty one, which it gives away.
            let mut mount = Purpose::Throwaway.mount(Some(name), if path == ETC { first } else { path });
            mount.read_only = Some(true);
            mount.volume_options.get_or_insert_default().no_copy = Some(true);
            mount
        })
    }

    /// Whether a prune or a sweep has spared it. Asked once a container holds the volumes, the answer stays true.
    pub(crate) async fn is_whole(&self, daemon: &Daemon) -> Result<bool> {
        let found = try_join_all(self.volumes().map(|(name, _)| async move { volumes::find(daemon, &name).await }));
        Ok(found.await?.iter().all(|volume| volume.as_ref().is_some_and(|volume| volume.is(Purpose::Kit))))
    }

    /// Removes the marker if it points here, so that the next create makes a new kit, and then the unused volumes.
    pub(crate) async fn discard(&self, daemon: &Daemon) -> Result<()> {
        if volumes::find(daemon, &self.marker).await?.is_some_and(|marker| marker.label(STEM_LABEL) == Some(&self.stem))
        {
            volumes::remove_unless_used(daemon, &self.marker).await?;
        }
        for (name, _) in self.volumes() {
            volumes::remove_unless_used(daemon, &name).await?;
        }
        Ok(())
    }
}

/// Removes the kits that are unused and either old or without their image, and volumes that never became a kit.
pub(crate) async fn sweep(daemon: &Daemon, all: &[Volume], now: SystemTime) -> Result<()> {
    let markers: Vec<_> = all.iter().filter(|volume| volume.is(Purpose::KitMarker)).collect();
    for marker in &markers {
        let Some(image) = marker.label(IMAGE_LABEL) else { continue };
        let is_old = marker.claim().is_some_and(|claim| claim.age(now) > SHELF_LIFE);
        if is_old || inventory::find_image(daemon, image).await?.is_none() {
            remove_unless_used(daemon, marker, all).await?;
        }
    }
    for part in all.iter().filter(|volume| volume.is(Purpose::Kit)) {
        let is_abandoned = part.claim().is_some_and(|claim| claim.is_abandoned(now));
        if is_abandoned && !markers.iter().any(|marker| belongs(part, marker)) {
            volumes::remove_unless_used(daemon, &part.name).await?;
        }
    }
    Ok(())
}

/// Removes the unused kits of one image.
pub(crate) async fn remove_of_image(daemon: &Daemon, image: &str) -> Result<()> {
    let all = volumes::all(daemon).await?;
    for marker in all.iter().filter(|volume| volume.label(IMAGE_LABEL) == Some(image)) {
        remove_unless_used(daemon, marker, &all).await?;
    }
    Ok(())
}

async fn remove_unless_used(daemon: &Daemon, marker: &Volume, all: &[Volume]) -> Result<()> {
    for volume in all.iter().filter(|part| belongs(part, marker)).chain([marker]) {
        if !volumes::remove_unless_used(daemon, &volume.name).await? {
            break;
        }
    }
    Ok(())
}

fn belongs(part: &Volume, marker: &Volume) -> bool {
    part.is(Purpose::Kit) && part.name.rsplit_once('-').map(|(stem, _)| stem) == marker.label(STEM_LABEL)
}

fn paths(image: &Image) -> Result<Vec<String>> {
    let clean = |path: &str| {
        let mut parts = Vec::new();
        for part in path.split('/').filter(|part| !matches!(*part, "" | ".")) {
            if part == ".." { parts.truncate(parts.len().saturating_sub(1)) } else { parts.push(part) }
        }
        format!("/{}", parts.join("/"))
    };
    let declared: std::collections::BTreeSet<_> = image.volumes().map(clean).collect();
    if declared.len() > MOST_IMAGE_VOLUMES {
        return Err(invalid(
            "image",
            format!("it declares more than {MOST_IMAGE_VOLUMES} volumes; build it with fewer"),
        ));
    }
    let others = declared.into_iter().filter(|path| path != ETC && !OWN_MOUNTS.contains(&path.as_str()));
    Ok([ETC.to_owned()].into_iter().chain(others).collect())
}

/// Creates a container in which nothing can run, which makes the daemon fill its empty volumes from `image`.
async fn create_helper(daemon: &Daemon, name: &str, image: &str, mounts: &[Mount]) -> Result<()> {
    let host = HostConfig { mounts: Some(mounts.to_vec()), network_mode: Some("none".into()), ..Default::default() };
    let body = ContainerCreateBody {
        image: Some(image.to_owned()),
        entrypoint: Some(vec![NO_PROGRAM.to_owned()]),
        user: Some(User::ROOT.to_string()),
        working_dir: Some("/".to_owned()),
        network_disabled: Some(true),
        host_config: Some(host),
        ..Default::default()
    };
    let options = CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
    daemon.api.create_container(Some(options), body).await.map(drop).map_err(|error| failed("prepare volumes", error))
}

/// The text of a file in a container, following links. A missing file is empty.
async fn download(daemon: &Daemon, container: &str, path: &str) -> Result<String> {
    let unusable = |cause: &dyn std::fmt::Display| invalid("image", format!("its {path} {cause}; mend the image"));
    let mut current = path.to_owned();
    for _ in 0..8 {
        let options = DownloadFromContainerOptions { path: current.clone() };
        let mut chunks = daemon.api.download_from_container(container, Some(options));
        let mut archive = Vec::new();
        loop {
            match chunks.try_next().await {
                Ok(Some(chunk)) if archive.len() + chunk.len() > LARGEST_ACCOUNT_FILE => {
                    return Err(Error::new(
                        ErrorKind::TooLarge,
                        format!("the image's {path} is over 8 MiB; mend the image"),
                    ));
                }
                Ok(Some(chunk)) => archive.extend_from_slice(&chunk),
                Ok(None) => break,
                Err(error) if is_missing(&error) => return Ok(String::new()),
                Err(error) => return Err(failed(&format!("read the image's {path}"), error)),
            }
        }
        current = match archive::first_entry(&archive).map_err(|error| unusable(&format!("is unreadable ({error})")))? {
            Downloaded::Text(text) => return Ok(text),
            Downloaded::Link(target) if target.starts_with('/') => target,
            Downloaded::Link(target) => {
                format!("{}/{target}", current.rsplit_once('/').map_or("", |(parent, _)| parent))
            }
        };
    }
    Err(unusable(&"is a loop of links"))
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::json;

    use super::*;

    pub(crate) fn example() -> Kit {
        Kit { marker: "kit".into(), stem: "kit-1".into(), paths: vec![ETC.into()] }
    }

    #[test]
    fn each_declared_volume_is_covered_once_unless_we_mount_there() {
        let declared = json!({"/data/": {}, "/x/../data": {}, "/tmp": {}, "/etc": {}, "/workspace/.": {}, "logs": {}});
        let image = Image { config: json!({"Volumes": declared}), ..Image::default() };
        assert_eq!(paths(&image).unwrap(), ["/etc", "/data", "/logs"]);
    }
}
