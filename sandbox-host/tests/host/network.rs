//! Real clients through the allow-list, against a server of the test's own on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;

use sandbox_core::{Command, Network, SandboxSpec};

use crate::world::{World, config, sh, succeeds};

on!([bubblewrap, seatbelt]: [curl_git_and_pip_reach_a_listed_host_only, a_narrowed_list_stays_narrow_for_later_callers]);

/// A wheel and a repository that a server of plain files can offer.
const PUBLISH: &str = r#"
set -e
echo hello >hello
git init -q source && git -C source -c user.name=a -c user.email=a@example.com commit -qm published --allow-empty
git clone -q --bare source repo.git && git -C repo.git update-server-info
mkdir -p tiny-1.dist-info simple/tiny && echo 'ANSWER = 42' >tiny.py
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' >tiny-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tiny-1.dist-info/WHEEL
: >tiny-1.dist-info/RECORD
python3 -m zipfile -c simple/tiny/tiny-1-py3-none-any.whl tiny.py tiny-1.dist-info
echo '<!DOCTYPE html><a href="tiny-1-py3-none-any.whl">tiny</a>' >simple/tiny/index.html
"#;

/// Serves a folder for the rest of the process's life, and returns `127.0.0.1:port`.
fn serve(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let Some(path) = head.first().and_then(|line| line.split([' ', '?']).nth(1)) else { continue };
            let file = folder.join(path.trim_start_matches('/'));
            let (status, kind, body) = match (std::fs::read(&file), std::fs::read(file.join("index.html"))) {
                (Ok(body), _) => (200, "text/plain", body),
                (_, Ok(body)) => (200, "text/html", body),
                _ => (404, "text/plain", Vec::new()),
            };
            let head = format!(
                "HTTP/1.1 {status} -\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            );
            _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    address
}

fn allowing(address: &str) -> SandboxSpec {
    SandboxSpec::new().network(Network::allow([format!("{address}+private")]).unwrap())
}

async fn curl_git_and_pip_reach_a_listed_host_only(world: World) {
    let runner = world.runner(config(world.name, &world.path("state"))).await;
    sh(&runner.create(world.in_project()).await.unwrap(), PUBLISH).await;
    let (listed, unlisted) = (serve(world.path("project")), serve(world.path("project")));
    let sandbox = runner.create(allowing(&listed)).await.unwrap();

    assert_eq!(sh(&sandbox, &format!("curl -fsS http://{listed}/hello")).await, "hello");
    assert_eq!(sh(&sandbox, &format!("curl -fsS --proxytunnel http://{listed}/hello")).await, "hello");
    assert_eq!(
        sh(&sandbox, &format!("git clone -q http://{listed}/repo.git && git -C repo log --format=%s")).await,
        "published"
    );
    sh(&sandbox, "python3 -m venv --without-pip --system-site-packages venv").await;
    // The machine's own pip settings could name another index.
    let pip = "PIP_CONFIG_FILE=/dev/null venv/bin/python -m pip install -q --disable-pip-version-check";
    let install =
        format!("{pip} -i http://{listed}/simple tiny && venv/bin/python -c 'import tiny; print(tiny.ANSWER)'");
    assert_eq!(sh(&sandbox, &install).await, "42");

    let refused = sandbox.exec(Command::shell(format!("curl -fsS http://{unlisted}/hello"))).await.unwrap();
    assert!(refused.stderr.text().contains("403"), "{refused:?}");
    assert_eq!(refused.report.denied_hosts, Some(vec![unlisted]));
    assert!(!succeeds(&sandbox, &format!("curl -fsS --noproxy '*' http://{listed}/hello")).await);
}

async fn a_narrowed_list_stays_narrow_for_later_callers(world: World) {
    world.plant("project/hello", "hello");
    let address = serve(world.path("project"));
    let fetch = format!("curl -fsS http://{address}/hello");
    let first = world.sandbox(allowing(&address).detached(true)).await;
    let runner = world.runner(world.config()).await;
    let second = runner.connect(first.id()).await.unwrap();
    assert!(succeeds(&second, &fetch).await);

    first.lock_down(Network::None).await.unwrap();
    assert!(!succeeds(&first, &fetch).await);
    assert!(!succeeds(&second, &fetch).await);
    assert!(!succeeds(&runner.connect(first.id()).await.unwrap(), &fetch).await);
    first.destroy().await.unwrap();
}
