//! What is particular to the exec transport: its PID 1, its wrapper, and the daemon's habits that they work around.

use std::time::Duration;

use sandbox_core::{Command, ErrorKind, Event, Filter, Runner, Sandbox, SandboxSpec, Termination};
use sandbox_docker::{DockerConfig, Transport};

use crate::support::{busybox, debian, eventually, runner, stdout, succeeds, unique};

async fn by_exec() -> Runner {
    runner(DockerConfig::new().transport(Transport::Exec)).await
}

/// Runs `check` in a sandbox of each image, so under dash with bash, and under BusyBox.
async fn in_each_image(check: impl AsyncFn(&Sandbox)) {
    let runner = by_exec().await;
    for image in [debian().await, busybox().await] {
        let sandbox = runner.create(SandboxSpec::new().image(image).pids(64)).await.unwrap();
        check(&sandbox).await;
        sandbox.destroy().await.unwrap();
    }
}

/// The names of the processes other than PID 1, this probe and its wrapper.
async fn others(sandbox: &Sandbox) -> String {
    let script = r#"for p in /proc/[0-9]*; do case ${p#/proc/} in 1|$$|$PPID) ;; *) read -r name <$p/comm && echo $name;; esac; done; :"#;
    let mut names: Vec<_> = stdout(sandbox, script).await.lines().map(String::from).collect();
    names.sort();
    names.join(" ")
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_kill_finds_processes_that_left_their_session_parent_and_environment() {
    in_each_image(async |sandbox| {
        stdout(sandbox, "setsid tail -f /dev/null &").await;
        let script = "trap '' TERM; (env -i setsid sh -c '/bin/sleep 3000 & echo ready' &); exec sleep 3000";
        let mut process = sandbox.spawn(Command::shell(script)).await.unwrap();
        assert!(matches!(process.next().await.unwrap(), Some(Event::Stdout(_))));
        process.kill().await.unwrap();
        assert_eq!(process.wait().await.unwrap().termination, Termination::Exited(137));
        eventually("only the bystander and its wrapper are left", async || others(sandbox).await == "sh tail").await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_wrapper_goes_with_the_last_job_of_its_command() {
    in_each_image(async |sandbox| {
        let job = stdout(sandbox, "sleep 3000 & echo $!").await;
        eventually("the job and its wrapper run", async || others(sandbox).await == "sh sleep").await;
        stdout(sandbox, &format!("kill {job}")).await;
        eventually("nothing is left", async || others(sandbox).await.is_empty()).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_command_that_kills_its_wrapper_is_killed_and_reported_so() {
    in_each_image(async |sandbox| {
        let output = sandbox.exec(Command::shell("echo before; kill -9 $PPID; exec sleep 3000")).await.unwrap();
        assert_eq!((output.termination, &*output.stdout.text()), (Termination::Signalled(9), "before\n"));
        eventually("nothing is left", async || others(sandbox).await.is_empty()).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn commands_cannot_give_orders_to_pid_1_or_end_it() {
    in_each_image(async |sandbox| {
        assert!(succeeds(sandbox, "readlink /proc/$PPID/fd/0").await, "the probe itself must work");
        assert!(!succeeds(sandbox, "readlink /proc/1/fd/0").await);
        assert!(!succeeds(sandbox, "echo >/proc/1/fd/0").await);
        stdout(sandbox, "for s in $(seq 31) $(seq 31); do kill -$s 1; sleep 0.01; done").await;
        sandbox.keep_alive().await.unwrap();
    })
    .await;
}

/// The daemon drops what is unread two seconds after an exec's process has exited.
#[tokio::test]
#[ignore = "needs Docker"]
async fn a_reader_that_is_late_gets_the_end_of_the_output() {
    let sandbox = by_exec().await.create(SandboxSpec::new().image(busybox().await)).await.unwrap();
    // One of these sizes just fills the daemon's buffers, whatever they are, and leaves the rest in the pipe.
    let late = (10..=16).map(|tenths| tenths * 100_000).map(async |size: u64| {
        let command = Command::shell(format!("head -c {size} /dev/zero")).output_limit(sandbox_core::Size::mib(2));
        let process = sandbox.spawn(command).await.unwrap();
        tokio::time::sleep(Duration::from_secs(3)).await;
        assert_eq!(process.wait().await.unwrap().stdout.text().len() as u64, size);
    });
    futures::future::join_all(late).await;
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn the_lifetime_holds_with_a_shell_that_cannot_read_with_a_timeout() {
    let (runner, name) = (by_exec().await, unique());
    // With bash out of sight, dash is PID 1 and needs its ticker.
    let spec = SandboxSpec::new().image(debian().await).env("PATH", "/nowhere").label("test", &name).detached(true);
    match runner.create(spec.max_lifetime(Duration::from_secs(3))).await {
        Ok(_) => {}
        // On a very busy machine, the lifetime can pass before the first answer is read.
        Err(error) => assert!(matches!(error.kind(), ErrorKind::SandboxGone | ErrorKind::Lost), "{error}"),
    }
    let ours = Filter::new().label("test", &name);
    eventually("the container is gone", async || runner.list(&ours).await.unwrap().is_empty()).await;
}

#[test]
#[ignore = "needs Docker"]
fn an_owned_container_ends_with_its_owners_connection() {
    let (observer, name) = (tokio::runtime::Runtime::new().unwrap(), unique());
    let (runner, ours) = (observer.block_on(by_exec()), Filter::new().label("test", &name));
    let owner = tokio::runtime::Runtime::new().unwrap();
    owner.block_on(async {
        for image in [debian().await, busybox().await] {
            let sandbox = by_exec().await.create(SandboxSpec::new().image(image).label("test", &name)).await.unwrap();
            stdout(&sandbox, "sleep 3000 &").await;
            // As in a process that is killed, no destructor asks the daemon to remove it.
            std::mem::forget(sandbox);
        }
    });
    assert_eq!(observer.block_on(runner.list(&ours)).unwrap().len(), 2);
    drop(owner);
    observer.block_on(eventually("the containers are gone", async || runner.list(&ours).await.unwrap().is_empty()));
}
