//! Finds the heredocs that an instruction opens.
//!
//! A body that the validator skips and a builder reads as instructions would bypass every rule. So a form on which
//! BuildKit's versions disagree is refused, not guessed at.

use std::str::Chars;

const UNCLEAR_SPACE: &str =
    "builders disagree on `<<` before a space; write a heredoc as `<<EOF`, and a shift as `1<<2`";
const UNCLEAR_VARIABLE: &str = "builders disagree on whether `<<` opens a heredoc beside this `${…}`; \
     move the variable into the heredoc's body or into an instruction of its own";

pub(super) struct Heredoc {
    pub name: String,
    strips_tabs: bool,
}

impl Heredoc {
    pub(super) fn ends_at(&self, line: &str) -> bool {
        self.name == if self.strips_tabs { line.trim_start_matches('\t') } else { line }
    }
}

pub(super) fn opened_by(line: &str) -> Result<Vec<Heredoc>, String> {
    if !line.contains("<<") {
        return Ok(Vec::new());
    }
    let Some(Words { words, has_newer_expansion }) = words(line)? else {
        // With an open quote every builder gives up on the line and finds no heredoc in it.
        return Ok(Vec::new());
    };
    // Newer lexers glue a word that ends in `<<` to the next, and so lose a mark that older ones see.
    if words.windows(2).any(|pair| pair[0].ends_with("<<") && pair[1].contains("<<")) {
        return Err(UNCLEAR_SPACE.into());
    }
    let mut heredocs = Vec::new();
    for word in words {
        let Some(mark) = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<") else { continue };
        if !mark.contains('<') {
            heredocs.push(parse_mark(mark)?);
        }
    }
    if has_newer_expansion && !heredocs.is_empty() {
        return Err(UNCLEAR_VARIABLE.into());
    }
    Ok(heredocs)
}

fn parse_mark(mark: &str) -> Result<Heredoc, String> {
    let (strips_tabs, mark) = mark.strip_prefix('-').map_or((false, mark), |rest| (true, rest));
    if mark.is_empty() {
        return Err(UNCLEAR_SPACE.into());
    }
    let unquoted = ['"', '\''].into_iter().find_map(|quote| mark.strip_prefix(quote)?.strip_suffix(quote));
    let name = unquoted.or_else(|| mark.strip_prefix('\\')).unwrap_or(mark);
    if name.is_empty() || name.contains(['"', '\'', '\\', '$']) {
        return Err("the heredoc's name is not plain; write it as `<<EOF`, `<<'EOF'` or `<<\"EOF\"`".into());
    }
    Ok(Heredoc { name: name.to_owned(), strips_tabs })
}

struct Words<'a> {
    /// With their quotes and escapes.
    words: Vec<&'a str>,
    /// An expansion such as `${a%b}` makes an older lexer give up on the line.
    has_newer_expansion: bool,
}

/// Splits a line at the spaces outside quotes. `None` if a quote stays open.
fn words(line: &str) -> Result<Option<Words<'_>>, String> {
    let mut found = Words { words: Vec::new(), has_newer_expansion: false };
    let mut characters = line.chars();
    let mut start = 0;
    let mut quote = None;
    while let Some(character) = characters.next() {
        let end = line.len() - characters.as_str().len();
        match character {
            _ if quote == Some(character) => quote = None,
            _ if quote == Some('\'') => {}
            '\\' => drop(characters.next()),
            // `$$` is a variable, so its second sign opens nothing.
            '$' if characters.as_str().starts_with('$') => drop(characters.next()),
            '$' if characters.as_str().starts_with('{') => {
                found.has_newer_expansion |= skip_expansion(&mut characters)?
            }
            _ if quote.is_some() => {}
            '"' | '\'' => quote = Some(character),
            _ if character.is_whitespace() => {
                found.words.push(&line[start..end - character.len_utf8()]);
                start = end;
            }
            _ => {}
        }
    }
    found.words.push(&line[start..]);
    found.words.retain(|word| !word.is_empty());
    Ok(quote.is_none().then_some(found))
}

/// Skips `{…}` and says whether it is of a form that only newer lexers know.
fn skip_expansion(characters: &mut Chars<'_>) -> Result<bool, String> {
    let (inside, rest) = characters.as_str()[1..].split_once('}').ok_or(UNCLEAR_VARIABLE)?;
    if inside.contains(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '\\' | '$' | '<')) {
        return Err(UNCLEAR_VARIABLE.into());
    }
    *characters = rest.chars();
    let modifier = inside.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
    let is_named = inside.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    Ok(!(is_named && (modifier.is_empty() || modifier.starts_with(":-") || modifier.starts_with(":+"))))
}
