use crate::user::{User, finish};

#[test]
#[ignore = "needs a host sandbox"]
fn flags_beat_variables_which_beat_the_users_file() {
    let user = User::new();
    user.write("state/sandbox.toml", "timeout = '1ms'\n[env]\nFROM = 'file'\n[policy]\nopen_network = false");
    let run = |flags, variables: &[(&str, &str)]| {
        finish(user.script(flags, "sleep 0.2; echo $FROM").envs(variables.to_vec()))
    };
    assert_eq!(user.sh("", "sleep 300").code, 124);
    assert_eq!(run("", &[("SANDBOX_TIMEOUT", "5m")]).ok(), "file\n");
    assert_eq!(run("--timeout 5m --env FROM=flag", &[("SANDBOX_TIMEOUT", "1ms")]).ok(), "flag\n");
    run("--network open", &[]).fails(125, "forbids an open network");
    run("", &[("SANDBOX_POLICY_CREATE", "off")]).fails(125, "switched creation off");
}

#[test]
#[ignore = "needs a host sandbox"]
fn settings_never_come_from_the_workspace() {
    let user = User::new();
    user.write("project/sandbox.toml", "[env]\nFROM = 'workspace'");
    user.write("outside.toml", "[env]\nFROM = 'outside'");
    std::os::unix::fs::symlink("../outside.toml", user.path("project/link.toml")).unwrap();
    let run = |flags| user.sh(&format!("--workspace . {flags}"), "echo $FROM");
    assert_eq!(run("").ok(), "\n");
    assert_eq!(run("--config ../outside.toml").ok(), "outside\n");
    run("--config sandbox.toml").fails(125, "move it out");
    run("--config link.toml").fails(125, "move it out");
}

#[test]
fn a_file_that_cannot_be_used_stops_the_run() {
    let user = User::new();
    user.run("run --config absent.toml -- true").fails(125, "absent.toml");
    user.run("run --config /dev/zero -- true").fails(125, "1 MiB");
    user.write("state/sandbox.toml", "[docker]\nrun_time = 'runsc'");
    user.run("run -- true").fails(125, "line 2: unknown field `run_time`");
    assert_eq!(user.run("ps --json").json()["error"]["problems"][0]["line"], 2);
}
