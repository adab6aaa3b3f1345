//! What an agent framework needs around a sandbox, on every backend.
//!
//! | Need | Type |
//! |---|---|
//! | One sandbox for each conversation, across restarts and replicas | [`Sessions`] |
//! | A fresh sandbox without the wait | [`Pool`] |
//! | A directory, variables and functions that last between commands | [`Shell`] |
//! | Servers and interactive programs | [`Background`] |
//! | Saving, restoring, comparing and forking a workspace | [`Checkpoint`] |
//! | Users' files in, results out | [`Attachments`], [`Artefacts`] |
//! | Tools for a model to call | [`Tools`] |

mod background;
mod checkpoint;
mod pool;
mod session;
mod shell;
mod store;
#[cfg(all(test, feature = "testing"))]
mod tests;
mod tools;
mod transfer;
mod turns;
mod walk;

pub use self::{
    background::{Background, BackgroundInfo, BackgroundOutput},
    checkpoint::{Change, ChangeKind, Checkpoint},
    pool::{Pool, PoolConfig, PoolStatus, Pooled},
    session::{Lookup, OnChange, Origin, Session, Sessions, SessionsConfig},
    shell::{Shell, ShellOutput},
    store::{MemorySessionStore, SessionStore, Slot, Tickets},
    tools::{ToolDefinition, ToolOutput, Tools},
    transfer::{Artefact, Artefacts, Attachments, Collected},
};
