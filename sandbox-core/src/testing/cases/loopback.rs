//! The network, where an open one reaches a listener of the test's own.

use crate::{
    Capability, Command, Network, Sandbox,
    testing::fixture::{Fixture, run},
};

cases![closed_network_reaches_no_listener, allow_list_cannot_be_bypassed];

async fn connects(sandbox: &Sandbox, port: u16) -> bool {
    run(sandbox, "command -v bash").await.success()
        && sandbox.exec(Command::new(["bash", "-c", &format!(": >/dev/tcp/127.0.0.1/{port}")])).await.unwrap().success()
}

async fn probe(fixture: Fixture, capability: Capability, network: impl Fn(u16) -> Network) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let Some(confined) = fixture.create_with(&[capability], fixture.spec().network(network(port))).await else {
        return;
    };
    let open = fixture.create(fixture.spec().network(Network::Open)).await;
    assert!(connects(&open, port).await, "the probe itself must work");
    assert!(!connects(&confined, port).await);
}

async fn closed_network_reaches_no_listener(fixture: Fixture) {
    probe(fixture, Capability::ClosedNetwork, |_| Network::None).await;
}

async fn allow_list_cannot_be_bypassed(fixture: Fixture) {
    probe(fixture, Capability::AllowList, |_| Network::allow(["listed.invalid"]).unwrap()).await;
}
