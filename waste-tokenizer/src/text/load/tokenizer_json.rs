//! Hugging Face's `tokenizer.json`, for byte-level BPE. Whatever else would change the ids is
//! refused by name.

mod added;
mod steps;
mod tables;

use std::path::Path;

use hashbrown::HashMap;
use serde::Deserialize;
use serde_json::Value;

use self::added::ListedToken;
use self::tables::{Entries, Pairs, Spelling};
use super::{BuiltInTemplate, Config, LoadedVocabulary, read_json};
use crate::text::added::{AddedToken, AddedTokens};
use crate::text::bpe::{Bpe, Merges};
use crate::text::controls::Controls;
use crate::text::encoder::Encoder;
use crate::text::vocab::{Strings, Vocab};
use crate::{Error, Result};

/// The most ids below the highest that may be unused.
const MAX_UNUSED_IDS: usize = 1 << 16;

#[derive(Deserialize)]
struct File<M> {
    #[serde(default)]
    added_tokens: Vec<ListedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    decoder: Value,
    model: M,
}

#[derive(Deserialize)]
struct ModelKind {
    #[serde(rename = "type")]
    kind: Option<String>,
}

#[derive(Deserialize)]
struct Model {
    dropout: Option<f32>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    #[serde(default)]
    ignore_merges: bool,
    vocab: Entries,
    merges: Pairs,
}

/// `chat_text` is the source of the model's chat formats.
pub(super) fn read(
    path: &Path,
    config: &Config,
    chat_text: &str,
    built_in_template: BuiltInTemplate,
) -> Result<LoadedVocabulary> {
    let unsupported = |what: String| Error::unsupported(path, what);
    let damaged = |reason: String| Error::damaged(path, reason);
    let file: File<Model> = read_json(path).map_err(|error| {
        // Other kinds of model have other fields, which is not damage.
        match read_json::<File<ModelKind>>(path).map(|file| file.model.kind) {
            Ok(Some(kind)) if kind != "BPE" => unsupported(format!("the model type {kind}")),
            _ => error,
        }
    })?;
    check_options(&file).map_err(unsupported)?;
    let normalizer = steps::normalizer(&file.normalizer).map_err(unsupported)?;
    let pre_tokenizers = steps::pre_tokenizers(&file.pre_tokenizer).map_err(unsupported)?;

    let mut added = added::resolve(file.added_tokens, config).map_err(damaged)?;
    let built_in = built_in_template(&|name| added.iter().any(|token| token.name == name));
    let chat_text = [chat_text, built_in.unwrap_or_default()].concat();
    added::promote_chat_markers(&mut added, &chat_text).map_err(damaged)?;
    let controls = added.iter().filter(|token| token.is_control);
    let controls: Vec<_> = controls.map(|token| (token.id, token.name.clone())).collect();
    let controls = Controls::new(&controls).map_err(damaged)?;

    let Model { vocab, merges, ignore_merges, .. } = file.model;
    let (tokens, named_only) = tokens_by_id(vocab, &added).map_err(damaged)?;
    let is_named_only = |id: u32| named_only.binary_search(&id).is_ok();
    // A fine-tune may add tokens, such as one for padding, without adding rows for them.
    let min_rows = (0..tokens.len())
        .rfind(|&id| !tokens.get(id).is_empty() && !is_named_only(id as u32))
        .map_or(0, |id| id + 1);
    let vocab = Vocab::new(tokens, is_named_only);
    let merges = rank_merges(merges, &vocab, &controls, ignore_merges).map_err(damaged)?;
    let [bos, eos] = [config.bos_token(), config.eos_token()]
        .map(|name| name.and_then(|name| controls.id(name)));
    let bpe = Bpe::new(vocab, merges);
    let added = AddedTokens::new(added, normalizer).map_err(damaged)?;
    let encoder = Encoder { bpe, controls, added, pre_tokenizers, cuts_long_runs: false };
    Ok(LoadedVocabulary { encoder, bos, eos, min_rows })
}

fn check_options(file: &File<Model>) -> Result<(), String> {
    if !file.decoder.is_null() && file.decoder["type"] != "ByteLevel" {
        return Err(format!("the decoder {}", file.decoder["type"]));
    }
    let is_set = |affix: &Option<String>| affix.as_ref().is_some_and(|affix| !affix.is_empty());
    let options = [
        ("dropout", file.model.dropout.is_some_and(|share| share > 0.0)),
        ("continuing_subword_prefix", is_set(&file.model.continuing_subword_prefix)),
        ("end_of_word_suffix", is_set(&file.model.end_of_word_suffix)),
    ];
    options.iter().find(|(_, set)| *set).map_or(Ok(()), |(name, _)| Err(format!("model.{name}")))
}

/// Returns each token's bytes, and the ascending ids of the tokens that no merge may produce. Those
/// are the added ones, except for words that the model's own vocabulary has too.
fn tokens_by_id(entries: Entries, added: &[AddedToken]) -> Result<(Strings, Vec<u32>), String> {
    let ids = entries.ids.iter().copied().chain(added.iter().map(|token| token.id));
    let highest = ids.max().ok_or("the vocabulary is empty")? as usize;
    let count = entries.ids.len() + added.len();
    if highest >= count + MAX_UNUSED_IDS {
        return Err(format!("the id {highest} is out of range for {count} tokens"));
    }
    let mut entry_of = vec![None; highest + 1];
    for (&id, entry) in entries.ids.iter().zip(0u32..) {
        if entry_of[id as usize].replace(entry).is_some() {
            return Err(format!("two tokens have the id {id}"));
        }
    }
    let (mut tokens, mut named_only) = (Strings::default(), Vec::new());
    let mut added = added.iter().peekable();
    for (entry, id) in entry_of.into_iter().zip(0..) {
        let spelling = entry.map(|entry| Spelling(entries.names.get(entry as usize)));
        let is_named_only = |token: &&AddedToken| {
            token.is_control || !spelling.as_ref().is_some_and(Spelling::is_byte_level)
        };
        match (added.next_if(|token| token.id == id).filter(is_named_only), spelling) {
            (Some(token), _) => {
                tokens.push(token.name.bytes());
                named_only.push(id);
            }
            (None, Some(spelling)) => tokens.push(spelling.bytes()),
            (None, None) => tokens.push([]),
        }
    }
    Ok((tokens, named_only))
}

fn rank_merges(
    Pairs(halves): Pairs,
    vocab: &Vocab,
    controls: &Controls,
    whole_first: bool,
) -> Result<Merges, String> {
    let count = halves.len() / 2;
    let (mut ranks, mut results) = (HashMap::with_capacity(count), Vec::with_capacity(count));
    let mut joined = Vec::new();
    for merge in 0..count {
        joined.clear();
        joined.extend(Spelling(halves.get(2 * merge)).bytes());
        let middle = joined.len();
        joined.extend(Spelling(halves.get(2 * merge + 1)).bytes());
        let parts = [&joined[..middle], &joined[middle..], &joined[..]];
        let is_control =
            |part: &&[u8]| str::from_utf8(part).is_ok_and(|p| controls.id(p).is_some());
        if let [Some(left), Some(right), Some(result)] = parts.map(|part| vocab.find(part)) {
            ranks.insert((left, right), results.len() as u32);
            results.push(result);
        } else if !parts.iter().any(is_control) {
            return Err(format!("merge {merge} uses a token that is not in the vocabulary"));
        }
    }
    Ok(Merges::Listed { ranks, results, whole_first })
}
