//! The E2B backend from the command line, against the test server.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use sandbox_e2b_testserver::{API_KEY, Dialect, TestServer};

use crate::user::{Running, User, eventually, finish};

fn user_of(api: &str, gateway: &str) -> User {
    let user = User::new();
    let table = format!("api_url = '{api}'\nproxy_url = '{gateway}'\napi_key = '{API_KEY}'\n");
    user.write(
        "state/sandbox.toml",
        &format!("backend = 'e2b'\n[e2b]\n{table}allow_private = true\ntemplate = 'base'"),
    );
    user
}

#[test]
#[ignore = "needs root"]
fn the_usual_variables_choose_the_cluster() {
    for dialect in [Dialect::E2b, Dialect::Cube] {
        let (server, user) = (TestServer::start(dialect), User::new());
        let mut run = user.script("--backend e2b", "whoami; exit 3");
        run.env("E2B_API_KEY", API_KEY).env("E2B_API_URL", server.api_url()).env("E2B_TEMPLATE_ID", "base");
        finish(&mut run).fails(125, "allow_private");
        let ran = finish(run.env("SANDBOX_E2B_ALLOW_PRIVATE", "true"));
        assert_eq!((ran.code, &*ran.stdout), (3, "user\n"), "{}", ran.stderr);
        assert!(server.sandboxes().is_empty());
    }
}

#[test]
#[ignore = "needs root"]
fn doctor_makes_a_sandbox_only_when_asked() {
    let server = TestServer::start(Dialect::Cube);
    let user = user_of(&server.api_url(), &server.proxy_url());
    assert!(user.run("doctor --backend e2b").ok().contains("credentials"));
    assert!(server.requests("POST /sandboxes").is_empty());
    assert!(user.run("doctor --backend e2b --full").ok().contains("data plane: envd answers"));
    assert!(server.sandboxes().is_empty());
}

#[test]
#[ignore = "needs root"]
fn the_sandbox_of_a_killed_owner_expires_with_its_lease() {
    let server = TestServer::start(Dialect::E2b);
    let user = user_of(&server.api_url(), &server.proxy_url());
    let mut owner = Running::start(&mut user.script("", "echo ready; sleep 3000"));
    assert_eq!(owner.line(), "ready\n");
    owner.signal(Signal::KILL);
    owner.wait();
    assert!(server.sandboxes()[0].remaining.unwrap() <= Duration::from_mins(1));
    eventually(|| {
        server.advance(Duration::from_mins(1));
        server.sandboxes().is_empty()
    });
}

/// Serves `url` over TLS on a free port, and returns the new URL.
fn behind_tls(keys: &User, url: &str) -> (Running, String) {
    let listen = "OPENSSL-LISTEN:0,bind=127.0.0.1,fork,verify=0,cert=cert.pem,key=key.pem";
    let mut socat = Command::new("socat");
    socat.args(["-d", "-d", listen, &url.replace("http://", "TCP:")]).current_dir(keys.path("")).stderr(Stdio::piped());
    let mut socat = Running::start(&mut socat);
    let mut log = BufReader::new(socat.child().stderr.take().unwrap()).lines().map_while(Result::ok);
    let port = log.find(|line| line.contains("listening on")).unwrap().rsplit(':').next().unwrap().to_owned();
    std::thread::spawn(|| log.count());
    (socat, format!("https://127.0.0.1:{port}"))
}

#[test]
#[ignore = "needs root, openssl and socat"]
fn a_certificate_has_to_be_trusted() {
    let (server, keys) = (TestServer::start(Dialect::E2b), User::new());
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
                   -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    finish(Command::new("openssl").args(request.split(' ')).current_dir(keys.path("")).stderr(Stdio::piped())).ok();
    let [(_api, api), (_gateway, gateway)] = [server.api_url(), server.proxy_url()].map(|url| behind_tls(&keys, &url));
    let user = user_of(&api, &gateway);
    let mut run = user.script("", "echo private");
    finish(&mut run).fails(125, "invalid peer certificate");
    assert!(server.requests("*").is_empty());
    assert_eq!(finish(run.env("SSL_CERT_FILE", keys.path("cert.pem"))).ok(), "private\n");
}
