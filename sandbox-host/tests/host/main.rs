//! What the host backend promises beyond the conformance suite, probed from inside real sandboxes.
#![cfg(any(target_os = "linux", target_os = "macos"))]

/// Makes one test for each named mechanism from each `async fn(World)`.
macro_rules! on {
    ([$($mechanism:ident),*]: $cases:tt) => { $(on!(@one $mechanism $cases);)* };
    (@one bubblewrap $cases:tt) => { on!(@tests bubblewrap "linux" "needs bubblewrap" $cases); };
    (@one landlock $cases:tt) => { on!(@tests landlock "linux" "needs Landlock" $cases); };
    (@one landlock_4 $cases:tt) => { on!(@tests landlock_4 "linux" "needs Landlock" $cases); };
    (@one seatbelt $cases:tt) => { on!(@tests seatbelt "macos" "needs Seatbelt" $cases); };
    (@tests $mechanism:ident $system:literal $needs:literal [$($case:ident),* $(,)?]) => {
        #[cfg(target_os = $system)]
        mod $mechanism {
            $(
                #[tokio::test]
                #[ignore = $needs]
                async fn $case() {
                    super::$case(crate::world::World::new(stringify!($mechanism))).await;
                }
            )*
        }
    };
}

mod detection;
mod isolation;
mod lifecycle;
mod network;
mod toolchains;
mod world;
