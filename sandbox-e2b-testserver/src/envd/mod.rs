//! envd, the daemon in every sandbox, with the quirks that were observed in the real one.

mod files;
mod process;
mod rpc;
mod spawn;

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::*;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::Dialect;
use crate::http::{self, Request, Response, header};
use rpc::Failure;

pub(crate) const PORT: u16 = 49983;

#[derive(Debug)]
pub(crate) struct Setup {
    pub(crate) dialect: Dialect,
    pub(crate) token: Option<String>,
    pub(crate) variables: Vec<(String, String)>,
}

#[derive(Debug)]
pub(crate) struct Envd {
    setup: Setup,
    /// The machine's `/proc`, which translates a child's pid into the sandbox's.
    outer_processes: OwnedFd,
    processes: process::Table,
    crash: CancellationToken,
}

#[derive(Debug)]
struct User {
    name: String,
    uid: u32,
    gid: u32,
    home: PathBuf,
}

impl User {
    fn resolve(&self, path: &str) -> PathBuf {
        let path = self.home.join(path.strip_prefix('~').map_or(path, |rest| rest.trim_start_matches('/')));
        Path::new(&path).components().collect()
    }
}

/// The fields of the first line of `/etc/passwd` or `/etc/group` whose field `index` is `value`.
fn account(file: &str, index: usize, value: &str) -> Option<Vec<String>> {
    let text = std::fs::read_to_string(file).ok()?;
    let mut lines = text.lines().map(|line| line.split(':').map(str::to_owned).collect::<Vec<_>>());
    lines.find(|fields| fields.get(index).is_some_and(|field| field == value))
}

/// An error outside Connect, whose `code` is a number.
fn plain_error(status: u16, message: &str) -> Response {
    http::typed(status, "application/json; charset=utf-8", format!("{}\n", json!({"code": status, "message": message})))
}

impl Envd {
    pub(crate) fn serve(setup: Setup, outer_processes: OwnedFd, crash: CancellationToken) -> io::Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT))?;
        let envd =
            Arc::new(Self { setup, outer_processes, processes: process::Table::default(), crash: crash.clone() });
        tokio::spawn(http::serve(listener, crash, move |request, _| {
            let envd = envd.clone();
            async move { Some(envd.handle(request).await) }
        }));
        Ok(())
    }

    async fn handle(self: Arc<Self>, request: Request) -> Response {
        let path = request.uri().path().to_owned();
        if path == "/health" {
            return http::empty(204);
        }
        if self.setup.token.as_ref().is_some_and(|token| header(request.headers(), "x-access-token") != token) {
            let message = match path.as_str() {
                "/files" => "missing signature query parameter",
                _ => "unauthorized access, please provide a valid access token or method signing if supported",
            };
            return plain_error(401, message);
        }
        if path == "/files" {
            return files::transfer(&self, request).await;
        }
        let user = match self.rpc_user(request.headers()) {
            Ok(user) => user,
            Err(failure) => return failure.unary(),
        };
        match path.rsplit_once('/') {
            Some(("/process.Process", method @ ("Start" | "Connect"))) => {
                process::stream(self, method, user, request).await
            }
            Some(("/process.Process", method)) => {
                rpc::unary(request, async |body| process::call(&self, method, &body).await).await
            }
            Some(("/filesystem.Filesystem", method)) => {
                rpc::unary(request, async |body| files::call(method, &user, &body)).await
            }
            _ => http::text(404, "404 page not found\n"),
        }
    }

    fn user(&self, name: &str) -> Option<User> {
        let default = if self.setup.dialect == Dialect::Cube { "root" } else { "user" };
        let fields = account("/etc/passwd", 0, if name.is_empty() { default } else { name })?;
        let [name, _, uid, gid, _, home, ..] = &fields[..] else { return None };
        Some(User { name: name.clone(), uid: uid.parse().ok()?, gid: gid.parse().ok()?, home: home.into() })
    }

    fn rpc_user(&self, headers: &hyper::HeaderMap) -> Result<User, Failure> {
        let encoded = header(headers, "authorization").strip_prefix("Basic ").unwrap_or("");
        let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap_or_default()).unwrap_or_default();
        let name = decoded.split(':').next().unwrap_or("");
        self.user(name).ok_or_else(|| Failure("unauthenticated", format!("invalid username: '{name}'")))
    }
}
