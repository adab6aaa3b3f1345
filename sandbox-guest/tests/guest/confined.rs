//! The guest as PID 1 of its own namespaces, against commands that turn on it.

use std::process::Stdio;
use std::time::Duration;

use sandbox_core::ErrorKind;
use sandbox_core::backend::{ExitStatus, Instance};
use sandbox_guest::{Client, Launch};
use tokio::process::Command;

use crate::support::*;

/// No file belongs to this user, and the process limit does not bind root.
const USER: &str = "61234";
const RELAY_USER: u32 = 61235;
const PIDS: u32 = 48;

/// Namespaces with a small `/tmp` as the only writable folder, and the guest's executable at `/tmp/guest`.
async fn confined(launch: Launch) -> Guest {
    let mut command = Command::new("setpriv");
    command.args(["--reuid", USER, "--regid", USER, "--clear-groups"]);
    // The user cannot reach the build folder, so the executable comes in on a descriptor.
    command.args(["sh", "-c", r#"exec "$@" 3<&2 2>/dev/null"#, "sh"]).stderr(std::fs::File::open(program()).unwrap());
    let walls = "bwrap --unshare-all --as-pid-1 --die-with-parent --chdir / --ro-bind / / --dev /dev --proc /proc \
        --size 4194304 --tmpfs /tmp --perms 755 --file 3 /tmp/guest /tmp/guest";
    command.args(walls.split_whitespace()).args(launch.process_limit(PIDS).arguments());
    let guest = Guest::start(&mut command, config()).await;
    assert_eq!(guest.client.report().failed_checks, [""; 0]);
    guest.client.mkdir(&guest.path("")).await.unwrap();
    guest
}

/// The guest's pid as the test sees it.
fn outer_pid(guest: &Guest) -> String {
    let bwrap = guest.child.id().unwrap();
    let children = std::process::Command::new("pgrep").args(["-P", &bwrap.to_string()]).output().unwrap();
    String::from_utf8(children.stdout).unwrap().trim().to_owned()
}

#[tokio::test]
async fn the_self_test_notices_a_guest_that_is_not_pid_1() {
    let guest = Guest::plain().await;
    assert!(guest.client.report().failed_checks.contains(&"the guest is not PID 1".to_owned()));
}

#[tokio::test]
#[ignore = "needs root and bubblewrap"]
async fn the_guest_survives_every_signal_from_inside() {
    let guest = confined(Launch::new()).await;
    guest.sh("for signal in $(seq 64); do kill -$signal 1; done").await.ok();
    for _ in 0..30 {
        let victim = guest.spawn("exec sleep 300").await;
        assert_eq!(guest.sh("kill -9 -1; echo survived").await.ok(), "survived\n");
        guest.write("file", "written").await.unwrap();
        assert_eq!(finish(victim).await.exit.status, ExitStatus::Signal(9));
    }
    assert_eq!(guest.sh("kill -STOP -1; echo survived").await.ok(), "survived\n");
    assert_eq!(guest.read("file").await.unwrap(), b"written");
}

#[tokio::test]
#[ignore = "needs root and bubblewrap"]
async fn commands_cannot_reach_into_the_guest_or_its_workers() {
    let guest = confined(Launch::new()).await;
    for probe in ["readlink /proc/$target/fd/0", "cat /proc/$target/environ", "true </proc/$target/mem"] {
        guest.sh(&format!("target=$$; {probe}")).await.ok();
        for target in ["1", "$PPID"] {
            assert_ne!(
                guest.sh(&format!("target={target}; {probe}")).await.exit.status,
                ExitStatus::Code(0),
                "{probe}"
            );
        }
    }
    guest.sh("prlimit --pid $$ --nofile=9:9").await.ok();
    assert_ne!(guest.sh("prlimit --pid 1 --nofile=9:9").await.exit.status, ExitStatus::Code(0));
    assert!(guest.read("/proc/1/environ").await.is_err());
    assert_ne!(guest.sh("cat /proc/1/oom_score_adj").await.ok(), "1000\n");
}

#[tokio::test]
#[ignore = "needs root and bubblewrap"]
async fn a_full_process_table_is_busy_and_can_be_emptied() {
    let guest = confined(Launch::new()).await;
    let fill = "import os, time\nos.setsid() if os.fork() == 0 else os.wait()\n\
        while True:\n try:\n  if os.fork() == 0: os.setsid(); time.sleep(300)\n except OSError: print('full', flush=True); time.sleep(0.05)";
    for everything in [false, true] {
        let mut process = guest.client.spawn(argv(&["/usr/bin/python3", "-c", fill])).await.unwrap();
        line(&mut process).await;
        eventually(async || {
            guest.client.spawn(argv(&["true"])).await.is_err_and(|error| error.kind() == ErrorKind::Busy)
        })
        .await;
        if everything {
            soon(guest.client.stop_all()).await.unwrap();
        } else {
            assert!(soon(process.control.stop(Duration::ZERO)).await.unwrap());
        }
        assert_eq!(guest.sh("pgrep -c python; true").await.ok(), "0\n");
    }
}

#[tokio::test]
#[ignore = "needs root and bubblewrap"]
async fn a_process_that_keeps_changing_its_pid_and_session_is_caught() {
    let guest = confined(Launch::new()).await;
    for before in ["", "os.kill(os.getppid(), 9)"] {
        let hop = format!(
            "import os, time\n{before}\nif os.fork(): time.sleep(300)\nprint('off', flush=True)\n\
            while True:\n try:\n  os._exit(0) if os.fork() else os.setsid()\n except OSError: pass"
        );
        let mut process = guest.client.spawn(argv(&["/usr/bin/python3", "-c", &hop])).await.unwrap();
        line(&mut process).await;
        assert!(soon(process.control.stop(Duration::ZERO)).await.unwrap());
        assert_eq!(guest.sh("pgrep -c python; true").await.ok(), "0\n");
    }
}

#[tokio::test]
#[ignore = "needs root and bubblewrap"]
async fn a_full_disk_is_a_typed_error_and_commands_still_run() {
    let guest = confined(Launch::new()).await;
    guest.write("file", "old").await.unwrap();
    guest.sh("! cat /dev/zero >filler").await.ok();
    assert_eq!(guest.write("file", vec![0; 1 << 20]).await.unwrap_err().kind(), ErrorKind::NoSpace);
    assert_eq!(guest.sh(&format!("cat file; ls -A #{}", " ".repeat(1 << 20))).await.ok(), "oldfile\nfiller\n");
}

#[tokio::test]
#[ignore = "needs root and bubblewrap"]
async fn file_operations_have_the_commands_rights() {
    let guest = confined(Launch::new()).await;
    guest
        .sh("mkdir -p cache/deep; touch cache/deep/file locked; ln -s file cache/link; chmod -R a-w cache locked")
        .await
        .ok();
    for name in ["locked", "cache/new", "/usr/new"] {
        assert_eq!(guest.write(name, "").await.unwrap_err().kind(), ErrorKind::PermissionDenied, "{name}");
    }
    assert_eq!(guest.client.access("/usr", true).await.unwrap_err().kind(), ErrorKind::PermissionDenied);
    guest.client.rename(&guest.path("cache"), "/dev/shm/other/mount").await.unwrap();
    let moved = guest.sh(r"ls; find /dev/shm/other/mount -printf '%P %y %m\n' | sort").await.ok();
    assert_eq!(moved, "locked\n d 555\ndeep d 555\ndeep/file f 444\nlink l 777\n");
    guest.client.remove("/dev/shm/other").await.unwrap();
}

#[tokio::test]
#[ignore = "needs root and bubblewrap"]
async fn an_idle_guest_is_small_and_never_wakes() {
    let guest = confined(Launch::new()).await;
    guest.sh("head -c 20000000 /dev/zero; for orphan in $(seq 30); do (true &); done").await.ok();
    for _ in 0..2 {
        guest.sh(&format!("#{}", " ".repeat(4 << 20))).await.ok();
    }
    futures::future::join_all((0..4).map(|_| guest.sh("seq 100000"))).await;
    let status = format!("/proc/{}/status", outer_pid(&guest));
    let field = |name: &str| -> u64 {
        let text = std::fs::read_to_string(&status).unwrap();
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok()).unwrap()
    };
    eventually(async || {
        let before = field("voluntary_ctxt_switches:");
        tokio::time::sleep(Duration::from_secs(3)).await;
        field("voluntary_ctxt_switches:") == before
    })
    .await;
    assert!(field("VmRSS:") < 3 << 10);
    assert_eq!(guest.sh("ps -eo stat= | grep -c Z; true").await.ok(), "0\n");
}

#[tokio::test]
#[ignore = "needs root and bubblewrap"]
async fn the_network_probes_tell_a_listener_from_none() {
    let guest = confined(Launch::new()).await;
    let run = async |arguments: Vec<String>| guest.spawn(&format!("exec /tmp/guest {}", arguments.join(" "))).await;
    let dial = async || finish(run(Launch::dial_arguments(([127, 0, 0, 1], 8080).into())).await).await.exit.status;
    assert_eq!(dial().await, ExitStatus::Code(1));
    let mut listener = run(Launch::listen_arguments(8080)).await;
    assert_eq!(line(&mut listener).await, "listening on 8080");
    assert_eq!(dial().await, ExitStatus::Code(0));
}

#[tokio::test]
#[ignore = "needs root"]
async fn only_the_relay_s_user_gets_a_stream() {
    let as_user = |wrapper: &str, uid: &str, arguments: Vec<String>| {
        let mut command = Command::new("sh");
        let script = format!(r#"exec {wrapper} setpriv --reuid {uid} /proc/self/fd/3 "$@" 3<"$0""#);
        command.args(["-c", &script]).arg(program()).args(arguments);
        command
    };
    let launch = Launch::new().relay_uid(RELAY_USER).arguments();
    let mut guest = Guest::start(&mut as_user("unshare --net", USER, launch), config()).await;
    let inside = format!("nsenter --net --target {}", guest.child.id().unwrap());

    let refused = as_user(&inside, USER, Launch::relay_arguments()).stdin(Stdio::null()).output();
    let refused = soon(refused).await.unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("admits only"), "{refused:?}");

    let mut companion = piped(&mut as_user(&inside, &RELAY_USER.to_string(), Launch::companion_arguments()));
    let mut relay = piped(&mut as_user(&inside, &RELAY_USER.to_string(), Launch::relay_arguments()));
    let client = Client::connect(transport(&mut relay), config()).await.unwrap();
    assert_eq!(finish(client.spawn(argv(&["id", "-u"])).await.unwrap()).await.ok().trim(), USER);
    client.close().await;
    assert!(soon(relay.wait()).await.unwrap().success());

    // The companion has been admitted once the guest holds a connection beside its listener.
    let connected = async || guest.client.spawn(shell("grep -c @sandbox-runner-guest /proc/net/unix")).await.unwrap();
    eventually(async || finish(connected().await).await.ok() == "2\n").await;
    assert!(companion.try_wait().unwrap().is_none());
    guest.client.close().await;
    assert!(soon(guest.child.wait()).await.unwrap().success());
    assert!(soon(companion.wait()).await.unwrap().success());
}
