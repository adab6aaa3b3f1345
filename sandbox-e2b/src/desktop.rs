//! The desktop: started by a script, and reached through the provider's proxy and websockify.

use std::io;

use futures::{SinkExt, StreamExt, TryStreamExt, future};
use reqwest::Method;
use sandbox_core::{
    Error, ErrorKind, PortStream, Result,
    backend::{ExitStatus, Program, RawEvent, SpawnRequest},
    util::excerpt,
    wrapper::compact,
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        handshake::client::generate_key,
        protocol::{Role, WebSocketConfig},
    },
};

use crate::{config::is_word, http::Repeat, instance::Vm, ports};

const START: &str = include_str!("scripts/desktop.sh");
const PORT: u16 = 6080;
const MAX_MESSAGE: usize = 16 << 20;

pub(crate) async fn open(vm: &Vm) -> Result<PortStream> {
    let activity = vm.lease.begin().await?;
    let (envd, password) = (&vm.envd, start(vm).await?);
    let request = (envd.request(Method::GET, PORT, "websockify").basic_auth("sandbox", Some(password)))
        .header("connection", "Upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-version", "13")
        .header("sec-websocket-protocol", "binary")
        .header("sec-websocket-key", generate_key());
    let response = envd.http.send(request, Repeat::Safe, Some(envd.cluster.config.request_timeout)).await?;
    if response.status() != 101 {
        return Err(envd.refusal(PORT, &envd.http.read(response).await?).await);
    }
    let socket = response.upgrade().await.map_err(|_| {
        Error::new(ErrorKind::Unavailable, "the desktop's connection broke; check that the gateway relays WebSockets")
    })?;
    let limits = WebSocketConfig::default().max_message_size(Some(MAX_MESSAGE)).max_frame_size(Some(MAX_MESSAGE));
    let (mut sink, messages) = WebSocketStream::from_raw_socket(socket, Role::Client, Some(limits)).await.split();
    let incoming = (messages.map_err(io::Error::other))
        .try_filter_map(|message| future::ready(Ok(message.is_binary().then(|| message.into_data()))));
    let send = |mut outgoing: ports::Outgoing| async move {
        while let Some(Ok(bytes)) = outgoing.next().await {
            if sink.send(Message::Binary(bytes)).await.is_err() {
                return;
            }
        }
        let _ = sink.close().await;
    };
    Ok(ports::join(incoming, send, async move { drop(activity) }))
}

/// Starts what is not running, and returns websockify's password.
async fn start(vm: &Vm) -> Result<String> {
    let request = SpawnRequest::new(Program::Shell(compact(START)));
    let mut script = vm.wrapper.spawn(request).await?;
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let finished = tokio::time::timeout(vm.envd.cluster.config.request_timeout * 2, async {
        loop {
            match script.events.try_next().await? {
                Some(RawEvent::Stdout(bytes)) if stdout.len() < 1024 => stdout.extend(bytes),
                Some(RawEvent::Stderr(bytes)) if stderr.len() < 1024 => stderr.extend(bytes),
                Some(RawEvent::Exit(exit)) => return Ok::<_, Error>(exit.status == ExitStatus::Code(0)),
                None => return Ok(false),
                Some(_) => {}
            }
        }
    });
    let Ok(succeeded) = finished.await else {
        script.control.stop(std::time::Duration::ZERO).await?;
        return Err(Error::new(
            ErrorKind::DeadlineExceeded,
            "the desktop did not start in time; give it more CPU or memory",
        ));
    };
    let succeeded = succeeded?;
    String::from_utf8(stdout).ok().filter(|password| succeeded && is_word(password, "")).ok_or_else(|| {
        let said = excerpt(String::from_utf8_lossy(&stderr).trim());
        Error::new(ErrorKind::Other, format!("the desktop did not start ({said}); use a standard desktop template"))
    })
}
