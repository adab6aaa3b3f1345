//! Suggestions for misspelt names.

/// The candidate that `word` is most likely a misspelling of.
fn closest<'a>(word: &str, candidates: &[&'a str]) -> Option<&'a str> {
    let word = word.to_ascii_lowercase();
    let distance = |candidate: &str| match word.len() >= 3 && candidate.starts_with(&word) {
        true => 1,
        false => edit_distance(&word.as_bytes()[..word.len().min(64)], candidate.as_bytes()),
    };
    let (best, candidate) = candidates.iter().map(|candidate| (distance(candidate), *candidate)).min()?;
    (best <= 2 && best < candidate.len()).then_some(candidate)
}

fn edit_distance(from: &[u8], to: &[u8]) -> usize {
    let mut row: Vec<usize> = (0..=to.len()).collect();
    for (done, a) in from.iter().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], done + 1);
        for (index, b) in to.iter().enumerate() {
            let best = (diagonal + usize::from(a != b)).min(row[index] + 1).min(row[index + 1] + 1);
            diagonal = std::mem::replace(&mut row[index + 1], best);
        }
    }
    row[to.len()]
}

/// The remedy for an unknown `word`: the name that was probably meant, or else all of them.
pub(super) fn suggestion(word: &str, candidates: &[&str]) -> String {
    match closest(word, candidates) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None => format!("use one of {}", candidates[..candidates.len().min(20)].join(", ")),
    }
}
