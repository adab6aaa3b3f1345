//! What the commands print. A reader that has gone, as after `| head`, is not an error.

use std::fmt::Display;
use std::io::Write;

use sandbox_runner::Error;
use serde::Serialize;
use serde_json::json;

/// Writes a line to stdout. Any failure but a closed pipe ends the process, since the result would be lost unseen.
pub(crate) fn out(line: impl Display) {
    if let Err(error) = writeln!(std::io::stdout(), "{line}")
        && error.kind() != std::io::ErrorKind::BrokenPipe
    {
        note(format!("cannot write to stdout: {error}"));
        std::process::exit(crate::run::OWN_FAILURE.into());
    }
}

/// Writes a line of our own to stderr.
pub(crate) fn note(line: impl Display) {
    writeln!(std::io::stderr(), "sandbox: {}", printable(&line.to_string(), "\n")).ok();
}

/// Writes a value to stdout as JSON on one line.
pub(crate) fn json(value: &impl Serialize) {
    out(json!(value));
}

/// Reports an error, as a JSON object on stdout or as text on stderr.
pub(crate) fn failure(error: &Error, as_json: bool) {
    let message = format!("{error:#}");
    if !as_json {
        return note(message);
    }
    let mut body = json!({ "kind": error.kind().as_str(), "message": message });
    if !error.problems().is_empty() {
        body["problems"] = json!(error.problems());
    }
    json(&json!({ "error": body }));
}

/// Writes aligned columns to stdout.
pub(crate) fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell, "")));
    let rows: Vec<_> = std::iter::once(headings.map(str::to_owned)).chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|i| rows.iter().map(|row| row[i].chars().count()).max().unwrap_or(0));
    for row in &rows {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        out(line.trim_end());
    }
}

/// Labels and servers' messages are other people's text, which must not steer the terminal.
pub(crate) fn printable(text: &str, keep: &str) -> String {
    text.replace(|c: char| c.is_control() && !keep.contains(c), "\u{fffd}")
}
