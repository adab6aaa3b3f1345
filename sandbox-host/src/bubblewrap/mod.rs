//! One bubblewrap for each sandbox, with the guest as its first process.

pub(crate) mod arguments;
mod diagnosis;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use sandbox_core::{Error, ErrorKind, Result};
use sandbox_guest::{Binary, Client, ClientConfig, OomCounter, Transport};
use tokio::sync::watch;

use crate::host::{Purpose, Site, blocking};
use crate::launch::{self, Launch};
use crate::linux::{sealed_file, seccomp};
use crate::state::janitor::Until;
use crate::{HostConfig, NAME};

/// `PATH` is not searched, because it may include a folder that commands can write.
const PLACES: &[&str] =
    &["/usr/bin", "/usr/local/bin", "/bin", "/run/current-system/sw/bin", "/run/current-system/profile/bin"];

/// The descriptors that bubblewrap is given after the standard three. The optional ones follow.
const FILTER: i32 = 3;
const GUEST: i32 = 4;

/// Pages in a tmpfs outlive their writer, so `/tmp` and `/dev/shm` each get only this part of a memory limit.
const TMPFS_SHARE: u64 = 8;

#[derive(Debug)]
pub(crate) struct Bubblewrap {
    pub(crate) program: PathBuf,
    /// Executing the guest from a sealed descriptor takes no mount, and leaves no file that a command could change.
    guest: File,
    filter: Vec<u8>,
    sizes_tmpfs: OnceLock<bool>,
}

/// A bubblewrap whose guest has not answered yet.
pub(crate) struct Starting {
    pub(crate) site: Arc<Site>,
    stream: UnixStream,
    errors: OwnedFd,
}

impl Bubblewrap {
    pub(crate) fn find(config: &HostConfig) -> Result<Self> {
        let unavailable = |message: String| Error::new(ErrorKind::Unavailable, message);
        let program = match &config.bwrap {
            Some(path) => path.canonicalize().map_err(|error| {
                unavailable(format!("cannot use {} ({error}); correct the setting `bwrap`", path.display()))
            })?,
            None => (PLACES.iter().map(|folder| Path::new(folder).join("bwrap")).find(|path| path.is_file()))
                .ok_or_else(|| unavailable("it is not installed; install the package `bubblewrap`".into()))?,
        };
        let architecture = std::env::consts::ARCH;
        let binary = match &config.guest {
            Some(path) => Binary::from_file(path)?,
            None => Binary::for_host().ok_or_else(|| unavailable(Binary::remedy(architecture)))?,
        };
        let filter = seccomp::program(seccomp::Scope::Namespaced)
            .ok_or_else(|| unavailable(format!("there is no system-call filter for {architecture}; use Docker")))?;
        let guest =
            sealed_file("sandbox-guest", binary.bytes()).map_err(|error| Error::io("cannot load the guest", error))?;
        Ok(Self { program, guest, filter: seccomp::to_bytes(&filter), sizes_tmpfs: OnceLock::new() })
    }

    /// Starts bubblewrap. This blocks, but not for the set-up.
    pub(crate) fn launch(&self, site: Arc<Site>, purpose: Purpose) -> Result<Starting> {
        self.try_launch(site, purpose)
            .map_err(|error| Error::io(format_args!("cannot start {}", self.program.display()), error))
    }

    fn try_launch(&self, site: Arc<Site>, purpose: Purpose) -> io::Result<Starting> {
        let (stream, theirs) = UnixStream::pair()?;
        let (errors, errors_in) = launch::pipe()?;
        // The filter is smaller than any pipe, so this write does not wait for a reader.
        let (filter, filter_in) = launch::pipe()?;
        File::from(filter_in).write_all(&self.filter)?;
        let cgroups = site.membership()?;

        let mut descriptors = vec![filter.as_fd(), self.guest.as_fd()];
        let mut guest = sandbox_guest::Launch::new();
        // There is no backend unless the guest of its probe passed the whole self-test.
        if purpose == Purpose::Work {
            guest = guest.proven();
        }
        if let Some(counter) = &cgroups.oom_counter {
            guest = guest.oom_counter(OomCounter::Fd(FILTER + descriptors.len() as i32));
            descriptors.push(counter.as_fd());
        }
        let listener =
            site.record.detached.as_ref().map(|_| at_socket(&site, |path| UnixListener::bind(path))).transpose()?;
        if let (Some(listener), Some(detached)) = (&listener, &site.record.detached) {
            guest = guest.detached(detached.idle_limit, site.time_left()).listen_fd(FILTER + descriptors.len() as i32);
            descriptors.push(listener.as_fd());
        }

        let tmpfs_size =
            site.record.limits.memory.filter(|_| self.sizes_tmpfs()).map(|memory| memory.as_bytes() / TMPFS_SHARE);
        let mut arguments = vec![OsString::from("bwrap")];
        arguments.extend(arguments::arguments(&site.policy, tmpfs_size));
        let command = ["--seccomp".into(), FILTER.to_string(), "--".into(), format!("/proc/self/fd/{GUEST}")];
        arguments.extend(command.into_iter().chain(guest.arguments()).map(OsString::from));

        // The spec's variables go with each command instead: bubblewrap itself runs unconfined, and must not see them.
        let launch = Launch::new(&self.program, arguments, [theirs.as_fd(), theirs.as_fd(), errors_in.as_fd()])?;
        let launch = launch.environment(&site.policy.environment)?.pass(descriptors);
        let pid =
            launch.cgroups(&cgroups.entries).mark(Some(site.name.mark())).start().map_err(|failure| failure.error)?;

        let (exited, exit) = watch::channel(false);
        launch::in_background(move || {
            launch::reap(pid);
            exited.send_replace(true);
        })?;
        if listener.is_none() {
            _ = site.guest.set((stream.try_clone()?.into(), exit));
        }
        // This overlaps with bubblewrap's set-up, and no command can start before it is done.
        site.furnish()?;
        Ok(Starting { site, stream, errors })
    }

    /// Distributions back-port options, so the help text says more than the version.
    fn sizes_tmpfs(&self) -> bool {
        *self.sizes_tmpfs.get_or_init(|| {
            let help = std::process::Command::new(&self.program).arg("--help").env_clear().output();
            help.is_ok_and(|help| String::from_utf8_lossy(&help.stdout).contains("--size "))
        })
    }

    /// Attaches to the guest of a detached sandbox.
    pub(crate) async fn connect(site: Arc<Site>) -> Result<Client> {
        let (name, shared) = (site.name, site.clone());
        let failed = move |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => name.gone(),
            _ => Error::io(format_args!("cannot reach {}", name.id()), error),
        };
        let stream = blocking(move || at_socket(&shared, |path| UnixStream::connect(path)).map_err(failed)).await?;
        // A guest that hangs up before it answers was on its way out.
        greet(&site, stream)
            .await
            .map_err(|error| if error.kind() == ErrorKind::Unavailable { name.gone() } else { error })
    }
}

impl Starting {
    /// Waits for the guest. No command has run by then, so a failure here is the set-up's and never a command's.
    pub(crate) async fn finish(self) -> Result<Client> {
        let Self { site, stream, errors } = self;
        match greet(&site, stream).await {
            Ok(guest) if site.record.detached.is_some() => {
                // bubblewrap holds the other end of this pipe for as long as the guest lives.
                let handed = site.hand_over(Until::Closed(errors.as_fd()));
                handed.map(|()| guest).map_err(|error| Error::io("cannot start the sandbox's janitor", error))
            }
            Ok(guest) => Ok(guest),
            Err(error) => {
                site.end().await?;
                let mut printed = Vec::new();
                _ = rustix::io::ioctl_fionbio(&errors, true);
                _ = File::from(errors).take(4096).read_to_end(&mut printed);
                Err(match String::from_utf8_lossy(&printed) {
                    printed if printed.is_empty() => error,
                    printed => diagnosis::explain(&printed),
                })
            }
        }
    }
}

async fn greet(site: &Site, stream: UnixStream) -> Result<Client> {
    let stream = stream.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(stream));
    let (reader, writer) = stream.map_err(|error| Error::io("cannot reach the guest", error))?.into_split();
    let config = ClientConfig::new(NAME).env(site.environment.clone()).network(&site.network);
    let client = Client::connect(Transport::new(reader, writer), config).await?;
    match client.report().failed_checks.first() {
        Some(failed) => {
            let message = format!("the guest cannot protect itself on this kernel: {failed}; use another mechanism");
            Err(Error::new(ErrorKind::Unsupported, message))
        }
        None => Ok(client),
    }
}

/// Calls `act` with a name for a detached sandbox's socket that fits an address however long the state folder's is.
fn at_socket<T>(site: &Site, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(&site.host.state.run)?;
    act(Path::new(&format!("/proc/self/fd/{}/{}.socket", folder.as_raw_fd(), site.name)))
}
