//! The command line, as the library's `Launch` writes it.

use std::os::fd::RawFd;
use std::time::Duration;

/// Where the count of out-of-memory kills is.
pub(crate) enum OomSource {
    OwnCgroup,
    File(String),
    Descriptor(RawFd),
}

#[derive(Default)]
pub(crate) struct Options {
    pub(crate) oom: Option<OomSource>,
    /// Set for a guest that outlives its first client.
    pub(crate) idle_limit: Option<Duration>,
    pub(crate) first_contact: Duration,
    pub(crate) hidden_variables: Vec<String>,
    pub(crate) lifetime: Option<Duration>,
    pub(crate) relay_uid: Option<u32>,
    pub(crate) listen_fd: Option<RawFd>,
    pub(crate) process_limit: Option<u64>,
    pub(crate) no_stdio: bool,
    pub(crate) proven: bool,
}

impl Options {
    pub(crate) fn parse(arguments: &[&str]) -> Result<Self, String> {
        let ["serve", flags @ ..] = arguments else {
            return Err("this program is not for direct use; sandbox-runner starts it".into());
        };
        let mut options = Self::default();
        for flag in flags {
            options.set(flag).ok_or_else(|| ["cannot understand `", flag, "`"].concat())?;
        }
        if options.no_stdio && options.idle_limit.is_none() {
            return Err("a guest with no owner on its standard input needs an idle limit".into());
        }
        Ok(options)
    }

    fn set(&mut self, flag: &str) -> Option<()> {
        let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
        let number = value.parse::<u64>().ok();
        let descriptor = number.and_then(|fd| RawFd::try_from(fd).ok()).filter(|fd| *fd > 2);
        match name {
            "--oom-cgroup" => self.oom = Some(OomSource::OwnCgroup),
            "--oom-file" => self.oom = Some(OomSource::File(value.into())),
            "--oom-fd" => self.oom = Some(OomSource::Descriptor(descriptor?)),
            "--idle-ms" => self.idle_limit = Some(Duration::from_millis(number?)),
            "--lifetime-ms" => self.lifetime = Some(Duration::from_millis(number?)),
            "--first-contact-ms" => self.first_contact = Duration::from_millis(number?),
            "--hide" => self.hidden_variables.push(value.into()),
            "--relay-uid" => self.relay_uid = Some(number?.try_into().ok()?),
            "--listen-fd" => self.listen_fd = Some(descriptor?),
            "--process-limit" => self.process_limit = Some(number?),
            "--no-stdio" => self.no_stdio = true,
            "--proven" => self.proven = true,
            _ => return None,
        }
        Some(())
    }
}
