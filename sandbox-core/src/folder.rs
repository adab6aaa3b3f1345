//! Which of the user's folders may be a workspace.

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::{
    Error, Result,
    util::{config_dir, state_dir},
};

/// The folder's real path, unless commands in it could reach the user's keys or change how later ones are confined.
pub(crate) fn checked_workspace(folder: &Path) -> Result<PathBuf> {
    let shown = folder.display();
    let real = folder.canonicalize().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Error::invalid(format!("the workspace {shown} does not exist; create it first")),
        _ => Error::io(format!("cannot open the workspace {shown}"), error),
    })?;
    if !real.is_dir() {
        return Err(Error::invalid(format!("the workspace {shown} is a file; give the folder that holds it")));
    }
    if real.to_str().is_none() {
        return Err(Error::invalid(format!("the workspace's path {shown} is not UTF-8; rename the folder")));
    }
    let guarded = [
        ("the home folder", std::env::home_dir()),
        ("sandbox-runner's settings", config_dir().ok()),
        ("sandbox-runner's state", state_dir().ok()),
    ];
    for (what, path) in guarded {
        // A link on the way to a guarded folder could be repointed, so the places of such links count too.
        if path.is_some_and(|path| path.ancestors().any(|step| resolved(step).starts_with(&real))) {
            return Err(Error::invalid(format!(
                "the workspace {shown} contains {what}; choose a project's own folder"
            )));
        }
    }
    Ok(real)
}

/// The real path of something that may not exist yet.
fn resolved(path: &Path) -> PathBuf {
    path.ancestors()
        .find_map(|existing| Some(existing.canonicalize().ok()?.join(path.strip_prefix(existing).ok()?)))
        .unwrap_or_else(|| path.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_home_and_its_parents_are_refused_and_a_project_is_not() {
        for folder in std::env::home_dir().unwrap().ancestors() {
            assert!(checked_workspace(folder).unwrap_err().to_string().contains("contains the home folder"));
        }
        let project = tempfile::tempdir().unwrap();
        assert_eq!(checked_workspace(project.path()).unwrap(), project.path().canonicalize().unwrap());
        assert!(checked_workspace(&project.path().join("missing")).unwrap_err().to_string().contains("create it"));
    }
}
