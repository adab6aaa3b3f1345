//! The bases that recipes start from, their built-in profiles, and the composer.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Mirror, PackageManager, Profile, ProfileId, Source, spelling};
use crate::{Error, Result, Size, util::excerpt};

/// A known starting point for a recipe. Each is also a built-in profile of the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum Base {
    /// `base`: Go, Python and common tools, on Alpine. The default environment.
    Base,
    /// `node`: Node.js 22 on Alpine.
    Node,
    /// `python`: Python 3.12 on Alpine.
    Python,
    /// `browser-e2e`: Playwright's browsers and Node.js, on Ubuntu.
    BrowserE2e,
}

type Variables = &'static [(&'static str, &'static str)];

struct Definition {
    id: &'static str,
    name: &'static str,
    description: &'static str,
    from: &'static str,
    manager: PackageManager,
    /// Named alike by apk and apt, so that a mirror can be of either family.
    tools: &'static [&'static str],
    closing_lines: &'static str,
    toolchains: &'static [&'static str],
    caches: &'static [Variables],
}

const COMMON_TOOLS: &[&str] = &["bash", "curl", "git", "jq", "ripgrep"];
const GO_CACHES: Variables = &[("GOCACHE", "/cache/go-build"), ("GOMODCACHE", "/cache/go-mod")];
const NODE_CACHES: Variables = &[("NPM_CONFIG_CACHE", "/cache/npm"), ("YARN_CACHE_FOLDER", "/cache/yarn")];
const PYTHON_CACHES: Variables = &[("PIP_CACHE_DIR", "/cache/pip"), ("UV_CACHE_DIR", "/cache/uv")];

const BASE: Definition = Definition {
    id: "base",
    name: "Base",
    description: "Go 1.27 and Python 3, with git, ssh, curl, jq, bash and ripgrep",
    from: "golang:1.27-alpine",
    manager: PackageManager::Apk,
    tools: &["bash", "curl", "git", "jq", "openssh-client", "python3", "ripgrep"],
    // The image's own GOPATH is on the read-only root, where the checksum database and `go install` cannot write.
    closing_lines: "ENV GOPATH=/cache/go\n",
    toolchains: &["go", "python"],
    caches: &[GO_CACHES, PYTHON_CACHES],
};

const NODE: Definition = Definition {
    id: "node",
    name: "Node.js",
    description: "Node.js 22, with git, curl, jq, bash and ripgrep",
    from: "node:22-alpine",
    manager: PackageManager::Apk,
    tools: COMMON_TOOLS,
    closing_lines: "",
    toolchains: &["node"],
    caches: &[NODE_CACHES],
};

const PYTHON: Definition = Definition {
    id: "python",
    name: "Python",
    description: "Python 3.12, with git, curl, jq, bash and ripgrep",
    from: "python:3.12-alpine",
    manager: PackageManager::Apk,
    tools: COMMON_TOOLS,
    closing_lines: "",
    toolchains: &["python"],
    caches: &[PYTHON_CACHES],
};

const BROWSER_E2E: Definition = Definition {
    id: "browser-e2e",
    name: "Browser end-to-end tests",
    description: "Node.js, with Chromium, Firefox and WebKit for Playwright 1.49.0",
    from: "mcr.microsoft.com/playwright:v1.49.0-jammy",
    manager: PackageManager::Apt,
    tools: &[],
    // The browsers are in the image. Pointing this at the cache, which starts empty, would hide them.
    closing_lines: "ENV PLAYWRIGHT_BROWSERS_PATH=/ms-playwright\n",
    toolchains: &["node", "browser"],
    caches: &[NODE_CACHES],
};

impl Base {
    /// Every base that this release knows.
    pub const ALL: &[Self] = &[Self::Base, Self::Node, Self::Python, Self::BrowserE2e];

    /// Its name in a profile, and the id of its built-in profile.
    pub fn as_str(self) -> &'static str {
        self.definition().id
    }

    fn definition(self) -> &'static Definition {
        match self {
            Self::Base => &BASE,
            Self::Node => &NODE,
            Self::Python => &PYTHON,
            Self::BrowserE2e => &BROWSER_E2E,
        }
    }

    pub(super) fn package_manager(self, mirror: Option<&Mirror>) -> PackageManager {
        mirror.and_then(|mirror| mirror.package_manager).unwrap_or(self.definition().manager)
    }

    pub(super) fn cache_env(self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.definition().caches.iter().copied().flatten().copied()
    }

    /// The base's Dockerfile, and one more layer if there are packages.
    pub(super) fn compose(self, mirror: Option<&Mirror>, packages: &[String]) -> String {
        let Definition { from, tools, closing_lines, .. } = *self.definition();
        let from = mirror.map_or(from, |mirror| &mirror.image);
        let manager = self.package_manager(mirror);
        format!("FROM {from}\n{}{closing_lines}{}", manager.layer(tools), manager.layer(packages))
    }

    /// Its built-in profile as shipped.
    pub(super) fn profile(self) -> Profile {
        let definition = self.definition();
        let shipped = Profile {
            name: definition.name.to_owned(),
            description: definition.description.to_owned(),
            toolchains: definition.toolchains.iter().map(|&tag| tag.to_owned()).collect(),
            cache_env: self.cache_env().map(|(name, path)| (name.to_owned(), path.to_owned())).collect(),
            builtin: true,
            ..Profile::bare(ProfileId::of(self), Source::Base { base: self, packages: Vec::new() })
        };
        match self {
            Self::BrowserE2e => Profile {
                memory: Some(Size::gib(2)),
                scratch_size: Some(Size::gib(1)),
                tmp_size: Some(Size::mib(128)),
                shm_size: Some(Size::mib(256)),
                ..shipped
            },
            _ => shipped,
        }
    }
}

impl FromStr for Base {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|base| base.as_str() == text).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|base| base.as_str()).collect();
            Error::invalid(format!("{} is not a base; {}", excerpt(text), spelling::suggestion(text, &names)))
        })
    }
}

impl fmt::Display for Base {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

string_conversions!(Base);
