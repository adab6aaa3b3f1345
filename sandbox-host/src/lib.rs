//! The host backend of sandbox-runner: bubblewrap, Landlock and Seatbelt.
