//! `sandbox serve`: the router on its own, for one operator.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use axum::response::Redirect;
use axum::routing::get;
use axum::serve::ListenerExt;
use sandbox_runner::agent::Sessions;
use sandbox_runner::http::TokenAccess;
use sandbox_runner::util::{lock, random_hex};
use sandbox_runner::{BackendKind, Error, ErrorKind, Result, Settings};
use serde_json::json;
use tokio::net::TcpListener;

use crate::print;
use crate::select::Selection;
use crate::signals::Signals;

#[derive(Debug, clap::Args)]
#[command(after_help = "\
The backend is docker unless another is chosen. The sandbox flags describe the sessions that terminals open in.
The access token is SANDBOX_TOKEN, or else a new one for each start.")]
pub(crate) struct Args {
    #[command(flatten)]
    selection: Selection,
    /// The port on 127.0.0.1; 0 takes a free one
    #[arg(long, env = "SANDBOX_PORT", default_value_t = 8420)]
    port: u16,
    /// Print the address and the token as a JSON object
    #[arg(long)]
    json: bool,
}

/// A web client gets a shell on this machine only where the operator has said so, and only in a listed folder.
fn for_serving(settings: Settings) -> Result<Settings> {
    match settings.backend() {
        None => settings.set("backend", BackendKind::Docker.as_str()),
        Some(BackendKind::Host) if settings.is_set("workspace") && !settings.is_set("host.approved_folders") => {
            let message =
                "a folder of this machine is served only if `approved_folders` in [host] lists it; add it there";
            Err(Error::new(ErrorKind::Forbidden, message))
        }
        Some(_) => Ok(settings),
    }
}

pub(crate) async fn run(args: Args) -> Result<ExitCode> {
    let settings = for_serving(args.selection.settings()?)?;
    let token = std::env::var("SANDBOX_TOKEN").ok().filter(|token| !token.is_empty()).unwrap_or_else(|| random_hex(24));
    let router = settings.router(TokenAccess::new(&token)?)?;
    let runner = settings.runner().await?;
    let catalog = settings.catalog().await?.with_runner(runner.clone());
    let sessions = Sessions::new(runner.clone(), settings.session_store().await?);

    // Sessions in Redis are there for other replicas and the next start. Those in memory would only be lost.
    let (opened, ends_sessions) = (Arc::new(Mutex::new(BTreeSet::new())), !settings.is_set("sessions.redis"));
    let record = opened.clone();
    let router = router.catalog(catalog).sessions(sessions.clone()).open_sessions_with(move |_, session| {
        lock(&record).extend(ends_sessions.then_some(session));
        // The spec is resolved each time, since a profile can be built or changed while the server runs.
        let (settings, runner) = (settings.clone(), runner.clone());
        async move { settings.spec(&runner).await }
    });
    let app = router.build()?.route("/", get(async || Redirect::temporary("admin/")));

    let mut signals = Signals::catch()?;
    let failed = |error| Error::io(format!("cannot serve on 127.0.0.1:{} (--port chooses another)", args.port), error);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port)).await.map_err(failed)?;
    let url = format!("http://{}", listener.local_addr().map_err(failed)?);
    if args.json {
        print::json(&json!({ "url": url, "token": token }));
    } else {
        print::out(format!("listening on {url}\ntoken        {token}\nadmin page   {url}/admin/#token={token}"));
    }
    // Without this, each key typed in a terminal could wait for the acknowledgement of the last.
    let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap_or_default());
    tokio::select! {
        served = axum::serve(listener, app) => served.map_err(failed)?,
        _ = signals.next() => {}
    }

    let opened = std::mem::take(&mut *lock(&opened));
    tokio::select! {
        ended = futures::future::join_all(opened.iter().map(|session| sessions.end(session))) => {
            ended.into_iter().collect::<Result<()>>().map(|()| ExitCode::SUCCESS)
        }
        _ = signals.next() => Ok(ExitCode::FAILURE),
    }
}
