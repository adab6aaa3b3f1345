//! `sandbox mcp`: the agent tools over stdio, in one sandbox that lasts as long as the client.

mod server;
mod workbench;

use std::process::ExitCode;
use std::sync::Arc;

use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use sandbox_runner::{Error, ErrorKind, Result};

use self::server::Server;
use self::workbench::Workbench;
use crate::select::Selection;
use crate::signals::Signals;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Run commands in one shell, so that `cd`, variables and functions last between them
    #[arg(long)]
    persistent_shell: bool,
}

pub(crate) async fn run(args: Args) -> Result<ExitCode> {
    let timeout = args.selection.settings()?.timeout();
    let (runner, spec) = args.selection.open().await?;
    let mut signals = Signals::catch()?;
    // Made before the handshake, so that a mistake in the settings reaches the user and not the model.
    let workbench = Arc::new(Workbench::open(runner, spec, timeout, args.persistent_shell).await?);
    let served = tokio::select! {
        served = serve(Server(workbench.clone())) => served,
        _ = signals.next() => Ok(()),
    };
    let closed = workbench.close().await;
    served.and(closed).map(|()| ExitCode::SUCCESS)
}

async fn serve(server: Server) -> Result<()> {
    let failure = |cause: &dyn std::fmt::Display| {
        Error::new(
            ErrorKind::Protocol,
            format!("cannot speak MCP on stdin and stdout ({cause}); start this from an MCP client"),
        )
    };
    match server.serve(rmcp::transport::stdio()).await {
        Ok(service) => service.waiting().await.map(drop).map_err(|error| failure(&error)),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(failure(&error)),
    }
}
