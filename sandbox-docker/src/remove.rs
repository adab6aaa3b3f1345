//! Removes a container with the volumes that it alone used.

use std::time::Duration;

use bollard::query_parameters::RemoveContainerOptions;
use sandbox_core::Result;

use crate::daemon::Daemon;
use crate::error::{failed, is_missing, status};

const TRIES: u32 = 8;

/// Returns once the container is gone. One that was gone already is success.
pub(crate) async fn container(daemon: &Daemon, reference: &str) -> Result<()> {
    let options = RemoveContainerOptions { v: true, force: true, link: false };
    let mut tried = 0;
    loop {
        let error = match daemon.api.remove_container(reference, Some(options.clone())).await {
            Err(error) if !is_missing(&error) => error,
            _ => return Ok(()),
        };
        tried += 1;
        match status(&error) {
            // The daemon removes a sandbox by itself when its first process ends, so it has often begun.
            Some(409) if tried < TRIES && error.to_string().contains("in progress") => {
                // Whatever the wait says, the next round finds out how the removal went.
                daemon.post(&format!("/containers/{reference}/wait?condition=removed"), Vec::new(), None).await.ok();
            }
            // A kill that crosses the container's own exit fails, and so does Podman in mid-removal.
            Some(409 | 500) if tried < TRIES => tokio::time::sleep(Duration::from_millis(10 << tried)).await,
            _ => return Err(failed("remove the container", error)),
        }
    }
}

/// Removes a container unless it has started meanwhile, and says whether it did.
pub(crate) async fn unless_started(daemon: &Daemon, reference: &str) -> Result<bool> {
    let options = RemoveContainerOptions { v: true, force: false, link: false };
    match daemon.api.remove_container(reference, Some(options)).await {
        Ok(()) => Ok(true),
        Err(error) if matches!(status(&error), Some(404 | 409)) => Ok(false),
        Err(error) => Err(failed("remove the container", error)),
    }
}

/// For clean-up on the way out, where another result matters more. What stays is left to the sweep.
pub(crate) async fn quietly(daemon: &Daemon, reference: &str) {
    if let Err(error) = container(daemon, reference).await {
        tracing::warn!(container = reference, %error, "a container is left for the next sweep");
    }
}
