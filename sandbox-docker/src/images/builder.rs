//! Which of the daemon's builders may have a text, and what is sent to it.

use bytes::Bytes;
use sandbox_core::catalog::{BuilderNeed, Dockerfile};
use sandbox_core::{Error, ErrorKind, Result};

use crate::daemon::facts::ApiVersion;

/// The values are those of the `version` parameter of `/build`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Builder {
    Classic = 1,
    BuildKit = 2,
}

/// Refuses a text that the daemon would read otherwise than the validator did, since its verdict would then not hold.
pub(super) fn choose(dockerfile: &Dockerfile, api: ApiVersion, podman: bool) -> Result<Builder> {
    // Vendors renumber the engine, and leave the API's version alone.
    let engine = match api {
        ApiVersion(1, ..=40) => (19, 3),
        ApiVersion(1, 41) => (20, 10),
        _ => (23, 0),
    };
    let unmet = dockerfile.needs().iter().filter(|need| podman || need.engine > engine);
    let describe = |BuilderNeed { line, feature, engine: (major, minor), .. }: &BuilderNeed| {
        format!("line {line}: {feature} needs Docker {major}.{minor} or later")
    };
    if let Some(unmet) = unmet.map(describe).reduce(|all, next| format!("{all}; {next}")) {
        let daemon = if podman { "Podman".to_owned() } else { format!("Docker {}.{:02}", engine.0, engine.1) };
        let message = format!("{unmet}. This daemon is {daemon}: use a newer Docker, or write that another way");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(if dockerfile.needs().iter().any(|need| need.buildkit) { Builder::BuildKit } else { Builder::Classic })
}

/// An archive that holds the Dockerfile and nothing else.
pub(super) fn context(dockerfile: &Dockerfile) -> Result<Bytes> {
    let text = dockerfile.as_str().as_bytes();
    let mut header = tar::Header::new_ustar();
    header.set_mode(0o644);
    header.set_size(text.len() as u64);
    let mut archive = tar::Builder::new(Vec::new());
    let packed = archive.append_data(&mut header, "Dockerfile", text).and_then(|()| archive.into_inner());
    packed.map(Bytes::from).map_err(|error| Error::io("cannot pack the Dockerfile", error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(body: &str, api: u16, podman: bool) -> Result<Builder> {
        choose(&Dockerfile::parse(format!("FROM a\n{body}\n")).unwrap(), ApiVersion(1, api), podman)
    }

    #[test]
    fn a_text_goes_only_to_a_builder_that_reads_it_as_the_validator_did() {
        let (mount, heredoc) = ("RUN --mount=type=cache,target=/c true", "RUN <<EOF\nADD a b\nEOF");
        assert_eq!(chosen("RUN true", 40, true).unwrap(), Builder::Classic);
        assert_eq!(chosen(mount, 41, false).unwrap(), Builder::BuildKit);
        assert_eq!(chosen(heredoc, 42, false).unwrap(), Builder::BuildKit);
        for (body, api, podman, version) in [
            (mount, 40, false, "20.10"),
            (heredoc, 41, false, "23.0"),
            (heredoc, 44, true, "23.0"),
            ("RUN a \\\\", 40, false, "20.10"),
        ] {
            let message = chosen(body, api, podman).unwrap_err().to_string();
            assert!(
                message.starts_with("line 2: ") && message.contains(&format!("needs Docker {version}")),
                "{message}"
            );
        }
    }
}
