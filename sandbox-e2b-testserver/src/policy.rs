//! The providers' outbound network rules.

use std::net::Ipv4Addr;

use serde_json::Value;

use crate::Dialect;
use crate::http::strings;

/// The hosts that a sandbox can reach on port 80 if its policy lets it. Each answers HTTP with its own name.
///
/// They live inside the sandbox's own network namespace, so no packet leaves it.
pub const SITES: [(&str, Ipv4Addr); 3] = [
    ("one.example.test", Ipv4Addr::new(198, 51, 100, 1)),
    ("two.example.test", Ipv4Addr::new(198, 51, 100, 2)),
    ("other.test", Ipv4Addr::new(198, 51, 100, 3)),
];

fn block(entry: &str) -> Option<(Ipv4Addr, u32)> {
    let (address, bits) = entry.split_once('/').unwrap_or((entry, "32"));
    Some((address.parse().ok()?, bits.parse().ok().filter(|bits| *bits <= 32)?))
}

fn is_domain(entry: &str) -> bool {
    block(entry).is_none() && !entry.contains(':')
}

fn covers(entry: &str, name: &str, address: Ipv4Addr) -> bool {
    match block(entry) {
        Some((base, bits)) => (base.to_bits() ^ address.to_bits()).leading_zeros() >= bits,
        None => entry == name || entry.strip_prefix('*').is_some_and(|suffix| name.ends_with(suffix)),
    }
}

/// Why a create request's network settings are refused.
pub(crate) fn problem(dialect: Dialect, request: &Value) -> Option<&'static str> {
    let (allow, deny) = (strings(&request["network"]["allowOut"]), strings(&request["network"]["denyOut"]));
    let denies_all =
        deny.contains(&"0.0.0.0/0") || (dialect == Dialect::Cube && request["allow_internet_access"] == false);
    if deny.iter().any(|entry| is_domain(entry)) {
        Some("invalid denied CIDR")
    } else if allow.iter().any(|entry| is_domain(entry)) && !denies_all {
        Some(
            "When specifying allowed domains in allow_out, you must disable public outbound traffic or include \
             '0.0.0.0/0' in deny_out to block all other traffic.",
        )
    } else {
        None
    }
}

/// The sites that a sandbox may reach. Allow beats deny, the default is allow, and an omitted switch is the template's.
/// What a Cube template allows is added.
pub(crate) fn reachable(request: &Value, template: &Value) -> Vec<(&'static str, Ipv4Addr)> {
    let internet = request["allow_internet_access"].as_bool().or(template["allowInternetAccess"].as_bool());
    let listed = |list: &str, (name, address): (&str, Ipv4Addr)| {
        let lists = [&request["network"][list], &template[list]];
        lists.into_iter().flat_map(strings).any(|entry| covers(entry, name, address))
    };
    let allowed =
        |site: &(&str, _)| listed("allowOut", *site) || (internet != Some(false) && !listed("denyOut", *site));
    SITES.into_iter().filter(allowed).collect()
}
