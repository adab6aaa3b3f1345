//! What the conformance suite leaves out, against the test server: faults, leases, tokens, templates and checks.
#![cfg(target_os = "linux")]

/// Makes a test for each dialect from each `async fn(Cluster)`.
macro_rules! in_both_dialects {
    ($($case:ident),* $(,)?) => {
        $(mod $case {
            #[tokio::test]
            #[ignore = "needs root"]
            async fn e2b() {
                super::$case(crate::Cluster::e2b()).await;
            }

            #[tokio::test]
            #[ignore = "needs root"]
            async fn cube() {
                super::$case(crate::Cluster::cube()).await;
            }
        })*
    };
}

mod checks;
mod command_faults;
mod control_faults;
mod guard;
mod leases;
mod sandboxes;
mod templates;

use std::time::{Duration, Instant};

use sandbox_core::{Command, Error, ErrorKind, Event, Process, Result, Runner, Sandbox, SandboxSpec};
use sandbox_e2b::{E2bBackend, E2bConfig};
use sandbox_e2b_testserver::{API_KEY, Dialect, TestServer};

const CREATE: &str = "POST /sandboxes";
const START: &str = "POST /process.Process/Start";

/// A test server, and a state folder for the backends that use it.
struct Cluster {
    server: TestServer,
    state: tempfile::TempDir,
}

impl std::ops::Deref for Cluster {
    type Target = TestServer;

    fn deref(&self) -> &TestServer {
        &self.server
    }
}

impl Cluster {
    fn start(dialect: Dialect) -> Self {
        let server = TestServer::start(dialect);
        server.stop_clock();
        Self { server, state: tempfile::tempdir().unwrap() }
    }

    fn e2b() -> Self {
        Self::start(Dialect::E2b)
    }

    fn cube() -> Self {
        Self::start(Dialect::Cube)
    }

    fn is_cube(&self) -> bool {
        self.dialect() == Dialect::Cube
    }

    /// The lease is long, so that no renewal falls into a test that does not ask for one.
    fn config(&self) -> E2bConfig {
        (E2bConfig::new().api_url(self.api_url()).api_key(API_KEY).allow_private(true))
            .template("base")
            .lease(Duration::from_mins(30))
            .state_dir(self.state.path())
    }

    async fn backend(&self) -> E2bBackend {
        E2bBackend::new(self.config()).await.unwrap()
    }

    /// A runner that shares nothing with another but the state folder, as if in another process.
    async fn runner(&self) -> Runner {
        runner(self.config()).await
    }

    async fn sandbox(&self) -> Sandbox {
        self.runner().await.create(SandboxSpec::new()).await.unwrap()
    }
}

async fn runner(config: E2bConfig) -> Runner {
    Runner::new(E2bBackend::new(config).await.unwrap())
}

fn detached() -> SandboxSpec {
    SandboxSpec::new().detached(true)
}

async fn stdout(sandbox: &Sandbox, script: &str) -> String {
    let output = sandbox.exec(Command::shell(script)).await.unwrap();
    assert!(output.success(), "{script}: {output:?}");
    output.stdout.text().into_owned()
}

/// Checks an error's kind, and that its message has these words.
#[track_caller]
fn fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < Duration::from_mins(2), "it never happened that {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

async fn read_until(process: &mut Process, wanted: &str) {
    let mut seen = String::new();
    while !seen.contains(wanted) {
        let Some(Event::Stdout(bytes)) = process.next().await.unwrap() else { panic!("no {wanted:?} in {seen:?}") };
        seen += &String::from_utf8_lossy(&bytes);
    }
}
