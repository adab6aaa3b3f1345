//! The `filesystem.Filesystem` service and `/files`. As in envd, the user owns new files but is no permission check.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use axum::extract::{DefaultBodyLimit, FromRequest, Multipart};
use serde_json::{Value, json};

use super::rpc::{Failure, sparse};
use super::{Envd, User, account, plain_error};
use crate::http::{self, Request, Response, header};

pub(super) fn call(method: &str, user: &User, request: &Value) -> Result<Value, Failure> {
    let field = |name: &str| user.resolve(request[name].as_str().unwrap_or(""));
    let internal = |error: io::Error| Failure("internal", error.to_string());
    let path = field("path");
    let shown = path.display();
    match method {
        "Stat" => Ok(json!({"entry": entry(&path)?})),
        "MakeDir" if path.is_dir() => Err(Failure("already_exists", format!("directory already exists: {shown}"))),
        "MakeDir" if path.exists() => {
            Err(Failure::invalid(format!("path already exists but it is not a directory: {shown}")))
        }
        "MakeDir" => {
            make_folders(&path, user).map_err(internal)?;
            Ok(json!({"entry": entry(&path)?}))
        }
        "ListDir" if !path.exists() => Err(Failure("not_found", format!("path not found: {shown}"))),
        "ListDir" if !path.is_dir() => Err(Failure::invalid(format!("path is not a directory: {shown}"))),
        "ListDir" => {
            let mut entries = Vec::new();
            walk(&path, request["depth"].as_u64().unwrap_or(1), &mut entries).map_err(internal)?;
            Ok(sparse(json!({"entries": entries})))
        }
        "Move" => {
            let (source, destination) = (field("source"), field("destination"));
            make_folders(destination.parent().unwrap_or(&destination), user).map_err(internal)?;
            fs::rename(&source, &destination).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => {
                    let paths = format!("{} {}", source.display(), destination.display());
                    Failure("not_found", format!("source file not found: rename {paths}: no such file or directory"))
                }
                _ => internal(error),
            })?;
            Ok(json!({"entry": entry(&destination)?}))
        }
        "Remove" => {
            match path.symlink_metadata() {
                Ok(found) if found.is_dir() => fs::remove_dir_all(&path).map_err(internal)?,
                Ok(_) => fs::remove_file(&path).map_err(internal)?,
                Err(_) => {}
            }
            Ok(json!({}))
        }
        _ => Err(Failure("unimplemented", format!("{method} is not implemented"))),
    }
}

fn walk(folder: &Path, depth: u64, entries: &mut Vec<Value>) -> io::Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|child| Ok(child?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        entries.extend(entry(&path));
        if depth > 1 && path.is_dir() && !path.is_symlink() {
            walk(&path, depth - 1, entries)?;
        }
    }
    Ok(())
}

/// A link reports its target's type and mode, and a dangling one has neither.
fn entry(path: &Path) -> Result<Value, Failure> {
    let own = path.symlink_metadata().map_err(|_| {
        Failure("not_found", format!("file not found: lstat {}: no such file or directory", path.display()))
    })?;
    let target = path.metadata().ok();
    let kind = if own.is_symlink() {
        'L'
    } else if own.is_dir() {
        'd'
    } else {
        '-'
    };
    let bits =
        "rwxrwxrwx".chars().enumerate().map(|(index, bit)| if own.mode() & (0o400 >> index) != 0 { bit } else { '-' });
    let name = |file, id: u32| account(file, 2, &id.to_string()).map_or(id.to_string(), |fields| fields[0].clone());
    Ok(sparse(json!({
        "name": path.file_name().unwrap_or_default().to_string_lossy(),
        "type": target.as_ref().map(|target| if target.is_dir() { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" }),
        "path": path.to_string_lossy(),
        "size": (own.len() > 0).then(|| own.len().to_string()),
        "mode": target.map(|target| target.mode() & 0o777),
        "permissions": std::iter::once(kind).chain(bits).collect::<String>(),
        "owner": name("/etc/passwd", own.uid()),
        "group": name("/etc/group", own.gid()),
        "modifiedTime": humantime::format_rfc3339_nanos(own.modified().unwrap()).to_string(),
        "symlinkTarget": own.is_symlink().then(|| path.canonicalize().unwrap_or(path.into()).display().to_string()),
    })))
}

fn make_folders(path: &Path, user: &User) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.exists()).collect();
    missing.into_iter().rev().try_for_each(|folder| {
        fs::create_dir(folder)?;
        chown(folder, Some(user.uid), Some(user.gid))
    })
}

pub(super) async fn transfer(envd: &Envd, request: Request) -> Response {
    let mut query = http::query(request.uri());
    let name = query.remove("username").unwrap_or_default();
    let Some(user) = envd.user(&name) else {
        return plain_error(401, &format!("error looking up user '{name}': user: unknown user {name}"));
    };
    let path = query.remove("path");
    if request.method() == "GET" {
        return download(&user.resolve(&path.unwrap_or_default()), header(request.headers(), "range"));
    }
    match upload(&user, path, request).await {
        Ok(written) => http::text(200, json!(written).to_string()),
        Err(error) => plain_error(400, &error.to_string()),
    }
}

fn download(path: &Path, range: &str) -> Response {
    if path.is_dir() {
        return plain_error(400, &format!("path '{}' is a directory", path.display()));
    }
    let Some(bytes) = path.is_file().then(|| fs::read(path).ok()).flatten() else {
        return plain_error(404, &format!("path '{}' does not exist", path.display()));
    };
    let Some((first, last)) = range.strip_prefix("bytes=").and_then(|range| range.split_once('-')) else {
        return http::text(200, bytes);
    };
    let end = last.parse().map_or(bytes.len(), |last: usize| bytes.len().min(last + 1));
    bytes.get(first.parse().unwrap_or(0)..end).map_or_else(|| http::empty(416), |part| http::text(206, part.to_vec()))
}

async fn upload(user: &User, path: Option<String>, mut request: Request) -> Result<Vec<Value>, axum::BoxError> {
    let kind = header(request.headers(), "content-type").to_owned();
    let store = |path: &str, bytes: &[u8]| {
        let path = user.resolve(path);
        make_folders(path.parent().unwrap_or(&path), user)?;
        fs::write(&path, bytes)?;
        chown(&path, Some(user.uid), Some(user.gid))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        io::Result::Ok(json!({"name": name, "path": path.to_string_lossy(), "type": "file"}))
    };
    let mut written = Vec::new();
    if kind == "application/octet-stream" {
        let bytes = axum::body::to_bytes(request.into_body(), usize::MAX).await?;
        written.push(store(&path.ok_or("path query parameter is required")?, &bytes)?);
    } else if kind.starts_with("multipart/form-data") {
        DefaultBodyLimit::disable().apply(&mut request);
        let mut parts = Multipart::from_request(request, &()).await?;
        while let Some(part) = parts.next_field().await? {
            if part.name() == Some("file") {
                let path = path.clone().or(part.file_name().map(str::to_owned)).unwrap_or_default();
                written.push(store(&path, &part.bytes().await?)?);
            }
        }
    } else {
        return Err(format!(
            "unsupported content type: {kind}, expected multipart/form-data or application/octet-stream"
        )
        .into());
    }
    Ok(written)
}
