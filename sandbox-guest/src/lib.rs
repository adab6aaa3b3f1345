//! Internal to sandbox-runner: the helper inside a sandbox, its wire format and its client.
