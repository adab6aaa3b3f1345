//! Holds the README's table of capabilities to what a backend reports.

use crate::{Capabilities, Capability};

/// Panics unless the column ticks exactly what is offered. A word in a cell says that it depends on the machine.
pub(super) fn check(readme: &str, column: &str, offered: Capabilities) {
    let row = |first: &str| -> Vec<&str> {
        let line = readme.lines().find(|line| line.starts_with(&format!("| {first} |")));
        line.unwrap_or_else(|| panic!("the README has no row {first}")).split('|').map(str::trim).collect()
    };
    let index = row("Capability").iter().position(|cell| *cell == column).expect("the README has the column");
    for capability in Capability::ALL {
        let cell = row(&format!("`{capability}`"))[index];
        let agrees = cell == if offered.contains(*capability) { "✓" } else { "–" };
        assert!(agrees || matches!(cell, "cgroup" | "policy"), "{column} has {cell} for {capability}");
    }
}
