//! What works with no daemon.

use serde_json::{Value, json};

use super::Installation;

fn fields(error: &Value) -> Vec<&str> {
    error["problems"].as_array().unwrap().iter().map(|problem| problem["field"].as_str().unwrap()).collect()
}

#[test]
fn profiles_are_added_edited_listed_and_removed_without_a_daemon() {
    let here = Installation::new();
    here.write("sandbox.toml", &format!("[docker]\nhost = 'unix://{}'", here.path("no-daemon.sock").display()));
    assert!(here.ok("profile add a --base python --packages make,jq --memory 1G").contains("sandbox profile build a"));
    here.ok("profile edit a --add-packages g++ --remove-packages make --cpus 0.5 --cache-env A=/cache/a");
    assert_eq!(fields(&here.fails("invalid_input", "profile edit a --json --remove-packages jq,git")), ["packages"]);
    let shown = here.json("profile show a --json");
    let expected = json!([["g++", "jq"], "1g", "0.5", { "A": "/cache/a" }, "not_built"]);
    assert_eq!(json!(["packages", "memory", "cpus", "cache_env", "state"].map(|field| &shown[field])), expected);
    assert!(here.ok("profile show a --dockerfile").ends_with("RUN apk add --no-cache g++ jq"));
    let table = here.ok("profile list");
    assert!(
        table.lines().last().unwrap().split_whitespace().eq("a not built python +2 - 1g 0.5 -".split(' ')),
        "{table}"
    );

    here.write("Dockerfile", "FROM a\n");
    assert_eq!(
        fields(&here.fails("invalid_input", "profile edit a --json --dockerfile Dockerfile")),
        ["dockerfile_override"]
    );
    here.ok("profile edit a --unset base,packages --dockerfile Dockerfile");
    here.fails("conflict", "profile rm node --json");
    here.ok("profile rm a");
    here.fails("unknown_profile", "profile show a --json");

    let log = here.json("profile log a --json");
    let kinds = log.as_array().unwrap().iter().map(|event| event["kind"].as_str().unwrap().rsplit('.').next().unwrap());
    assert!(kinds.eq(["created", "updated", "updated", "deleted"]) && log[0]["actor"] == "admin", "{log}");
}

#[test]
fn every_faulty_flag_is_named_at_once() {
    let error = Installation::new().fails("invalid_input", "profile add standard --json --image node:22 --memory lots");
    assert_eq!(fields(&error), ["id", "image", "memory"]);
}

#[test]
fn check_gives_each_problem_its_line() {
    let here = Installation::new();
    here.write("good", "FROM a\n");
    here.write("bad", "FROM a\nADD a b\n\nONBUILD RUN a\n");
    here.write("bad.toml", "[profiles.a]\nbase = 'node'\nmemroy = '1g'\n");
    // A file with no blocks, of which only the start may be read.
    std::fs::File::create(here.path("huge")).unwrap().set_len(1 << 30).unwrap();
    assert_eq!(here.json("profile check good --json"), json!({ "problems": [] }));
    for (file, lines) in [("bad", vec![2, 4]), ("bad.toml", vec![3]), ("huge", vec![1])] {
        let output = here.output(&format!("profile check {file} --json"));
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
        let found: Vec<_> = answer["problems"].as_array().unwrap().iter().map(|problem| &problem["line"]).collect();
        assert_eq!((output.status.code(), json!(found)), (Some(1), json!(lines)));
    }
    assert!(here.output("profile check bad").stdout.starts_with(b"bad:2: ADD is not allowed"));
    here.fails("not_found", "profile check absent --json");
}

#[test]
fn an_export_fills_another_installation() {
    let (here, there) = (Installation::new(), Installation::new());
    here.ok("profile add a --base node --packages make");
    here.ok("profile edit browser-e2e --memory 4g");
    let exported = here.ok("profile export");
    there.write("profiles.toml", &exported);
    assert!(there.ok("profile import profiles.toml --dry-run").contains("created"));
    assert_eq!(there.ok("profile export"), "version = 1");
    there.ok("profile import profiles.toml");
    assert_eq!(there.ok("profile export"), exported);
}
