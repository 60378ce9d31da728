//! Limits on the parts of a Jinja template that its parser nests without limit.
//!
//! The parser bounds brackets and blocks. But `a + b + c`, a row of filters and a row of `elif` each
//! become a tree as deep as they are long, which the compiler then walks by recursion.

use super::lexer::{Kind, Token, statement};

/// The most operators, filters and words that follow one another in a tag, without a comma between.
const MAX_CHAIN_LENGTH: usize = 1000;
/// The most `elif` tags in a template.
const MAX_ELIF_TAGS: usize = 1000;

/// Fails with a description of the limit that a template exceeds, if it exceeds one. Each operator,
/// filter or word is one link of a chain.
pub(super) fn check(tokens: &[Token]) -> Result<(), String> {
    if (0..tokens.len()).filter(|&at| statement(tokens, at) == Some("elif")).count() > MAX_ELIF_TAGS
    {
        return Err(format!("a chat template with over {MAX_ELIF_TAGS} `elif` tags"));
    }
    // For each open bracket: the links before it, and the most links in any of its items so far.
    let (mut links, mut open) = (0, Vec::<(usize, usize)>::new());
    for token in tokens {
        match (token.kind, token.nesting()) {
            (Kind::Text | Kind::Open | Kind::Close, _) => links = 0,
            (Kind::Literal, _) => {}
            (_, 1) => {
                links += 1;
                open.push((links, links));
            }
            (_, -1) => links = open.pop().map_or(links, |(_, most)| links.max(most)),
            _ if token.text == "," => {
                if let Some((before, most)) = open.last_mut() {
                    (*most, links) = (links.max(*most), *before);
                }
            }
            _ => links += 1,
        }
        if links > MAX_CHAIN_LENGTH {
            return Err(format!(
                "a chat template with over {MAX_CHAIN_LENGTH} words and operators in one expression"
            ));
        }
    }
    Ok(())
}
