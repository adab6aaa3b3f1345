//! The connection to a daemon.

mod dial;
pub(crate) mod endpoint;
pub(crate) mod facts;
#[cfg(test)]
pub(crate) mod recorded;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use bollard::errors::Error as ApiError;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{CONNECTION, CONTENT_TYPE, UPGRADE};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use sandbox_core::Result;
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::dial::Dialler;
pub(crate) use self::dial::group_of;
use self::endpoint::{Endpoint, Environment};
use self::facts::{ApiVersion, Facts};
pub(crate) use self::stream::{Attached, Upgraded};
use crate::config::DockerConfig;
use crate::error::failed;

/// The most that is read of one JSON answer. A listing takes about 2 KiB for each container.
const LARGEST_ANSWER: usize = 64 << 20;

/// A daemon that has answered. Cheap to clone; each request has a connection of its own, so a restart needs no repair.
#[derive(Clone, Debug)]
pub(crate) struct Daemon {
    pub(crate) api: bollard::Docker,
    pub(crate) facts: Arc<Facts>,
    http: Http,
}

impl Daemon {
    pub(crate) async fn connect(config: &DockerConfig) -> Result<Self> {
        let mut dialler = Dialler::new(endpoint::discover(config, &Environment::of_this_process())?)?;
        let timeout = config.request_timeout;
        // Both are asked without a version, which every daemon accepts, so that neither waits for the other.
        let probe = Http { dialler: Arc::new(dialler.clone()), timeout };
        let (version, info) = tokio::try_join!(probe.get::<Value>("/version"), probe.get::<Value>("/info"))
            .map_err(|error| failed("reach the daemon", error))?;
        let facts = Arc::new(Facts::read(&version, &info)?);
        dialler.version = Some(facts.api);
        let http = Http { dialler: Arc::new(dialler), timeout };
        Ok(Self { api: http.bollard(facts.api)?, facts, http })
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.http.dialler.endpoint
    }

    /// Reads an answer into a type of ours. bollard's models refuse a whole listing for one value that they do not know.
    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        self.http.get(path).await
    }

    /// As [`Self::get`], with `None` for what does not exist.
    pub(crate) async fn find<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, ApiError> {
        match self.get(path).await {
            Err(error) if crate::error::is_missing(&error) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Sends a request as it is, with no deadline. A status other than success is an error.
    pub(crate) async fn send(&self, request: Request<Full<Bytes>>) -> Result<Response<Incoming>, ApiError> {
        self.http.send(request).await
    }

    /// Posts `body` and reads the whole answer, which may take up to `deadline` instead of the usual time.
    pub(crate) async fn post(&self, path: &str, body: Vec<u8>, deadline: Option<Duration>) -> Result<Bytes, ApiError> {
        let request = Request::post(path).header(CONTENT_TYPE, "application/json").body(Full::from(body))?;
        let http = Http { timeout: deadline.unwrap_or(self.http.timeout), ..self.http.clone() };
        http.in_time(async { whole(http.send(request).await?).await }).await
    }

    /// Names this daemon, alike in every process.
    pub(crate) fn location(&self) -> String {
        format!("docker:{}", self.facts.id)
    }

    /// Posts `body` and takes over the connection, as `attach` and the start of an exec do.
    pub(crate) async fn upgrade(&self, path: &str, body: &str) -> Result<Upgraded, ApiError> {
        let request = Request::post(path)
            .header(CONNECTION, "Upgrade")
            .header(UPGRADE, "tcp")
            .header(CONTENT_TYPE, "application/json")
            .body(Full::from(body.to_owned()))?;
        self.http.in_time(async { Ok(TokioIo::new(hyper::upgrade::on(self.http.send(request).await?).await?)) }).await
    }
}

#[derive(Clone, Debug)]
struct Http {
    dialler: Arc<Dialler>,
    timeout: Duration,
}

impl Http {
    fn bollard(&self, version: ApiVersion) -> Result<bollard::Docker> {
        let dialler = self.dialler.clone();
        let transport = move |request: bollard::BollardRequest| {
            let dialler = dialler.clone();
            async move { Ok(dialler.send(request).await?) }
        };
        let version = bollard::ClientVersion { major_version: version.0.into(), minor_version: version.1.into() };
        let seconds = self.timeout.as_secs().max(1);
        bollard::Docker::connect_with_custom_transport(transport, Some("http://localhost"), seconds, &version)
            .map_err(|error| failed("reach the daemon", error))
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        let request = Request::get(path).body(Full::default())?;
        let body = self.in_time(async { whole(self.send(request).await?).await }).await?;
        Ok(serde_json::from_slice(&body)?)
    }

    async fn send(&self, request: Request<Full<Bytes>>) -> Result<Response<Incoming>, ApiError> {
        let response = self.dialler.send(request).await?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = whole(response).await?;
        let message =
            serde_json::from_slice::<Value>(&body).ok().and_then(|body| Some(body["message"].as_str()?.into()));
        let message = message.unwrap_or_else(|| String::from_utf8_lossy(&body).into_owned());
        Err(ApiError::DockerResponseServerError { status_code: status.as_u16(), message })
    }

    async fn in_time<T>(&self, work: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
        tokio::time::timeout(self.timeout, work).await.unwrap_or(Err(ApiError::RequestTimeoutError))
    }
}

async fn whole(response: Response<Incoming>) -> Result<Bytes, ApiError> {
    let body = Limited::new(response.into_body(), LARGEST_ANSWER).collect().await;
    Ok(body.map_err(std::io::Error::other)?.to_bytes())
}

/// A path with an encoded query.
pub(crate) fn with_query(path: &str, query: &[(&str, &str)]) -> String {
    format!("{path}?{}", url::form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish())
}

/// Reads a list or map that Go wrote as `null` because it was empty.
pub(crate) fn or_empty<'de, D: serde::Deserializer<'de>, T: Default + serde::Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(<Option<T> as serde::Deserialize>::deserialize(deserializer)?.unwrap_or_default())
}
