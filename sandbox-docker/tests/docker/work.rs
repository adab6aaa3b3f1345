//! Real tools in the hardened container, with and without an allow-list.

use std::time::Duration;

use sandbox_core::{Command, ErrorKind, Network, Readiness, SandboxSpec};
use sandbox_docker::{DockerConfig, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::site::Site;
use crate::support::*;

const GIT: &str = "git -c user.name=Test -c user.email=test@example.com";

#[tokio::test]
#[ignore = "needs Docker"]
async fn git_python_and_a_c_compiler_work_on_both_transports() {
    for transport in [Transport::Guest, Transport::Exec] {
        let runner = runner(DockerConfig::new().transport(transport)).await;
        let sandbox = runner.create(SandboxSpec::new().image(debian().await)).await.unwrap();
        sandbox.write("main.c", "#include <stdio.h>\nint main(void) { printf(\"%d\", 6 * 7); }").await.unwrap();
        let test = "import multiprocessing, unittest\n\
                    class Test(unittest.TestCase):\n  def test(self):\n    with multiprocessing.Pool(2) as pool:\n      \
                    self.assertEqual(pool.map(abs, [-1]), [1])\n";
        sandbox.write("test_pool.py", test).await.unwrap();
        assert_eq!(
            stdout(&sandbox, &format!("git init -q && git add . && {GIT} commit -qm one && git log --format=%s")).await,
            "one"
        );
        assert_eq!(stdout(&sandbox, "gcc main.c -o main && ./main").await, "42");
        let ran = stdout(&sandbox, "python3 -m venv --without-pip venv && venv/bin/python -m unittest 2>&1").await;
        assert!(ran.contains("Ran 1 test"), "{ran}");
        sandbox.destroy().await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn pip_git_and_curl_reach_a_listed_host_until_the_set_up_phase_ends() {
    let runner = runner(DockerConfig::new()).await;
    let site = format!(
        r#"echo hello >site/file
        git init -q source && (cd source && touch cloned && git add . && {GIT} commit -qm one)
        git clone -q --bare --no-hardlinks source site/repo.git && git -C site/repo.git update-server-info
        mkdir -p answer-1.dist-info site/simple/answer && echo 'VALUE = 42' >answer.py
        printf 'Metadata-Version: 2.1\nName: answer\nVersion: 1\n' >answer-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >answer-1.dist-info/WHEEL
        touch answer-1.dist-info/RECORD
        python3 -m zipfile -c site/answer-1-py3-none-any.whl answer.py answer-1.dist-info
        echo '<!DOCTYPE html><a href="/answer-1-py3-none-any.whl">answer</a>' >site/simple/answer/index.html"#
    );
    let site = Site::made_by(&runner, &site).await;
    let spec = SandboxSpec::new().image(debian().await).network(site.only()).env("SITE", site.url());
    let sandbox = runner.create(spec.detached(true).idle_limit(Duration::from_mins(5))).await.unwrap();

    assert_eq!(
        stdout(&sandbox, "echo $(curl -sS $SITE/file) $(curl -sS --proxytunnel $SITE/file)").await,
        "hello hello"
    );
    assert_eq!(stdout(&sandbox, "git clone -q $SITE/repo.git && ls repo").await, "cloned");
    let pip = "pip install -q --disable-pip-version-check --timeout 120 --index-url $SITE/simple --target lib answer";
    stdout(&sandbox, pip).await;
    assert!(!succeeds(&sandbox, "ls /sys/class/net | grep eth").await);
    assert!(!succeeds(&sandbox, "curl -sS --noproxy '*' $SITE/file").await);
    let unlisted = sandbox.exec(Command::shell("curl -fsS https://unlisted.invalid/")).await.unwrap();
    assert!(!unlisted.success());
    assert!(unlisted.report.denied_hosts.as_ref().unwrap()[0].starts_with("unlisted.invalid"), "{unlisted:?}");

    let finds_token = "cat /proc/[0-9]*/environ 2>/dev/null | grep -qa 'TOKEN=s[e]cret'";
    sandbox.exec(Command::shell("setsid sleep 600 &").env("TOKEN", "secret")).await.unwrap();
    eventually("the token shows", async || succeeds(&sandbox, finds_token).await).await;
    sandbox.lock_down(Network::None).await.unwrap();
    let reconnected = runner.connect(sandbox.id()).await.unwrap();
    for sandbox in [&sandbox, &reconnected] {
        assert!(!succeeds(sandbox, finds_token).await);
        assert!(!succeeds(sandbox, "curl -fsS $SITE/file").await);
        assert_eq!(stdout(sandbox, "cd lib && python3 -c 'import answer; print(answer.VALUE)'").await, "42");
    }
    sandbox.destroy().await.unwrap();
}

#[tokio::test]
#[ignore = "needs Docker"]
async fn a_server_inside_is_reached_with_the_network_closed() {
    let sandbox = runner(DockerConfig::new()).await.create(small_spec().await).await.unwrap();
    assert_eq!(sandbox.open_port(8080).await.unwrap_err().kind(), ErrorKind::PortClosed);
    stdout(&sandbox, "echo inside >index.html; httpd -f -p 127.0.0.1:8080 &").await;
    sandbox.wait_ready(Readiness::Port(8080), Duration::from_mins(2)).await.unwrap();
    let (mut stream, mut answer) = (sandbox.open_port(8080).await.unwrap(), String::new());
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    assert!(answer.ends_with("inside\n"), "{answer}");
    sandbox.destroy().await.unwrap();
}
