//! A loopback E2B and CubeSandbox server for the tests of sandbox-runner.
