//! The Kubernetes backend of sandbox-runner.
