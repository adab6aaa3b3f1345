//! An axum router for sandbox-runner: catalogue API, admin page, terminal and desktop relay.
