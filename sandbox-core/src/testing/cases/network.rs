//! Ports, readiness and the allow-list.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket},
};

use crate::{
    Capability, Command, ErrorKind, Network, Output, Readiness, Sandbox,
    testing::fixture::{Fixture, Witness, kind, run, stdout},
};

cases![
    port_reaches_a_server_inside,
    readiness_polls_a_command,
    allow_list_admits_listed_hosts_and_reports_the_rest,
    lock_down_stops_every_process,
];

const LONG: Duration = Duration::from_mins(2);

async fn port_reaches_a_server_inside(fixture: Fixture) {
    let Some(sandbox) = fixture.sandbox_with(&[Capability::Ports]).await else { return };
    // The sandbox may share this machine's ports, so the number is one that is free here.
    let reserved = TcpSocket::new_v4().unwrap();
    reserved.set_reuseaddr(true).unwrap();
    reserved.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = reserved.local_addr().unwrap().port();
    // Linux gives the number to nobody else while this is bound, yet lets a server ask for it with SO_REUSEADDR.
    let _reserved = cfg!(target_os = "linux").then_some(reserved);
    assert_eq!(kind(sandbox.open_port(port).await), ErrorKind::PortClosed);
    let page = "served\n".repeat(200_000);
    sandbox.write("page.txt", &page).await.unwrap();
    let serve = format!("python3 -m http.server -b 127.0.0.1 {port} || busybox httpd -f -p 127.0.0.1:{port}");
    stdout(&sandbox, &format!("({serve}) &")).await;
    sandbox.wait_ready(Readiness::Port(port), LONG).await.unwrap();

    let (mut stream, mut reply) = (sandbox.open_port(port).await.unwrap(), String::new());
    stream.write_all(b"GET /page.txt HTTP/1.0\r\n\r\n").await.unwrap();
    stream.flush().await.unwrap();
    stream.read_to_string(&mut reply).await.unwrap();
    assert!(reply.ends_with(&page), "{} bytes came", reply.len());
}

async fn readiness_polls_a_command(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let probe = || Readiness::Command(Command::shell("test -e flag"));
    assert_eq!(kind(sandbox.wait_ready(probe(), Duration::from_millis(300)).await), ErrorKind::DeadlineExceeded);
    stdout(&sandbox, "(sleep 0.3; touch flag) &").await;
    sandbox.wait_ready(probe(), LONG).await.unwrap();
}

async fn fetch(sandbox: &Sandbox, url: &str) -> Output {
    let clients = format!("if command -v curl >/dev/null; then curl -fsS {url}; else wget -qO- {url}; fi");
    run(sandbox, &format!("unset no_proxy NO_PROXY; {clients}")).await
}

async fn allow_list_admits_listed_hosts_and_reports_the_rest(fixture: Fixture) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let host = format!("127.0.0.1:{}", listener.local_addr().unwrap().port());
    let spec = fixture.spec().network(Network::allow([format!("{host}+private")]).unwrap());
    let Some(sandbox) = fixture.create_with(&[Capability::AllowList, Capability::DeniedHosts], spec).await else {
        return;
    };
    let server = tokio::spawn(async move {
        loop {
            let (mut stream, mut request) = (listener.accept().await.unwrap().0, Vec::new());
            while !request.ends_with(b"\r\n\r\n") && stream.read_buf(&mut request).await.is_ok_and(|count| count > 0) {}
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\nConnection: close\r\n\r\nserved").await.ok();
        }
    });
    let url = format!("http://{host}/");
    let listed = fetch(&sandbox, &url).await;
    assert_eq!((&*listed.stdout.text(), &listed.report.denied_hosts), ("served", &Some(Vec::new())), "{listed:?}");
    let unlisted = fetch(&sandbox, "http://unlisted.invalid/").await;
    assert!(!unlisted.success());
    assert!(unlisted.report.denied_hosts.unwrap().iter().any(|host| host.starts_with("unlisted.invalid")));

    if sandbox.capabilities().contains(Capability::NetworkUpdate) {
        // Without the opt-in, the same address is refused for being loopback.
        for narrower in [Network::allow([&host]).unwrap(), Network::None] {
            sandbox.set_network(narrower).await.unwrap();
            assert!(!fetch(&sandbox, &url).await.success());
        }
    } else {
        assert_eq!(kind(sandbox.set_network(Network::None).await), ErrorKind::Unsupported);
    }
    server.abort();
}

async fn lock_down_stops_every_process(fixture: Fixture) {
    let spec = fixture.spec().network(Network::allow(["listed.invalid"]).unwrap());
    let Some(sandbox) = fixture.create_with(&[Capability::AllowList, Capability::NetworkUpdate], spec).await else {
        return;
    };
    let witness = Witness("set-up");
    stdout(&sandbox, &format!("{} touch installed; trap '' TERM; sleep 3000 &", witness.mark())).await;
    let running = sandbox.spawn(Command::new(["sleep", "3000"])).await.unwrap();
    assert!(witness.is_alive(&sandbox).await);
    assert_eq!(kind(sandbox.lock_down(Network::Open).await), ErrorKind::InvalidInput);

    sandbox.lock_down(Network::None).await.unwrap();
    assert!(!witness.is_alive(&sandbox).await);
    assert!(!running.wait().await.unwrap().success());
    sandbox.stat("installed").await.unwrap();
}
