//! Runs the cases against targets, as named tests.

use std::{fmt, panic::AssertUnwindSafe, process::ExitCode, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use libtest_mimic::{Arguments, Failed, Trial};
use tokio::sync::OnceCell;

use super::{Fixture, cases};
use crate::{Result, Runner, SandboxSpec};

/// A case of the suite: its module, its name and its body.
pub(super) type BuiltIn = (&'static str, &'static str, fn(Fixture) -> BoxFuture<'static, ()>);
type Body = Arc<dyn Fn(Fixture) -> BoxFuture<'static, ()> + Send + Sync>;
type Opener = Box<dyn Fn() -> BoxFuture<'static, Result<(Runner, SandboxSpec)>> + Send + Sync>;

/// A case that takes this long has hung.
const CASE_LIMIT: Duration = Duration::from_mins(10);

/// A backend to prove, in one configuration.
#[must_use]
pub struct Target {
    name: String,
    open: Opener,
    ignored: bool,
    toolchains: bool,
    shares_loopback: bool,
    fixed_sizes: bool,
    only: Option<Vec<String>>,
    elsewhere: Vec<String>,
    own_cases: Vec<(String, Body)>,
}

impl Target {
    /// A target whose sandboxes are made from the default spec. `open` is called once, by its first case.
    pub fn new<F>(name: impl Into<String>, open: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Runner>> + Send + 'static,
    {
        Self::with_spec(name, move || open().map(|runner| Ok((runner?, SandboxSpec::new()))))
    }

    /// A target whose sandboxes start from the spec that `open` gives, such as one with an image.
    pub fn with_spec<F>(name: impl Into<String>, open: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(Runner, SandboxSpec)>> + Send + 'static,
    {
        Self {
            name: name.into(),
            open: Box::new(move || open().boxed()),
            ignored: false,
            toolchains: false,
            shares_loopback: false,
            fixed_sizes: false,
            only: None,
            elsewhere: Vec::new(),
            own_cases: Vec::new(),
        }
    }

    /// Shows the cases as ignored unless `--include-ignored` is given, for a target that needs a daemon.
    pub fn ignored(self, ignored: bool) -> Self {
        Self { ignored, ..self }
    }

    /// Says that sandboxes have git, Python with venv and a C compiler, and adds the cases that use them.
    pub fn toolchains(self, toolchains: bool) -> Self {
        Self { toolchains, ..self }
    }

    /// Says that an open network reaches this machine's loopback and sandboxes have bash, and adds the cases that
    /// probe the network with a listener there.
    pub fn shares_loopback(self, shares_loopback: bool) -> Self {
        Self { shares_loopback, ..self }
    }

    /// Says that memory and CPUs come in the sizes of a provider's templates, so that other limits must be refused.
    pub fn fixed_sizes(self, fixed_sizes: bool) -> Self {
        Self { fixed_sizes, ..self }
    }

    /// Keeps only the suite's cases whose `group::case` starts with one of these, for a variant of a proved target.
    pub fn only<S: Into<String>>(self, prefixes: impl IntoIterator<Item = S>) -> Self {
        Self { only: Some(prefixes.into_iter().map(Into::into).collect()), ..self }
    }

    /// Leaves out the cases that start with this, which another target runs with settings that suit them.
    pub fn except(mut self, prefix: impl Into<String>) -> Self {
        self.elsewhere.push(prefix.into());
        self
    }

    /// Adds a case of the backend's own. It fails by panicking.
    pub fn case<F>(mut self, name: impl Into<String>, body: impl Fn(Fixture) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.own_cases.push((name.into(), Arc::new(move |fixture| body(fixture).boxed())));
        self
    }

    /// Adds a case that holds this repository's README to the backend's capabilities.
    #[doc(hidden)]
    pub fn in_readme(self, readme: &'static str, column: &'static str) -> Self {
        self.case("readme_gives_the_capabilities", move |fixture| async move {
            super::readme::check(readme, column, fixture.runner().capabilities());
        })
    }

    fn cases(&self) -> Vec<(String, Body)> {
        let optional = [(self.toolchains, cases::toolchains::CASES), (self.shares_loopback, cases::loopback::CASES)];
        let groups = cases::EVERYWHERE.iter().copied().chain(optional.into_iter().filter(|o| o.0).map(|o| o.1));
        groups
            .flatten()
            .map(|(module, name, body)| {
                (format!("{}::{name}", module.rsplit("::").next().unwrap_or(module)), Arc::new(*body) as Body)
            })
            .filter(|(name, _)| self.only.as_ref().is_none_or(|only| only.iter().any(|start| name.starts_with(start))))
            .filter(|(name, _)| !self.elsewhere.iter().any(|start| name.starts_with(start)))
            .chain(self.own_cases.iter().cloned())
            .collect()
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target").field("name", &self.name).finish_non_exhaustive()
    }
}

/// The conformance suite, for one or more targets.
#[derive(Debug, Default)]
#[must_use]
pub struct Suite {
    targets: Vec<Target>,
}

impl Suite {
    /// A suite with no target yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a target.
    pub fn target(mut self, target: Target) -> Self {
        self.targets.push(target);
        self
    }

    /// Runs the cases that the command line selects, as `cargo test` would. Call it outside any Tokio runtime.
    pub fn run(self) -> ExitCode {
        let mut arguments = Arguments::from_args();
        // Cases mostly wait, so even a small machine runs several at once.
        arguments.test_threads.get_or_insert(4);
        let runtime = tokio::runtime::Runtime::new().expect("a Tokio runtime starts");
        let mut trials = Vec::new();
        for target in self.targets {
            let shared = Arc::new((target, OnceCell::new()));
            for (name, body) in shared.0.cases() {
                let (name, ignored) = (format!("{}::{name}", shared.0.name), shared.0.ignored);
                let (shared, runtime) = (shared.clone(), runtime.handle().clone());
                let trial = Trial::test(name, move || runtime.block_on(run_case(&shared.0, &shared.1, body)));
                trials.push(trial.with_ignored_flag(ignored));
            }
        }
        let conclusion = libtest_mimic::run(&arguments, trials);
        runtime.shutdown_timeout(Duration::from_secs(10));
        conclusion.exit_code()
    }
}

async fn run_case(target: &Target, opened: &OnceCell<Result<(Runner, SandboxSpec)>>, body: Body) -> Result<(), Failed> {
    let opened = opened.get_or_init(&target.open).await.clone();
    let (runner, spec) = opened.map_err(|error| format!("the backend cannot be opened: {error:#}"))?;
    let fixture = Fixture::new(runner, spec, target.fixed_sizes);
    let outcome = tokio::time::timeout(CASE_LIMIT, AssertUnwindSafe(body(fixture.clone())).catch_unwind()).await;
    let cleaned = fixture.clean_up().await;
    match outcome {
        Ok(Ok(())) => cleaned.map_err(|error| format!("its sandboxes cannot be removed: {error:#}").into()),
        Ok(Err(panic)) => std::panic::resume_unwind(panic),
        Err(_) => Err("it hung".into()),
    }
}
