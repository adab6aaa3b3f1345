//! Builds on the daemon's two builders. Registries are covered by the command line's tests, which can set logins.

use std::process::Command as Cli;
use std::sync::Mutex;

use sandbox_core::backend::BuildRequest;
use sandbox_core::catalog::Dockerfile;
use sandbox_core::{ErrorKind, PinnedImage, Result, Swappable};
use tokio::sync::Notify;

use crate::support::{backend, eventually, unique};

fn docker(arguments: &[&str]) -> String {
    let output = Cli::new("docker").args(arguments).output().unwrap();
    assert!(output.status.success(), "docker {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// A base image of one test's own, so that its builds share no cache with another's, and can all be removed.
struct Root(String);

impl Root {
    fn new() -> Self {
        let name = unique();
        docker(&["create", "--name", &name, "sandbox-runner-test:busybox", "sh"]);
        docker(&["commit", "--change", &format!("LABEL {name}=root"), &name, &name]);
        docker(&["rm", &name]);
        Self(name)
    }

    fn request(&self, text: &str) -> BuildRequest {
        BuildRequest::new(Dockerfile::parse(text.replace("ROOT", &self.0)).unwrap())
    }

    async fn build(&self, text: &str) -> (Result<PinnedImage>, Vec<String>) {
        let log = Mutex::new(Vec::new());
        let progress = |line: &str| log.lock().unwrap().push(line.to_owned());
        let built = backend().await.images().unwrap().build(&self.request(text), &progress).await;
        (built, log.into_inner().unwrap())
    }

    fn containers(&self) -> String {
        docker(&["ps", "--all", "--quiet", "--filter", &format!("label={}", self.0)])
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        let script = r#"docker images --all --quiet --filter "label=$0" | xargs docker rmi --force"#;
        Cli::new("sh").args(["-c", script, &self.0]).output().ok();
    }
}

fn file_in(image: &PinnedImage, path: &str) -> String {
    docker(&["run", "--rm", "--network=none", "--pull=never", image.as_str(), "cat", path])
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_multi_stage_text_saved_on_windows_gives_its_last_stage() {
    let root = Root::new();
    let text = "\u{feff}FROM ROOT AS one\r\nRUN echo made \\\r\n  | tee /a\r\nFROM ROOT\r\nCOPY --from=one /a /b\r\n";
    let (image, log) = root.build(text).await;
    assert_eq!(file_in(&image.unwrap(), "/b"), "made");
    assert!(log.contains(&"made".to_owned()), "{log:?}");
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_mount_is_built_by_buildkit_with_its_output_streamed() {
    let root = Root::new();
    let (image, log) = root.build("FROM ROOT\nRUN --mount=type=tmpfs,target=/t echo ROOT | tee /t/a /b\n").await;
    assert_eq!(file_in(&image.unwrap(), "/b"), root.0);
    assert!(log.contains(&root.0) && log.iter().any(|line| line.contains("RUN --mount")), "{log:?}");
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_failed_step_is_an_error_with_its_output_on_both_builders() {
    let root = Root::new();
    for flag in ["", "--mount=type=tmpfs,target=/t"] {
        let (built, log) = root.build(&format!("FROM ROOT\nRUN {flag} echo ROOT >&2; exit 3\n")).await;
        assert_eq!(built.unwrap_err().kind(), ErrorKind::BuildFailed);
        assert!(log.contains(&root.0), "{log:?}");
    }
    eventually("the step's container is gone", async || root.containers().is_empty()).await;
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_heredocs_body_never_runs_as_instructions() {
    let root = Root::new();
    let (built, log) = root.build("FROM ROOT\nRUN cat >/a <<EOF\nADD Dockerfile /b\nEOF\n").await;
    let major: u32 = docker(&["version", "--format={{.Server.Version}}"]).split('.').next().unwrap().parse().unwrap();
    if major >= 23 {
        assert_eq!(file_in(&built.unwrap(), "/a"), "ADD Dockerfile /b");
    } else {
        let error = built.unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().starts_with("line 2:"), "{error}");
        assert_eq!(log, [""; 0]);
    }
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn dropping_a_build_stops_its_step() {
    let (root, backend, running) = (Root::new(), backend().await, Notify::new());
    let request = root.request("FROM ROOT\nRUN echo running; sleep 900\n");
    let progress = |line: &str| {
        if line == "running" {
            running.notify_one();
        }
    };
    tokio::select! {
        ended = backend.images().unwrap().build(&request, &progress) => panic!("the build ended: {ended:?}"),
        () = async { running.notified().await; assert_ne!(root.containers(), "") } => {}
    }
    eventually("the step's container is gone", async || root.containers().is_empty()).await;
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_pin_stays_when_its_tag_moves() {
    let (root, backend) = (Root::new(), backend().await);
    let images = backend.images().unwrap();
    let first = images.pin(&root.0).await.unwrap();
    images.tag(&root.build("FROM ROOT\nENV A=b\n").await.0.unwrap(), &root.0).await.unwrap();
    assert_ne!(images.pin(&root.0).await.unwrap(), first);
    assert!(images.has(&first).await.unwrap());

    assert!(!images.has(&format!("sha256:{}", "0".repeat(64)).parse().unwrap()).await.unwrap());
    assert_eq!(images.pin(&unique()).await.unwrap_err().kind(), ErrorKind::ImageMissing);
    assert_eq!(images.pin("../containers").await.unwrap_err().kind(), ErrorKind::InvalidInput);
}
