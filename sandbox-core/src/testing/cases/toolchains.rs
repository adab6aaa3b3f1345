//! Real work.

use crate::testing::fixture::{Fixture, run, stdout};

cases![git_commits_and_waits_for_nobody, python_venv_runs_unit_tests, c_program_compiles_and_runs];

async fn git_commits_and_waits_for_nobody(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let set_up = "git init -q && git config user.name Test && git config user.email test@example.com";
    stdout(&sandbox, &format!("{set_up} && echo text >file && git add file")).await;
    let unfinished = run(&sandbox, "git commit").await;
    assert!(unfinished.stderr.text().contains("empty commit message"), "{unfinished:?}");
    assert_eq!(stdout(&sandbox, "git commit -qm First && git status --short && git log --format=%s").await, "First\n");
}

async fn python_venv_runs_unit_tests(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    let test = "import sys, unittest\n\nclass T(unittest.TestCase):\n    def test_venv(self):\n        \
                self.assertNotEqual(sys.prefix, sys.base_prefix)\n";
    sandbox.write("test_it.py", test).await.unwrap();
    let report = stdout(&sandbox, "python3 -m venv --without-pip venv && venv/bin/python -m unittest 2>&1").await;
    assert!(report.contains("Ran 1 test"), "{report}");
}

async fn c_program_compiles_and_runs(fixture: Fixture) {
    let sandbox = fixture.sandbox().await;
    sandbox.write("main.c", "#include <stdio.h>\nint main(void) { printf(\"%d\", 6 * 7); }\n").await.unwrap();
    assert_eq!(stdout(&sandbox, "cc main.c -o main && ./main").await, "42");
}
