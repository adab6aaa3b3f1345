//! The replacement that `edit_file` makes, on bytes, so that the rest of a file is kept whatever its encoding.

use memchr::memmem::Finder;

#[derive(Debug)]
pub(super) struct Edited {
    pub(super) content: Vec<u8>,
    pub(super) first_line: usize,
    pub(super) replacements: usize,
}

pub(super) fn replace(content: &[u8], old: &str, new: &str, all: bool, limit: usize) -> Result<Edited, String> {
    if old.is_empty() {
        return Err("`old_text` is empty. To create a file or replace all of it, use write_file.".into());
    }
    if old == new {
        return Err("`old_text` and `new_text` are the same, so nothing would change.".into());
    }
    // `read_file` does not show carriage returns, so a model cannot be expected to write them.
    let line_ends = memchr::memchr_iter(b'\n', content).count();
    let with_crlf = |text: &str| text.replace("\r\n", "\n").replace('\n', "\r\n");
    let holds = |text: &str| Finder::new(text).find(content).is_some();
    let crlf = (line_ends > 0 && Finder::new("\r\n").find_iter(content).count() == line_ends)
        || (!holds(old) && holds(&with_crlf(old)));
    let spell = |text: &str| if crlf { with_crlf(text) } else { text.to_owned() };
    let (old, new) = (spell(old), spell(new));

    let finder = Finder::new(&old);
    let Some(first) = finder.find(content) else { return Err(not_found(content, &old)) };
    let line_of = |offset: usize| 1 + memchr::memchr_iter(b'\n', &content[..offset]).count();
    if !all && let Some(next) = finder.find(&content[first + 1..]) {
        return Err(format!(
            "`old_text` occurs more than once, first on lines {} and {}. \
             Include more of the surrounding text, or set `replace_all`.",
            line_of(first),
            line_of(first + 1 + next),
        ));
    }
    let (mut edited, mut copied, mut replacements) = (Vec::new(), 0, 0);
    for start in finder.find_iter(content) {
        edited.extend_from_slice(&content[copied..start]);
        edited.extend_from_slice(new.as_bytes());
        (copied, replacements) = (start + old.len(), replacements + 1);
        if edited.len() > limit {
            return Err(format!("The edited file would be larger than {limit} bytes."));
        }
    }
    edited.extend_from_slice(&content[copied..]);
    Ok(Edited { content: edited, first_line: line_of(first), replacements })
}

fn not_found(content: &[u8], old: &str) -> String {
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let wanted = squeezed(old);
    if !wanted.is_empty() && squeezed(&String::from_utf8_lossy(content)).contains(&wanted) {
        "`old_text` is in the file only with different whitespace. Read the lines and copy them exactly.".into()
    } else {
        "`old_text` is not in the file. Read the file and copy the text exactly, without line numbers.".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_match_changes() {
        let edited = replace(b"\xff\nlet a = 1;\n", "a = 1", "a = $0", false, 99).unwrap();
        assert_eq!((&edited.content[..], edited.first_line), (&b"\xff\nlet a = $0;\n"[..], 2));
        assert_eq!(replace(b"a\r\nb\r\n", "a\nb", "a\nx\nb", false, 99).unwrap().content, b"a\r\nx\r\nb\r\n");
        assert_eq!(replace(b"a\r\nb\r\nc\n", "a\nb", "x\ny", false, 99).unwrap().content, b"x\r\ny\r\nc\n");
        let edited = replace(b"a a a", "a", "aa", true, 99).unwrap();
        assert_eq!((&edited.content[..], edited.replacements), (&b"aa aa aa"[..], 3));
    }

    #[test]
    fn a_match_that_is_not_exact_and_unique_is_refused() {
        for (content, old, expected) in [
            ("x\ny\nx\n", "x", "lines 1 and 3"),
            ("aaa", "aa", "more than once"),
            ("\tif a:", "    if a:", "different whitespace"),
            ("abc", "xyz", "not in the file"),
            ("abc", "", "is empty"),
            ("new", "new", "the same"),
        ] {
            let problem = replace(content.as_bytes(), old, "new", false, 99).unwrap_err();
            assert!(problem.contains(expected), "{problem}");
        }
        assert!(replace(b"aaaa", "a", "long", true, 10).unwrap_err().contains("larger"));
    }
}
