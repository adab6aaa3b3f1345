//! From a network policy to the fields of a create request.

use std::net::IpAddr;

use sandbox_core::{Error, ErrorKind, HostRule, Network, Result, util::excerpt};
use serde_json::{Value, json};

use crate::Dialect;

/// An allow list alone restricts nothing, and an omitted switch falls back to the template's, so both are spelled
/// out. Inbound traffic always needs the sandbox's token.
pub(crate) fn fields(dialect: Dialect, network: &Network) -> Result<Value> {
    let allowed = match network {
        Network::Open => return Ok(json!({"allow_internet_access": true, "network": {"allowPublicTraffic": false}})),
        Network::Allow(rules) => rules.iter().map(|rule| entry(dialect, rule)).collect::<Result<_>>()?,
        _ => Vec::new(),
    };
    let network = json!({"allowPublicTraffic": false, "allowOut": allowed, "denyOut": ["0.0.0.0/0"]});
    Ok(json!({"allow_internet_access": false, "network": network}))
}

fn entry(dialect: Dialect, rule: &HostRule) -> Result<&str> {
    let address = rule.host().parse::<IpAddr>().ok();
    let ports = rule.ports().map(|ports| ports.len());
    let remedy = if rule.allows_private() || address.is_some_and(|ip| sandbox_egress::check_address(ip, false).is_err())
    {
        "private addresses there are the cluster's own, and stay closed"
    } else if address.is_some_and(|ip| ip.is_ipv6()) {
        "its rules are IPv4 only; give a name or an IPv4 address"
    } else if address.is_some() && ports.is_some() {
        "it opens every port of an address; write `ADDRESS:*` if that is acceptable"
    } else if dialect == Dialect::Cube && ports.is_some() {
        "CubeSandbox opens every port of a name's addresses; write `NAME:*` if that is acceptable"
    } else if ports == Some(1) || (ports.is_none() && address.is_none() && dialect == Dialect::E2b) {
        "it cannot choose a name's ports; leave the port out"
    } else {
        return Ok(rule.host());
    };
    Err(Error::new(ErrorKind::Unsupported, format!("the cluster cannot enforce the rule `{rule}`: {remedy}")))
}

/// Cube adds a template's allowances to the request's, and they beat every denial. `request` holds our [`fields`].
pub(crate) fn check_cube_template(name: &str, template: &Value, request: &Value) -> Result<()> {
    fn items(list: &Value) -> &[Value] {
        list.as_array().map_or(&[], Vec::as_slice)
    }
    let (built_in, asked) = (&template["createRequest"]["cube_network_config"], items(&request["network"]["allowOut"]));
    let opening = match items(&built_in["allowOut"]).iter().find(|entry| !asked.contains(entry)) {
        Some(entry) => format!("allows {}", excerpt(entry.as_str().unwrap_or_default())),
        None if items(&built_in["rules"]).is_empty() => return Ok(()),
        None => "has HTTP rules".to_owned(),
    };
    let message = format!(
        "the template or snapshot {} {opening}, which CubeSandbox would add to the sandbox's network; \
         use one without rules of its own, or allow the same in the spec",
        excerpt(name)
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_that_a_cluster_cannot_enforce_are_refused() {
        for (rule, on_e2b, on_cube) in [
            ("example.com", true, false),
            ("*.example.com", true, false),
            ("*.example.com:*", false, true),
            ("example.com:*", false, true),
            ("example.com:8443", false, false),
            ("example.com+private", false, false),
            ("11.0.0.1:*", true, true),
            ("11.0.0.1", false, false),
            ("10.0.0.1:*", false, false),
            ("169.254.169.254:*", false, false),
            ("[2600::1]:*", false, false),
        ] {
            let accepted = |dialect| fields(dialect, &Network::allow([rule]).unwrap()).is_ok();
            assert_eq!((accepted(Dialect::E2b), accepted(Dialect::Cube)), (on_e2b, on_cube), "{rule}");
        }
    }

    #[test]
    fn a_cube_template_may_allow_only_what_the_spec_does() {
        let request = fields(Dialect::Cube, &Network::allow(["a.test:*"]).unwrap()).unwrap();
        for (built_in, accepted) in [
            (Value::Null, true),
            (json!({"allowInternetAccess": true, "denyOut": ["10.0.0.0/8"], "rules": []}), true),
            (json!({"allowOut": ["a.test"]}), true),
            (json!({"allowOut": ["a.test", "0.0.0.0/0"]}), false),
            (json!({"rules": [{"match": {"host": "*"}, "action": {"allow": true}}]}), false),
        ] {
            let template = json!({"createRequest": {"cube_network_config": built_in}});
            assert_eq!(check_cube_template("t", &template, &request).is_ok(), accepted, "{built_in}");
        }
    }
}
