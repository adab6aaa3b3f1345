//! The policy: which instructions and flags a recipe may use, and which builder they need.

use std::collections::{HashMap, HashSet};

use super::reader::{self, Instruction};
use super::{BuilderNeed, problem};
use crate::{Problem, util::excerpt};

const ENGINE_20_10: (u32, u32) = (20, 10);
const ENGINE_23: (u32, u32) = (23, 0);

/// Only BuildKit sets these. The classic builder would leave them empty without a word.
const PLATFORM_ARGUMENTS: [&str; 8] = [
    "BUILDARCH",
    "BUILDOS",
    "BUILDPLATFORM",
    "BUILDVARIANT",
    "TARGETARCH",
    "TARGETOS",
    "TARGETPLATFORM",
    "TARGETVARIANT",
];

/// No image reference is longer, which also stops `ARG`s that double one another.
const MAX_REFERENCE_LEN: usize = 512;

#[derive(Default)]
pub(super) struct Findings {
    pub problems: Vec<Problem>,
    pub needs: Vec<BuilderNeed>,
    pub images: Vec<String>,
}

#[derive(Default)]
struct Checker {
    findings: Findings,
    line: usize,
    in_stage: bool,
    stages: HashSet<String>,
    /// The `ARG`s before the first `FROM`, whose defaults are known.
    arguments: HashMap<String, String>,
}

pub(super) fn check(text: &str) -> Findings {
    let mut checker = Checker::default();
    for (line, name) in reader::directives(text) {
        checker.line = line;
        match name.as_str() {
            "syntax" => checker.refuse("the `syntax` directive runs a frontend image on the host; remove the line"),
            "escape" => checker.refuse("the `escape` directive is not allowed; remove it and continue lines with `\\`"),
            _ => {}
        }
    }
    for line in reader::unclear_continuations(text) {
        checker.line = line;
        checker.refuse("the line ends in two carriage returns; save the file with LF or CRLF");
    }
    let instructions = reader::instructions(text);
    let has_from = instructions.iter().any(|instruction| instruction.keyword == "FROM");
    // Without any FROM, one message says so, and not one for each instruction.
    checker.in_stage = !has_from;
    for instruction in &instructions {
        checker.line = instruction.line;
        checker.instruction(instruction);
    }

    let Checker { mut findings, stages, .. } = checker;
    if !has_from {
        let what = if instructions.is_empty() { "is empty" } else { "has no FROM" };
        let line = instructions.first().map_or(1, |first| first.line);
        let message = format!("the Dockerfile {what}; start it with a line such as `FROM debian:12`");
        findings.problems.push(problem(line, message));
    }
    findings.problems.sort_by_key(|problem| problem.line);
    let mut seen = HashSet::new();
    findings.images.retain(|image| {
        let is_stage = stages.contains(&image.to_ascii_lowercase()) || image.parse::<usize>().is_ok();
        !is_stage && image != "scratch" && seen.insert(image.clone())
    });
    findings
}

impl Checker {
    fn refuse(&mut self, message: impl Into<String>) {
        self.findings.problems.push(problem(self.line, message));
    }

    fn need_buildkit(&mut self, feature: &'static str, engine: (u32, u32)) {
        self.findings.needs.push(BuilderNeed { line: self.line, feature, buildkit: true, engine });
    }

    fn instruction(&mut self, instruction: &Instruction) {
        let keyword = instruction.keyword.as_str();
        match keyword {
            "ADD" => {
                return self
                    .refuse("ADD is not allowed, as the build has no context; download with `RUN curl` instead");
            }
            "ONBUILD" => return self.refuse("ONBUILD is not allowed; write the instruction itself"),
            "ARG" | "CMD" | "COPY" | "ENTRYPOINT" | "ENV" | "EXPOSE" | "FROM" | "HEALTHCHECK" | "LABEL"
            | "MAINTAINER" | "RUN" | "SHELL" | "STOPSIGNAL" | "USER" | "VOLUME" | "WORKDIR" => {}
            _ if keyword.contains(char::is_whitespace) => {
                return self.refuse("a no-break or other special space follows the instruction; type a plain one");
            }
            _ => {
                return self.refuse(format!(
                    "{} is not an instruction; correct it, or end the line before it with `\\` to continue that one",
                    excerpt(keyword)
                ));
            }
        }
        if let Some(fault) = &instruction.fault {
            self.refuse(fault);
        }
        if instruction.has_heredoc {
            self.need_buildkit("a heredoc", ENGINE_23);
        }
        if instruction.ends_in_escaped_backslash {
            let feature = "a line that ends in `\\\\`";
            let need = BuilderNeed { line: self.line, feature, buildkit: false, engine: ENGINE_20_10 };
            self.findings.needs.push(need);
        }
        if !self.in_stage && !matches!(keyword, "ARG" | "FROM") {
            self.refuse(format!("{keyword} comes before the first FROM, where only ARG may; move it down"));
        }
        if instruction.arguments.is_empty() && !matches!(keyword, "CMD" | "ENTRYPOINT") {
            self.refuse(format!("{keyword} has no arguments; complete it or remove it"));
        }
        for flag in &instruction.flags {
            self.flag(keyword, flag);
        }
        match keyword {
            "FROM" => self.stage(instruction),
            "ARG" => self.argument(&instruction.arguments),
            "COPY" if !instruction.flags.iter().any(|flag| flag == "--from" || flag.starts_with("--from=")) => self
                .refuse(
                    "COPY without --from is not allowed, as the build has no context; \
                     copy from a stage with `COPY --from=NAME`, or write the file with RUN",
                ),
            _ => {}
        }
    }

    fn flag(&mut self, keyword: &str, flag: &str) {
        // BuildKit splits flags byte by byte, and takes some bytes of other characters for spaces.
        if !flag.is_ascii() {
            return self.refuse(format!("builders misread the flag {}; use only ASCII in flags", excerpt(flag)));
        }
        let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
        match (keyword, name) {
            ("RUN", "--mount") => self.mount(value),
            ("RUN", "--network") if matches!(value, "none" | "default") => {
                self.need_buildkit("RUN --network", ENGINE_23);
            }
            ("RUN", "--network") => self.refuse(format!(
                "RUN {} is not allowed, as a build may not use the host's network; remove the flag or use `none`",
                excerpt(flag)
            )),
            ("RUN", "--security") if value == "sandbox" => self.need_buildkit("RUN --security", ENGINE_23),
            ("RUN", "--security" | "--device") => self.refuse(format!(
                "RUN {} is not allowed, as a build gets no privileges or devices; remove the flag",
                excerpt(flag)
            )),
            ("COPY", "--from") => self.source("COPY --from", value),
            ("COPY", "--chmod") => self.need_buildkit("COPY --chmod", ENGINE_20_10),
            ("COPY", "--link" | "--parents" | "--exclude") => self.need_buildkit("this flag of COPY", ENGINE_23),
            ("FROM", "--platform") if value.contains('$') => self.need_buildkit("a platform variable", ENGINE_20_10),
            ("FROM", "--platform") | ("COPY", "--chown") => {}
            ("HEALTHCHECK", "--interval" | "--timeout" | "--start-period" | "--start-interval" | "--retries") => {}
            _ => self.refuse(format!("{keyword} has no flag {}; correct it or remove it", excerpt(name))),
        }
    }

    fn mount(&mut self, options: &str) {
        self.need_buildkit("RUN --mount", ENGINE_20_10);
        // The options are CSV, in which quotes could hide a second `type`.
        if options.contains('"') {
            return self.refuse("quotes inside --mount are not allowed; write plain `key=value` pairs");
        }
        let last = |wanted: &str| {
            let mut pairs = options.rsplit(',').filter_map(|option| option.split_once('='));
            pairs.find(|(key, _)| key.eq_ignore_ascii_case(wanted)).map(|(_, value)| value)
        };
        match (last("type").unwrap_or("bind").to_ascii_lowercase().as_str(), last("from")) {
            ("bind" | "cache", Some(from)) => self.source("a mount's `from`", from),
            ("cache" | "tmpfs", _) => {}
            ("bind", None) => self.refuse(
                "a bind mount without `from` reads the build context, and there is none; add `from=STAGE`, \
                 or use `type=cache` or `type=tmpfs`",
            ),
            (other, _) => self.refuse(format!(
                "a mount of type {} is not allowed; use `cache`, `tmpfs`, or `bind` with `from`",
                excerpt(other)
            )),
        }
    }

    /// A source that is empty, or can expand to nothing, means the build context.
    fn source(&mut self, what: &str, value: &str) {
        if value.is_empty() || value.contains(['$', '"', '\'', '\\']) {
            return self
                .refuse(format!("{what} must name a stage or an image, without variables; use `FROM … AS NAME`"));
        }
        self.findings.images.push(value.to_owned());
    }

    fn stage(&mut self, instruction: &Instruction) {
        self.in_stage = true;
        let (image, name) = match instruction.arguments.split_whitespace().collect::<Vec<_>>()[..] {
            [] => return,
            [image] => (image, None),
            [image, keyword, name] if keyword.eq_ignore_ascii_case("as") => (image, Some(name)),
            _ => return self.refuse("FROM takes an image and an optional `AS NAME`; put a comment on its own line"),
        };
        let image = self.expand(image);
        // In `FROM node AS node` the name is an image's first and a stage's afterwards.
        let name = name.map(str::to_ascii_lowercase).filter(|name| Some(name) != image.as_ref());
        self.findings.images.extend(image);
        self.stages.extend(name);
    }

    fn argument(&mut self, declarations: &str) {
        for declaration in declarations.split_whitespace() {
            let (name, default) = declaration.split_once('=').unwrap_or((declaration, ""));
            if PLATFORM_ARGUMENTS.contains(&name) {
                self.need_buildkit("a platform variable", ENGINE_20_10);
            } else if !self.in_stage
                && let Some(value) = self.expand(default)
            {
                self.arguments.insert(name.to_owned(), value);
            }
        }
    }

    /// Fills in `$NAME`, `${NAME}` and `${NAME:-default}`. `None` for anything else.
    fn expand(&self, word: &str) -> Option<String> {
        let mut parts = word.trim_matches(['"', '\'']).split('$');
        let mut expanded = parts.next()?.to_owned();
        for part in parts {
            let (variable, rest) = match part.strip_prefix('{') {
                Some(braced) => braced.split_once('}')?,
                None => {
                    part.split_at(part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len()))
                }
            };
            let known = |name| self.arguments.get(name).map(String::as_str);
            expanded.push_str(match variable.split_once(":-") {
                Some((name, default)) => known(name).filter(|value| !value.is_empty()).unwrap_or(default),
                None => known(variable)?,
            });
            expanded.push_str(rest);
            if expanded.len() > MAX_REFERENCE_LEN {
                return None;
            }
        }
        Some(expanded)
    }
}
