//! Replaces a workspace's files so that, whenever it stops, either all the old ones or all the new ones are there.

use tokio::io::AsyncRead;
use tokio_util::sync::CancellationToken;

use crate::agent::turns::{Turn, Turns};
use crate::util::excerpt;
use crate::{Command, Error, ErrorKind, Result, Sandbox, Size};

/// In the workspace, because only there is a move a rename.
const STAGE: &str = ".sandbox-runner-restore";

static WORKSPACES: Turns = Turns::new();

/// Waits for a restore that is under way, and mends one that was cut off. None starts while the turn is held.
pub(super) async fn settle(sandbox: &Sandbox) -> Result<Turn> {
    let turn = WORKSPACES.take(&sandbox.id().to_string()).await;
    match sandbox.stat(STAGE).await {
        Ok(_) => step(sandbox, "mend").await?,
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    Ok(turn)
}

pub(super) async fn restore(sandbox: &Sandbox, archive: impl AsyncRead + Send + 'static) -> Result<()> {
    let turn = WORKSPACES.take(&sandbox.id().to_string()).await;
    let (sandbox, abandoned) = (sandbox.clone(), CancellationToken::new());
    let _on_drop = abandoned.clone().drop_guard();
    // In a task of its own, so that a dropped future can stop the upload but neither the swap nor the clean-up.
    let work = tokio::spawn(async move {
        let _turn = turn;
        step(&sandbox, "prepare").await?;
        match abandoned.run_until_cancelled(sandbox.unpack(&format!("{STAGE}/new"), archive)).await {
            Some(Ok(())) => step(&sandbox, "swap").await,
            Some(Err(error)) => {
                // If this fails too, the next operation on a checkpoint tries again.
                let _ = step(&sandbox, "mend").await;
                Err(error)
            }
            None => step(&sandbox, "mend").await,
        }
    });
    work.await.map_err(|error| Error::new(ErrorKind::Other, "the restore was cut short").with_source(error))?
}

async fn step(sandbox: &Sandbox, action: &str) -> Result<()> {
    // A user's history is theirs, whether or not commits are allowed.
    let kept = if sandbox.has_host_folder() { ".git" } else { STAGE };
    let command = Command::new(["sh", "-c", include_str!("swap.sh"), "sh", action, STAGE, kept]);
    let output = sandbox.exec(command.output_limit(Size::kib(1))).await?;
    if output.success() {
        return Ok(());
    }
    let complaint = output.stderr.text();
    let kind = if complaint.contains("No space left") {
        ErrorKind::NoSpace
    } else if ["Permission denied", "Read-only file system"].iter().any(|cause| complaint.contains(cause)) {
        ErrorKind::PermissionDenied
    } else {
        ErrorKind::Conflict
    };
    let message = format!(
        "cannot exchange the workspace's files ({}: {}); none is lost, and any that is not in its place is in `{STAGE}`",
        output.termination,
        excerpt(complaint.trim()),
    );
    Err(Error::new(kind, message))
}
