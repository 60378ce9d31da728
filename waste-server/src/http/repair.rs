//! Repairing the characters in a body that a client has cut in two.
//!
//! A client that shortens a tool's output may leave half of a surrogate pair, or the first bytes of a
//! character. It then sends that text again at every turn, so each such place becomes U+FFFD.

/// Text with more damaged places than this is in another encoding, and is left to be refused.
const MAX_DAMAGED_PLACES: usize = 256;

/// Repairs the text of a JSON body.
pub(super) fn characters(mut json: Vec<u8>) -> Vec<u8> {
    let damaged = json.utf8_chunks().filter(|chunk| !chunk.invalid().is_empty()).count();
    if (1..=MAX_DAMAGED_PLACES).contains(&damaged) {
        let mut repaired = Vec::with_capacity(json.len() + 2 * damaged);
        for chunk in json.utf8_chunks() {
            repaired.extend(chunk.valid().bytes());
            repaired.extend(if chunk.invalid().is_empty() { "" } else { "\u{fffd}" }.bytes());
        }
        json = repaired;
    }
    replace_lone_surrogates(&mut json);
    json
}

fn replace_lone_surrogates(json: &mut [u8]) {
    const REPLACEMENT: &[u8] = br"\ufffd";
    let (mut at, len) = (0, REPLACEMENT.len());
    while let Some(offset) = json.get(at..).and_then(|rest| rest.iter().position(|&b| b == b'\\')) {
        at += offset;
        at += match (escaped_unit(json, at), escaped_unit(json, at + len)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => 2 * len,
            (Some(0xd800..=0xdfff), _) => {
                json[at..at + len].copy_from_slice(REPLACEMENT);
                len
            }
            // The escaped character may be another backslash.
            _ => 2,
        };
    }
}

/// The UTF-16 code unit of the `\u` escape at the position `at`, if there is one.
fn escaped_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + 6)?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_broken_characters_are_replaced() {
        let cases: [(&[u8], &str); 6] = [
            (br#""a\ud83d""#, "a\u{fffd}"),
            (br#""\uDE00\ud83d\ud83d\ude00""#, "\u{fffd}\u{fffd}😀"),
            (br#""\ud83d\n\u00e9""#, "\u{fffd}\né"),
            (br#""\\ud83d""#, r"\ud83d"),
            (br#""\\\ud83d""#, "\\\u{fffd}"),
            (b"\"\xc3\xa9\xf0\x9f\x98\"", "é\u{fffd}"),
        ];
        for (json, text) in cases {
            let repaired = super::characters(json.into());
            assert_eq!(serde_json::from_slice::<String>(&repaired).unwrap(), text);
        }
        assert_eq!(super::characters(br#""\"#.into()), br#""\"#);
    }
}
