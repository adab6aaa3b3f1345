//! Image references as people write them, tags included.

use std::fmt;

use sandbox_core::{PinnedImage, Result, util::excerpt};

use crate::error::invalid;

/// What Docker's configuration calls the registry of references that name none.
pub(super) const DEFAULT_REGISTRY: &str = "docker.io";

/// A checked `repository[:tag][@digest]`, which is therefore safe in the path of a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Reference {
    pub repository: String,
    /// The digest if there is one, else the tag, else `latest`. Without any, the daemon would take every tag.
    pub version: String,
}

impl Reference {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let (named, digest) = text.split_once('@').map_or((text, None), |(named, digest)| (named, Some(digest)));
        let (repository, tag) =
            named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((named, "latest"));
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let is_tag =
            tag.len() <= 128 && tag.starts_with(is_word) && tag.chars().all(|c| is_word(c) || ".-".contains(c));
        let any_digest = format!("sha256:{}", "0".repeat(64));
        let pinned = format!("{repository}@{}", digest.unwrap_or(&any_digest));
        // What that parser would trim or drop must not stay in, and `sha256:…` is an image id, not a tag.
        if !is_tag || repository == "sha256" || !pinned.parse::<PinnedImage>().is_ok_and(|pin| pin.as_str() == pinned) {
            return Err(invalid("image", format!("{} is not like `registry.example.com/name:tag`", excerpt(text))));
        }
        Ok(Self { repository: repository.to_owned(), version: digest.unwrap_or(tag).to_owned() })
    }

    pub(super) fn is_digest(&self) -> bool {
        self.version.contains(':')
    }

    pub(super) fn registry(&self) -> &str {
        match self.repository.split_once('/') {
            Some(("index.docker.io", _)) => DEFAULT_REGISTRY,
            Some((first, _)) if first.contains(['.', ':']) || first == "localhost" => first,
            _ => DEFAULT_REGISTRY,
        }
    }

    /// Whether `repository` is this one's, with or without the parts that Docker leaves out.
    pub(super) fn is_in(&self, repository: &str) -> bool {
        fn short(name: &str) -> &str {
            let name = name.trim_start_matches("index.docker.io/").trim_start_matches("docker.io/");
            name.strip_prefix("library/").unwrap_or(name)
        }
        short(&self.repository) == short(repository)
    }

    /// The same repository at a digest that the daemon reported.
    pub(super) fn at(&self, digest: &str) -> Result<PinnedImage> {
        format!("{}@{digest}", self.repository).parse()
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.repository, if self.is_digest() { '@' } else { ':' }, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_not_a_tag_and_a_digest_wins() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, registry, shown) in [
            ("node", DEFAULT_REGISTRY, "node:latest".to_owned()),
            ("team/node:22", DEFAULT_REGISTRY, "team/node:22".to_owned()),
            ("localhost:5000/a/b", "localhost:5000", "localhost:5000/a/b:latest".to_owned()),
            (&format!("registry.example/a:1@{digest}"), "registry.example", format!("registry.example/a@{digest}")),
        ] {
            let reference = Reference::parse(text).unwrap();
            assert_eq!((reference.registry(), reference.to_string()), (registry, shown));
        }
    }

    #[test]
    fn nothing_that_parses_can_change_a_request() {
        let pieces = ["a", "b1", "B", "/", ":", ".", "..", "-", "@", "?", "#", "%2f", "&", " ", "\n", "é", "5000"];
        let mut random = fastrand::Rng::with_seed(2);
        let mut parsed = 0;
        for _ in 0..20_000 {
            let text: String = (0..random.usize(..6)).map(|_| random.choice(pieces).unwrap()).collect();
            let Ok(reference) = Reference::parse(&text) else { continue };
            parsed += 1;
            let shown = reference.to_string();
            assert!(shown.chars().all(|c| c.is_ascii_alphanumeric() || "/:.-_".contains(c)), "{shown}");
            assert!(shown.split('/').all(|part| !matches!(part, "" | "." | "..")), "{shown}");
            assert_eq!(Reference::parse(&shown).unwrap(), reference);
        }
        assert!(parsed > 100);
    }
}
