use std::fs::File;
use std::io::{Read, Write};
use std::process::Command;

use rustix::process::Signal;
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};
use serde_json::{Value, json};

use crate::user::{Running, User, eventually, feed, finish};

#[test]
#[ignore = "needs a host sandbox"]
fn doctor_says_what_works_and_fails_for_a_backend_that_does_not() {
    let user = User::new();
    assert!(user.run("doctor --backend host").ok().contains("host (in use): works"));
    let socket = format!("unix://{}", user.path("no.sock").display());
    let ran = finish(user.command("doctor --backend docker --json").env("DOCKER_HOST", &socket));
    let docker = &ran.json()["backends"][0];
    assert_eq!((ran.code, &docker["works"]), (1, &json!(false)));
    assert!(docker["checks"][0]["detail"].as_str().unwrap().contains("no.sock"));
}

#[test]
#[ignore = "needs a host sandbox"]
fn a_shell_has_the_terminal_and_gives_it_back() {
    let mut master = File::from(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap());
    rustix::io::fcntl_setfd(&master, rustix::io::FdFlags::CLOEXEC).unwrap();
    grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
    let flags = rustix::fs::OFlags::RDWR | rustix::fs::OFlags::NOCTTY | rustix::fs::OFlags::CLOEXEC;
    let terminal = File::from(rustix::fs::open(ptsname(&master, []).unwrap(), flags, 0.into()).unwrap());
    let resize =
        |ws_row, ws_col| tcsetwinsize(&terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    let is_cooked = || tcgetattr(&terminal).unwrap().local_modes.contains(LocalModes::ICANON);
    resize(30, 100);

    let (user, end) = (User::new(), || terminal.try_clone().unwrap());
    let mut shell = Running::start(user.command("shell --timeout 2m").stdin(end()).stdout(end()));
    eventually(|| !is_cooked());
    let mut exchange = |keys: &str, expected: &str| {
        master.write_all(keys.as_bytes()).unwrap();
        let (mut seen, mut byte) = (Vec::new(), [0]);
        while !seen.ends_with(expected.as_bytes()) {
            let mut ready = [rustix::event::PollFd::new(&master, rustix::event::PollFlags::IN)];
            let patience = rustix::event::Timespec { tv_sec: 120, tv_nsec: 0 };
            assert_ne!(rustix::event::poll(&mut ready, Some(&patience)), Ok(0), "{}", String::from_utf8_lossy(&seen));
            master.read_exact(&mut byte).unwrap();
            seen.push(byte[0]);
        }
    };
    exchange("stty size\r", "30 100");
    resize(40, 120);
    shell.signal(Signal::WINCH);
    exchange("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.05; done; echo $((6 * 7))-resized\r", "42-resized");
    exchange("exit 5\r", "");
    assert_eq!(shell.wait().code, 5);
    assert!(is_cooked());

    assert_eq!(feed(&mut user.command("shell"), b"echo $((6 * 7))\n".into()).ok(), "42\n");
}

/// A request to `sandbox serve`, and the status of its answer.
fn request(server: &Value, token: &str, method: &str, path: &str) -> String {
    let mut stream =
        std::net::TcpStream::connect(server["url"].as_str().unwrap().trim_start_matches("http://")).unwrap();
    write!(stream, "{method} {path} HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n").unwrap();
    std::io::read_to_string(stream).unwrap()[9..12].to_owned()
}

#[test]
#[ignore = "needs bubblewrap"]
fn served_sessions_can_be_listed_entered_and_removed_and_go_with_the_server() {
    let user = User::new();
    let mut serving = Running::start(&mut user.command("serve --backend host --port 0 --json"));
    let server: Value = serde_json::from_str(&serving.line()).unwrap();
    let token = server["token"].as_str().unwrap();
    assert!(server["url"].as_str().unwrap().starts_with("http://127.0.0.1:"));
    assert_eq!(request(&server, "wrong", "GET", "/v1/workspace/sandbox-profiles"), "401");
    assert_eq!(request(&server, token, "GET", "/v1/workspace/sandbox-profiles"), "200");
    for session in ["a", "b"] {
        assert_eq!(
            request(&server, token, "POST", &format!("/api/v1/sessions/{session}/sandbox/terminal-ticket")),
            "200"
        );
    }

    let listed = user.run("ps --json").json();
    let id = listed[0]["id"].as_str().unwrap();
    assert_eq!((listed.as_array().unwrap().len(), &listed[0]["detached"]), (2, &json!(true)));
    assert!(user.run("ps").ok().contains(&format!("\n{id}  running")));
    assert_eq!(user.run("ps --quiet --label no=such").ok(), "");
    feed(&mut user.command(&format!("shell {id}")), b"echo kept >note".into()).ok();
    assert_eq!(feed(&mut user.command(&format!("shell {id}")), b"cat note".into()).ok(), "kept\n");

    user.run(&format!("rm moon:1 {id}")).fails(1, "cannot remove moon:1");
    assert_eq!(user.run("ps --quiet").ok().lines().count(), 1);
    serving.signal(Signal::TERM);
    serving.wait().ok();
    assert_eq!(user.run("ps --quiet").ok(), "");
}

#[test]
fn serve_uses_the_host_only_when_told_and_only_in_approved_folders() {
    let user = User::new();
    let socket = format!("unix://{}", user.path("no.sock").display());
    finish(user.command("serve --port 0").env("DOCKER_HOST", socket)).fails(1, "no.sock");
    user.run("serve --port 0 --backend host --workspace .").fails(1, "approved_folders");
}

#[test]
fn completions_know_the_subcommands_and_flags() {
    let user = User::new();
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        assert!(user.run(&format!("completions {shell}")).ok().contains("allow-commits"), "{shell}");
    }
    user.write("bash", &user.run("completions bash").ok());
    let complete =
        ". \"$0\"; COMP_WORDS=(sandbox run --backend d); COMP_CWORD=3; _sandbox sandbox d --backend; echo $COMPREPLY";
    let output = Command::new("bash").args(["-c", complete]).arg(user.path("bash")).output().unwrap();
    assert_eq!(output.stdout, b"docker\n");
}
