//! Carries one HTTP request to the daemon, over a Unix socket, TLS or loopback TCP.
//!
//! bollard's own transports trust the system's authorities beside `ca.pem`, need a process-wide crypto provider, and
//! leave the API version out of the path. This one does none of that.

use std::io;
use std::path::Path;
use std::sync::Arc;

use hyper::body::{Body, Incoming};
use hyper::header::{HOST, HeaderValue};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use sandbox_core::Result;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::endpoint::{Address, Endpoint};
use super::facts::ApiVersion;
use crate::error::invalid;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Debug)]
pub(super) struct Dialler {
    pub(super) endpoint: Endpoint,
    /// Goes in front of every path, once it is negotiated.
    pub(super) version: Option<ApiVersion>,
    tls: Option<Arc<rustls::ClientConfig>>,
}

impl Dialler {
    pub(super) fn new(endpoint: Endpoint) -> Result<Self> {
        let tls = match &endpoint.address {
            Address::Tcp { certificates: Some(folder), .. } => Some(Arc::new(tls_config(folder)?)),
            _ => None,
        };
        Ok(Self { endpoint, version: None, tls })
    }

    pub(super) async fn send<B>(&self, mut request: Request<B>) -> io::Result<Response<Incoming>>
    where
        B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let path = self.version.map_or_else(|| path.to_owned(), |version| format!("/v{version}{path}"));
        *request.uri_mut() = path.parse().map_err(io::Error::other)?;
        request.headers_mut().insert(HOST, self.host_header());
        let response = match &self.endpoint.address {
            #[cfg(unix)]
            Address::Unix(path) => {
                async { exchange(tokio::net::UnixStream::connect(path).await?, request).await }.await
            }
            #[cfg(not(unix))]
            Address::Unix(_) => Err(io::Error::new(io::ErrorKind::Unsupported, "this system has no Unix sockets")),
            Address::Tcp { host, port, .. } => self.over_tcp(host, *port, request).await,
        };
        response.map_err(|error| io::Error::new(error.kind(), self.explain(&error)))
    }

    async fn over_tcp<B>(&self, host: &str, port: u16, request: Request<B>) -> io::Result<Response<Incoming>>
    where
        B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let stream = TcpStream::connect((host, port)).await?;
        stream.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return exchange(stream, request).await };
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        exchange(TlsConnector::from(tls.clone()).connect(name, stream).await?, request).await
    }

    fn host_header(&self) -> HeaderValue {
        let authority = match &self.endpoint.address {
            Address::Tcp { host, port, .. } if host.contains(':') => format!("[{host}]:{port}"),
            Address::Tcp { host, port, .. } => format!("{host}:{port}"),
            Address::Unix(_) => "localhost".to_owned(),
        };
        HeaderValue::try_from(authority).unwrap_or(HeaderValue::from_static("localhost"))
    }

    fn explain(&self, error: &io::Error) -> String {
        use io::ErrorKind::{ConnectionRefused, NotFound, PermissionDenied};
        let remedy = match (&self.endpoint.address, error.kind()) {
            (Address::Unix(path), PermissionDenied) => socket_remedy(path, group_of(path)),
            (_, NotFound | ConnectionRefused) => "start the daemon, or correct its address".to_owned(),
            (Address::Tcp { certificates: Some(folder), .. }, _) => {
                format!(
                    "check that the daemon is running and that the certificates in {} are its own",
                    folder.display()
                )
            }
            _ => "check that the daemon is running".to_owned(),
        };
        format!("{}: {error}; {remedy}", self.endpoint)
    }
}

async fn exchange<S, B>(stream: S, request: Request<B>) -> io::Result<Response<Incoming>>
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let flatten = |error: hyper::Error| match std::error::Error::source(&error) {
        Some(cause) => io::Error::other(format!("{error}: {cause}")),
        None => io::Error::other(error),
    };
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(flatten)?;
    // The task ends with the response, or when the caller drops it. Its errors reach the caller through the response.
    tokio::spawn(async move { connection.with_upgrades().await.ok() });
    sender.send_request(request).await.map_err(flatten)
}

/// The group that owns a local file.
pub(crate) fn group_of(path: &Path) -> Option<u32> {
    crate::folder::owner(&std::fs::metadata(path).ok()?).map(|user| user.gid)
}

fn socket_remedy(path: &Path, group: Option<u32>) -> String {
    match group {
        Some(0) => format!(
            "{} belongs to the group root; give it a group of its own (`dockerd --group docker`) and join that",
            path.display()
        ),
        Some(gid) => format!(
            "join the socket's group (`sudo usermod -aG {gid} $USER`, then log in again; for a container, \
             `--group-add {gid}`), knowing that it is as good as root on that machine"
        ),
        None => "this user may not enter the socket's folder".to_owned(),
    }
}

fn tls_config(folder: &Path) -> Result<rustls::ClientConfig> {
    let unusable = |file: &str, cause: &dyn std::fmt::Display| {
        let path = folder.join(file);
        let remedy = "the folder must hold ca.pem, cert.pem and key.pem, in PEM form and with no passphrase";
        invalid("Docker TLS files", format!("cannot use {}: {cause}; {remedy}", path.display()))
    };
    let certificates = |file: &str| {
        let all = CertificateDer::pem_file_iter(folder.join(file)).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        match all {
            Ok(all) if all.is_empty() => Err(unusable(file, &"it holds no certificate")),
            all => all.map_err(|error| unusable(file, &error)),
        }
    };
    let mut authorities = rustls::RootCertStore::empty();
    for authority in certificates("ca.pem")? {
        authorities.add(authority).map_err(|error| unusable("ca.pem", &error))?;
    }
    let chain = certificates("cert.pem")?;
    let key = PrivateKeyDer::from_pem_file(folder.join("key.pem")).map_err(|error| unusable("key.pem", &error))?;
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it builds without CMake")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_root_certificates(authorities).with_client_auth_cert(chain, key))
        .map_err(|error| unusable("key.pem", &error))?;
    // A proxy built on OpenSSL that checks client certificates often aborts a resumed handshake.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_for_a_closed_socket_is_its_group() {
        let path = Path::new("/run/docker.sock");
        assert!(socket_remedy(path, Some(998)).contains("usermod -aG 998"));
        assert!(socket_remedy(path, Some(0)).contains("a group of its own"));
    }
}
