//! A served router, and the clients that call it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use axum::Router;
use axum::http::request::Parts;
use futures::{SinkExt, StreamExt};
use reqwest::{Client, RequestBuilder};
use sandbox_core::catalog::Role;
use sandbox_core::{Error, ErrorKind, Result};
use sandbox_http::{Access, Caller, HttpConfig, SandboxRouter};
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

pub(crate) const PROFILES: &str = "/v1/workspace/sandbox-profiles";
const PATIENCE: Duration = Duration::from_secs(120);

/// The bearer token is the name. `writer` and `reader` have those roles, and everyone owns `<name>-…`.
#[derive(Clone, Default)]
pub(crate) struct Accounts {
    pub(crate) signed_out: Arc<Mutex<BTreeSet<String>>>,
    pub(crate) broken: Arc<Mutex<bool>>,
}

#[async_trait]
impl Access for Accounts {
    async fn identify(&self, request: &Parts) -> Result<Option<Caller>> {
        let header = request.headers.get("authorization").or(request.headers.get("cookie"));
        Ok(header.map(|value| value.to_str().unwrap().trim_start_matches("Bearer ")).map(|name| {
            let caller = Caller::new(name).login(format!("login-of-{name}"));
            match name {
                "writer" => caller.role(Role::Writer),
                "reader" => caller.role(Role::Reader),
                _ => caller,
            }
        }))
    }

    async fn owns_session(&self, caller: &Caller, session: &str) -> Result<bool> {
        if *self.broken.lock().unwrap() {
            return Err(Error::new(ErrorKind::Unavailable, "the accounts are out of reach"));
        }
        let signed_in = !self.signed_out.lock().unwrap().contains(caller.login_id().unwrap());
        Ok(signed_in && session.starts_with(&format!("{}-", caller.name())))
    }
}

impl Accounts {
    pub(crate) fn router(&self) -> SandboxRouter {
        SandboxRouter::new(self.clone()).config(HttpConfig::new().recheck(Duration::from_secs(1)))
    }
}

/// Serves until the test's runtime ends, and returns the address.
pub(crate) async fn listen(router: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let listener = axum::serve::ListenerExt::tap_io(listener, |stream| stream.set_nodelay(true).unwrap_or_default());
    tokio::spawn(async { axum::serve(listener, router).await });
    address
}

/// Polls until `check` gives a value.
pub(crate) async fn eventually<T>(mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match check().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    };
    tokio::time::timeout(PATIENCE, poll).await.expect("the condition never held")
}

pub(crate) struct Server {
    pub(crate) base: String,
    client: Client,
}

impl Server {
    pub(crate) async fn start(router: SandboxRouter) -> Self {
        #[allow(deprecated, reason = "it is the provider that the crate itself installs")]
        rustls::crypto::ring::default_provider().install_default().ok();
        let address = listen(Router::new().nest("/teams/{team}", router.build().unwrap())).await;
        let client = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { base: format!("{address}/teams/blue"), client }
    }

    /// An empty `user` sends no credential.
    pub(crate) fn request(&self, user: &str, method: &str, path: &str) -> RequestBuilder {
        let request = self.client.request(method.parse().unwrap(), format!("http://{}{path}", self.base));
        if user.is_empty() { request } else { request.bearer_auth(user) }
    }

    /// A call to the catalogue as the writer.
    pub(crate) async fn write(&self, method: &str, rest: &str, body: Value) -> (u16, Value) {
        answer(self.request("writer", method, &format!("{PROFILES}{rest}")).json(&body)).await
    }

    /// What the reader gets from the catalogue.
    pub(crate) async fn read(&self, rest: &str) -> Value {
        let (status, body) = answer(self.request("reader", "GET", &format!("{PROFILES}{rest}"))).await;
        assert_eq!(status, 200, "{body}");
        body
    }

    /// Asks for a ticket as the session's owner.
    pub(crate) async fn ask_ticket(&self, session: &str, purpose: &str) -> (u16, Value) {
        let owner = session.split('-').next().unwrap();
        answer(self.request(owner, "POST", &format!("/api/v1/sessions/{session}/sandbox/{purpose}-ticket"))).await
    }

    pub(crate) async fn ticket(&self, session: &str, purpose: &str) -> String {
        let (status, body) = self.ask_ticket(session, purpose).await;
        assert_eq!((status, &body["expires_in"]), (200, &120.into()), "{body}");
        body["ticket"].as_str().unwrap().to_owned()
    }

    /// The socket, or the status with which the handshake was refused.
    pub(crate) async fn connect(&self, session: &str, purpose: &str, ticket: &str, user: &str) -> Result<Socket, u16> {
        let url = format!("ws://{}/api/v1/sessions/{session}/sandbox/{purpose}?ticket={ticket}", self.base);
        let mut request = url.into_client_request().unwrap();
        if !user.is_empty() {
            request.headers_mut().insert("cookie", user.parse().unwrap());
        }
        match tokio_tungstenite::connect_async_with_config(request, None, true).await {
            Ok((stream, _)) => Ok(Socket { stream, unread: Vec::new() }),
            Err(tungstenite::Error::Http(response)) => Err(response.status().as_u16()),
            Err(error) => panic!("{error}"),
        }
    }

    pub(crate) async fn open(&self, session: &str, purpose: &str) -> Socket {
        self.connect(session, purpose, &self.ticket(session, purpose).await, "").await.unwrap()
    }
}

/// The status and the body. Every refusal must be JSON of the one shape.
pub(crate) async fn answer(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    let (status, media) = (response.status().as_u16(), response.headers().get("content-type").cloned());
    let body: Value = serde_json::from_slice(&response.bytes().await.unwrap()).unwrap_or_default();
    if status >= 400 {
        assert_eq!(media.unwrap(), "application/json");
        assert!(body["error"]["kind"].is_string() && body["error"]["message"].is_string(), "{status}: {body}");
    }
    (status, body)
}

pub(crate) struct Socket {
    stream: WebSocketStream<MaybeTlsStream<TcpStream>>,
    unread: Vec<u8>,
}

impl Socket {
    pub(crate) async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.stream.send(Message::binary(bytes.as_ref().to_vec())).await.unwrap();
    }

    pub(crate) async fn send_json(&mut self, value: Value) {
        self.stream.send(Message::text(value.to_string())).await.unwrap();
    }

    pub(crate) async fn send_raw(&mut self, bytes: &[u8]) {
        tokio::io::AsyncWriteExt::write_all(self.stream.get_mut(), bytes).await.unwrap();
    }

    /// The next frame, of which a binary one is also kept for the methods below. A close gives its reason.
    pub(crate) async fn next(&mut self) -> Result<Message, String> {
        let message = tokio::time::timeout(PATIENCE, self.stream.next()).await;
        match message.unwrap_or_else(|_| panic!("silence after {:?}", String::from_utf8_lossy(&self.unread))) {
            Some(Ok(Message::Close(Some(frame)))) => Err(frame.reason.to_string()),
            Some(Ok(message)) => {
                if let Message::Binary(bytes) = &message {
                    self.unread.extend_from_slice(bytes);
                }
                Ok(message)
            }
            other => Err(format!("{other:?}")),
        }
    }

    pub(crate) async fn json(&mut self) -> Value {
        loop {
            if let Message::Text(text) = self.next().await.unwrap() {
                return serde_json::from_str(&text).unwrap();
            }
        }
    }

    pub(crate) async fn take(&mut self, count: usize) -> Result<Vec<u8>, String> {
        while self.unread.len() < count {
            self.next().await?;
        }
        Ok(self.unread.drain(..count).collect())
    }

    pub(crate) async fn expect(&mut self, text: &str) {
        while !String::from_utf8_lossy(&self.unread).contains(text) {
            self.next().await.unwrap();
        }
        self.unread.clear();
    }

    /// Reads to the close frame, and gives its reason.
    pub(crate) async fn reason(mut self) -> String {
        loop {
            if let Err(reason) = self.next().await {
                return reason;
            }
        }
    }
}
