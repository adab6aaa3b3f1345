//! The proxy in front of every sandbox's ports: routing, the traffic token, and each dialect's errors.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use axum::body::Body;
use hyper_util::rt::TokioIo;
use serde_json::json;

use crate::Dialect;
use crate::cluster::Cluster;
use crate::envd;
use crate::http::{self, Request, Response, header};
use crate::machine::Machine;

pub(crate) async fn handle(cluster: Arc<Cluster>, request: Request) -> Response {
    let cube = cluster.dialect == Dialect::Cube;
    let Some((port, id)) = route(cluster.dialect, request.headers()) else {
        return if cube { http::json(400, &json!({"error": "bad request"})) } else { http::text(400, "Invalid host") };
    };
    let refuse = |status: u16, message: &str| {
        let body =
            if cube { json!({"error": message}) } else { json!({"sandboxId": id, "message": message, "code": status}) };
        http::json(status, &body)
    };
    let machine = {
        let mut state = cluster.state();
        let now = state.now();
        let Some(sandbox) = state.sandbox(&id).filter(|sandbox| !sandbox.paused) else {
            return refuse(if cube { 404 } else { 502 }, "The sandbox was not found");
        };
        if let Some(token) = sandbox.traffic_token.as_ref().filter(|_| cube || port != envd::PORT) {
            let sent = |name| header(request.headers(), name) == token;
            if !(sent("e2b-traffic-access-token") || (cube && sent("cube-traffic-access-token"))) {
                return refuse(403, "The traffic access token is missing or invalid");
            }
        }
        if cube {
            sandbox.touched = now;
        }
        sandbox.machine.clone()
    };
    match forward(&machine, port, request).await {
        Ok(response) => response,
        Err(_) if cube => http::typed(502, "text/html", "<html><head><title>502 Bad Gateway</title></head></html>"),
        Err(_) => {
            let message = "The sandbox is running but port is not open";
            http::json(502, &json!({"sandboxId": id, "message": message, "port": port, "code": 502}))
        }
    }
}

fn route(dialect: Dialect, headers: &hyper::HeaderMap) -> Option<(u16, String)> {
    let host = header(headers, "host").split(':').next()?;
    let shared_host = host.starts_with("sandbox.") || host == "localhost" || host.parse::<IpAddr>().is_ok();
    let (port, id) = if dialect == Dialect::E2b && shared_host {
        (header(headers, "e2b-sandbox-port"), header(headers, "e2b-sandbox-id"))
    } else {
        host.split_once('.')?.0.split_once('-')?
    };
    Some((port.parse().ok()?, id.to_owned())).filter(|_| !id.is_empty())
}

async fn forward(machine: &Machine, port: u16, mut request: Request) -> io::Result<Response> {
    let (stream, cut) = machine.dial(port).await?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    tokio::spawn(cut.clone().run_until_cancelled_owned(connection.with_upgrades()));
    let outside = hyper::upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(io::Error::other)?;
    if response.status() == 101 {
        let inside = hyper::upgrade::on(&mut response);
        tokio::spawn(cut.run_until_cancelled_owned(async move {
            if let (Ok(outside), Ok(inside)) = tokio::join!(outside, inside) {
                let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(outside), &mut TokioIo::new(inside)).await;
            }
        }));
        return Ok(response.map(|_| Body::empty()));
    }
    // A body whose connection was dropped must fail, and not merely end.
    Ok(response.map(|body| {
        let chunks = Body::new(body).into_data_stream();
        Body::from_stream(futures::stream::unfold(Some((chunks, cut)), |state| async move {
            let (mut chunks, cut) = state?;
            match futures::StreamExt::next(&mut chunks).await {
                _ if cut.is_cancelled() => Some((Err(axum::Error::new("cut")), None)),
                chunk => Some((chunk?, Some((chunks, cut)))),
            }
        }))
    }))
}
