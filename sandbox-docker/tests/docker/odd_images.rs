//! Images that were not made with a sandbox in mind.

use bollard::query_parameters::RemoveVolumeOptions;
use futures::future::join_all;
use sandbox_core::{Command, ErrorKind, PinnedImage, Runner, SandboxSpec};
use sandbox_docker::{DockerConfig, Transport};

use crate::support::*;

/// An image of the test's own, made of BusyBox and what a script adds to its root.
struct Image(PinnedImage);

impl Image {
    async fn new(script: &str, instructions: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let script = format!(
            "umask 022; mkdir -p root/bin; cd root; cp $(command -v busybox) bin; echo {} >unique; {script}
            tar --owner=0 --group=0 -cf ../root.tar .",
            unique()
        );
        let made = tokio::process::Command::new("sh").args(["-ec", &script]).current_dir(&folder).status().await;
        assert!(made.unwrap().success());
        let archive = folder.path().join("root.tar");
        let changes = instructions.iter().flat_map(|instruction| ["--change", instruction]);
        let arguments: Vec<_> = ["import"].into_iter().chain(changes).chain([archive.to_str().unwrap()]).collect();
        Self(docker(&arguments).await.parse().unwrap())
    }

    fn spec(&self) -> SandboxSpec {
        SandboxSpec::new().image(self.0.clone())
    }

    /// The markers of its kits.
    async fn markers(&self) -> Vec<String> {
        let filter = format!("label=sandbox-runner.image={}", self.0);
        docker(&["volume", "ls", "--quiet", "--filter", &filter]).await.lines().map(str::to_owned).collect()
    }

    /// The volumes whose names begin with a marker's.
    async fn kit(&self) -> Vec<String> {
        let filter = format!("name={}", self.markers().await[0]);
        docker(&["volume", "ls", "--quiet", "--filter", &filter]).await.lines().map(str::to_owned).collect()
    }

    /// Also shows that we keep no image from being removed, and that its kit goes with the next sweep.
    async fn remove(self, runner: &Runner) {
        let kit = self.kit().await;
        docker(&["rmi", self.0.as_str()]).await;
        // The daemon lets go of a container's volumes a moment after it stops listing the container.
        eventually("the kit is swept", async || runner.sweep().await.is_ok() && !any_exists(&kit).await).await;
    }
}

const APPLETS: &str = "for applet in $(busybox --list); do [ -e bin/$applet ] || ln -s busybox bin/$applet; done";

#[tokio::test]
#[ignore = "needs Docker"]
async fn what_an_image_declares_changes_nothing_but_the_path() {
    let script = format!(
        "{APPLETS}; mkdir -p own data workspace scratch accounts etc; mkdir -m 700 tmp; chmod 777 data
        echo kept >data/file; echo stale >workspace/file
        printf '#!/bin/sh\necho own tool' >own/tool; chmod +x own/tool
        echo app:x:5:5::/:/bin/sh >accounts/passwd; ln -s ../accounts/passwd etc/passwd"
    );
    let instructions = [
        r#"ENTRYPOINT ["/missing"]"#,
        r#"CMD ["--flag"]"#,
        "USER app",
        "WORKDIR /data/sub",
        "HEALTHCHECK --interval=1s CMD touch /scratch/checked",
        "VOLUME /data /workspace /tmp",
        "ENV PATH=/own:/bin HOME=/root",
        "LABEL sandbox-runner.record=forged",
    ];
    let image = Image::new(&script, &instructions).await;
    for transport in [Transport::Guest, Transport::Exec] {
        let test = unique();
        let runner = runner(DockerConfig::new().transport(transport)).await;
        let sandbox = runner.create(image.spec().label("test", &test)).await.unwrap();
        assert_eq!(
            stdout(&sandbox, "echo $(tool) $(whoami) $(id -u app) $PWD $(ls)").await,
            "own tool sandbox 5 /workspace"
        );
        assert_eq!(stdout(&sandbox, "touch file /tmp/file $HOME/file /cache/file; cat /data/file").await, "kept");
        assert!(!succeeds(&sandbox, "touch /data/new").await);
        let container = api().inspect_container(&containers_of(&test).await[0], None).await.unwrap();
        assert_eq!(container.state.unwrap().health, None);
        sandbox.destroy().await.unwrap();
    }
    image.remove(&runner(DockerConfig::new()).await).await;
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn an_image_with_no_shell_runs_programs_and_says_why_not_scripts() {
    let image = Image::new("true", &[]).await;
    let by_exec = runner(DockerConfig::new().transport(Transport::Exec)).await;
    let runner = runner(DockerConfig::new()).await;
    let sandbox = runner.create(image.spec()).await.unwrap();
    sandbox.write("file", "text").await.unwrap();
    assert_eq!(sandbox.exec(Command::new(["busybox", "cat", "file"])).await.unwrap().stdout.text(), "text");
    let error = sandbox.exec(Command::shell("true")).await.unwrap_err();
    assert!(error.kind() == ErrorKind::ProgramNotFound && error.to_string().contains("shell"), "{error}");
    sandbox.destroy().await.unwrap();

    let error = by_exec.create(image.spec()).await.unwrap_err();
    assert!(error.to_string().contains("/bin/sh"), "{error}");
    image.remove(&runner).await;
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn first_uses_that_race_keep_one_kit_and_a_pruned_one_is_made_again() {
    let image = Image::new(&format!("{APPLETS}; mkdir etc; echo kept >etc/file"), &[]).await;
    let works = async || {
        let command = Command::shell("echo $(whoami) $(cat /etc/file)");
        let output = runner(DockerConfig::new()).await.run(image.spec(), command).await.unwrap();
        assert_eq!(output.stdout.text(), "sandbox kept\n");
    };
    join_all((0..3).map(|_| works())).await;
    let mut kit = image.kit().await;
    kit.sort();
    let [_marker, etc] = &kit[..] else { panic!("{kit:?}") };
    eventually("it is pruned", async || api().remove_volume(etc, None::<RemoveVolumeOptions>).await.is_ok()).await;
    works().await;
    assert_eq!(image.kit().await.len(), 2);
    image.remove(&runner(DockerConfig::new()).await).await;
}
