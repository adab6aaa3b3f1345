//! Real work with the machine's own tools, under the default policy and the system-call filter.

use sandbox_core::{Sandbox, SandboxSpec};

use crate::world::{World, config, sh};

on!([bubblewrap, landlock, landlock_4, seatbelt]: [cargo_tests_a_crate, python_node_git_and_cc_work]);

async fn with_real_home(world: &World) -> Sandbox {
    world.runner(config(world.name, &world.path("state"))).await.create(SandboxSpec::new()).await.unwrap()
}

async fn cargo_tests_a_crate(world: World) {
    let sandbox = with_real_home(&world).await;
    let printed = sh(&sandbox, "cargo init -q --lib --vcs none --name small && cargo test --offline --lib").await;
    assert!(printed.contains("1 passed"), "{printed}");
}

const PYTHON: &str = r#"
import asyncio, multiprocessing, unittest

def square(number):
    return number * number

class Work(unittest.TestCase):
    def test_a_thread_wakes_the_event_loop(self):
        self.assertEqual(asyncio.run(asyncio.to_thread(square, 3)), 9)

    def test_a_pool_of_processes(self):
        with multiprocessing.Pool(2) as pool:
            self.assertEqual(pool.map(square, [1, 2]), [1, 4])

if __name__ == "__main__":
    unittest.main()
"#;

const NODE: &str = r#"
const { execFileSync, fork } = require("node:child_process");
if (process.send) process.send(execFileSync("echo", ["child"]).toString().trim());
else fork(__filename).on("message", (text) => console.log(text));
"#;

async fn python_node_git_and_cc_work(world: World) {
    let sandbox = with_real_home(&world).await;
    sandbox.write("work.py", PYTHON).await.unwrap();
    sandbox.write("work.js", NODE).await.unwrap();
    sandbox.write("work.c", "#include <stdio.h>\nint main(void) { puts(\"built\"); }\n").await.unwrap();
    let python = sh(&sandbox, "python3 -m venv --without-pip venv && venv/bin/python work.py 2>&1").await;
    assert!(python.contains("Ran 2 tests"), "{python}");
    assert_eq!(sh(&sandbox, "node work.js").await, "child");
    assert_eq!(sh(&sandbox, "cc work.c -o work && ./work").await, "built");
    let git = "git init -q && git add work.c && git -c user.name=a -c user.email=a@example.com commit -qm first";
    assert_eq!(sh(&sandbox, &format!("{git} && git log --format=%s")).await, "first");
}
