//! File operations made of `spawn` and the tools that GNU, BusyBox and macOS have in common.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::runtime::Handle;

use super::{
    ByteStream, ExitStatus, Instance, Program, RawEvent, RawProcess, SpawnRequest, Upload,
    sealed_folders::SealedFolders,
};
use crate::{
    Entry, Error, ErrorKind, Metadata, Result, Size,
    output::Capture,
    process::GRACE,
    util::{excerpt, finish_even_if_dropped, lock, random_hex},
};

/// Scripts fail in the words of `strerror`, like the tools that they call, so that one table reads both.
const PRELUDE: &str = r#"
fail() { echo "$1" >&2; exit 1; }
missing() { ls -dL -- "$1" >/dev/null; exit 1; }
folder() { [ -d "$1" ] || { [ -e "$1" ] || missing "$1"; fail 'Not a directory'; }; }
parent() { up=${1%/*}/; [ -d "$up" ] || mkdir -p "$up" || exit; }
if [ -d /System/Library ]; then by=-f row='%Xp %z %m %N/' bits=%Lp; else by=-c row='%f %s %Y %n/' bits=%a; fi
"#;

const FAILURES: [(&str, ErrorKind); 11] = [
    ("No space left on device", ErrorKind::NoSpace),
    ("quota exceeded", ErrorKind::NoSpace),
    ("Permission denied", ErrorKind::PermissionDenied),
    ("Operation not permitted", ErrorKind::PermissionDenied),
    ("Read-only file system", ErrorKind::PermissionDenied),
    ("Not a regular file", ErrorKind::WrongFileType),
    ("Not a directory", ErrorKind::WrongFileType),
    ("No such file or directory", ErrorKind::NotFound),
    ("File exists", ErrorKind::Conflict),
    ("File name too long", ErrorKind::InvalidInput),
    ("tar archive", ErrorKind::InvalidInput),
];

/// A script at work, which is stopped if it is dropped.
struct Script {
    process: RawProcess,
    /// What it is doing, for the error: "read `/a/b`".
    action: String,
    stderr: Capture,
    ended: bool,
    runtime: Handle,
}

impl Script {
    async fn start<I: Instance + ?Sized>(instance: &I, verb: &str, script: &str, args: &[&str]) -> Result<Self> {
        let script = format!("{PRELUDE}{script}");
        let argv = ["sh", "-c", &script, "sh"].iter().chain(args).map(|word| word.to_string()).collect();
        let mut request = SpawnRequest::new(Program::Argv(argv));
        request.stdin = matches!(verb, "write" | "unpack into");
        // The caller's variables must change neither which tools run nor what they print.
        let path = "/usr/bin:/bin:/usr/local/bin:/run/current-system/sw/bin";
        request.env.extend([("LC_ALL", "C"), ("PATH", path), ("TAR_OPTIONS", ""), ("COPYFILE_DISABLE", "1")]);
        let action = format!("{verb} {}", excerpt(args[0]));
        let process = instance.spawn(request).await.map_err(|error| match error.kind() {
            ErrorKind::ProgramNotFound => {
                Error::new(ErrorKind::Unsupported, format!("cannot {action}: this backend needs `sh` in the image"))
            }
            _ => error,
        })?;
        Ok(Self { process, action, stderr: Capture::new(Size::kib(1)), ended: false, runtime: Handle::current() })
    }

    /// The next chunk of stdout, or `None` once the script has succeeded.
    async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            match self.process.events.try_next().await? {
                Some(RawEvent::Stdout(bytes)) => return Ok(Some(bytes)),
                Some(RawEvent::Stderr(bytes)) => self.stderr.push(&bytes),
                Some(RawEvent::Exit(exit)) => {
                    self.ended = true;
                    return if exit.status == ExitStatus::Code(0) { Ok(None) } else { Err(self.failure(exit.status)) };
                }
                None => return Err(Error::new(ErrorKind::Lost, format!("cannot {}: contact was lost", self.action))),
            }
        }
    }

    fn failure(&mut self, status: ExitStatus) -> Error {
        let stderr = std::mem::replace(&mut self.stderr, Capture::new(Size::bytes(0))).finish();
        let stderr = stderr.text();
        // The reason ends its line, and a file's name, which could pose as one, comes before it.
        let known = FAILURES.iter().find(|(reason, _)| stderr.lines().any(|line| line.ends_with(reason)));
        match known {
            Some((_, kind)) => Error::new(*kind, format!("cannot {}: {}", self.action, excerpt(stderr.trim()))),
            None => {
                Error::new(ErrorKind::Other, format!("cannot {}: {status:?}, {}", self.action, excerpt(stderr.trim())))
            }
        }
    }

    async fn output(mut self, limit: usize) -> Result<Vec<u8>> {
        let mut stdout = Vec::new();
        while let Some(chunk) = self.next().await? {
            if stdout.len() + chunk.len() > limit {
                return Err(too_many(&self.action));
            }
            stdout.extend_from_slice(&chunk);
        }
        Ok(stdout)
    }

    async fn finish(&mut self) -> Result<()> {
        while self.next().await?.is_some() {}
        Ok(())
    }

    async fn feed(mut self, mut chunks: ByteStream) -> Result<()> {
        let control = self.process.control.clone();
        let fed = async {
            while let Some(chunk) = chunks.try_next().await? {
                control.write(chunk).await?;
            }
            control.close_stdin().await?;
            std::future::pending().await
        };
        let result = tokio::select! {
            failed = fed => failed,
            finished = self.finish() => finished,
        };
        if !self.ended {
            self.ended = true;
            finish_even_if_dropped(async move { control.stop(GRACE).await }).await.ok();
        }
        result
    }

    fn into_stream(self) -> ByteStream {
        stream::try_unfold(self, |mut script| async { Ok(script.next().await?.map(|chunk| (chunk, script))) }).boxed()
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        if !self.ended {
            let control = self.process.control.clone();
            self.runtime.spawn(async move { control.stop(GRACE).await });
        }
    }
}

fn too_many(action: &str) -> Error {
    let message = format!("cannot {action}: it has over {} entries; use `find` in a command", Entry::MAX_LISTED);
    Error::new(ErrorKind::TooLarge, message)
}

pub(super) async fn read<I: Instance + ?Sized>(instance: &I, path: &str) -> Result<ByteStream> {
    let script = r#"[ -e "$1" ] || missing "$1"; [ -f "$1" ] || fail 'Not a regular file'; exec cat "$1""#;
    Ok(Script::start(instance, "read", script, &[path]).await?.into_stream())
}

pub(super) async fn write<I: Instance + ?Sized>(instance: &I, path: &str, upload: Upload) -> Result<()> {
    // A caller that dies also ends stdin, so the end alone proves nothing. The content is whole if it has the
    // size that was announced or, failing that, ends in a mark, which is then cut off.
    let script = r#"
        file=$1
        [ ! -L "$file" ] || file=$(readlink -f "$file") || missing "$1"
        if [ -e "$file" ]; then
            [ -f "$file" ] || fail 'Not a regular file'
            [ -w "$file" ] || fail 'Permission denied'
        fi
        parent "$file"
        new=$up.sandbox-$2
        trap 'rm -f "$new"; exit 1' HUP INT TERM PIPE
        whole() {
            size=$(wc -c <"$new")
            [ -z "$3" ] || return $((size != $3))
            [ "$(tail -c 32 "$new")" = "$2" ] && dd if=/dev/null of="$new" bs=1 seek=$((size - 32)) 2>/dev/null
        }
        true >"$new" && { [ ! -e "$file" ] || chmod "$(stat $by $bits "$file")" "$new"; } &&
            cat >>"$new" && whole "$@" && mv -f "$new" "$file" && exit
        rm -f "$new"
        exit 1
    "#;
    let mark = random_hex(16);
    let size = upload.size.map(|size| size.to_string()).unwrap_or_default();
    let script = Script::start(instance, "write", script, &[path, &mark, &size]).await?;
    let mark = upload.size.is_none().then(|| Ok(mark.into()));
    script.feed(upload.chunks.chain(stream::iter(mark)).boxed()).await
}

pub(super) async fn stat<I: Instance + ?Sized>(instance: &I, path: &str) -> Result<Metadata> {
    let script = Script::start(instance, "stat", r#"exec stat $by "$row" "$1""#, &[path]).await?;
    parse_row(&String::from_utf8_lossy(&script.output(64 << 10).await?))
}

pub(super) async fn list<I: Instance + ?Sized>(instance: &I, path: &str) -> Result<Vec<Entry>> {
    // An entry that vanishes between `find` and `stat` is no failure, so access is checked beforehand.
    let script = r#"
        folder "$1"
        [ -r "$1" ] && cd "$1" 2>/dev/null && true <. || fail 'Permission denied'
        find . -mindepth 1 -maxdepth 1 -exec stat $by "$row" {} + 2>/dev/null || stat $by "$row" . >/dev/null
    "#;
    let script = Script::start(instance, "list", script, &[path]).await?;
    let action = script.action.clone();
    let rows = script.output(Entry::MAX_LISTED * 320).await?;
    // A name may hold a newline and never a slash, and the slash of its `./` may be followed by a newline.
    let rows = String::from_utf8_lossy(&rows);
    let mut parts = rows.split('/');
    let mut entries = Vec::new();
    while let (Some(fields), Some(name)) = (parts.next(), parts.next()) {
        entries.push(Entry::new(name, parse_row(fields.trim_start())?));
    }
    if entries.len() > Entry::MAX_LISTED { Err(too_many(&action)) } else { Ok(entries) }
}

fn parse_row(row: &str) -> Result<Metadata> {
    let mut fields = row.split(' ');
    let mut parse = || {
        let (mode, size) = (u32::from_str_radix(fields.next()?, 16).ok()?, fields.next()?.parse().ok()?);
        let seconds: i64 = fields.next()?.parse().ok()?;
        let modified = UNIX_EPOCH.checked_add(Duration::from_secs(seconds.max(0).unsigned_abs()))?;
        Some(Metadata::from_stat(mode, size, modified))
    };
    parse().ok_or_else(|| {
        Error::new(ErrorKind::Protocol, format!("`stat` printed {}; use an image with a standard one", excerpt(row)))
    })
}

pub(super) async fn mkdir<I: Instance + ?Sized>(instance: &I, path: &str) -> Result<()> {
    let script = r#"[ ! -e "$1" ] || [ -d "$1" ] || fail 'File exists'; exec mkdir -p "$1""#;
    Script::start(instance, "make", script, &[path]).await?.finish().await
}

pub(super) async fn remove<I: Instance + ?Sized>(instance: &I, path: &str) -> Result<()> {
    // Go's module cache and others make their folders read-only, which their owner may undo.
    let script = r#"
        rm -rf "$1" 2>/dev/null && exit
        [ -L "$1" ] || find "$1" -type d ! -perm -700 -exec chmod u+rwx {} \; 2>/dev/null
        exec rm -rf "$1"
    "#;
    Script::start(instance, "remove", script, &[path]).await?.finish().await
}

pub(super) async fn rename<I: Instance + ?Sized>(instance: &I, from: &str, to: &str) -> Result<()> {
    // `mv` would move into a folder at the target, or into one that a link there points to.
    let script = r#"
        [ -e "$1" ] || [ -L "$1" ] || missing "$1"
        [ "$1" != "$2" ] || exit 0
        if [ -d "$2" ]; then [ -L "$2" ] || fail 'File exists'; rm -f "$2" || exit; fi
        parent "$2"
        exec mv -f "$1" "$2"
    "#;
    Script::start(instance, "rename", script, &[from, to]).await?.finish().await
}

pub(super) async fn pack<I: Instance + ?Sized>(instance: &I, folder: &str) -> Result<ByteStream> {
    let script = r#"folder "$1"; cd "$1" 2>/dev/null || fail 'Permission denied'; exec tar -cf - ."#;
    Ok(Script::start(instance, "pack", script, &[folder]).await?.into_stream())
}

pub(super) async fn unpack<I: Instance + ?Sized>(instance: &I, folder: &str, archive: Upload) -> Result<()> {
    // `tar` stops at the archive's end mark. Reading on lets a source that fails after it still be an error.
    let script = r#"
        mkdir -p "$1" || exit
        cd "$1" 2>/dev/null || fail 'Permission denied'
        tar -xpof - && exec cat >/dev/null
    "#;
    let sealed = Arc::new(Mutex::new(SealedFolders::default()));
    let (during, after) = (sealed.clone(), sealed.clone());
    let opened = archive.chunks.map_ok(move |chunk| lock(&during).open(&chunk).into());
    let opened = Upload::from_stream(opened.chain(stream::once(async move { Ok(lock(&after).rest().into()) })));
    Script::start(instance, "unpack into", script, &[folder]).await?.feed(opened.chunks).await?;

    let modes = lock(&sealed).modes();
    if modes.is_empty() {
        return Ok(());
    }
    let script = r#"cd "$1" && exec xargs -0 sh -c 'for it; do chmod "${it%% *}" "${it#* }" || exit; done' sh"#;
    Script::start(instance, "unpack into", script, &[folder]).await?.feed(Upload::from_bytes(modes.into()).chunks).await
}
