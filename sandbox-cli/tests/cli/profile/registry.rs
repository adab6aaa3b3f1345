//! Push, pull and pin, against a real registry on loopback that wants a password.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use base64::Engine;
use serde_json::json;

use super::{Installation, docker};

const PASSWORD: &str = "correct horse";
const PASSWORD_FILE: &str = "admin:$2b$04$CrWesC94bvexuAXeFYyD6.T1LxFIq0/D9L4bGDuWnY3gTmGRDuOSC\n";

struct Registry {
    process: Child,
    address: String,
}

impl Registry {
    fn start(here: &Installation) -> Self {
        here.write("htpasswd", PASSWORD_FILE);
        let settings = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": here.path("registry") } },
            "http": { "addr": "127.0.0.1:0" },
            "auth": { "htpasswd": { "realm": "test", "path": here.path("htpasswd") } },
        });
        here.write("registry.yml", &settings.to_string());
        let log = here.path("registry.log");
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(here.path("registry.yml")).stdout(Stdio::null()).stderr(File::create(&log).unwrap());
        let mut registry = Self { process: command.spawn().expect("docker-registry"), address: String::new() };
        let began = Instant::now();
        loop {
            let said = std::fs::read_to_string(&log).unwrap();
            if let Some((address, _)) = said.split_once("listening on ").and_then(|(_, rest)| rest.split_once('"')) {
                registry.address = address.to_owned();
                return registry;
            }
            assert!(
                began.elapsed() < Duration::from_mins(3) && registry.process.try_wait().unwrap().is_none(),
                "{said}"
            );
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

#[test]
#[ignore = "needs Docker and docker-registry"]
fn images_are_pushed_pulled_pinned_and_built_on_with_dockers_logins() {
    let here = Installation::with_image("busybox", "true");
    let registry = Registry::start(&here);
    let (address, tag) = (&registry.address, format!("{}/team/{}:1", registry.address, here.name));
    here.write("Dockerfile", &format!("FROM {}\nRUN echo {0} >/a\n", here.name));
    here.ok("profile add a --dockerfile Dockerfile");
    let id = here.ok("profile build a");

    let log_in = |password: &str| {
        let auth = base64::engine::general_purpose::STANDARD.encode(format!("admin:{password}"));
        here.write("config.json", &json!({ "auths": { address: { "auth": auth } } }).to_string());
    };
    here.fails("forbidden", &format!("profile push a {tag} --json"));
    log_in("wrong");
    here.fails("forbidden", &format!("profile push a {tag} --json"));
    log_in(PASSWORD);
    let published = here.ok(&format!("profile push a {tag}"));
    assert_eq!(published.split_once("@sha256:").unwrap().0, tag.strip_suffix(":1").unwrap());
    assert_eq!(here.ok(&format!("profile pin {tag}")), published);

    // From here on the login comes from a credential helper.
    let answer = json!({ "Username": "admin", "Secret": PASSWORD });
    here.write("helper", &format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {address}' ] && echo '{answer}'\n"));
    std::fs::set_permissions(here.path("helper"), Permissions::from_mode(0o755)).unwrap();
    // Another thread's child may still hold the file open for writing, so what runs is a copy made by `cp`.
    assert!(
        Command::new("cp")
            .arg(here.path("helper"))
            .arg(here.path("docker-credential-test"))
            .status()
            .unwrap()
            .success()
    );
    here.write("config.json", &json!({ "credHelpers": { address: "test" } }).to_string());

    docker(&["rmi", "--force", &id]);
    here.ok(&format!("profile add external --image {published}"));
    here.fails("image_missing", "run --json --profile external -- true");
    assert_eq!(here.ok("profile pull external"), published);
    assert_eq!(here.ok("run --profile external -- cat /a"), here.name);

    docker(&["rmi", "--force", &id]);
    assert_eq!(here.ok(&format!("profile pin {tag}")), published);
    here.fails("image_missing", &format!("profile pin {tag}0 --json"));

    docker(&["rmi", "--force", &id]);
    here.write("Dockerfile", &format!("FROM {tag}\nRUN cp /a /b\n"));
    here.ok("profile edit a --dockerfile Dockerfile");
    let classic = here.ok("profile build a");
    docker(&["rmi", "--force", &classic]);
    docker(&["rmi", "--force", &id]);
    here.write("Dockerfile", &format!("FROM {tag}\nRUN --mount=type=tmpfs,target=/t cp /a /c\n"));
    here.ok("profile edit a --dockerfile Dockerfile");
    here.ok("profile build a");
    assert_eq!(here.ok("run --profile a -- cat /c"), here.name);
}
