//! An axum router for a service to nest in its own: the profile catalogue's API, an admin page, and WebSocket relays
//! to a session's terminal and desktop.
//!
//! The router adds no rules of its own. The service says who is calling by implementing [`Access`], and without
//! that there is no router.
//!
//! ```
//! use axum::http::request::Parts;
//! use sandbox_core::Result;
//! use sandbox_core::agent::Sessions;
//! use sandbox_core::backend::async_trait;
//! use sandbox_core::catalog::{Catalog, Role};
//! use sandbox_http::{Access, Caller, SandboxRouter};
//!
//! /// What the service's own middleware has left in the request.
//! #[derive(Clone)]
//! struct User {
//!     name: String,
//!     admin: bool,
//! }
//!
//! struct Users;
//!
//! #[async_trait]
//! impl Access for Users {
//!     async fn identify(&self, request: &Parts) -> Result<Option<Caller>> {
//!         let caller = |user: &User| Caller::new(&user.name).role(if user.admin { Role::Writer } else { Role::Reader });
//!         Ok(request.extensions.get().map(caller))
//!     }
//!
//!     async fn owns_session(&self, caller: &Caller, session: &str) -> Result<bool> {
//!         Ok(session.split_once(':').is_some_and(|(owner, _)| owner == caller.name()))
//!     }
//! }
//!
//! fn app(catalog: Catalog, sessions: Sessions) -> Result<axum::Router> {
//!     let sandboxes = SandboxRouter::new(Users).catalog(catalog).sessions(sessions).build()?;
//!     Ok(axum::Router::new().nest("/sandboxes", sandboxes))
//! }
//! ```
#![forbid(unsafe_code)]

mod access;
mod catalog;
mod config;
mod extract;
mod model;
mod page;
mod refusal;
mod relay;
mod router;

pub use self::{
    access::{Access, Caller, TokenAccess},
    config::HttpConfig,
    model::{ChatModel, ModelConfig},
    router::SandboxRouter,
};
