//! Internal to sandbox-runner: address rules and the allow-list proxy.
