//! What is said to the shell and how its answers are read, with no I/O.
//!
//! The shell reads commands on its stdin and reports each status on its stdout, and no command has either. Commands
//! write to two FIFOs, which a relay process copies to its own stdout and stderr. A random mark, new for each
//! command, follows its output on both. So a command costs one write and starts no process of ours.
//!
//! A background job keeps the FIFOs that it was started with. The shell is then given a new pair, which keeps the
//! job's later output out of the next command's.

use crate::util::shell_quote;

/// Starts the shell that `Command::shell` would use.
pub(super) const DEFAULT_SHELL: &str = "command -v bash >/dev/null 2>&1 && exec bash -s; exec sh -s";

/// The first line for a new shell. It gives `$!` a value, so that reading it is safe under `set -u`.
pub(super) const PREAMBLE: &str = ": & wait\n";

/// Said before a script runs. A shell that ends without saying it was already dead, so the script can be sent again.
const STARTED: &str = "started";

/// Makes the FIFOs, prints their folder, and copies from them until every writer has gone.
///
/// It holds both open itself, so that it can write the mark for a shell that has died: it repeats a line of its stdin
/// to both. An empty line before that says that the shell has opened them, after which they need no name.
pub(super) const RELAY: &str = r#"d=${TMPDIR:-/tmp}/.shell-$1
mkdir -m 700 "$d" && mkfifo "$d/out" "$d/err" || exit
cat "$d/out" &
cat "$d/err" >&2 &
exec 7>"$d/out" 8>"$d/err"
printf '%s\n' "$d"
read -r line
rm -rf "$d"
[ -n "$line" ] || read -r line || exit 0
echo "$line" >&7
echo "$line" >&8
read -r line"#;

/// Points the shell at the FIFOs in `folder`, and has it answer like a command.
pub(super) fn attach(folder: &str, mark: &str) -> String {
    let folder = shell_quote(folder);
    format!("\\exec 7>{folder}/out 8>{folder}/err\n{}", answer(mark))
}

/// Runs `script` with `$?` set to `last_status`.
///
/// `command eval` turns a syntax error into a status, the backslashes get past aliases, and the redirections undo
/// whatever the script does to its standard streams with `exec`.
pub(super) fn run(script: &str, last_status: i32, mark: &str) -> String {
    let restore_status = match last_status {
        0 => String::new(),
        status => format!("_status() {{ \\command unset -f _status; \\return {status}; }}; \\_status && \\:\n"),
    };
    let eval = format!("\\command eval {} </dev/null >&7 2>&8 7>&- 8>&-\n", shell_quote(script));
    format!("\\command echo {mark} {STARTED}\n{restore_status}{eval}{}", answer(mark))
}

/// On a line of its own, because bash drops the rest of a line after some errors.
fn answer(mark: &str) -> String {
    format!("\\command echo \"{mark} $? $!\"; \\command echo {mark} >&7; \\command echo {mark} >&8\n")
}

/// The shell's answer to one command.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Status {
    pub(super) code: i32,
    /// The process id of the latest background job.
    pub(super) last_job: String,
}

/// Finds the answer on the shell's stdout, where a `DEBUG` trap may have written too.
pub(super) struct StatusReader<'a> {
    mark: &'a str,
    line: Vec<u8>,
    started: bool,
}

impl<'a> StatusReader<'a> {
    const LONGEST_LINE: usize = 128;

    pub(super) fn new(mark: &'a str) -> Self {
        Self { mark, line: Vec::new(), started: false }
    }

    pub(super) fn started(&self) -> bool {
        self.started
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) -> Option<Status> {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend_from_slice(piece);
            self.line.drain(..self.line.len().saturating_sub(Self::LONGEST_LINE));
            if piece.ends_with(b"\n") {
                if let Some(status) = self.parse() {
                    return Some(status);
                }
                self.line.clear();
            }
        }
        None
    }

    fn parse(&mut self) -> Option<Status> {
        let line = String::from_utf8_lossy(&self.line);
        let mut fields = line.split_once(self.mark)?.1.split_whitespace();
        let first = fields.next()?;
        self.started |= first == STARTED;
        let code = first.parse::<u8>().ok()?.into();
        Some(Status { code, last_job: fields.next().unwrap_or_default().to_owned() })
    }
}

/// Passes a stream on up to the mark, wherever the chunks are cut.
pub(super) struct UntilMark {
    mark: Vec<u8>,
    held: Vec<u8>,
    ended: bool,
    overrun: bool,
}

impl UntilMark {
    pub(super) fn new(mark: &str) -> Self {
        Self { mark: format!("{mark}\n").into_bytes(), held: Vec::new(), ended: false, overrun: false }
    }

    pub(super) fn ended(&self) -> bool {
        self.ended
    }

    /// Whether bytes followed the mark, which only a background job can have written.
    pub(super) fn overrun(&self) -> bool {
        self.overrun
    }

    pub(super) fn feed(&mut self, bytes: &[u8], output: impl FnOnce(&[u8])) {
        if self.ended {
            self.overrun |= !bytes.is_empty();
            return;
        }
        self.held.extend_from_slice(bytes);
        if let Some(start) = memchr::memmem::find(&self.held, &self.mark) {
            output(&self.held[..start]);
            self.ended = true;
            self.overrun = self.held.len() > start + self.mark.len();
            self.held.clear();
        } else {
            let certain = self.held.len().saturating_sub(self.mark.len() - 1);
            output(&self.held[..certain]);
            self.held.drain(..certain);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARK: &str = "0123456789abcdef0123456789abcdef";

    #[test]
    fn output_is_exact_wherever_the_chunks_are_cut() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..2000 {
            let mut expected = Vec::new();
            for _ in 0..random.usize(..6) {
                expected.extend_from_slice(&MARK.as_bytes()[..random.usize(..MARK.len())]);
                expected.push(random.choice([b'\n', 0, 0xff, b'0']).unwrap());
            }
            let late = &b"late"[..random.usize(..3)];
            let stream = [&expected, MARK.as_bytes(), b"\n", late].concat();
            let (mut reader, mut seen) = (UntilMark::new(MARK), Vec::new());
            for chunk in stream.chunks(random.usize(1..50)) {
                reader.feed(chunk, |bytes| seen.extend_from_slice(bytes));
            }
            assert_eq!((seen, reader.ended(), reader.overrun()), (expected, true, !late.is_empty()));
        }
    }

    #[test]
    fn the_status_is_found_among_other_text() {
        let stream = format!("noise\n{MARK}\n{MARK} 999 1\n{}{MARK} 3 4242\n", "x".repeat(1000));
        for size in 1..80 {
            let mut reader = StatusReader::new(MARK);
            let found = stream.as_bytes().chunks(size).find_map(|chunk| reader.feed(chunk));
            assert_eq!(found, Some(Status { code: 3, last_job: "4242".into() }));
        }
    }
}
