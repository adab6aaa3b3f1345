//! Each promise has a control, which shows that its probe would have noticed.

use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixDatagram, UnixListener};

use sandbox_core::{Capability, Command, ErrorKind, Network, SandboxSpec};
use sandbox_host::Mechanism;

use crate::world::{World, sh, succeeds};

on!([bubblewrap, landlock, landlock_4, seatbelt]: [
    the_home_is_hidden_and_credentials_always_are,
    a_home_given_by_a_relative_path_keeps_its_credentials,
    the_most_specific_path_wins,
    unix_sockets_are_out_of_reach,
    the_host_s_loopback_is_out_of_reach,
    git_hooks_cannot_be_planted,
    a_hidden_file_in_the_workspace_stays_hidden,
    running_true_leaves_the_workspace_unchanged,
    nothing_is_inherited_from_the_caller,
    sandboxes_cannot_see_each_other_s_files,
]);

/// Without a PID namespace, a process that keeps forking and exiting is the hardest one to find.
#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs Landlock"]
async fn landlock_stops_a_process_that_keeps_changing_its_id() {
    let world = World::new("landlock");
    let sandbox = world.sandbox(SandboxSpec::new()).await;
    // There are never more than a few at once, and it ends by itself.
    let hopper = "import os, resource, time
try: resource.setrlimit(10, (0, 0))
except ValueError: print('marked', flush=True)
end = time.time() + 300
while time.time() < end and not os.fork(): os.setsid(); time.sleep(0.001)";
    let script = "mkfifo held; exec 4<>held; echo alive >&4; python3 -c \"$HOPPER\"; sleep 600";
    let mut process = sandbox.spawn(Command::shell(script).env("HOPPER", hopper)).await.unwrap();
    assert!(
        matches!(process.next().await.unwrap(), Some(sandbox_core::Event::Stdout(text)) if text.starts_with(b"marked"))
    );
    process.kill().await.unwrap();
    // A FIFO keeps what was written only while some process has it open.
    assert_eq!(sh(&sandbox, "exec 4<>held; echo gone >&4; head -n1 <&4").await, "gone");
}

async fn the_home_is_hidden_and_credentials_always_are(world: World) {
    let (key, diary) = (world.plant(".ssh/id_ed25519", "key"), world.plant("diary", "dear"));
    symlink(&key, world.path("project/link")).unwrap();
    let control = world.runner(world.config().readable("~")).await.create(world.in_project()).await.unwrap();
    assert_eq!(sh(&control, &format!("cat {diary}")).await, "dear");
    assert_eq!(control.read(&diary).await.unwrap(), b"dear");

    let sandbox = world.sandbox(world.in_project()).await;
    for (sandbox, path) in [(&sandbox, &*diary), (&sandbox, &key), (&control, &key), (&control, "link")] {
        assert!(!succeeds(sandbox, &format!("cat {path}")).await, "{path}");
        assert!(sandbox.read(path).await.is_err(), "{path}");
        // bubblewrap has a `/tmp` of its own, so what counts is the file outside.
        _ = sandbox.write(path, "changed").await;
        succeeds(sandbox, &format!("echo changed >{path}")).await;
    }
    assert_eq!([key, diary].map(|path| std::fs::read_to_string(path).unwrap()), ["key", "dear"]);
}

async fn a_home_given_by_a_relative_path_keeps_its_credentials(world: World) {
    let (key, diary) = (world.plant("other/.ssh/id_ed25519", "key"), world.plant("other/diary", "dear"));
    let to_the_root = "../".repeat(std::env::current_dir().unwrap().components().count());
    let config = world.config().home(format!("{to_the_root}{}", world.path("other").display()));
    let runner = world.runner(config.readable(world.path("other"))).await;
    let sandbox = runner.create(SandboxSpec::new()).await.unwrap();
    assert_eq!(sh(&sandbox, &format!("cat {diary}")).await, "dear");
    assert!(!succeeds(&sandbox, &format!("cat {key}")).await);
}

async fn the_most_specific_path_wins(world: World) {
    let [open, private, public] =
        ["open", "private/file", "private/public/file"].map(|name| world.plant(&format!("data/{name}"), "x"));
    let config = world.config().readable("~/data").hidden("~/data/private").writable("~/data/private/public");
    let sandbox = world.runner(config).await.create(SandboxSpec::new()).await.unwrap();
    for (path, expected) in [(open, [true, false]), (private, [false, false]), (public, [true, true])] {
        let found =
            [succeeds(&sandbox, &format!("cat {path}")).await, succeeds(&sandbox, &format!("echo y >{path}")).await];
        assert_eq!(found, expected, "{path}");
    }
}

async fn unix_sockets_are_out_of_reach(world: World) {
    let _listeners = (UnixListener::bind(world.path("agent")).unwrap(), UnixDatagram::bind(world.path("log")).unwrap());
    let home = world.home.display();
    let probes = [
        format!("s.socket(s.AF_UNIX).connect('{home}/agent')"),
        format!("s.socketpair(s.AF_UNIX, s.SOCK_DGRAM)[0].sendto(b'x', '{home}/log')"),
    ];
    let sandbox = world.sandbox(SandboxSpec::new().network(Network::Open)).await;
    for probe in probes {
        let program = format!("import socket as s; {probe}");
        assert!(std::process::Command::new("python3").args(["-c", &program]).status().unwrap().success());
        let output = sandbox.exec(Command::new(["python3", "-c", &program])).await.unwrap();
        assert!(!output.success() && output.stderr.text().contains("[Errno"), "{probe}: {output:?}");
    }
}

async fn the_host_s_loopback_is_out_of_reach(world: World) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let probe = format!("exec 3<>/dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port());
    assert!(succeeds(&world.sandbox(SandboxSpec::new().network(Network::Open)).await, &probe).await);
    assert!(!succeeds(&world.sandbox(SandboxSpec::new()).await, &probe).await);
}

async fn git_hooks_cannot_be_planted(world: World) {
    let sample = world.plant("project/.git/hooks/sample", "x");
    let runner = world.runner(world.config()).await;
    let control = runner.create(world.in_project().allow_commits(true)).await.unwrap();
    sh(&control, "touch .git/hooks/allowed").await;

    let sandbox = match runner.create(world.in_project()).await {
        Ok(sandbox) => sandbox,
        Err(error) => {
            assert_eq!((world.mechanism, error.kind()), (Mechanism::Landlock, ErrorKind::Unsupported));
            assert!(error.to_string().contains("allow commits"), "{error}");
            runner.create(world.in_project().read_only(true)).await.unwrap()
        }
    };
    assert_eq!(sh(&sandbox, "cat .git/hooks/sample").await, "x");
    for attempt in
        ["touch .git/hooks/pre-commit", "touch .git/commondir", "mv .git old", "ln .git/hooks/sample s && echo >s"]
    {
        assert!(!succeeds(&sandbox, attempt).await, "{attempt}");
    }
    assert!(sandbox.write(".git/hooks/pre-commit", "").await.is_err());
    assert!(sandbox.rename(".git", "old").await.is_err());
    assert!(sandbox.remove(".git/hooks").await.is_err());
    assert_eq!(std::fs::read_to_string(sample).unwrap(), "x");
}

async fn a_hidden_file_in_the_workspace_stays_hidden(world: World) {
    world.plant("project/deploy/.env", "token");
    assert_eq!(sh(&world.sandbox(world.in_project()).await, "cat deploy/.env").await, "token");
    match world.runner(world.config().hidden("deploy/.env")).await.create(world.in_project()).await {
        Err(error) => assert_eq!((world.mechanism, error.kind()), (Mechanism::Landlock, ErrorKind::Unsupported)),
        Ok(sandbox) => {
            sh(&sandbox, "touch deploy/other").await;
            assert!(!succeeds(&sandbox, "grep token deploy/.env").await);
            assert!(!succeeds(&sandbox, "mv deploy moved").await);
        }
    }
}

async fn running_true_leaves_the_workspace_unchanged(world: World) {
    let modified = || world.path("project").metadata().unwrap().modified().unwrap();
    let before = modified();
    let runner = world.runner(world.config().hidden(".env").readable("vendor")).await;
    assert!(runner.run(world.in_project(), Command::new(["true"])).await.unwrap().success());
    assert_eq!((world.path("project").read_dir().unwrap().count(), modified()), (0, before));
    world.nothing_is_left().await;
}

async fn nothing_is_inherited_from_the_caller(world: World) {
    let file = std::fs::File::open(world.plant("secret", "x")).unwrap();
    let inheritable = rustix::io::fcntl_dupfd_cloexec(file, 200).unwrap();
    rustix::io::fcntl_setfd(&inheritable, rustix::io::FdFlags::empty()).unwrap();
    let probe = format!("true <&{}", std::os::fd::AsRawFd::as_raw_fd(&inheritable));
    assert!(std::process::Command::new("bash").args(["-c", &probe]).status().unwrap().success());

    let sandbox = world.sandbox(SandboxSpec::new()).await;
    assert!(!succeeds(&sandbox, &probe).await);
    let allowed = sh(&sandbox, "env").await;
    assert!(!allowed.contains("CARGO_PKG_") && !allowed.contains("SANDBOX_TEST_"), "{allowed}");
    assert!(sh(&sandbox, "echo $HOME").await.starts_with(world.path("state").to_str().unwrap()));
    if cfg!(target_os = "linux") {
        assert!(!succeeds(&sandbox, &format!("grep -a PATH /proc/{}/environ", std::process::id())).await);
        assert_eq!(sh(&sandbox, "grep -c '^Cap[PE]..:.0*$' /proc/self/status").await, "2");
        assert!(!succeeds(&sandbox, "unshare --user true").await);
        assert!(!succeeds(&sandbox, "head -c1 /etc/shadow").await);
    }
    assert_eq!(sandbox.capabilities().contains(Capability::PrivateProcesses), world.mechanism == Mechanism::Bubblewrap);
}

async fn sandboxes_cannot_see_each_other_s_files(world: World) {
    let runner = world.runner(world.config()).await;
    let (first, second) =
        (runner.create(SandboxSpec::new()).await.unwrap(), runner.create(SandboxSpec::new()).await.unwrap());
    let file = sh(&first, "echo x >file; echo $PWD/file").await;
    assert_eq!(sh(&first, &format!("cat {file}")).await, "x");
    assert!(!succeeds(&second, &format!("cat {file}")).await);
    let record = world.path(&format!("state/run/{}.json", first.id().name()));
    assert!(record.exists());
    assert!(!succeeds(&first, &format!("cat {}", record.display())).await);
}
