//! What a sandbox may read, write and reach, decided once for every mechanism.
//!
//! A policy is a set of resolved paths, each with an access. The rule on the longest path above a file decides, and a
//! file under no rule is hidden.

mod build;
mod environment;
mod git;
mod machine;
mod paths;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use self::build::Request;
pub(crate) use self::machine::Machine;
pub(crate) use self::paths::{Kind, Link, Resolved, expand_home, resolve};

/// What may be done to a path, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Access {
    Hidden,
    Read,
    Write,
}

/// How far the network reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reach {
    Nothing,
    Proxy,
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rule {
    pub(crate) access: Access,
    pub(crate) kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Policy {
    /// No rule here repeats the access that its path would have anyway.
    rules: BTreeMap<PathBuf, Rule>,
    links: BTreeSet<Link>,
    pub(crate) workspace: PathBuf,
    pub(crate) network: Reach,
    pub(crate) environment: BTreeMap<String, String>,
}

impl Policy {
    /// The rules, every folder before what is in it.
    pub(crate) fn rules(&self) -> impl Iterator<Item = (&Path, Rule)> {
        self.rules.iter().map(|(path, rule)| (path.as_path(), *rule))
    }

    /// What may be done to a resolved path.
    pub(crate) fn access(&self, path: &Path) -> Access {
        path.ancestors().find_map(|above| self.rules.get(above)).map_or(Access::Hidden, |rule| rule.access)
    }

    /// What `path` would have without a rule of its own.
    pub(crate) fn inherited(&self, path: &Path) -> Access {
        path.parent().map_or(Access::Hidden, |parent| self.access(parent))
    }

    /// The folders above `path`, outermost first, that have no rule and that a command could rename.
    pub(crate) fn movable_ancestors<'a>(&self, path: &'a Path) -> Vec<&'a Path> {
        let between = path.ancestors().skip(1).take_while(|folder| !self.rules.contains_key(*folder));
        let mut movable: Vec<_> = between.filter(|folder| self.access(folder) == Access::Write).collect();
        movable.reverse();
        movable
    }

    /// The links that lead to a granted path from a hidden place, such as `/bin` or a linked home.
    pub(crate) fn hidden_links(&self) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(|link| self.access(&link.location) == Access::Hidden)
    }
}
