//! Recipes on a real daemon.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::{Installation, docker};

/// Gives Debian a package repository on its own disk, with one package, so that the build needs no network.
const LOCAL_REPOSITORY: &str = r#"
mkdir -p /repository /tmp/p/DEBIAN /tmp/p/usr/bin && cd /repository
printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: greets\n' >/tmp/p/DEBIAN/control
printf '#!/bin/sh\necho greetings\n' >/tmp/p/usr/bin/greet && chmod 755 /tmp/p/usr/bin/greet /tmp/p/DEBIAN
dpkg-deb --build /tmp/p greet.deb
{ cat /tmp/p/DEBIAN/control; echo "Filename: ./greet.deb"; echo "Size: $(wc -c <greet.deb)"
  echo "SHA256: $(sha256sum greet.deb | cut -d' ' -f1)"; } >Packages
rm -rf /etc/apt/sources.list.d/* && echo 'deb [trusted=yes] file:/repository ./' >/etc/apt/sources.list
"#;

#[test]
#[ignore = "needs Docker"]
fn a_package_is_built_run_and_cleared_by_a_new_recipe() {
    let here = Installation::with_image("debian", LOCAL_REPOSITORY);
    here.configure(&format!("[catalog.mirrors.browser-e2e]\nimage = '{}'", here.name));
    here.ok("profile add a --base browser-e2e --packages greet");
    here.fails("profile_not_built", "run --json --profile a -- greet");

    let image = here.ok("profile build a");
    let result = here.json("run --json --profile a -- greet; echo $NPM_CONFIG_CACHE");
    assert_eq!([&result["stdout"], &result["image"], &result["profile"]], ["greetings\n/cache/npm\n", &image, "a"]);

    let [one, two] = ["one", "two"].map(|project| format!("{}-{project}", here.name));
    here.ok(&format!("run --profile a --project {one} -- echo kept >/cache/note"));
    let [own, other] =
        [&one, &two].map(|project| here.ok(&format!("run --profile a --project {project} -- ls /cache")));
    here.ok(&format!("rm --cache {one} --cache {two}"));
    assert_eq!([own, other], ["note", ""]);

    here.ok("profile edit a --memory 1g");
    assert_eq!(here.json("profile show a --json")["available"], true);
    here.ok("profile edit a --add-packages build-base,git-");
    here.fails("profile_not_built", "run --json --profile a -- greet");
    let message = here.fails("build_failed", "profile build a --json")["message"].to_string();
    assert!(message.contains("no package `build-base`") && message.contains("`build-essential`"), "{message}");
    assert!(message.contains("no package `git-`"), "apt took the hyphen for an order to remove git: {message}");
    assert!(here.ok("profile log a --last-build").contains("Unable to locate package build-base"));
}

#[test]
#[ignore = "needs Docker"]
fn an_override_runs_by_its_pin_and_never_by_its_tag_or_entrypoint() {
    let here = Installation::with_image("busybox", "true");
    let name = &here.name;
    let text =
        format!("FROM {name} AS one\nRUN echo made >/a\nFROM {name}\nCOPY --from=one /a /b\nENTRYPOINT [\"false\"]\n");
    here.write("Dockerfile", &text);
    here.ok("profile add a --dockerfile Dockerfile");
    let image = here.ok("profile build a");
    assert_eq!(here.ok(&format!("profile pin {name}-a")), image);

    docker(&["tag", name, &format!("{name}-a:latest")]);
    assert_eq!(here.ok("run --profile a -- cat /b"), "made");
    here.fails("invalid_input", &format!("run --json --image {name}-a:latest -- true"));

    docker(&["rmi", "--force", &image]);
    here.fails("image_missing", "run --json --profile a -- true");
    assert_eq!(here.json("profile show a --json")["state"], "missing");
}

#[test]
#[ignore = "needs Docker"]
fn an_image_whose_programs_cannot_run_is_not_pinned() {
    let here = Installation::with_image("busybox", "true");
    here.write("Dockerfile", &format!("FROM {}\nRUN chmod 700 /bin/busybox\n", here.name));
    here.ok("profile add a --dockerfile Dockerfile");
    here.fails("build_failed", "profile build a --json");
    here.fails("profile_not_built", "run --json --profile a -- true");
}

#[test]
#[ignore = "needs Docker"]
fn a_signal_cancels_a_build_and_the_history_says_so() {
    let here = Installation::with_image("busybox", "true");
    here.write("Dockerfile", &format!("FROM {}\nRUN echo running; sleep 900\n", here.name));
    here.ok("profile add a --dockerfile Dockerfile");
    let mut build = here.command("profile build a").stderr(Stdio::piped()).spawn().unwrap();
    let mut progress = BufReader::new(build.stderr.take().unwrap()).lines();
    assert!(progress.any(|line| line.unwrap() == "running"));
    kill_process(Pid::from_child(&build), Signal::TERM).unwrap();
    assert_eq!(build.wait().unwrap().code(), Some(143));
    assert_eq!(here.json("profile log a --last-build --json")["outcome"], "cancelled");

    let began = Instant::now();
    while !docker(&["ps", "--all", "--quiet", "--filter", &format!("label={}", here.name)]).is_empty() {
        assert!(began.elapsed() < Duration::from_mins(3), "the step is still there");
        std::thread::sleep(Duration::from_millis(50));
    }
}
