//! Guessing the next tokens from what followed the last ones before.

/// Matches are not told apart beyond this length.
pub(super) const LONGEST: usize = 24;

/// Appends `count` tokens at most to `guess`, and gives the length of the match that they follow.
/// That is the longest earlier occurrence of the end of `tokens`, and of several the latest.
pub(super) fn continuation(tokens: &[u32], count: usize, guess: &mut Vec<u32>) -> usize {
    let mut best = (0, 0);
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let matched = pairs.take(LONGEST).take_while(|(a, b)| a == b).count();
        if matched > best.0 {
            best = (matched, end);
        }
        if matched == LONGEST {
            break;
        }
    }
    if best.0 > 0 {
        // What reaches the end of the text goes on as it has begun.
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
        ];
        for (tokens, matched, expected) in cases {
            let mut guess = Vec::new();
            assert_eq!((continuation(tokens, 3, &mut guess), &*guess), (matched, expected));
        }
    }
}
