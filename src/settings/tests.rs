use sandbox_core::{Cpus, Size};

use super::*;

const DIGEST: &str = "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

fn layered(file: &str, variables: &[(&str, &str)]) -> Result<Settings> {
    let variables = variables.iter().map(|(name, value)| (format!("SANDBOX_{name}"), (*value).to_owned())).collect();
    Settings::from_toml(file)?.with_variables(&variables)
}

fn spec(settings: &Settings) -> SandboxSpec {
    settings.apply(SandboxSpec::new()).unwrap()
}

#[test]
fn with_nothing_set_the_sandbox_is_closed() {
    let settings = layered("", &[("NETWORK", ""), ("SOMEONE_ELSES", "1")]).unwrap();
    assert_eq!((spec(&settings), settings.backend(), settings.timeout()), (SandboxSpec::new(), None, None));
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let file = "backend = 'e2b'\nmemory = '1g'\ncpus = 1\npids = 64\nread_only = true\n[env]\nA = '1'\nB = '1'";
    let variables = [("MEMORY", "2g"), ("CPUS", "0.5"), ("READ_ONLY", "No"), ("PROJECT", "42"), ("PIDS", "99")];
    let settings = layered(file, &variables).unwrap().set("memory", "3G").unwrap().set("env.B", "true").unwrap();
    let expected = SandboxSpec::new().memory(Size::gib(3)).cpus(Cpus::millis(500)).pids(99).project("42");
    assert_eq!(spec(&settings), expected.env("A", "1").env("B", "true"));
    assert_eq!(settings.backend(), Some(BackendKind::E2b));
}

#[test]
fn a_stronger_source_withdraws_the_rival_setting() {
    let network = |file, variables| spec(&layered(file, variables).unwrap()).details().network.clone();
    assert_eq!(network("allow = ['a.test']", &[("NETWORK", "none")]), Network::None);
    assert_eq!(network("allow = ['a.test']", &[("NETWORK", "open")]), Network::Open);
    let listed = Network::allow(["b.test", "[::1]:80"]).unwrap();
    assert_eq!(network("network = 'open'", &[("ALLOW", "b.test, [::1]:80")]), listed);
    assert_eq!(layered("profile = 'node'", &[("IMAGE", DIGEST)]).unwrap().document.profile, None);
}

#[test]
fn one_source_cannot_contradict_itself() {
    for network in ["open", "none"] {
        assert!(layered(&format!("network = '{network}'\nallow = ['a.test']"), &[]).is_err());
        assert!(layered("", &[("NETWORK", network), ("ALLOW", "a.test")]).is_err());
    }
    assert!(layered(&format!("profile = 'node'\nimage = '{DIGEST}'"), &[]).is_err());
}

#[test]
fn a_fault_names_its_line_or_variable() {
    let message = |file, variables| layered(file, variables).unwrap_err().to_string();
    assert!(message("\n\nmemroy = '1g'", &[]).starts_with("line 3: unknown field `memroy`"));
    assert!(message("[policy]\ncreate = 3", &[]).starts_with("create, line 2: invalid type"));
    assert!(message("image = 'node:22'", &[]).starts_with("image, line 1: "));
    assert!(message("", &[("TIMEOUT", "soon")]).starts_with("SANDBOX_TIMEOUT: `soon` is not a duration"));
    assert!(message("", &[("ALLOW", "https://a.test")]).contains("is not a host rule"));
    assert!(message("", &[("POLICY_OPEN_NETWROK", "0")]).starts_with("SANDBOX_POLICY_OPEN_NETWROK: unknown field"));
}

#[test]
fn secrets_are_in_no_message() {
    let settings = layered("[env]\nTOKEN = 'hunter2'\n[sessions]\nredis = 'redis://:hunter2@db.test'", &[]).unwrap();
    assert!(!format!("{settings:?}").contains("hunter2"));
    assert!(!format!("{:?}", layered("[env]\nTOKEN = 'hunter2", &[]).unwrap_err()).contains("hunter2"));
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let settings = layered("\u{feff}memory = '512MiB'\r\ncpus = '2'\r\n", &[]).unwrap();
    assert_eq!(spec(&settings), SandboxSpec::new().memory(Size::mib(512)).cpus(Cpus::cores(2)));
}
