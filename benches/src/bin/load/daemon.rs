//! A Docker daemon that holds nothing but this run's work, so that it can be restarted, filled and counted.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::process::{Child, Command};

use crate::{Result, ensure, eventually, without_hanging};

#[derive(Debug)]
pub(crate) struct Daemon {
    folder: PathBuf,
    process: Child,
}

impl Daemon {
    pub(crate) async fn start(folder: &Path) -> Result<Self> {
        let mut script = Command::new("scripts/private-daemon");
        let process = script.arg("docker").arg(folder).stdin(Stdio::piped()).kill_on_drop(true).spawn()?;
        let daemon = Self { folder: folder.to_owned(), process };
        eventually(async || daemon.docker(&["version"]).await.map(drop)).await?;
        Ok(daemon)
    }

    pub(crate) fn host(&self) -> String {
        format!("unix://{}/docker.sock", self.folder.display())
    }

    /// The small file system that holds its images, containers and volumes.
    pub(crate) fn disk(&self) -> PathBuf {
        self.folder.join("data")
    }

    pub(crate) async fn stop(&mut self) -> Result {
        drop(self.process.stdin.take());
        without_hanging("stopping the daemon", self.process.wait()).await??;
        Ok(())
    }

    /// Kills it and its containers at once, as a power cut would.
    pub(crate) async fn crash(&mut self) -> Result {
        self.process.kill().await?;
        eventually(async || ensure(self.docker(&["version"]).await.is_err(), || "the daemon lives on".into())).await
    }

    pub(crate) async fn start_again(&mut self) -> Result {
        *self = Self::start(&self.folder).await?;
        Ok(())
    }

    /// The lines that the Docker CLI prints.
    pub(crate) async fn docker(&self, arguments: &[&str]) -> Result<Vec<String>> {
        let output = Command::new("docker").args(["--host", &self.host()]).args(arguments).output().await?;
        ensure(output.status.success(), || {
            format!("docker {arguments:?}: {}", String::from_utf8_lossy(&output.stderr))
        })?;
        Ok(String::from_utf8(output.stdout)?.lines().map(str::to_owned).collect())
    }

    /// The `/proc` folders of the processes in its containers, whose cgroups are named after its folder.
    pub(crate) fn processes(&self) -> Result<Vec<PathBuf>> {
        let parent = format!("/{}/", self.folder.file_name().unwrap_or_default().display());
        let is_inside =
            |path: &PathBuf| std::fs::read_to_string(path.join("cgroup")).is_ok_and(|it| it.contains(&parent));
        Ok(std::fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(is_inside).collect())
    }

    /// Every container, volume, process and temporary file, but for the image's kits, which are a cache.
    pub(crate) async fn leftovers(&self) -> Result<Vec<String>> {
        let mut found = self.docker(&["ps", "--all", "--format", "container {{.Names}}: {{.State}}"]).await?;
        let volumes =
            self.docker(&["volume", "ls", "--format", r#"{{.Name}} {{.Label "sandbox-runner.kit"}}"#]).await?;
        let markers: Vec<_> = volumes.iter().filter_map(|line| line.trim().split_once(' ')).collect();
        for name in volumes.iter().filter_map(|line| line.split(' ').next()) {
            if !markers.iter().any(|(marker, stem)| name == *marker || name.starts_with(stem)) {
                found.push(format!("volume {name}"));
            }
        }
        let temporary = std::fs::read_dir(std::env::temp_dir())?.flatten().map(|entry| entry.path());
        found.extend(self.processes()?.into_iter().chain(temporary).map(|path| path.display().to_string()));
        Ok(found)
    }
}
