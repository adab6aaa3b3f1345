//! A model of how Seatbelt reads a profile, so that tests on any system can ask what a profile permits.
//!
//! It follows the precedence that other projects have observed: the rules on the most specific operation name come
//! first, filtered rules before unfiltered ones, and among equals the last match. An unknown filter fails the test,
//! as an unknown symbol rejects a real profile.

use std::path::Path;

use super::Profile;

#[derive(Debug)]
enum Form {
    Symbol(String),
    Text(String),
    List(Vec<Form>),
}

/// What an operation is applied to.
#[derive(Clone, Copy, Debug)]
pub(super) enum Subject<'a> {
    File(&'a str),
    Folder(&'a str),
    Socket(&'a str),
    Address(&'a str, u16),
    Name(&'a str),
}

pub(super) fn permits(profile: &Profile, operation: &str, subject: Subject<'_>) -> bool {
    let mut best = None;
    for form in parse(&mut profile.text.chars().peekable(), false) {
        let Form::List(parts) = &form else { panic!("{form:?} is not a rule") };
        let allows = match word(profile, &parts[0]).as_str() {
            "version" => continue,
            "allow" => true,
            "deny" => false,
            other => panic!("unknown form {other}"),
        };
        let (filters, names): (Vec<_>, Vec<_>) = parts[1..].iter().partition(|part| matches!(part, Form::List(_)));
        let matching = filters.iter().filter(|filter| holds(profile, filter, subject)).count();
        let specificity = names.iter().filter_map(|name| specificity(&word(profile, name), operation)).max();
        if let Some(specificity) = specificity.filter(|_| filters.is_empty() || matching > 0) {
            let rank = (specificity, !filters.is_empty());
            if best.is_none_or(|(known, _)| rank >= known) {
                best = Some((rank, allows));
            }
        }
    }
    best.expect("the profile has a default").1
}

fn specificity(name: &str, operation: &str) -> Option<usize> {
    match name.strip_suffix('*') {
        Some(prefix) => operation.starts_with(prefix).then_some(prefix.len()),
        None if name == "default" => Some(0),
        None => (name == operation).then_some(usize::MAX),
    }
}

fn holds(profile: &Profile, filter: &Form, subject: Subject<'_>) -> bool {
    let Form::List(parts) = filter else { panic!("{filter:?} is not a filter") };
    let argument = |at: usize| word(profile, &parts[at]);
    match (argument(0).as_str(), subject) {
        ("require-all", _) => parts[1..].iter().filter(|part| !holds(profile, part, subject)).count() == 0,
        ("literal", Subject::File(path) | Subject::Folder(path) | Subject::Socket(path)) => argument(1) == path,
        ("subpath", Subject::File(path) | Subject::Folder(path) | Subject::Socket(path)) => {
            Path::new(path).starts_with(argument(1))
        }
        ("regex", Subject::File(path)) => {
            assert_eq!(argument(1), "^/dev/ttys[0-9]+$", "the model knows one pattern");
            path.strip_prefix("/dev/ttys").is_some_and(|number| number.parse::<u32>().is_ok())
        }
        ("vnode-type", Subject::Folder(_)) => argument(1) == "DIRECTORY",
        ("local" | "remote", Subject::Socket(_)) => argument(1) == "unix-socket" && holds(profile, &parts[2], subject),
        ("local" | "remote", Subject::Address(host, port)) if argument(1) == "ip" => {
            let pattern = argument(2);
            let (hosts, ports) = pattern.split_once(':').unwrap();
            assert!(matches!(hosts, "*" | "localhost"), "Seatbelt rejects the host {hosts}");
            (hosts == "*" || hosts == host) && (ports == "*" || ports == port.to_string())
        }
        ("global-name" | "sysctl-name", Subject::Name(name)) => argument(1) == name,
        ("sysctl-name-prefix", Subject::Name(name)) => name.starts_with(&argument(1)),
        (name, _) => {
            let known = "extension fcntl-command global-name iokit-registry-entry-class ipc-posix-name-regex literal \
                local regex remote socket-domain socket-protocol subpath sysctl-name sysctl-name-prefix target \
                vnode-type xpc-service-name-prefix";
            assert!(known.split(' ').any(|filter| filter == name), "unknown filter {name}");
            false
        }
    }
}

fn word(profile: &Profile, form: &Form) -> String {
    match form {
        Form::Symbol(text) | Form::Text(text) => text.clone(),
        Form::List(parts) => {
            assert_eq!(word(profile, &parts[0]), "param");
            let number: usize = word(profile, &parts[1]).strip_prefix('P').unwrap().parse().unwrap();
            profile.parameters[number].to_str().unwrap().to_owned()
        }
    }
}

fn parse(text: &mut std::iter::Peekable<std::str::Chars<'_>>, nested: bool) -> Vec<Form> {
    let mut forms = Vec::new();
    while let Some(first) = text.next() {
        match first {
            '(' => forms.push(Form::List(parse(text, true))),
            ')' if nested => return forms,
            ')' => panic!("a parenthesis closes nothing"),
            '"' => forms.push(Form::Text(text.take_while(|c| *c != '"').collect())),
            ';' => while text.next_if(|c| *c != '\n').is_some() {},
            '#' | ' ' | '\n' => {}
            _ => {
                let rest = std::iter::from_fn(|| text.next_if(|c| !" \n()".contains(*c)));
                forms.push(Form::Symbol([first].into_iter().chain(rest).collect()));
            }
        }
    }
    assert!(!nested, "a parenthesis is never closed");
    forms
}
