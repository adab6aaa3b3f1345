//! One client connection, from its first byte to its close.

use std::net::SocketAddr;
use std::time::Duration;

use sandbox_core::HostRule;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::request::{MAX_HEAD, Refusal, Request, parse_request};
use super::{Shared, dial, relay};
use crate::{ResolveError, check_address, resolve_checked};

const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const LINGER: Duration = Duration::from_secs(2);

/// What the rules give to one host and port.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Grant {
    Nothing,
    Public,
    Private,
}

fn grant(rules: &[HostRule], request: &Request) -> Grant {
    let matching = rules.iter().filter(|rule| rule.matches(&request.host, request.port));
    matching
        .map(|rule| if rule.allows_private() { Grant::Private } else { Grant::Public })
        .max()
        .unwrap_or(Grant::Nothing)
}

pub(super) async fn serve(shared: &Shared, stream: impl AsyncRead + AsyncWrite + Unpin, credential: Option<&str>) {
    let Ok(_slot) = shared.slots.try_acquire() else {
        let reason = format!("a sandbox may have {} connections open at once", shared.max_connections);
        return refuse(stream, &Refusal::new(503, reason)).await;
    };
    let mut client = BufReader::new(stream);
    if let Err(refusal) = carry(shared, &mut client, credential).await {
        tracing::debug!(refusal.status, refusal.reason, "the proxy refused a request");
        refuse(client, &refusal).await;
    }
}

async fn carry(
    shared: &Shared,
    client: &mut BufReader<impl AsyncRead + AsyncWrite + Unpin>,
    credential: Option<&str>,
) -> Result<(), Refusal> {
    let request = timeout(HEAD_TIMEOUT, read_request(client)).await;
    let Some(request) = request.map_err(|_| Refusal::new(408, "the request did not arrive in time"))?? else {
        return Ok(());
    };
    if let Some(expected) = credential
        && !request.credential.as_ref().is_some_and(|given| same_secret(given, expected.as_bytes()))
    {
        return Err(Refusal::new(407, "use the credential in the sandbox's proxy variables"));
    }

    // The name is judged before it is resolved, since a DNS query would itself carry data out.
    let granted = grant(&shared.rules.borrow(), &request);
    let unlisted = || deny(shared, &request, "it is not on the allow-list");
    if granted == Grant::Nothing {
        return Err(unlisted());
    }
    let (server, address) = tokio::select! {
        biased;
        () = narrowed(shared, &request, granted) => return Err(unlisted()),
        connected = timeout(CONNECT_TIMEOUT, connect(shared, &request, granted)) => {
            connected.map_err(|_| Refusal::new(504, format!("{} did not answer in time", request.destination())))??
        }
    };

    let needed = if check_address(address.ip(), false).is_ok() { Grant::Public } else { Grant::Private };
    tokio::select! {
        biased;
        () = narrowed(shared, &request, needed) => tracing::debug!(request.host, "a new allow-list closed a connection"),
        outcome = relay::run(client, server, request.forward.as_ref()) => if let Err(error) = outcome {
            tracing::debug!(request.host, %error, "a proxied connection broke");
        },
    }
    Ok(())
}

/// Completes when the rules give the request less than `needed`.
async fn narrowed(shared: &Shared, request: &Request, needed: Grant) {
    // The sender is in `shared`, so it cannot be dropped during the wait.
    shared.rules.subscribe().wait_for(|rules| grant(rules, request) < needed).await.ok();
}

async fn connect(shared: &Shared, request: &Request, granted: Grant) -> Result<(TcpStream, SocketAddr), Refusal> {
    let unreachable = |error| Refusal::new(502, format!("cannot reach {}: {error}", request.destination()));
    match resolve_checked(&*shared.resolver, &request.host, request.port, granted == Grant::Private).await {
        Ok(addresses) => dial::race(&shared.dialler, addresses).await.map_err(unreachable),
        Err(ResolveError::Lookup(error)) => Err(unreachable(error)),
        Err(ResolveError::Blocked(blocked)) => Err(deny(shared, request, &blocked.to_string())),
    }
}

fn deny(shared: &Shared, request: &Request, why: &str) -> Refusal {
    let destination = request.destination();
    shared.denied.record(&destination);
    Refusal::new(403, format!("{destination} is refused: {why}"))
}

/// Leaves what follows the head in the reader. `None` means that the client went away.
async fn read_request(client: &mut BufReader<impl AsyncRead + Unpin>) -> Result<Option<Request>, Refusal> {
    let mut head = Vec::new();
    loop {
        let Ok(chunk @ [_, ..]) = client.fill_buf().await else { return Ok(None) };
        let (before, taken) = (head.len(), chunk.len().min(MAX_HEAD));
        head.extend_from_slice(&chunk[..taken]);
        // A head can end only with a line, so a client that drips bytes does not get a parse for each.
        if (before == 0 || head.len() >= MAX_HEAD || head[before..].contains(&b'\n'))
            && let Some(request) = parse_request(&head)?
        {
            client.consume(request.length - before);
            return Ok(Some(request));
        }
        client.consume(taken);
    }
}

async fn refuse(mut client: impl AsyncRead + AsyncWrite + Unpin, refusal: &Refusal) {
    let answer = async {
        client.write_all(refusal.to_response().as_bytes()).await?;
        client.shutdown().await?;
        // Closing a socket with unread input resets it, which can destroy the answer on its way.
        tokio::io::copy(&mut client, &mut tokio::io::sink()).await
    };
    timeout(LINGER, answer).await.ok();
}

/// Takes the same time wherever the difference is.
fn same_secret(given: &[u8], expected: &[u8]) -> bool {
    let difference = given.iter().zip(expected).fold(0, |sum, (a, b)| std::hint::black_box(sum | (a ^ b)));
    given.len() == expected.len() && difference == 0
}
