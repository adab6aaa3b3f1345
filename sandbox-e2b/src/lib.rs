//! The E2B and CubeSandbox backend of sandbox-runner.
