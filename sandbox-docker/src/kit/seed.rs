//! Gives a sandbox's writable volumes to its user, with no process that could `chown` them.
//!
//! An empty volume takes the owner of the image's folder at its mount point. So the volumes are first mounted in a
//! container that is never started, of an image that holds nothing but those folders, and the sandbox takes them over.
//! That costs a fraction of uploading an archive to each.

use bollard::models::Mount;
use sandbox_core::util::sha256_hex;
use sandbox_core::{ErrorKind, Result};
use serde_json::json;

use super::archive::Archive;
use super::create_helper;
use crate::container::{CACHE, WORKSPACE};
use crate::daemon::Daemon;
use crate::error::failed;
use crate::folder::User;
use crate::names::PREFIX;

/// Creates the container `name` that holds `mounts`. The caller removes it once the sandbox has started.
pub(crate) async fn create(daemon: &Daemon, name: &str, user: User, mounts: &[Mount]) -> Result<()> {
    let tag = format!("{PREFIX}seed:{}-{}", user.uid, user.gid);
    match create_helper(daemon, name, &tag, mounts).await {
        Err(error) if error.kind() == ErrorKind::ImageMissing => {
            // Of two loads at once, the containerd image store refuses one, and the image is there all the same.
            let loaded = load(daemon, image(&tag, user, &daemon.facts.arch)).await;
            create_helper(daemon, name, &tag, mounts).await.map_err(|error| loaded.err().unwrap_or(error))
        }
        created => created,
    }
}

async fn load(daemon: &Daemon, image: Vec<u8>) -> Result<()> {
    let action = "load the image that prepares volumes";
    let answer = daemon.post("/images/load?quiet=true", image, None).await.map_err(|error| failed(action, error))?;
    let mut lines =
        serde_json::Deserializer::from_slice(&answer).into_iter::<serde_json::Value>().map_while(Result::ok);
    match lines.find_map(|line| Some(line["errorDetail"]["message"].as_str()?.to_owned())) {
        Some(error) => Err(failed(action, bollard::errors::Error::DockerStreamError { error })),
        None => Ok(()),
    }
}

/// In the format of `docker save`. Unlike an import it has the same id each time, so a race leaves no untagged twin.
fn image(tag: &str, user: User, arch: &str) -> Vec<u8> {
    let layer = Archive::new().folder(WORKSPACE, user).folder(CACHE, user).finish();
    let architecture = match arch {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let rootfs = json!({"type": "layers", "diff_ids": [format!("sha256:{}", sha256_hex(&layer))]});
    let config = json!({"architecture": architecture, "os": "linux", "config": {}, "rootfs": rootfs});
    let manifest = json!([{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]);
    Archive::new()
        .file("layer.tar", 0o644, &layer)
        .file("config.json", 0o644, config.to_string().as_bytes())
        .file("manifest.json", 0o644, manifest.to_string().as_bytes())
        .finish()
}
