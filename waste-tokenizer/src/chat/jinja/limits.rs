//! Limits on the parts of a Jinja template that its parser nests without limit.
//!
//! The parser bounds brackets and blocks. But `a + b + c`, a row of filters and a row of `elif` each
//! become a tree as deep as they are long, which the compiler then walks by recursion.

/// The most operators, filters and words that follow one another in a tag, without a comma between.
const MAX_CHAIN_LENGTH: usize = 1000;
/// The most `elif` tags in a template.
const MAX_ELIF_TAGS: usize = 1000;

/// Fails with a description of the limit that `source` exceeds, if it exceeds one.
pub(super) fn check(source: &str) -> Result<(), String> {
    let (mut rest, mut branches) = (source, 0);
    while let Some(start) = rest.find('{') {
        rest = &rest[start + 1..];
        match rest.bytes().next() {
            Some(b'#') => rest = rest[1..].split_once("#}").map_or("", |(_, after)| after),
            Some(b'{') => rest = after_tag(&rest[1..], "}}")?,
            Some(b'%') => {
                let word = first_word(&rest[1..]);
                branches += usize::from(word == "elif");
                rest = after_tag(&rest[1..], "%}")?;
                if word == "raw" {
                    let mut tags = rest.match_indices("{%").map(|(at, _)| &rest[at..]);
                    rest = tags.find(|tag| is_end_of_raw(&tag[2..])).unwrap_or("");
                }
            }
            _ => {}
        }
        if branches > MAX_ELIF_TAGS {
            return Err(format!("a chat template with over {MAX_ELIF_TAGS} `elif` tags"));
        }
    }
    Ok(())
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// The inside of a tag, after the mark that controls white space.
fn trimmed(tag: &str) -> &str {
    tag.strip_prefix(['-', '+']).unwrap_or(tag).trim_ascii_start()
}

fn first_word(tag: &str) -> &str {
    trimmed(tag).split(|c| !is_in_word(c)).next().unwrap_or_default()
}

fn is_end_of_raw(tag: &str) -> bool {
    let end = trimmed(tag).strip_prefix("endraw").map(str::trim_ascii_start);
    end.is_some_and(|end| end.strip_prefix(['-', '+']).unwrap_or(end).starts_with("%}"))
}

/// Checks the chains in one tag, and returns the text after its `end`. Each operator, filter or
/// word is one link of a chain.
fn after_tag<'a>(tag: &'a str, end: &str) -> Result<&'a str, String> {
    // For each open bracket: the links before it, and the most links in any of its items so far.
    let (mut links, mut open) = (0, Vec::<(usize, usize)>::new());
    let (mut characters, mut was_in_word) = (tag.char_indices(), false);
    while let Some((at, character)) = characters.next() {
        if open.is_empty() && tag[at..].starts_with(end) {
            return Ok(&tag[at + end.len()..]);
        }
        match character {
            '"' | '\'' => {
                while let Some((_, inner)) = characters.next().filter(|next| next.1 != character) {
                    if inner == '\\' {
                        characters.next();
                    }
                }
            }
            '(' | '[' | '{' => {
                links += 1;
                open.push((links, links));
            }
            ',' => {
                if let Some((before, most)) = open.last_mut() {
                    (*most, links) = (links.max(*most), *before);
                }
            }
            ')' | ']' | '}' => links = open.pop().map_or(links, |(_, most)| links.max(most)),
            _ if character.is_whitespace() || (was_in_word && is_in_word(character)) => {}
            _ => links += 1,
        }
        was_in_word = is_in_word(character);
        if links > MAX_CHAIN_LENGTH {
            return Err(format!(
                "a chat template with over {MAX_CHAIN_LENGTH} words and operators in one expression"
            ));
        }
    }
    Ok("")
}
