//! What the cluster knows: its sandboxes, its templates and its clock.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::faults::Faults;
use crate::machine::Machine;
use crate::{Dialect, Settings};

#[derive(Debug)]
pub(crate) struct Cluster {
    pub(crate) dialect: Dialect,
    pub(crate) faults: Faults,
    state: Mutex<State>,
}

#[derive(Debug)]
pub(crate) struct State {
    pub(crate) settings: Settings,
    pub(crate) skew: Duration,
    pub(crate) stopped_at: Option<SystemTime>,
    pub(crate) sandboxes: Vec<Sandbox>,
    pub(crate) templates: Vec<Template>,
}

#[derive(Debug)]
pub(crate) struct Sandbox {
    pub(crate) id: String,
    pub(crate) template: Template,
    pub(crate) request: Value,
    pub(crate) access_token: Option<String>,
    pub(crate) traffic_token: Option<String>,
    pub(crate) started: SystemTime,
    /// When the timeout was last set, or on Cube when the last request came.
    pub(crate) touched: SystemTime,
    pub(crate) timeout: Option<Duration>,
    pub(crate) paused: bool,
    pub(crate) machine: Arc<Machine>,
}

impl Sandbox {
    pub(crate) fn ends(&self) -> Option<SystemTime> {
        self.timeout.map(|timeout| self.touched + timeout)
    }

    pub(crate) fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        self.machine.freeze(paused);
    }

    fn pauses_when_due(&self) -> bool {
        match self.request["lifecycle"]["onTimeout"].as_str() {
            Some(action) => action == "pause",
            None => self.request["autoPause"] == true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Build {
    Waiting,
    /// Each status request moves the build one step on.
    Running(usize),
    Ready,
    Failed(String),
}

#[derive(Clone, Debug)]
pub(crate) struct Template {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) image: String,
    pub(crate) cpus: u64,
    pub(crate) memory_mib: u64,
    pub(crate) build_id: String,
    pub(crate) build: Build,
    pub(crate) request: Value,
    /// The sandbox that a snapshot was taken from. Its files are stored under `build_id`.
    pub(crate) origin: Option<String>,
}

impl Template {
    pub(crate) fn new(dialect: Dialect, name: &str) -> Self {
        Self {
            id: format!("{}{}", if dialect == Dialect::Cube { "tpl-" } else { "" }, random_name()),
            name: name.to_owned(),
            image: name.to_owned(),
            cpus: 2,
            memory_mib: 512,
            build_id: random_name(),
            build: Build::Ready,
            request: Value::Null,
            origin: None,
        }
    }

    pub(crate) fn is_called(&self, name: &str) -> bool {
        !name.is_empty() && (self.id == name || self.name == name.strip_suffix(":default").unwrap_or(name))
    }
}

/// A sandbox as the cluster sees it.
#[derive(Clone, Debug)]
pub struct SandboxView {
    /// Its ID.
    pub id: String,
    /// The body of the request that made it.
    pub request: Value,
    /// Whether it is paused.
    pub paused: bool,
    /// The time until it expires, if it ever does.
    pub remaining: Option<Duration>,
    /// Its access and traffic tokens.
    pub tokens: Vec<String>,
}

/// A template or snapshot as the cluster sees it.
#[derive(Clone, Debug)]
pub struct TemplateView {
    /// Its name.
    pub name: String,
    /// The body of the request that started its build.
    pub request: Value,
    /// Whether it is a snapshot.
    pub snapshot: bool,
}

impl Cluster {
    pub(crate) fn new(dialect: Dialect, settings: Settings) -> Self {
        let templates = ["base", "desktop", "no-envd"].map(|name| Template::new(dialect, name)).into();
        let state = State { settings, skew: Duration::ZERO, stopped_at: None, sandboxes: Vec::new(), templates };
        Self { dialect, faults: Faults::default(), state: Mutex::new(state) }
    }

    /// The state, after what was due has expired.
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap();
        let now = state.now();
        state.sandboxes.retain_mut(|sandbox| {
            if sandbox.paused || sandbox.ends().is_none_or(|end| end > now) {
                return true;
            }
            if sandbox.pauses_when_due() {
                sandbox.set_paused(true);
            } else {
                sandbox.machine.stop();
            }
            sandbox.paused
        });
        state
    }

    pub(crate) fn sandbox_views(&self) -> Vec<SandboxView> {
        let state = self.state();
        let view = |sandbox: &Sandbox| SandboxView {
            id: sandbox.id.clone(),
            request: sandbox.request.clone(),
            paused: sandbox.paused,
            remaining: sandbox.ends().map(|end| end.duration_since(state.now()).unwrap_or_default()),
            tokens: sandbox.access_token.iter().chain(&sandbox.traffic_token).cloned().collect(),
        };
        state.sandboxes.iter().map(view).collect()
    }

    pub(crate) fn template_views(&self) -> Vec<TemplateView> {
        let view = |template: &Template| TemplateView {
            name: template.name.clone(),
            request: template.request.clone(),
            snapshot: template.origin.is_some(),
        };
        self.state().templates.iter().map(view).collect()
    }
}

impl State {
    pub(crate) fn now(&self) -> SystemTime {
        self.stopped_at.unwrap_or_else(SystemTime::now) + self.skew
    }

    pub(crate) fn sandbox(&mut self, id: &str) -> Option<&mut Sandbox> {
        self.sandboxes.iter_mut().find(|sandbox| sandbox.id == id)
    }

    pub(crate) fn template(&mut self, name: &str) -> Option<&mut Template> {
        self.templates.iter_mut().rfind(|template| template.is_called(name))
    }
}

pub(crate) fn random_name() -> String {
    std::iter::repeat_with(|| fastrand::digit(36)).take(20).collect()
}
