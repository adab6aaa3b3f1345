use std::sync::Arc;
use std::time::Duration;

use sandbox_core::Runner;
use sandbox_core::agent::{MemorySessionStore, Sessions};
use sandbox_http::{HttpConfig, SandboxRouter, TokenAccess};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fake::Fake;
use crate::server::{Accounts, PROFILES, Server, answer};

async fn everything() -> Server {
    let fake = Fake::new();
    let sessions = Sessions::new(Runner::new(fake.clone()), Arc::new(MemorySessionStore::new()));
    Server::start(Accounts::default().router().catalog(fake.catalog().await).sessions(sessions)).await
}

/// The routes come from the served document, so one that is added there is checked too.
#[tokio::test]
async fn every_route_refuses_the_wrong_role() {
    let server = everything().await;
    let (_, document) = answer(server.request("", "GET", "/openapi.json")).await;
    let mut checked = 0;
    for (template, item) in document["paths"].as_object().unwrap() {
        let path = template.replace("{profile}", "absent").replace("{session}", "ada-1");
        for method in
            ["GET", "POST", "PUT", "DELETE"].into_iter().filter(|method| item[method.to_lowercase()].is_object())
        {
            let status = async |user| answer(server.request(user, method, &path).json(&json!({}))).await.0;
            let refusals = [status("").await, status("bob").await, status("reader").await, status("writer").await];
            let refusals = refusals.map(|status| if matches!(status, 401 | 403) { status } else { 0 });
            let expected = match (path.starts_with(PROFILES), method) {
                (true, "GET") => [401, 403, 0, 0],
                (true, _) => [401, 403, 403, 0],
                (false, "GET") => [401; 4],
                (false, _) => [401, 403, 403, 403],
            };
            assert_eq!(refusals, expected, "{method} {path}");
            checked += 1;
        }
    }
    assert_eq!(checked, 18);
}

#[tokio::test]
async fn every_refusal_is_json() {
    let server = everything().await;
    for (method, path, body, expected) in [
        ("GET", "/nowhere".to_owned(), "", 404),
        ("GET", "/admin/missing.js".to_owned(), "", 404),
        ("POST", "/admin/".to_owned(), "", 405),
        ("PATCH", PROFILES.to_owned(), "", 405),
        ("GET", format!("{PROFILES}/%ff"), "", 400),
        ("GET", format!("{PROFILES}/audit?limit=x"), "", 400),
        ("GET", format!("{PROFILES}/audit?limit=0"), "", 422),
        ("POST", PROFILES.to_owned(), "{", 400),
        ("POST", PROFILES.to_owned(), "[]", 400),
        ("POST", PROFILES.to_owned(), &"{\"a\":".repeat(1000), 400),
        ("GET", "/api/v1/sessions/a/sandbox/terminal?ticket=x".to_owned(), "", 426),
        ("GET", "/api/v1/sessions/a/sandbox/terminal?ticket=x&cols=0".to_owned(), "", 400),
    ] {
        let request = server.request("writer", method, &path).body(body.to_owned());
        assert_eq!(answer(request).await.0, expected, "{method} {path}");
    }
    let response = server.request("writer", "PATCH", PROFILES).send().await.unwrap();
    assert_eq!(response.headers()["allow"], "GET,HEAD,POST");
}

#[tokio::test]
async fn a_large_body_is_refused_before_it_is_all_sent() {
    let server = everything().await;
    let (address, prefix) = server.base.split_once('/').unwrap();
    let chunk = format!("Transfer-Encoding: chunked\r\n\r\n40000000\r\n{}", " ".repeat((128 << 10) + 1));
    for rest in ["Content-Length: 1000000000\r\n\r\n", &chunk] {
        let mut stream = tokio::net::TcpStream::connect(address).await.unwrap();
        let head = format!("POST /{prefix}{PROFILES} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer writer\r\n{rest}");
        stream.write_all(head.as_bytes()).await.unwrap();
        let mut status = [0; 12];
        stream.read_exact(&mut status).await.unwrap();
        assert_eq!(&status, b"HTTP/1.1 413");
    }
}

#[tokio::test]
async fn another_site_cannot_act_with_the_users_cookie() {
    let server = everything().await;
    let post = async |site, media| {
        let request = server.request("", "POST", &format!("{PROFILES}/preview")).body(r#"{"base":"node"}"#);
        answer(request.header("cookie", "writer").header("sec-fetch-site", site).header("content-type", media)).await.0
    };
    assert_eq!(post("cross-site", "text/plain").await, 403);
    assert_eq!(post("same-origin", "text/plain").await, 200);
    assert_eq!(post("cross-site", "application/json").await, 200);

    // Over plain HTTP a browser sends only the origin.
    let own = format!("http://{}", server.base.split('/').next().unwrap());
    for (origin, expected) in [("http://other.example.com", 403), ("null", 403), (&own, 200)] {
        let request = server.request("", "POST", &format!("{PROFILES}/preview")).body(r#"{"base":"node"}"#);
        assert_eq!(answer(request.header("cookie", "writer").header("origin", origin)).await.0, expected, "{origin}");
    }
}

#[tokio::test]
async fn a_token_admits_only_its_holder() {
    assert!(TokenAccess::new("short").is_err());
    let token = "0123456789abcdef";
    let router = SandboxRouter::new(TokenAccess::new(token).unwrap()).catalog(Fake::new().catalog().await);
    let server = Server::start(router).await;
    for (given, expected) in [(token, 200), ("", 401), (&token[1..], 401)] {
        assert_eq!(answer(server.request(given, "GET", PROFILES)).await.0, expected);
    }
}

#[tokio::test]
async fn the_page_and_all_that_it_names_are_served_under_the_prefix() {
    let server = everything().await;
    let page = server.request("", "GET", "/admin").send().await.unwrap();
    assert_eq!(page.url().path(), "/teams/blue/admin/");
    assert!(page.headers()["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/page")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if [".js", ".css", ".svg"].iter().any(|ending| name.ends_with(ending)) {
            assert_eq!(answer(server.request("", "GET", &format!("/admin/{name}"))).await.0, 200, "{name}");
        }
    }
}

#[test]
fn a_limit_out_of_range_is_named() {
    let config = HttpConfig::new().idle_disconnect(Duration::from_secs(59)).max_builds(0);
    let error = Accounts::default().router().config(config).build::<()>().unwrap_err();
    let fields: Vec<_> = error.problems().iter().filter_map(|problem| problem.field.as_deref()).collect();
    assert_eq!(fields, ["idle_disconnect", "max_builds"]);
}
