//! Finding a daemon, and what happens when it misbehaves.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use sandbox_core::util::sha256_hex;
use sandbox_core::{Capability, CheckStatus, Command, ErrorKind, Network, Swappable};
use sandbox_docker::{DockerBackend, DockerConfig, Transport};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::relay::{Action, Relay, daemon_socket};
use crate::support::*;

#[tokio::test]
async fn a_named_socket_that_is_missing_is_an_error_and_no_other_is_tried() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("docker.sock").display().to_string();
    let error = DockerBackend::new(DockerConfig::new().host(&socket)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains(&socket) && error.to_string().contains("start the daemon"), "{error}");
}

#[tokio::test]
async fn a_daemon_that_never_answers_is_given_up_on() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("docker.sock");
    let _listener = tokio::net::UnixListener::bind(&socket).unwrap();
    let config = DockerConfig::new().host(socket.to_str().unwrap()).request_timeout(Duration::from_secs(1));
    assert_eq!(DockerBackend::new(config).await.unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_socket_that_only_a_context_names_is_found() {
    if child_argument().is_some() {
        let checks = backend().await.diagnose().await;
        assert!(checks[0].detail.contains("the Docker context `test`"), "{checks:?}");
        return;
    }
    let (relay, config) = (Relay::new(|_| Action::Pass), tempfile::tempdir().unwrap());
    let meta = config.path().join("contexts/meta").join(sha256_hex("test"));
    fs::create_dir_all(&meta).unwrap();
    let context = serde_json::json!({"Endpoints": {"docker": {"Host": format!("unix://{}", relay.path().display())}}});
    fs::write(meta.join("meta.json"), context.to_string()).unwrap();
    fs::write(config.path().join("config.json"), r#"{"currentContext": "test"}"#).unwrap();
    let mut child = rerun_as_child("");
    child.env("DOCKER_CONFIG", config.path()).env_remove("DOCKER_HOST").env_remove("DOCKER_CONTEXT");
    assert!(child.status().await.unwrap().success());
    assert!(!relay.requests().is_empty());
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn requests_name_the_version_and_none_pulls() {
    let relay = Relay::new(|_| Action::Pass);
    let runner = runner(relay.config()).await;
    assert!(runner.run(small_spec().await, Command::new(["true"])).await.unwrap().success());
    let absent = format!("registry.invalid/absent@sha256:{}", "0".repeat(64)).parse().unwrap();
    let error = runner.create(small_spec().await.image(absent)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ImageMissing);
    for request in &relay.requests()[2..] {
        assert!(request.contains(" /v1.") && !request.contains("/images/create"), "{request}");
    }
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_limit_that_the_daemon_drops_is_an_error_and_leaves_nothing() {
    let warning =
        "Your kernel does not support PIDs limit capabilities or the cgroup is not mounted. PIDs limit discarded.";
    let relay = Relay::new(
        move |line| if line.contains("name=sandbox-runner-box") { Action::Warn(warning) } else { Action::Pass },
    );
    let test = unique();
    let error = runner(relay.config()).await.create(small_spec().await.label("test", &test)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("PIDs limit"), "{error}");
    assert!(!relay.requests().iter().any(|request| request.contains("/start")));
    assert!(containers_of(&test).await.is_empty());
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_passing_error_does_not_give_up_on_the_guest() {
    let failed = std::sync::atomic::AtomicBool::new(false);
    let relay = Relay::new(move |line| {
        let first_start = line.contains("/start") && !failed.swap(true, std::sync::atomic::Ordering::Relaxed);
        if first_start { Action::Refuse(500, "write /x: no space left on device") } else { Action::Pass }
    });
    let (runner, test) = (runner(relay.config()).await, unique());
    let spec = small_spec().await.label("test", &test);
    assert_eq!(runner.create(spec.clone()).await.unwrap_err().kind(), ErrorKind::NoSpace);
    assert!(containers_of(&test).await.is_empty());
    let sandbox = runner.create(spec).await.unwrap();
    assert!(sandbox.capabilities().contains(Capability::Guest));
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn losing_the_race_to_load_the_seed_is_no_error() {
    let spec = small_spec().await;
    let winner = runner(DockerConfig::new()).await.create(spec.clone()).await.unwrap();
    for misses in [1, 2] {
        let asked = std::sync::atomic::AtomicUsize::new(0);
        let relay = Relay::new(move |line| {
            let helper = line.contains("create?name=sandbox-runner-helper");
            if helper && asked.fetch_add(1, std::sync::atomic::Ordering::Relaxed) < misses {
                Action::Refuse(404, "No such image: sandbox-runner-seed:10001-10001")
            } else if line.contains("/images/load") {
                Action::Refuse(500, "image sandbox-runner-seed:10001-10001: already exists")
            } else {
                Action::Pass
            }
        });
        let created = runner(relay.config()).await.create(spec.clone()).await;
        assert!(relay.requests().iter().any(|line| line.contains("/images/load")));
        match misses {
            1 => created.unwrap().destroy().await.unwrap(),
            _ => assert!(created.unwrap_err().to_string().contains("cannot load the image")),
        }
    }
    winner.destroy().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_failed_self_test_gives_the_exec_transport_unless_that_would_weaken_the_sandbox() {
    let relay =
        Relay::new(
            |line| if line.contains("name=sandbox-runner-box") { Action::DisplaceTheGuest } else { Action::Pass },
        );
    let test = unique();
    let spec = small_spec().await.label("test", &test);
    for (config, spec) in [
        (relay.config().transport(Transport::Guest), spec.clone()),
        (relay.config(), spec.clone().require(Capability::Guest)),
        (relay.config(), spec.clone().network(Network::allow(["example.com"]).unwrap())),
    ] {
        assert_eq!(runner(config).await.create(spec).await.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    assert!(containers_of(&test).await.is_empty());

    let runner = runner(relay.config()).await;
    let sandbox = runner.create(spec).await.unwrap();
    assert_eq!(stdout(&sandbox, "echo works").await, "works");
    assert!(!sandbox.capabilities().contains(Capability::Guest) && !runner.capabilities().contains(Capability::Guest));
    let checks = runner.backend().diagnose().await;
    assert!(checks[1].status == CheckStatus::Limited && checks[1].detail.contains("not PID 1"), "{checks:?}");
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_detached_sandbox_is_reached_again_after_a_cut() {
    let relay = Relay::new(|_| Action::Pass);
    let sandbox = runner(relay.config()).await.create(small_spec().await.detached(true)).await.unwrap();
    sandbox.write("file", "kept").await.unwrap();
    relay.cut();
    eventually("the cut shows", async || sandbox.keep_alive().await.is_err()).await;
    relay.mend();
    assert_eq!(stdout(&sandbox, "cat file").await, "kept");
    sandbox.destroy().await.unwrap();
}

async fn lose_a_command(transport: Transport, fail: fn(&Relay)) {
    let (relay, test) = (Relay::new(|_| Action::Pass), unique());
    let runner = runner(relay.config().transport(transport)).await;
    let sandbox = runner.create(small_spec().await.label("test", &test)).await.unwrap();
    let process = sandbox.spawn(Command::new(["sleep", "600"])).await.unwrap();
    fail(&relay);
    let error = tokio::time::timeout(Duration::from_mins(4), process.wait()).await.unwrap().unwrap_err();
    assert!(error.kind() == ErrorKind::Lost && error.may_have_started(), "{transport:?}: {error:?}");
    relay.mend();
    sandbox.destroy().await.unwrap();
    assert!(containers_of(&test).await.is_empty());
    assert!(runner.run(small_spec().await, Command::new(["true"])).await.unwrap().success());
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_daemon_that_goes_away_or_silent_in_mid_command_is_reported_as_lost() {
    // They run together because each silence has to be sat out.
    tokio::join!(
        lose_a_command(Transport::Guest, Relay::cut),
        lose_a_command(Transport::Exec, Relay::cut),
        lose_a_command(Transport::Guest, Relay::fall_silent),
        lose_a_command(Transport::Exec, Relay::fall_silent),
    );
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn diagnosis_follows_the_daemon() {
    let relay = Relay::new(|_| Action::Pass);
    let absent = format!("sha256:{}", "0".repeat(64)).parse().unwrap();
    let backend = DockerBackend::new(relay.config().image(absent)).await.unwrap();
    let status = async |name: &str| backend.diagnose().await.iter().find(|check| check.name == name).unwrap().status;
    assert_eq!([status("daemon").await, status("guest").await], [CheckStatus::Passed; 2]);
    assert_eq!(status("image").await, CheckStatus::Failed);
    relay.cut();
    assert_eq!(status("daemon").await, CheckStatus::Failed);
}

/// Makes `server.pem`, and a folder for each of: the right files, a client that the server does not know, and an
/// authority that did not sign the server.
const CERTIFICATES: &str = r#"
    new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj "/CN=$1" \
        -keyout "$1.key" -out "$1.crt" -addext "basicConstraints=critical,CA:$2" "${@:3}"; }
    new ca TRUE && new other TRUE
    new server FALSE -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1
    new client FALSE -CA ca.crt -CAkey ca.key
    new stranger FALSE -CA other.crt -CAkey other.key
    cat server.crt server.key >server.pem
    folder() { mkdir "$1" && cp "$2.crt" "$1/ca.pem" && cp "$3.crt" "$1/cert.pem" && cp "$3.key" "$1/key.pem"; }
    folder right ca client && folder unknown-client ca stranger && folder wrong-authority other client
"#;

/// Puts the daemon behind a loopback port that asks for a client certificate.
async fn tls_port(folder: &Path) -> (tokio::process::Child, String) {
    let made =
        tokio::process::Command::new("bash").args(["-ec", CERTIFICATES]).current_dir(folder).output().await.unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    let listen = "OPENSSL-LISTEN:0,bind=127.0.0.1,fork,backlog=64,cert=server.pem,cafile=ca.crt,verify=1";
    let mut socat = tokio::process::Command::new("socat");
    socat.args(["-d", "-d", listen, &format!("UNIX-CONNECT:{}", daemon_socket())]);
    let mut socat = socat.current_dir(folder).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut log = BufReader::new(socat.stderr.take().unwrap()).lines();
    loop {
        let line = log.next_line().await.unwrap().expect("socat names its port");
        if let Some((_, address)) = line.split_once("listening on AF=2 ") {
            tokio::spawn(async move { while let Ok(Some(_)) = log.next_line().await {} });
            return (socat, format!("tcp://{address}"));
        }
    }
}

#[tokio::test]
#[ignore = "needs Docker, openssl and socat"]
async fn tls_works_with_the_right_files_and_no_others() {
    let folder = tempfile::tempdir().unwrap();
    let (_socat, host) = tls_port(folder.path()).await;
    let config = |files: &str| DockerConfig::new().host(&host).tls_dir(folder.path().join(files));

    let sandbox = runner(config("right")).await.create(small_spec().await).await.unwrap();
    let content: Vec<u8> = (0..3_000_000_u32).map(|index| (index % 251) as u8).collect();
    sandbox.write("file", &content).await.unwrap();
    assert!(sandbox.read("file").await.unwrap() == content);
    assert_eq!(stdout(&sandbox, "echo $((6 * 7))").await, "42");
    sandbox.destroy().await.unwrap();

    for (files, kind, named) in [
        ("unknown-client", ErrorKind::Unavailable, "certificates"),
        ("wrong-authority", ErrorKind::Unavailable, "UnknownIssuer"),
        ("missing", ErrorKind::InvalidInput, "ca.pem"),
    ] {
        let error = DockerBackend::new(config(files)).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(named), "{files}: {error:?}");
    }
}
