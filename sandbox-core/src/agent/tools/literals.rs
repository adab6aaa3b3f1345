//! Finds plain strings that every match of a regex must contain.
//!
//! The `grep` of an image knows only part of the syntax that models write, and each `grep` another part. So it is
//! only asked which files hold these strings, and the regex itself is matched on our side.

use regex_syntax::hir::{Hir, HirKind};

const MOST_LITERALS: usize = 32;

/// Returns strings of which each match holds at least one, or `None` if the pattern gives no such certainty.
pub(super) fn required(pattern: &str, ignore_case: bool) -> Option<Vec<String>> {
    let parsed = regex_syntax::ParserBuilder::new().utf8(false).build().parse(pattern).ok()?;
    let literals = of(&parsed)?;
    // Without a locale, `grep -i` folds only ASCII.
    (!ignore_case || literals.iter().all(|literal| literal.is_ascii())).then_some(literals)
}

fn of(pattern: &Hir) -> Option<Vec<String>> {
    match pattern.kind() {
        HirKind::Literal(literal) => {
            let text = str::from_utf8(&literal.0).ok()?;
            (!text.contains(['\n', '\0'])).then(|| vec![text.to_owned()])
        }
        HirKind::Capture(group) => of(&group.sub),
        HirKind::Repetition(repeated) if repeated.min > 0 => of(&repeated.sub),
        HirKind::Concat(parts) => {
            parts.iter().filter_map(of).max_by_key(|literals| literals.iter().map(String::len).min())
        }
        HirKind::Alternation(choices) => {
            let literals = choices.iter().map(of).collect::<Option<Vec<_>>>()?.concat();
            (literals.len() <= MOST_LITERALS).then_some(literals)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_telling_strings_are_chosen() {
        assert_eq!(required(r"\bfn\s+parse_\w+", false).unwrap(), ["parse_"]);
        assert_eq!(required(r"(TODO|FIXME):?", false).unwrap(), ["TODO", "FIXME"]);
        for open_ended in [r"\d{3}", r"(abc)?", r"abc|\d", r"(?i)abc", ""] {
            assert_eq!(required(open_ended, false), None, "{open_ended}");
        }
        assert_eq!(required("привет", true), None);
    }

    #[test]
    fn no_matching_line_is_ruled_out() {
        let pieces = ["a", "b", "ab", "(", ")", "|", "*", "+", "?", r"\d", r"\b", "[ab]", "{0,2}", "^", "1"];
        let mut random = fastrand::Rng::with_seed(7);
        let mut matched = 0;
        for _ in 0..1500 {
            let pattern: String = (0..random.usize(1..7)).map(|_| random.choice(pieces).unwrap()).collect();
            let (Some(literals), Ok(regex)) = (required(&pattern, false), regex::Regex::new(&pattern)) else {
                continue;
            };
            for _ in 0..20 {
                let line: String =
                    (0..random.usize(..7)).map(|_| random.choice(['a', 'b', '1', ' ']).unwrap()).collect();
                if regex.is_match(&line) {
                    matched += 1;
                    assert!(literals.iter().any(|literal| line.contains(literal)), "{pattern} on {line:?}");
                }
            }
        }
        assert!(matched > 1000, "only {matched} lines matched");
    }
}
