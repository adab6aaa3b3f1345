//! Image references that cannot move.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Error, Result, util::excerpt};

/// An image named by its content: `repo@sha256:…` from a registry, or a local `sha256:<image id>`.
///
/// A tag does not parse. In `repo:tag@sha256:…` the digest decides, and the tag is dropped.
///
/// ```
/// # use sandbox_core::PinnedImage;
/// assert!("node:22".parse::<PinnedImage>().is_err());
/// assert!(format!("node@sha256:{}", "0".repeat(64)).parse::<PinnedImage>().is_ok());
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PinnedImage(Arc<str>);

impl PinnedImage {
    /// The whole reference.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The repository, or `None` for a local image id.
    pub fn repository(&self) -> Option<&str> {
        self.0.split_once('@').map(|(repository, _)| repository)
    }

    /// The `sha256:…` part.
    pub fn digest(&self) -> &str {
        self.0.split_once('@').map_or(&self.0, |(_, digest)| digest)
    }
}

fn is_digest(text: &str) -> bool {
    text.strip_prefix("sha256:")
        .is_some_and(|hex| hex.len() == 64 && hex.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f')))
}

fn is_tag(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"_.-".contains(&b))
}

fn is_registry(text: &str) -> bool {
    let (host, port) = text.rsplit_once(':').filter(|_| !text.ends_with(']')).unwrap_or((text, "1"));
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
    };
    let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    is_host && !port.starts_with('+') && port.parse::<u16>().is_ok()
}

fn is_path_component(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.split(is_plain).all(|gap| matches!(gap, "." | "_" | "__") || gap.bytes().all(|b| b == b'-'))
}

fn is_repository(text: &str) -> bool {
    let path = text.split_once('/').filter(|(first, _)| is_registry(first)).map_or(text, |(_, path)| path);
    text.len() <= 255 && path.split('/').all(is_path_component)
}

impl FromStr for PinnedImage {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |why: &str| Error::invalid(format!("{} is not a pinned image: {why}", excerpt(text)));
        let reference = text.trim();
        let (name, digest) = match reference.split_once('@') {
            Some((name, digest)) => (Some(name), digest),
            None if reference.starts_with("sha256:") => (None, reference),
            None => return Err(refuse("a tag can move, so give its digest, which `sandbox profile pin TAG` prints")),
        };
        if !is_digest(digest) {
            return Err(refuse("a digest is `sha256:` and 64 lower-case hexadecimal digits"));
        }
        let Some(name) = name else { return Ok(Self(digest.into())) };
        let repository = name.rsplit_once(':').filter(|(_, tag)| is_tag(tag)).map_or(name, |(name, _)| name);
        if !is_repository(repository) {
            return Err(refuse("a repository is in lower case, like `registry.example.com/team/name`"));
        }
        Ok(Self(format!("{repository}@{digest}").into()))
    }
}

impl fmt::Display for PinnedImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

string_conversions!(PinnedImage);

#[cfg(test)]
mod tests {
    use super::*;

    fn digest() -> String {
        format!("sha256:{}", "ab".repeat(32))
    }

    #[test]
    fn the_repository_is_kept_and_the_tag_dropped() {
        for (name, repository) in [
            ("node", "node"),
            ("node:22-alpine", "node"),
            ("localhost:5000/a/b__c", "localhost:5000/a/b__c"),
            ("[::1]:5000/a:v1", "[::1]:5000/a"),
        ] {
            let image: PinnedImage = format!("{name}@{}", digest()).parse().unwrap();
            assert_eq!((image.repository(), image.digest()), (Some(repository), &*digest()));
        }
        for name in ["", "Node", "a//b", "a/-b", "a b", "a..b", "../a", "a?x=1", "a:b:c"] {
            assert!(format!("{name}@{}", digest()).parse::<PinnedImage>().is_err(), "{name}");
        }
    }

    #[test]
    fn whatever_parses_ends_in_a_whole_digest() {
        let mut random = fastrand::Rng::with_seed(2);
        let whole = digest();
        let pieces = ["a", "A", "/", ":", "@", ".", "-", "5000", "sha256:", "é", " ", &whole, &whole[..70]];
        let mut accepted = 0;
        for _ in 0..20_000 {
            let text: String = (0..random.usize(..6)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            if let Ok(image) = text.parse::<PinnedImage>() {
                accepted += 1;
                assert!(is_digest(image.digest()), "{text}");
                assert_eq!(image.as_str().parse::<PinnedImage>().unwrap(), image);
            }
        }
        assert!(accepted > 100);
    }
}
