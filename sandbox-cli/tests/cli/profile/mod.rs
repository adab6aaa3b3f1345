//! `sandbox profile` and `sandbox run --profile`.

mod building;
mod editing;
mod registry;

use std::path::PathBuf;
use std::process::{Command, Output};

use sandbox_runner::util::random_hex;
use serde_json::Value;
use tempfile::TempDir;

/// A catalogue, settings and Docker logins of one test's own.
struct Installation {
    home: TempDir,
    /// Starts the tags of its images, and labels them.
    name: String,
    has_images: bool,
}

impl Installation {
    fn new() -> Self {
        Self { home: tempfile::tempdir().unwrap(), name: format!("test-{}", random_hex(8)), has_images: false }
    }

    /// With an image tagged [`Self::name`]: a test image after `script` has run in it.
    fn with_image(test_image: &str, script: &str) -> Self {
        let mut this = Self::new();
        this.has_images = true;
        let name = &this.name;
        docker(&[
            "run",
            "--name",
            name,
            "--network=none",
            &format!("sandbox-runner-test:{test_image}"),
            "sh",
            "-ec",
            script,
        ]);
        docker(&["commit", "--change", &format!("LABEL {name}=root"), name, name]);
        docker(&["rm", name]);
        this.configure("");
        this
    }

    fn configure(&self, more: &str) {
        self.write("sandbox.toml", &format!("backend = 'docker'\n[catalog]\ntag_prefix = '{}'\n{more}", self.name));
    }

    fn path(&self, file: &str) -> PathBuf {
        self.home.path().join(file)
    }

    fn write(&self, file: &str, text: &str) {
        std::fs::write(self.path(file), text).unwrap();
    }

    /// `sandbox` with these words, and whatever follows ` -- ` as a script.
    fn command(&self, line: &str) -> Command {
        let (words, script) = line.split_once(" -- ").map_or((line, None), |(words, script)| (words, Some(script)));
        let mut command = Command::new(env!("CARGO_BIN_EXE_sandbox"));
        command.args(words.split(' ')).args(script.into_iter().flat_map(|script| ["--", "sh", "-c", script]));
        let path = format!("{}:{}", self.home.path().display(), std::env::var("PATH").unwrap());
        command.env("SANDBOX_HOME", self.home.path()).env("DOCKER_CONFIG", self.home.path()).env("PATH", path);
        command.env("USER", "admin").env_remove("SUDO_USER").current_dir(self.home.path());
        command
    }

    fn output(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    #[track_caller]
    fn ok(&self, line: &str) -> String {
        let output = self.output(line);
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(line)).unwrap()
    }

    /// The error of a line with `--json`, which must be of this kind.
    #[track_caller]
    fn fails(&self, kind: &str, line: &str) -> Value {
        let output = self.output(line);
        let mut answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{line}: {output:?}"));
        assert!(!output.status.success() && answer["error"]["kind"] == kind, "{line}: {output:?}");
        answer["error"].take()
    }
}

impl Drop for Installation {
    fn drop(&mut self) {
        if self.has_images {
            let script = r#"docker images --all --quiet --filter "label=$0" | xargs docker rmi --force"#;
            Command::new("sh").args(["-c", script, &self.name]).output().ok();
        }
    }
}

#[track_caller]
fn docker(arguments: &[&str]) -> String {
    let output = Command::new("docker").args(arguments).output().unwrap();
    assert!(output.status.success(), "docker {arguments:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}
