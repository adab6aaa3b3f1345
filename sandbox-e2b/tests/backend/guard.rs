//! The endpoint guard and the secrets. Every address here is refused before a dial, or is the test server's.

use std::{io, net::SocketAddr, sync::Arc, sync::Mutex};

use sandbox_core::{Command, ErrorKind, Filter, SandboxSpec};
use sandbox_e2b::E2bBackend;
use sandbox_e2b_testserver::{API_KEY, Fault};

use crate::{Cluster, START, fails, runner, stdout};

in_both_dialects![
    a_private_endpoint_needs_the_opt_in,
    a_domain_from_the_server_is_checked,
    a_gateway_gets_the_sandboxs_host,
    a_redirect_is_not_followed,
    secrets_are_in_no_error_debug_or_log,
];

/// Gives every name the test server's address, and remembers what was asked.
#[derive(Debug, Default)]
struct Loopback(Mutex<Vec<String>>);

#[async_trait::async_trait]
impl sandbox_egress::Resolver for Loopback {
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        self.0.lock().unwrap().push(host.to_owned());
        Ok(vec![([127, 0, 0, 1], port).into()])
    }
}

async fn a_private_endpoint_needs_the_opt_in(cluster: Cluster) {
    let named = cluster.config().api_url(cluster.api_url().replace("127.0.0.1", "api.example.test"));
    let named = named.resolver(Arc::new(Loopback::default()));
    let in_hex = cluster.config().api_url(cluster.api_url().replace("127.0.0.1", "0x7f.1"));
    for config in [cluster.config(), in_hex, named.clone(), named.clone().proxy_url(cluster.proxy_url())] {
        fails(E2bBackend::new(config.allow_private(false)).await, ErrorKind::Forbidden, "allow_private");
    }
    assert!(cluster.requests("*").is_empty());
    E2bBackend::new(named).await.unwrap();
}

async fn a_domain_from_the_server_is_checked(cluster: Cluster) {
    let resolver = Arc::new(Loopback::default());
    let runner = runner(cluster.config().resolver(resolver.clone())).await;
    let port = cluster.proxy_url().rsplit(':').next().unwrap().to_owned();
    for domain in [format!("x@127.0.0.1:{port}"), format!("example.test:{port}/path"), format!("example.test:{port}#")]
    {
        cluster.configure(|settings| settings.domain = domain);
        fails(runner.create(SandboxSpec::new()).await, ErrorKind::Protocol, "no host");
    }
    assert!(cluster.sandboxes().is_empty() && cluster.requests(START).is_empty());

    cluster.configure(|settings| settings.domain = format!("chosen.test:{port}"));
    let sandbox = runner.create(SandboxSpec::new()).await.unwrap();
    assert_eq!(resolver.0.lock().unwrap()[0], format!("49983-{}.chosen.test", sandbox.id().name()));
}

async fn a_gateway_gets_the_sandboxs_host(cluster: Cluster) {
    let resolver = Arc::new(Loopback::default());
    cluster.configure(|settings| settings.domain = "no-dns.invalid".into());
    let runner = runner(cluster.config().proxy_url(cluster.proxy_url()).resolver(resolver.clone())).await;
    let sandbox = runner.create(SandboxSpec::new()).await.unwrap();
    assert_eq!(stdout(&sandbox, "echo routed").await, "routed\n");
    for request in cluster.requests(START) {
        assert_eq!(request.headers["host"], format!("49983-{}.no-dns.invalid", sandbox.id().name()));
        assert!(!request.headers.contains_key("x-api-key"), "the key never goes to a sandbox");
    }
    assert!(resolver.0.lock().unwrap().is_empty());
}

async fn a_redirect_is_not_followed(cluster: Cluster) {
    let (runner, sandbox) = (cluster.runner().await, cluster.sandbox().await);
    let redirect = Fault::reply(307, "text/plain", "").header("location", &(cluster.api_url() + "/elsewhere"));
    cluster.inject("*", 2, redirect);
    fails(runner.list(&Filter::new()).await, ErrorKind::Protocol, "redirects are not followed");
    fails(sandbox.exec(Command::new(["true"])).await, ErrorKind::Unavailable, "HTTP 307");
    assert!(cluster.requests("*/elsewhere").is_empty());
}

/// Keeps the fields of every log event.
struct Log(Arc<Mutex<String>>);

impl tracing::Subscriber for Log {
    fn event(&self, event: &tracing::Event<'_>) {
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            *self.0.lock().unwrap() += &format!("{value:?}\n");
        });
    }

    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &tracing::span::Attributes<'_>) -> tracing::Id {
        tracing::Id::from_u64(1)
    }

    fn record(&self, _: &tracing::Id, _: &tracing::span::Record<'_>) {}
    fn record_follows_from(&self, _: &tracing::Id, _: &tracing::Id) {}
    fn enter(&self, _: &tracing::Id) {}
    fn exit(&self, _: &tracing::Id) {}
}

async fn secrets_are_in_no_error_debug_or_log(cluster: Cluster) {
    // Other tests' events come here too, which only adds to what is searched.
    static LOG: std::sync::LazyLock<Arc<Mutex<String>>> = std::sync::LazyLock::new(Arc::default);
    let _ = tracing::subscriber::set_global_default(Log(LOG.clone()));
    let backend = cluster.backend().await;
    let attached = sandbox_core::Swappable::create(&backend, &SandboxSpec::new()).await.unwrap();
    let runner = sandbox_core::Runner::new(backend.clone());
    let sandbox = runner.connect(&attached.info.id).await.unwrap();
    let secrets = [cluster.sandboxes().remove(0).tokens, vec![API_KEY.to_owned()]].concat();
    let access = backend.port_access(sandbox.id(), 80).await.unwrap();

    cluster.inject("GET /v2/sandboxes", 1, Fault::status(503, API_KEY));
    cluster.inject("GET /v2/sandboxes", 1, Fault::status(401, &format!("{API_KEY} is unknown")));
    cluster.inject(START, 1, Fault::status(403, &secrets.join(" ")));
    let errors = [
        fails(runner.list(&Filter::new()).await, ErrorKind::Forbidden, "[redacted] is unknown"),
        fails(sandbox.exec(Command::new(["true"])).await, ErrorKind::Forbidden, "[redacted]"),
    ];
    let shown = format!("{runner:?} {attached:?} {access:?} {errors:?} {}", LOG.lock().unwrap());
    assert!(secrets.iter().all(|secret| !shown.contains(secret)), "{shown}");
}
