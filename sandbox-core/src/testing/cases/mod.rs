//! The cases, a group in each file.

mod agent;
mod checkpoints;
mod commands;
mod files;
mod folders;
mod isolation;
mod lifecycle;
mod limits;
pub(super) mod loopback;
mod network;
mod shell;
mod stopping;
mod streams;
mod terminal;
pub(super) mod toolchains;
mod workspaces;

/// The groups that every target runs.
pub(super) const EVERYWHERE: &[&[super::suite::BuiltIn]] = &[
    commands::CASES,
    streams::CASES,
    stopping::CASES,
    terminal::CASES,
    limits::CASES,
    files::CASES,
    folders::CASES,
    workspaces::CASES,
    isolation::CASES,
    network::CASES,
    lifecycle::CASES,
    shell::CASES,
    checkpoints::CASES,
    agent::CASES,
];
