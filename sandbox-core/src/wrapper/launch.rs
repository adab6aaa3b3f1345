//! Turns a command into the process that a transport starts.
//!
//! The scripts travel in the environment. In an argv they would fill every `ps`, and match a command's `pkill -f`.

use std::sync::LazyLock;

use bytes::Bytes;

use super::{
    Channel, Launch, Order, Wrapper,
    transport::{Finished, finish},
};
use crate::{
    Error, ErrorKind, Result,
    backend::{Env, Program, SpawnRequest},
    util::{pieces, random_hex},
};

/// Linux takes 128 KiB in one variable.
pub(super) const MAX_INLINE_SCRIPT: usize = 96 << 10;

/// Shell text that defines the function `obey`, which carries out an [`Order`] without forking.
pub const SWEEP: &str = include_str!("sweep.sh");

/// Stores its input in a new private file named `$1`, and prints the path.
const STAGE: &str = r#"umask 077; set -C
for folder in "${TMPDIR:-/tmp}" /tmp /dev/shm; do
  if [ -d "$folder" ] && [ -w "$folder" ]; then
    cat >"$folder/$1" && printf %s "$folder/$1" && exit
    rm -f "$folder/$1"
    break
  fi
done
exit 1"#;

/// A script of ours without its indentation, blank lines and whole-line comments.
pub fn compact(script: &str) -> String {
    script
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect::<Vec<_>>()
        .join("\n")
}

fn shell(script: &str, arguments: impl IntoIterator<Item = String>, mut env: Env) -> Launch {
    env.set("_sr_run", script);
    let argv = ["/bin/sh", "-c", r#"eval "$_sr_run""#, "sandbox"].map(String::from).into_iter().chain(arguments);
    Launch { argv: argv.collect(), env, stdin: false, terminal: None, housekeeping: false }
}

pub(super) fn sweep(order: &Order) -> Launch {
    static SCRIPT: LazyLock<String> = LazyLock::new(|| compact(SWEEP) + "\nobey \"$@\" 2>/dev/null");
    Launch { housekeeping: true, ..shell(&SCRIPT, order.as_str().split(' ').map(String::from), Env::default()) }
}

impl Wrapper {
    pub(super) fn launch(&self, request: &SpawnRequest, staged: Option<String>, token: &str, mark: &str) -> Launch {
        static SCRIPT: LazyLock<String> = LazyLock::new(|| compact(include_str!("run.sh")));
        // The wrapper finds its own tools on the image's search path, whatever the command's is.
        let mut env: Env = (self.env.iter().chain(request.env.iter()))
            .filter(|(name, _)| !name.starts_with("_sr_"))
            .map(|(name, value)| (if name == "PATH" { "_sr_path" } else { name }, value))
            .collect();
        let terminal = request.terminal.map(|size| format!("rows {} cols {}", size.rows, size.columns));
        let flag = |on| if on { "1" } else { "" };
        env.extend([
            ("_sr_token", token),
            ("_sr_mark", mark),
            ("_sr_dir", &request.directory),
            ("_sr_file", staged.as_deref().unwrap_or_default()),
            ("_sr_stdin", flag(request.stdin)),
            ("_sr_tty", terminal.as_deref().unwrap_or_default()),
            ("_sr_counters", &self.oom_counters),
            ("_sr_park", flag(self.parks)),
        ]);
        let arguments = match &request.program {
            Program::Argv(argv) => argv.clone(),
            Program::Shell(script) => {
                env.extend(staged.is_none().then_some(("_sr_script", script)));
                Vec::new()
            }
        };
        Launch { stdin: request.stdin, terminal: request.terminal, ..shell(&SCRIPT, arguments, env) }
    }

    /// Puts a script in a temporary file, which the wrapper removes before the command starts.
    pub(super) async fn stage(&self, script: &str) -> Result<String> {
        let env = self.env.iter().filter(|(name, _)| *name == "TMPDIR").collect();
        let launch = Launch { stdin: true, ..shell(STAGE, [format!(".sandbox-script-{}", random_hex(8))], env) };
        let Channel { events, input } = self.transport.start(launch).await?;
        let send = async {
            for piece in pieces(Bytes::copy_from_slice(script.as_bytes())) {
                input.write(piece).await?;
            }
            input.close().await
        };
        let ((), Finished { code, stdout, stderr }) = tokio::try_join!(send, finish(events))?;
        match String::from_utf8(stdout.0) {
            Ok(path) if code == 0 && path.starts_with('/') && !path.contains('\0') => Ok(path),
            _ => Err(Error::new(
                ErrorKind::NoSpace,
                format!(
                    "cannot store a script of {} bytes in the sandbox ({}); free some space in its temporary folder",
                    script.len(),
                    stderr.excerpt()
                ),
            )),
        }
    }
}
