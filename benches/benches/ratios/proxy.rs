//! A download through the allow-list.

use benches::{
    Outcome,
    measure::{Aim, race, report},
};
use sandbox_runner::{Network, SandboxSpec};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use crate::{OnDocker, exec, host};

const MEGABYTES: usize = 500;

async fn serve(listener: TcpListener) -> Outcome {
    let megabyte = vec![0; 1_000_000];
    loop {
        let mut lines = BufReader::new(listener.accept().await?.0).lines();
        while lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}
        let mut stream = lines.into_inner();
        stream.write_all(format!("HTTP/1.1 200 OK\r\nContent-Length: {MEGABYTES}000000\r\n\r\n").as_bytes()).await?;
        for _ in 0..MEGABYTES {
            stream.write_all(&megabyte).await?;
        }
    }
}

pub(crate) async fn run(on: &OnDocker) -> Outcome {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let server = tokio::spawn(serve(listener));
    let (network, url) = (Network::allow([format!("{address}+private")])?, format!("http://{address}/"));
    let curl = &["curl", "--fail", "--silent", "--noproxy", "", "--output", "/dev/null", &url];
    for (name, runner, spec) in
        [("Docker", on.runner.clone(), on.spec.clone()), ("Host", host::runner().await?, SandboxSpec::new())]
    {
        let sandbox = runner.create(spec.network(network.clone())).await?;
        let [took] = race(3, 1, [&|| Box::pin(exec(&sandbox, curl))]).await?;
        let (what, rate) = (format!("{name}, download through the allow-list"), MEGABYTES as f64 / took.as_secs_f64());
        report(&what, rate, " MB/s", Aim::AtLeast(100.0), "500 MB by `curl` from loopback");
        sandbox.destroy().await?;
    }
    server.abort();
    Ok(())
}
