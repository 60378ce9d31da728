//! Prompt lookup: guessing the next tokens from what followed an earlier occurrence of the last ones.

/// Matches are not told apart beyond this length.
pub(super) const MAX_MATCH: usize = 24;
/// The most tokens that a small edit takes out or puts in.
const MAX_EDIT: usize = 3;
/// The fewest tokens that must match before an edit for them to count.
const MIN_MATCH_BEFORE_EDIT: usize = 4;

fn common_suffix(a: &[u32], b: &[u32]) -> usize {
    a.iter().rev().zip(b.iter().rev()).take(MAX_MATCH).take_while(|(a, b)| a == b).count()
}

/// How many tokens match at the ends of `a` and `b`. Those before one small edit count too, so that a
/// text which is being corrected is taken up again at once.
fn match_len(a: &[u32], b: &[u32]) -> usize {
    let exact = common_suffix(a, b);
    if exact == 0 {
        return 0;
    }
    let before = |tokens: &[u32], edit: usize| tokens.len().saturating_sub(exact + edit);
    let ends = (0..=MAX_EDIT).flat_map(|out| (0..=MAX_EDIT).map(move |into| (out, into)));
    let ends = ends.map(|(out, into)| (before(a, out), before(b, into)));
    // `a` is a prefix of `b`, so equal ends would only compare a text with itself.
    let earlier = ends.filter(|(i, j)| i < j).map(|(i, j)| common_suffix(&a[..i], &b[..j]));
    (exact + earlier.filter(|&length| length >= MIN_MATCH_BEFORE_EDIT).max().unwrap_or(0))
        .min(MAX_MATCH)
}

/// Appends `count` tokens at most to `guess`, and gives the length of the match that they follow.
/// The match is the longest earlier occurrence of the end of `tokens`. The latest wins a tie.
pub(super) fn continuation(tokens: &[u32], count: usize, guess: &mut Vec<u32>) -> usize {
    let mut best = (0, 0);
    for end in (1..tokens.len()).rev() {
        let matched = match_len(&tokens[..end], tokens);
        if matched > best.0 {
            best = (matched, end);
        }
        if matched == MAX_MATCH {
            break;
        }
    }
    if best.0 > 0 {
        // A guess that reaches the end of the text repeats from its own start.
        guess.extend(tokens[best.1..].iter().cycle().take(count));
    }
    best.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let cases: [(&[u32], usize, &[u32]); _] = [
            (&[1, 2, 3], 0, &[]),
            (&[1, 2, 7, 8, 2, 9, 1, 2], 2, &[7, 8, 2]),
            (&[1, 5, 1, 6, 0, 1], 1, &[6, 0, 1]),
            (&[4, 5, 4, 5], 2, &[4, 5, 4]),
            // With 5 replaced by 0 0, the first 6 is still a better match than the second.
            (&[1, 2, 3, 4, 5, 6, 7, 8, 9, 6, 9, 1, 2, 3, 4, 0, 0, 6], 5, &[7, 8, 9]),
            (&[2, 3, 4, 5, 6, 7, 8, 9, 6, 9, 2, 3, 4, 0, 0, 6], 1, &[9, 2, 3]),
        ];
        for (tokens, matched, expected) in cases {
            let mut guess = Vec::new();
            assert_eq!((continuation(tokens, 3, &mut guess), &*guess), (matched, expected));
        }
    }
}
