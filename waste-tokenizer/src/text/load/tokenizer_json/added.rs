//! The added tokens of `tokenizer.json`, and which of them are control tokens.
//!
//! The flag `special` does not settle that. Releases leave it off markers such as `<think>` and
//! `<tool_call>`, so that decoders keep them, and users' text must not become those either.

use std::collections::BTreeSet;
use std::collections::btree_map::Entry;

use serde::Deserialize;

use crate::text::added::AddedToken;
use crate::text::controls::name_finder;
use crate::text::load::config::{Config, TokenEntry};

/// An item of `added_tokens`.
#[derive(Deserialize)]
pub(super) struct ListedToken {
    id: u32,
    #[serde(flatten)]
    entry: TokenEntry,
}

/// Returns the added tokens by ascending id. Where both files describe one, `config` prevails, as
/// it does in `transformers`.
pub(super) fn resolve(
    listed: Vec<ListedToken>,
    config: &Config,
) -> Result<Vec<AddedToken>, String> {
    let mut entries = config.token_entries().clone();
    for ListedToken { id, entry } in listed {
        match entries.entry(id) {
            Entry::Vacant(place) => _ = place.insert(entry),
            Entry::Occupied(known) if known.get().content != entry.content => {
                return Err(format!("id {id} names two added tokens"));
            }
            Entry::Occupied(known) => {
                let known = known.into_mut();
                known.special = known.special.or(entry.special);
                known.normalized = known.normalized.or(entry.normalized);
                known.single_word = known.single_word.or(entry.single_word);
                known.lstrip = known.lstrip.or(entry.lstrip);
                known.rstrip = known.rstrip.or(entry.rstrip);
            }
        }
    }
    let special_names: BTreeSet<_> = config.special_names().collect();
    let mut tokens = Vec::with_capacity(entries.len());
    for (id, entry) in entries {
        if entry.content.is_empty() {
            return Err(format!("added token {id} has an empty name"));
        }
        let (name, special) = (entry.content, entry.special.unwrap_or(true));
        tokens.push(AddedToken {
            id,
            is_control: special || special_names.contains(&*name) || is_between_bars(&name),
            name,
            normalized: entry.normalized.unwrap_or(!special),
            single_word: entry.single_word.unwrap_or(false),
            lstrip: entry.lstrip.unwrap_or(false),
            rstrip: entry.rstrip.unwrap_or(false),
        });
    }
    Ok(tokens)
}

/// Whether `name` has the form `<|…|>`, with bars of either width.
fn is_between_bars(name: &str) -> bool {
    [("<|", "|>"), ("<｜", "｜>")].iter().any(|(a, z)| name.starts_with(a) && name.ends_with(z))
}

/// Makes a control token of each marker that the chat format spells, and of the other half of each
/// pair of tags, which perhaps only the model writes.
pub(super) fn promote_chat_markers(
    tokens: &mut [AddedToken],
    chat_text: &str,
) -> Result<(), String> {
    // A word, or a run of blanks or signs, may stand in a template by chance.
    let is_marker = |name: &str| {
        name.starts_with(|first: char| !first.is_alphanumeric() && !first.is_whitespace())
            && name.contains(char::is_alphabetic)
    };
    let mut markers: Vec<_> = tokens.iter_mut().filter(|token| is_marker(&token.name)).collect();
    let names: Vec<_> = markers.iter().map(|token| &*token.name).collect();
    let finder = name_finder(names.into_iter())?;
    for text in [chat_text, &chat_text.replace("</", "<"), &chat_text.replace('<', "</")] {
        finder
            .find_iter(text)
            .for_each(|found| markers[found.pattern().as_usize()].is_control = true);
    }
    Ok(())
}
