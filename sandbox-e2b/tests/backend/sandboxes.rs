//! Users, tokens, the network, ports, forks and the desktop.

use std::{os::unix::fs::PermissionsExt, time::Duration};

use sandbox_core::{Capability, Command, Cpus, ErrorKind, Filter, Network, Readiness, SandboxSpec, Size, Termination};
use sandbox_e2b::E2bConfig;
use sandbox_e2b_testserver::SITES;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{CREATE, Cluster, detached, eventually, fails, runner, stdout};

in_both_dialects![
    commands_and_files_are_root_only_when_asked,
    the_network_policy_restricts,
    a_stranger_is_refused_and_a_port_needs_the_token,
    a_port_stream_closes_each_direction,
    variables_survive_a_reconnect_and_labels_give_no_orders,
    the_size_is_the_templates,
    the_desktop_speaks_rfb_and_needs_its_password,
];

const LONG: Duration = Duration::from_mins(2);

async fn commands_and_files_are_root_only_when_asked(cluster: Cluster) {
    let sandbox = cluster.sandbox().await;
    assert_eq!(stdout(&sandbox, "whoami; pwd; touch /cache/file").await, "user\n/workspace\n");
    fails(sandbox.read("/var/lib/sandbox-runner/settings").await, ErrorKind::PermissionDenied, "settings");
    fails(sandbox.write("/etc/new", "x").await, ErrorKind::PermissionDenied, "/etc/new");

    let root = runner(cluster.config().user("root")).await.create(SandboxSpec::new()).await.unwrap();
    root.write("/etc/new", "x").await.unwrap();
    // The test server lets root stand in for the kernel's out-of-memory killer.
    let killed = root.exec(Command::shell("echo 'oom_kill 1' >/proc/vmstat; kill -9 $$")).await.unwrap();
    assert_eq!(killed.termination, Termination::OutOfMemory);
    assert_eq!(root.exec(Command::shell("exit 137")).await.unwrap().termination, Termination::Exited(137));

    let unknown = runner(cluster.config().user("nobody-here")).await.create(SandboxSpec::new()).await;
    fails(unknown, ErrorKind::Unsupported, "no account nobody-here");
    assert_eq!(cluster.sandboxes().len(), 2);
}

async fn the_network_policy_restricts(cluster: Cluster) {
    let runner = cluster.runner().await;
    let probe = SITES.map(|(name, _)| format!("curl -fs http://{name}/ && echo;")).concat() + "true";
    let ports = if cluster.is_cube() { ":*" } else { "" };
    let allow = |host: &str| Network::allow([format!("{host}{ports}")]).unwrap();
    for (network, reached) in [
        (Network::Open, "one.example.test\ntwo.example.test\nother.test\n"),
        (Network::None, ""),
        (Network::Allow(Vec::new()), ""),
        (allow("two.example.test"), "two.example.test\n"),
        (allow("*.example.test"), "one.example.test\ntwo.example.test\n"),
    ] {
        let output = runner.run(SandboxSpec::new().network(network.clone()), Command::shell(&probe)).await.unwrap();
        assert_eq!(output.stdout.text(), reached, "{network:?}");
    }
    let creates = cluster.requests(CREATE).len();
    let one_port = SandboxSpec::new().network(Network::allow(["other.test:8443"]).unwrap());
    fails(runner.create(one_port).await, ErrorKind::Unsupported, "other.test:8443");
    if cluster.is_cube() {
        let web_ports = SandboxSpec::new().network(Network::allow(["other.test"]).unwrap());
        fails(runner.create(web_ports).await, ErrorKind::Unsupported, "write `NAME:*`");
    }
    assert_eq!(cluster.requests(CREATE).len(), creates);
}

async fn a_stranger_is_refused_and_a_port_needs_the_token(cluster: Cluster) {
    let backend = sandbox_e2b::E2bBackend::new(cluster.config().proxy_url(cluster.proxy_url())).await.unwrap();
    let sandbox = sandbox_core::Runner::new(backend.clone()).create(SandboxSpec::new()).await.unwrap();
    stdout(&sandbox, "echo served >page; python3 -m http.server -b 127.0.0.1 8000 &").await;
    sandbox.wait_ready(Readiness::Port(8000), LONG).await.unwrap();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();

    let access = backend.port_access(sandbox.id(), 8000).await.unwrap();
    let request = client.get(format!("{}/page", access.url()));
    let request = access.headers().fold(request, |request, (name, value)| request.header(name, value));
    assert_eq!(request.send().await.unwrap().text().await.unwrap(), "served\n");

    let host = |port| sandbox.port_url(port).unwrap().strip_prefix("http://").unwrap().to_owned();
    let page = client.get(cluster.proxy_url() + "/page").header("host", host(8000));
    assert_eq!(page.send().await.unwrap().status(), 403);
    let list = client.post(cluster.proxy_url() + "/process.Process/List").header("host", host(49983));
    assert!(matches!(list.json(&[0; 0]).send().await.unwrap().status().as_u16(), 401 | 403));
}

async fn a_port_stream_closes_each_direction(cluster: Cluster) {
    let sandbox = cluster.sandbox().await;
    let server = "import socket\ns = socket.create_server(('127.0.0.1', 7000))\nwhile True:\n \
                  c = s.accept()[0]; c.sendall(c.makefile('rb').read()[::-1]); c.close()";
    let _server = sandbox.spawn(Command::new(["python3", "-c", server])).await.unwrap();
    sandbox.wait_ready(Readiness::Port(7000), LONG).await.unwrap();
    let sent: Vec<u8> = (0..1_000_000).map(|index| (index % 251) as u8).collect();
    let (mut stream, mut received) = (sandbox.open_port(7000).await.unwrap(), Vec::new());
    stream.write_all(&sent).await.unwrap();
    stream.shutdown().await.unwrap();
    stream.read_to_end(&mut received).await.unwrap();
    assert!(received.iter().rev().eq(&sent));

    drop(sandbox.open_port(7000).await.unwrap());
    eventually("no relay was left", async || stdout(&sandbox, "pgrep -x perl; true").await.is_empty()).await;
}

async fn variables_survive_a_reconnect_and_labels_give_no_orders(cluster: Cluster) {
    let long = "é'\n$(x)".repeat(9000);
    let spec = detached().env("A", &long).env("B", &long).env("PATH", "/usr/bin").label("host-mount", "/");
    let id = cluster.runner().await.create(spec).await.unwrap().id().clone();
    let request = &cluster.sandboxes()[0].request;
    assert!(request["metadata"].as_object().unwrap().keys().all(|key| key.starts_with("sandbox-runner")));
    assert!(!request.to_string().contains("$(x)"));

    let again = cluster.runner().await.connect(&id).await.unwrap();
    assert!(stdout(&again, r#"printf %s "$A$B$PATH""#).await == format!("{long}{long}/usr/bin"));
    assert_eq!(again.info().labels["host-mount"], "/");
}

async fn the_size_is_the_templates(cluster: Cluster) {
    let runner = cluster.runner().await;
    fails(runner.create(SandboxSpec::new().memory(Size::gib(8))).await, ErrorKind::Unsupported, "build a template");
    fails(runner.create(SandboxSpec::new().cpus(Cpus::cores(1))).await, ErrorKind::Unsupported, "CPU count is 2");
    assert!(cluster.sandboxes().is_empty());
    let limits = runner.create(SandboxSpec::new().memory(Size::mib(512))).await.unwrap().limits();
    assert_eq!((limits.memory, limits.cpus), (Some(Size::mib(512)), Some(Cpus::cores(2))));
}

async fn the_desktop_speaks_rfb_and_needs_its_password(cluster: Cluster) {
    let plain = cluster.sandbox().await;
    assert!(!plain.capabilities().contains(Capability::Desktop));
    fails(plain.open_desktop().await, ErrorKind::Unsupported, "desktop");

    let config = cluster.config().template("desktop");
    let config = if cluster.is_cube() { config.proxy_url(cluster.proxy_url()) } else { config };
    let backend = sandbox_e2b::E2bBackend::new(config).await.unwrap();
    let sandbox = sandbox_core::Runner::new(backend.clone()).create(SandboxSpec::new()).await.unwrap();
    for _ in 0..2 {
        let (mut desktop, mut reply) = (sandbox.open_desktop().await.unwrap(), [0; 12]);
        desktop.read_exact(&mut reply).await.unwrap();
        assert_eq!(&reply, b"RFB 003.008\n");
        desktop.write_all(&reply).await.unwrap();
        assert_eq!(desktop.read_u16().await.unwrap(), 0x0101, "one security type: none");
        desktop.write_u8(1).await.unwrap();
        assert_eq!(desktop.read_u32().await.unwrap(), 0);
        desktop.write_u8(1).await.unwrap();
        assert_eq!([desktop.read_u16().await.unwrap(), desktop.read_u16().await.unwrap()], [1280, 800]);
    }
    // Sessions are counted, because Xvfb forks to compile a keymap.
    assert_eq!(stdout(&sandbox, "ps -C Xvfb -o sid= | sort -u | wc -l").await, "1\n");
    let upgrade = "-H 'Connection: Upgrade' -H 'Upgrade: websocket' -H 'Sec-WebSocket-Version: 13' \
                   -H 'Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==' -o /dev/null -w '%{http_code}'";
    let status = stdout(&sandbox, &format!("curl -s -m 100 {upgrade} http://127.0.0.1:6080/websockify; true")).await;
    assert!(status == "401" || status == "403", "{status}");
}

#[tokio::test]
#[ignore = "needs root"]
async fn cubes_token_is_kept_privately_and_goes_with_its_sandbox() {
    let cluster = Cluster::cube();
    let sandbox = cluster.runner().await.create(detached()).await.unwrap();
    let folder = cluster.state.path().read_dir().unwrap().next().unwrap().unwrap().path().join("tokens");
    let modes =
        || folder.read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().permissions().mode() & 0o777);
    assert!(modes().eq([0o600]));

    let elsewhere = tempfile::tempdir().unwrap();
    let stranger = runner(cluster.config().state_dir(elsewhere.path())).await;
    fails(stranger.connect(sandbox.id()).await, ErrorKind::Forbidden, "state_dir");
    sandbox.destroy().await.unwrap();
    assert_eq!(modes().count(), 0);
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_cube_template_cannot_widen_the_network() {
    let cluster = Cluster::cube();
    let runner = runner(cluster.config().template("leaky")).await;
    let template = serde_json::json!({"name": "leaky", "image": "leaky", "allowOut": ["other.test"]});
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let build = client.post(cluster.api_url() + "/templates").header("x-api-key", crate::API_KEY).json(&template);
    assert_eq!(build.send().await.unwrap().status(), 202);
    cluster.finish_builds();

    let allowing = |rule| SandboxSpec::new().network(Network::allow([rule]).unwrap());
    for spec in [SandboxSpec::new(), allowing("one.example.test:*")] {
        fails(runner.create(spec).await, ErrorKind::Unsupported, "other.test");
    }
    assert!(cluster.requests(CREATE).is_empty());
    for spec in [SandboxSpec::new().network(Network::Open), allowing("other.test:*")] {
        let output = runner.run(spec, Command::shell("curl -fs http://other.test/")).await.unwrap();
        assert_eq!(output.stdout.text(), "other.test");
    }
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_fork_has_the_files_and_goes_its_own_way() {
    let cluster = Cluster::e2b();
    let (backend, runner) = (cluster.backend().await, cluster.runner().await);
    let original = runner.create(detached().env("KEPT", "too")).await.unwrap();
    original.write("file", "before ").await.unwrap();
    let copy = runner.connect(&backend.fork(original.id()).await.unwrap()).await.unwrap();
    original.write("file", "after ").await.unwrap();
    assert_eq!(stdout(&copy, "cat file; echo $KEPT").await, "before too\n");
    assert_eq!(runner.list(&Filter::new()).await.unwrap().len(), 2);

    let keyed = runner.create(detached().key("one")).await.unwrap();
    fails(backend.fork(keyed.id()).await, ErrorKind::InvalidInput, "without a key");
    fails(Cluster::cube().backend().await.fork(original.id()).await, ErrorKind::Unsupported, "cannot fork");
}

#[test]
fn settings_are_read_from_their_table() {
    let table = "dialect = 'cube'\napi_key = 'hunter2'\nlease = '90s'\ndns = ['192.0.2.53']\ndisk = '8g'";
    let shown = format!("{:?}", toml::from_str::<E2bConfig>(table).unwrap());
    assert!(shown.contains("Cube") && shown.contains("90s") && !shown.contains("hunter2"), "{shown}");
    assert!(toml::from_str::<E2bConfig>("apikey = 'x'").unwrap_err().to_string().contains("api_key"));
}
