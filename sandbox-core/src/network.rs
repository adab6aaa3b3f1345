//! What a sandbox may reach.

use std::{fmt, net::IpAddr, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Capability, Error, Result, util::excerpt};

/// What a sandbox may reach.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Network {
    /// Nothing. This is the default.
    #[default]
    None,
    /// Only these hosts, over HTTP and HTTPS. The list may be empty, and changed later.
    Allow(Vec<HostRule>),
    /// Whatever the machine, daemon or cluster reaches, its private networks included.
    Open,
}

impl Network {
    /// The most rules that an allow-list may have.
    pub const MAX_RULES: usize = 1024;

    /// An allow-list from rules in the text form of [`HostRule`].
    ///
    /// ```
    /// # use sandbox_core::Network;
    /// let network = Network::allow(["packages.example.com", "*.cdn.example.com"])?;
    /// # Ok::<_, sandbox_core::Error>(())
    /// ```
    pub fn allow<S: AsRef<str>>(hosts: impl IntoIterator<Item = S>) -> Result<Self> {
        hosts.into_iter().map(|host| host.as_ref().parse()).collect::<Result<_>>().map(Self::Allow)
    }

    pub(crate) fn requirement(&self) -> Capability {
        match self {
            Self::None => Capability::ClosedNetwork,
            Self::Allow(_) => Capability::AllowList,
            Self::Open => Capability::OpenNetwork,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self {
            Self::Allow(rules) if rules.len() > Self::MAX_RULES => Err(Error::invalid(format!(
                "the allow-list has {} rules and the limit is {}; cover several with `*.suffix`",
                rules.len(),
                Self::MAX_RULES
            ))),
            _ => Ok(()),
        }
    }
}

/// One entry of an allow-list.
///
/// | Text | Admits |
/// |---|---|
/// | `example.com` | that name, on ports 80 and 443 |
/// | `*.example.com` | every name below it, but not `example.com` itself |
/// | `example.com:8443`, `example.com:*` | that port, or any |
/// | `192.0.2.1`, `[2001:db8::1]:8080` | that address |
/// | `mirror.internal:8080+private` | the same, even where it is a private or loopback address |
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostRule {
    host: String,
    ports: Ports,
    private: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Ports {
    Web,
    One(u16),
    Any,
}

impl HostRule {
    /// Lets this host be a private or loopback address. Link-local and metadata addresses stay refused.
    pub fn allow_private(self) -> Self {
        Self { private: true, ..self }
    }

    /// Whether this host may be a private or loopback address.
    pub fn allows_private(&self) -> bool {
        self.private
    }

    /// The name, `*.suffix` or address, in lower case and without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The ports that the rule admits, or `None` for any.
    pub fn ports(&self) -> Option<Vec<u16>> {
        match self.ports {
            Ports::Web => Some(vec![80, 443]),
            Ports::One(port) => Some(vec![port]),
            Ports::Any => None,
        }
    }

    /// Whether the rule admits this name or address on this port. A malformed name matches nothing.
    pub fn matches(&self, host: &str, port: u16) -> bool {
        let Some(host) = normal_host(host) else { return false };
        let host_matches = match self.host.strip_prefix('*') {
            Some(suffix) => host.ends_with(suffix),
            None => host == self.host,
        };
        host_matches && self.ports().is_none_or(|ports| ports.contains(&port))
    }
}

/// The one spelling of a name or address, or `None` for text that is neither.
fn normal_host(host: &str) -> Option<String> {
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    if let Ok(address) = bare.parse::<IpAddr>() {
        return Some(address.to_string());
    }
    let name = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len()) && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-' || b == b'_')
    };
    // Resolvers read `0x7f.1` and `2130706433` as addresses, so they must not pass for names.
    let last = name.rsplit('.').next()?;
    let numeric = last.bytes().all(|b| b.is_ascii_digit())
        || last.strip_prefix("0x").is_some_and(|digits| digits.bytes().all(|b| b.is_ascii_hexdigit()));
    (name.len() <= 253 && name.split('.').all(is_label) && !numeric).then_some(name)
}

impl FromStr for HostRule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |remedy: &str| Error::invalid(format!("{} is not a host rule: {remedy}", excerpt(text)));
        let rule = text.trim();
        let (rule, private) = rule.strip_suffix("+private").map_or((rule, false), |rule| (rule, true));
        if rule.contains('/') {
            return Err(refuse("give a host without a scheme, path or prefix length, like `example.com:8443`"));
        }
        let (host, ports) = match rule.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => match (port, port.parse()) {
                ("*", _) => (host, Ports::Any),
                (_, Ok(port @ 1..)) => (host, Ports::One(port)),
                _ => return Err(refuse("the port must be 1 to 65535, or `*`")),
            },
            _ => (rule, Ports::Web),
        };
        let host = match host.strip_prefix("*.") {
            Some(suffix) => {
                normal_host(suffix).filter(|name| name.parse::<IpAddr>().is_err()).map(|name| format!("*.{name}"))
            }
            None => normal_host(host),
        };
        let host = host.ok_or_else(|| refuse("give an ASCII (punycode) name, `*.suffix` or an IP address"))?;
        Ok(Self { host, ports, private })
    }
}

impl fmt::Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') { write!(f, "[{}]", self.host) } else { f.write_str(&self.host) }?;
        match self.ports {
            Ports::Web => {}
            Ports::One(port) => write!(f, ":{port}")?,
            Ports::Any => f.write_str(":*")?,
        }
        f.write_str(if self.private { "+private" } else { "" })
    }
}

string_conversions!(HostRule);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_admit_only_what_they_name() {
        for (rule, host, port, admitted) in [
            ("example.com", "EXAMPLE.com.", 443, true),
            ("example.com", "example.com", 22, false),
            ("example.com", "a.example.com", 443, false),
            ("*.example.com", "a.b.example.com", 80, true),
            ("*.example.com", "example.com", 80, false),
            ("*.example.com", ".example.com", 80, false),
            ("*.example.com", "badexample.com", 80, false),
            ("*.example.com", "evil.test\0.example.com", 80, false),
            ("example.com:8443", "example.com", 443, false),
            ("example.com:*", "example.com", 22, true),
            ("[2001:DB8::1]:81", "[2001:db8:0::1]", 81, true),
            ("2001:db8::1", "2001:db8::1", 443, true),
        ] {
            let parsed: HostRule = rule.parse().unwrap();
            assert_eq!(parsed.matches(host, port), admitted, "{rule} on {host}:{port}");
            assert_eq!(parsed.to_string().parse::<HostRule>().unwrap(), parsed);
        }
    }

    #[test]
    fn malformed_rules_are_refused() {
        for rule in ["", "*", "*.", "a.*.b", "https://a.b", "a:0", "a:x", "a b", "0x7f.1", "2130706433", "*.1.2.3.4"] {
            assert!(rule.parse::<HostRule>().is_err(), "{rule}");
        }
    }
}
