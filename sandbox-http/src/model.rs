//! A client for any OpenAI-compatible chat endpoint.

use std::time::Duration;

use async_trait::async_trait;
use reqwest::{Client, Url, redirect};
use sandbox_core::catalog::Model;
use sandbox_core::util::{duration_text, excerpt};
use sandbox_core::{Error, ErrorKind, Result};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

const MAX_REPLY: usize = 1 << 20;

/// Where a [`ChatModel`] is. It is the `[model]` table of `sandbox.toml`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct ModelConfig {
    url: String,
    name: String,
    #[serde(deserialize_with = "secret")]
    api_key: Option<SecretString>,
    #[serde(with = "duration_text")]
    timeout: Duration,
}

fn secret<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SecretString>, D::Error> {
    String::deserialize(deserializer).map(|key| Some(key.into()))
}

impl Default for ModelConfig {
    fn default() -> Self {
        Self::new("", "")
    }
}

impl ModelConfig {
    /// The model called `name` at an API's base URL, such as `https://llm.example.com/v1`.
    pub fn new(url: impl Into<String>, name: impl Into<String>) -> Self {
        Self { url: url.into(), name: name.into(), api_key: None, timeout: Duration::from_mins(2) }
    }

    /// Sends this key as a bearer token.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(key.into().into()), ..self }
    }

    /// Gives up on a reply after this long. The default is 2 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

/// A [`Model`] behind `POST …/chat/completions`. It follows no redirect and reads at most 1 MiB of a reply.
#[derive(Clone, Debug)]
pub struct ChatModel {
    client: Client,
    endpoint: Url,
    config: ModelConfig,
}

impl ChatModel {
    /// Checks the settings. Nothing is sent until a draft is asked for.
    pub fn new(config: ModelConfig) -> Result<Self> {
        let usable = |url: &Url| matches!(url.scheme(), "http" | "https") && url.password().is_none();
        let Some(mut endpoint) = Url::parse(&config.url).ok().filter(usable) else {
            return Err(Error::invalid(
                "the model's `url` must be like `https://llm.example.com/v1`, with no password",
            ));
        };
        if config.name.is_empty() {
            return Err(Error::invalid("the model has no `name`; give the one that its endpoint knows it by"));
        }
        let base = endpoint.path().trim_end_matches('/').trim_end_matches("/chat/completions").to_owned();
        endpoint.set_path(&format!("{base}/chat/completions"));

        // This fails only if the program has chosen a provider already, and that one will do.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it builds without CMake")]
        rustls::crypto::ring::default_provider().install_default().ok();
        let mut builder = Client::builder().redirect(redirect::Policy::none()).timeout(config.timeout);
        if matches!(endpoint.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            builder = builder.no_proxy();
        }
        Ok(Self { client: builder.build().map_err(unreachable)?, endpoint, config })
    }
}

fn unreachable(error: reqwest::Error) -> Error {
    let (kind, message) = match error.is_timeout() {
        true => (ErrorKind::DeadlineExceeded, "the model did not answer in time; try again, or raise its `timeout`"),
        false => (ErrorKind::Unavailable, "the model cannot be reached; check its `url`"),
    };
    Error::new(kind, message).with_source(error.without_url())
}

#[async_trait]
impl Model for ChatModel {
    async fn complete(&self, instructions: &str, request: &str) -> Result<String> {
        // Only the two fields that every compatible server takes; some refuse `temperature` or `response_format`.
        let messages =
            [("system", instructions), ("user", request)].map(|(role, text)| json!({ "role": role, "content": text }));
        let mut call =
            self.client.post(self.endpoint.clone()).json(&json!({ "model": self.config.name, "messages": messages }));
        if let Some(key) = &self.config.api_key {
            call = call.bearer_auth(key.expose_secret());
        }
        let mut response = call.send().await.map_err(unreachable)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            if body.len() + chunk.len() > MAX_REPLY {
                return Err(Error::new(ErrorKind::Protocol, "the model's reply is over 1 MiB; check its `url`"));
            }
            body.extend_from_slice(&chunk);
        }

        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        let text = |pointer| reply.pointer(pointer).and_then(Value::as_str);
        let complaint = match response.status().as_u16() {
            200..300 => match text("/choices/0/message/content") {
                Some(content) => return Ok(content.to_owned()),
                None => "the model's reply has no message; check that its `url` is a chat completions API".to_owned(),
            },
            // Such an answer often quotes part of the key, so it is not passed on.
            401 | 403 => "the model refused the credentials; check its `api_key`".to_owned(),
            status => {
                let said = text("/error/message").unwrap_or("no reason");
                let key = self.config.api_key.as_ref().map(ExposeSecret::expose_secret).filter(|key| !key.is_empty());
                let said = key.map_or_else(|| said.to_owned(), |key| said.replace(key, "…"));
                format!("the model answered with status {status} and gave {}", excerpt(&said))
            }
        };
        Err(Error::new(ErrorKind::Protocol, complaint))
    }
}
