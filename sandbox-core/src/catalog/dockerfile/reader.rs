//! Cuts a Dockerfile into instructions by BuildKit's rules.

use serde::{Deserialize, de::IgnoredAny};

use super::heredoc;
use crate::util::excerpt;

/// One instruction, with its continuation lines joined.
#[derive(Debug)]
pub(super) struct Instruction {
    pub line: usize,
    /// In upper case.
    pub keyword: String,
    /// The leading `--flags`, without their quotes and escapes.
    pub flags: Vec<String>,
    pub arguments: String,
    pub has_heredoc: bool,
    /// One of its lines ends in `\\`, which older parsers take for a continuation.
    pub ends_in_escaped_backslash: bool,
    /// Why it is not known where the instruction ends.
    pub fault: Option<String>,
}

pub(super) fn instructions(text: &str) -> Vec<Instruction> {
    let mut lines = (1..).zip(physical_lines(text));
    let mut found = Vec::new();
    while let Some((number, first)) = lines.next() {
        if is_blank_or_comment(first) {
            continue;
        }
        let mut joined = String::new();
        let mut last = first.trim_start();
        while let Some(continued) = without_continuation(last) {
            joined.push_str(continued);
            last = lines.find(|(_, line)| !is_blank_or_comment(line)).map_or("", |(_, line)| line);
        }
        joined.push_str(last);

        let mut instruction = split(number, &joined);
        instruction.ends_in_escaped_backslash = last.trim_end_matches([' ', '\t']).ends_with('\\');
        if takes_heredocs(&instruction) {
            match skip_heredocs(&joined, &mut lines.by_ref().map(|(_, line)| line)) {
                Ok(true) if starts_with_json_array(&instruction.arguments) => {
                    let fault = "builders disagree on a heredoc after a JSON array; write the command in one form";
                    instruction.fault = Some(fault.into());
                }
                Ok(any) => instruction.has_heredoc = any,
                Err(fault) => instruction.fault = Some(fault),
            }
        }
        found.push(instruction);
    }
    found
}

/// The parser directives at the top, as line and lower-case name.
///
/// This is the union of what BuildKit's versions honour: older ones read on past a name that they do not know, and
/// newer ones past a shebang.
pub(super) fn directives(text: &str) -> impl Iterator<Item = (usize, String)> {
    (1..).zip(physical_lines(text)).skip_while(|(number, line)| *number == 1 && line.starts_with("#!")).map_while(
        |(number, line)| {
            let (name, value) = line.trim_start().strip_prefix('#')?.split_once('=')?;
            let name = name.trim();
            let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
            (is_name && !value.is_empty()).then(|| (number, name.to_ascii_lowercase()))
        },
    )
}

/// The lines whose `\` is followed by more than one CR. Older parsers drop only one, and see no continuation.
pub(super) fn unclear_continuations(text: &str) -> impl Iterator<Item = usize> {
    let is_unclear =
        |line: &str| line.ends_with("\r\r") && line.trim_end().ends_with('\\') && !is_blank_or_comment(line);
    (1..).zip(text.split('\n')).filter(move |(_, line)| is_unclear(line)).map(|(number, _)| number)
}

fn physical_lines(text: &str) -> impl Iterator<Item = &str> {
    text.strip_prefix('\u{feff}').unwrap_or(text).split_terminator('\n').map(|line| line.trim_end_matches('\r'))
}

fn is_blank_or_comment(line: &str) -> bool {
    matches!(line.trim_start().chars().next(), None | Some('#'))
}

fn without_continuation(line: &str) -> Option<&str> {
    line.trim_end_matches([' ', '\t']).strip_suffix('\\').filter(|rest| !rest.ends_with('\\'))
}

fn is_separator(character: char) -> bool {
    matches!(character, ' ' | '\t' | '\x0b' | '\x0c' | '\r')
}

fn split(line: usize, joined: &str) -> Instruction {
    let joined = joined.trim();
    let (keyword, mut rest) = joined.split_once(is_separator).unwrap_or((joined, ""));
    let mut flags = Vec::new();
    loop {
        rest = rest.trim_start_matches(is_separator);
        if !rest.starts_with("--") {
            break;
        }
        let flag;
        (flag, rest) = take_flag(rest);
        if flag == "--" {
            break;
        }
        flags.push(flag);
    }
    Instruction {
        line,
        keyword: keyword.to_ascii_uppercase(),
        flags,
        arguments: rest.trim().to_owned(),
        has_heredoc: false,
        ends_in_escaped_backslash: false,
        fault: None,
    }
}

/// Unlike a shell's, a flag's backslash escapes inside single quotes too.
fn take_flag(text: &str) -> (String, &str) {
    let mut flag = String::new();
    let mut quote = None;
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => flag.extend(characters.next()),
            _ if quote == Some(character) => quote = None,
            '"' | '\'' if quote.is_none() => quote = Some(character),
            _ if quote.is_none() && is_separator(character) => break,
            _ => flag.push(character),
        }
    }
    (flag, characters.as_str())
}

fn takes_heredocs(instruction: &Instruction) -> bool {
    matches!(instruction.keyword.as_str(), "RUN" | "COPY" | "ADD" | "ONBUILD")
        && serde_json::from_str::<Vec<String>>(&instruction.arguments).is_err()
}

/// Older parsers ignore whatever follows the array, so they would read a heredoc's body as instructions.
fn starts_with_json_array(arguments: &str) -> bool {
    arguments.starts_with('[') && IgnoredAny::deserialize(&mut serde_json::Deserializer::from_str(arguments)).is_ok()
}

/// Consumes the bodies of the heredocs that `joined` opens, and says whether there were any.
fn skip_heredocs<'a>(joined: &str, lines: &mut impl Iterator<Item = &'a str>) -> Result<bool, String> {
    let heredocs = heredoc::opened_by(joined)?;
    for heredoc in &heredocs {
        if !lines.any(|line| heredoc.ends_at(line)) {
            return Err(format!(
                "the heredoc never ends; close it with a line of only {}, and no space around it",
                excerpt(&heredoc.name)
            ));
        }
    }
    Ok(!heredocs.is_empty())
}
