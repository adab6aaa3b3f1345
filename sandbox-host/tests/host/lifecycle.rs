//! Nothing outlives its owner unasked, and what is asked to stay does.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Stdio;
use std::time::Duration;

use sandbox_core::{Command, ErrorKind, Filter, Runner, SandboxSpec, Workspace};
use sandbox_host::HostBackend;

use crate::world::{World, config, eventually, sh};

on!([bubblewrap, landlock, seatbelt]: [
    a_killed_owner_leaves_no_process_or_file,
    a_detached_sandbox_outlives_its_maker_until_destroyed,
    a_detached_sandbox_ends_at_its_idle_limit,
    another_backend_can_destroy_an_owned_sandbox,
    a_named_workspace_is_kept_in_the_state_folder,
    folders_that_a_command_locked_are_removed,
    a_sweep_removes_what_a_restart_left,
    an_owned_sandbox_ends_at_its_maximum_lifetime,
]);

/// A background job that holds a FIFO in the project open for as long as it lives.
const JOB: &str = "exec 4>held; sleep 600 & echo up";

/// The reading end of the FIFO that [`JOB`] holds.
struct Job(std::fs::File);

impl Job {
    fn prepare(world: &World) -> Self {
        let fifo = world.path("project/held");
        assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
        Self(std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(fifo).unwrap())
    }

    fn is_running(&self) -> bool {
        (&self.0).read(&mut [0]).is_err()
    }
}

/// Starts this test binary as the owner of a sandbox with a job in it, kills it, and returns the sandbox's id.
fn kill_an_owner(world: &World, detached: bool, job: &Job) -> String {
    let mut owner = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "lifecycle::an_owner_runs_a_job", "--include-ignored", "--nocapture"])
        .env("SANDBOX_TEST_OWNER", format!("{} {detached} {}", world.name, world.home.display()))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(owner.stdout.as_mut().unwrap()).lines();
    let id = lines.find_map(|line| Some(line.unwrap().split_once("owning ")?.1.to_owned()));
    let was_running = job.is_running();
    owner.kill().unwrap();
    owner.wait().unwrap();
    assert!(was_running);
    id.unwrap()
}

/// The other half of [`kill_an_owner`]. Run by itself, it only shows that the detected mechanism starts a job.
#[tokio::test]
#[ignore = "needs a working mechanism"]
async fn an_owner_runs_a_job() {
    let Ok(order) = std::env::var("SANDBOX_TEST_OWNER") else {
        let world = World::new(if cfg!(target_os = "macos") { "seatbelt" } else { "landlock" });
        assert_eq!(sh(&world.sandbox(SandboxSpec::new()).await, JOB).await, "up");
        return;
    };
    let [name, detached, home] = order.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{order}") };
    let runner = Runner::new(HostBackend::new(config(name, format!("{home}/state").as_ref())).await.unwrap());
    let spec = SandboxSpec::new().workspace(Workspace::Folder(format!("{home}/project").into()));
    let sandbox = runner.create(spec.detached(detached == "true").env("KEPT", "yes")).await.unwrap();
    sh(&sandbox, &format!("echo x >$HOME/file; {JOB}")).await;
    println!("owning {}", sandbox.id());
    _ = std::io::stdin().read(&mut [0]);
}

async fn a_killed_owner_leaves_no_process_or_file(world: World) {
    let job = Job::prepare(&world);
    kill_an_owner(&world, false, &job);
    eventually("the job ends", || !job.is_running()).await;
    world.nothing_is_left().await;
}

async fn a_detached_sandbox_outlives_its_maker_until_destroyed(world: World) {
    let job = Job::prepare(&world);
    let id = kill_an_owner(&world, true, &job).parse().unwrap();
    let runner = world.runner(world.config()).await;
    assert_eq!(runner.sweep().await.unwrap(), []);
    let sandbox = runner.connect(&id).await.unwrap();
    assert_eq!(sh(&sandbox, "echo $KEPT $(cat $HOME/file)").await, "yes x");
    assert!(job.is_running());

    sandbox.destroy().await.unwrap();
    assert!(!job.is_running());
    assert_eq!(runner.connect(&id).await.unwrap_err().kind(), ErrorKind::SandboxGone);
    world.nothing_is_left().await;
}

async fn a_detached_sandbox_ends_at_its_idle_limit(world: World) {
    let runner = world.runner(world.config()).await;
    let create = async |seconds| {
        runner.create(SandboxSpec::new().detached(true).idle_limit(Duration::from_secs(seconds))).await.map(drop)
    };
    // On a busy machine the short limit can end the sandbox before it has answered.
    if create(2).await.is_err() {
        create(30).await.unwrap();
    }
    drop(runner);
    world.nothing_is_left().await;
}

async fn another_backend_can_destroy_an_owned_sandbox(world: World) {
    let job = Job::prepare(&world);
    let sandbox = world.sandbox(world.in_project()).await;
    sh(&sandbox, JOB).await;
    let other = world.runner(world.config()).await;
    assert_eq!(other.list(&Filter::new()).await.unwrap(), [sandbox.info().clone()]);
    assert!(job.is_running());

    other.destroy(sandbox.id()).await.unwrap();
    assert!(!job.is_running());
    let kind = sandbox.exec(Command::new(["true"])).await.unwrap_err().kind();
    assert!(matches!(kind, ErrorKind::SandboxGone | ErrorKind::Lost), "{kind}");
    world.nothing_is_left().await;
}

async fn a_named_workspace_is_kept_in_the_state_folder(world: World) {
    let spec = SandboxSpec::new().workspace(Workspace::Named("session-1".into()));
    let sandbox = world.sandbox(spec.clone()).await;
    sandbox.write("notes", "kept").await.unwrap();
    let runner = world.runner(world.config()).await;
    assert_eq!(runner.remove_workspace("session-1").await.unwrap_err().kind(), ErrorKind::Conflict);
    sandbox.destroy().await.unwrap();

    assert!(world.path("state/workspaces/session-1/notes").exists());
    assert_eq!(runner.run(spec, Command::new(["cat", "notes"])).await.unwrap().stdout.text(), "kept");
    runner.remove_workspace("session-1").await.unwrap();
    assert!(!world.path("state/workspaces/session-1").exists());
    world.nothing_is_left().await;
}

async fn folders_that_a_command_locked_are_removed(world: World) {
    let kept = world.plant("kept/file", "x");
    let script = format!(
        "mkdir -p a/b && touch a/b/c && chmod 0 a/b a && rmdir $TMPDIR && ln -s {}/kept $TMPDIR",
        world.home.display()
    );
    let runner = world.runner(world.config()).await;
    assert!(runner.run(SandboxSpec::new(), Command::shell(script)).await.unwrap().success());
    world.nothing_is_left().await;
    assert!(std::fs::exists(kept).unwrap());
}

async fn a_sweep_removes_what_a_restart_left(world: World) {
    let runner = world.runner(world.config()).await;
    let live = runner.create(SandboxSpec::new()).await.unwrap();
    let record = std::fs::read_to_string(world.path(&format!("state/run/{}.json", live.id().name()))).unwrap();
    // A record that nobody has locked, and that names no cgroup of the live sandbox's.
    world.plant("state/run/4000000000000001.json", &record.replace(live.id().name(), "4000000000000001"));
    world.plant("state/run/4000000000000001/home/file", "x");
    world.plant("state/run/4000000000000002/home/file", "without a record");
    world.plant("state/run/4000000000000003.json", "still being writ");

    assert_eq!(runner.list(&Filter::new()).await.unwrap().len(), 2);
    assert_eq!(runner.sweep().await.unwrap(), ["host:4000000000000001".parse().unwrap()]);
    let left = ["1", "2", "3.json"].map(|name| world.path(&format!("state/run/400000000000000{name}")).exists());
    assert_eq!(left, [false, false, true]);
    assert_eq!(sh(&live, "echo fine").await, "fine");
}

async fn an_owned_sandbox_ends_at_its_maximum_lifetime(world: World) {
    let sandbox = world.sandbox(SandboxSpec::new().max_lifetime(Duration::from_secs(1))).await;
    let kind = sandbox.exec(Command::new(["sleep", "600"])).await.unwrap_err().kind();
    assert!(matches!(kind, ErrorKind::SandboxGone | ErrorKind::Lost), "{kind}");
    world.nothing_is_left().await;
}
