//! Says how a command ended.

use std::process::ExitCode;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use sandbox_runner::{Output, Report, Size, Termination};
use serde_json::json;

use crate::print;

fn status(termination: Termination) -> ExitCode {
    ExitCode::from(u8::try_from(termination.shell_status()).unwrap_or(u8::MAX))
}

/// Adds to stderr what the command's own output cannot tell.
pub(super) fn notes(termination: Termination, report: &Report) -> ExitCode {
    if let Some(hosts) = report.denied_hosts.as_ref().filter(|hosts| !hosts.is_empty()) {
        print::note(format!("the network policy refused {}; see --allow", hosts.join(", ")));
    }
    match termination {
        Termination::TimedOut => print::note("the command timed out; see --timeout"),
        Termination::OutOfMemory => print::note("the command ran out of memory; see --memory"),
        _ => {}
    }
    status(termination)
}

/// Prints the object of `--json`.
pub(super) fn json(output: &Output) -> ExitCode {
    let (termination, exit_code, signal) = match output.termination {
        Termination::Exited(code) => ("exited", Some(code), None),
        Termination::Signalled(signal) => ("signalled", None, Some(signal)),
        Termination::TimedOut => ("timed_out", None, None),
        Termination::OutOfMemory => ("out_of_memory", None, None),
        _ => ("unknown", None, None),
    };
    let report = &output.report;
    let milliseconds = |duration: Duration| (duration.as_micros() + 500) / 1000;
    let mut object = json!({
        "termination": termination,
        "exit_code": exit_code,
        "signal": signal,
        "duration_ms": milliseconds(report.duration),
        "cpu_ms": report.cpu_time.map(milliseconds),
        "peak_memory_bytes": report.peak_memory.map(Size::as_bytes),
        "denied_hosts": report.denied_hosts,
        "backend": report.backend,
        "image": report.image,
        "profile": report.profile,
    });
    for (name, stream) in [("stdout", &output.stdout), ("stderr", &output.stderr)] {
        object[name] = stream.text().into();
        object[format!("{name}_omitted")] = stream.omitted().into();
        if str::from_utf8(stream.bytes()).is_err() {
            object[format!("{name}_base64")] = BASE64_STANDARD.encode(stream.bytes()).into();
        }
    }
    print::json(&object);
    status(output.termination)
}
