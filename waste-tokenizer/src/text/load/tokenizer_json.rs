//! Hugging Face's `tokenizer.json`, for byte-level BPE. Whatever else would change the ids is
//! refused by name.

mod tables;

use std::path::Path;

use hashbrown::HashMap;
use serde::Deserialize;
use serde_json::Value;

use self::tables::{Entries, Pairs, Spelling};
use super::{Config, LoadedVocabulary, read_json};
use crate::text::bpe::{Bpe, Merges};
use crate::text::controls::Controls;
use crate::text::encoder::Encoder;
use crate::text::split::{GPT2_PATTERN, Splitter};
use crate::text::vocab::{Strings, Vocab};
use crate::{Error, Result};

/// The most ids below the highest that may be unused.
const MAX_UNUSED_IDS: usize = 1 << 16;
const MAX_SPLITTERS: usize = 8;

#[derive(Deserialize)]
struct File<M> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    decoder: Value,
    model: M,
}

#[derive(Deserialize)]
struct AddedToken {
    id: u32,
    content: String,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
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

pub(super) fn read(path: &Path, config: &Config) -> Result<LoadedVocabulary> {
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
    let splitters = splitters(&file.pre_tokenizer).map_err(unsupported)?;

    let added = file.added_tokens.into_iter().map(|token| (token.id, token.content));
    let mut added: Vec<_> = added.chain(config.added_tokens()).collect();
    added.sort();
    added.dedup();
    let controls = Controls::new(&added).map_err(damaged)?;

    let Model { vocab, merges, ignore_merges, .. } = file.model;
    let tokens = tokens_by_id(vocab, &added).map_err(damaged)?;
    let vocab = Vocab::new(tokens, |id| controls.contains(id));
    let merges = rank_merges(merges, &vocab, &controls, ignore_merges).map_err(damaged)?;
    let [bos, eos] = [config.bos_token(), config.eos_token()]
        .map(|name| name.and_then(|name| controls.id(name)));
    let bpe = Bpe::new(vocab, merges);
    Ok(LoadedVocabulary {
        unnamed: 0,
        encoder: Encoder { bpe, controls, splitters, cuts_long_runs: false },
        bos,
        eos,
    })
}

fn check_options(file: &File<Model>) -> Result<(), String> {
    if !file.normalizer.is_null() {
        return Err(format!("the normalizer {}", file.normalizer["type"]));
    }
    if !file.decoder.is_null() && file.decoder["type"] != "ByteLevel" {
        return Err(format!("the decoder {}", file.decoder["type"]));
    }
    if let Some(token) = file.added_tokens.iter().find(|t| t.single_word || t.lstrip || t.rstrip) {
        return Err(format!("single_word, lstrip or rstrip on the token {}", token.content));
    }
    let is_set = |affix: &Option<String>| affix.as_ref().is_some_and(|affix| !affix.is_empty());
    let options = [
        ("dropout", file.model.dropout.is_some_and(|share| share > 0.0)),
        ("continuing_subword_prefix", is_set(&file.model.continuing_subword_prefix)),
        ("end_of_word_suffix", is_set(&file.model.end_of_word_suffix)),
    ];
    options.iter().find(|(_, set)| *set).map_or(Ok(()), |(name, _)| Err(format!("model.{name}")))
}

fn splitters(pre_tokenizer: &Value) -> Result<Vec<Splitter>, String> {
    let steps = pre_tokenizer["pretokenizers"].as_array().map(Vec::as_slice);
    let steps = steps.unwrap_or(std::slice::from_ref(pre_tokenizer));
    let Some((last, earlier)) = steps.split_last().filter(|(last, _)| last["type"] == "ByteLevel")
    else {
        return Err("a pre_tokenizer that does not end with ByteLevel".into());
    };
    if last["add_prefix_space"] == true {
        return Err("pre_tokenizer.add_prefix_space".into());
    }
    if steps.len() > MAX_SPLITTERS {
        return Err(format!("more than {MAX_SPLITTERS} pre-tokenizers"));
    }
    let patterns =
        earlier.iter().map(|step| pattern(step).ok_or_else(|| format!("the pre-tokenizer {step}")));
    let built_in = (last["use_regex"] != false).then_some(Ok(GPT2_PATTERN));
    patterns.chain(built_in).map(|pattern| Splitter::new(pattern?)).collect()
}

fn pattern(step: &Value) -> Option<&str> {
    let inverted = step["invert"] == true;
    match (step["type"].as_str()?, step["behavior"].as_str()) {
        ("Digits", _) if step["individual_digits"] == true => Some(r"\p{N}"),
        ("Digits", _) => Some(r"\p{N}+"),
        ("Split", Some("Isolated")) => step["pattern"]["Regex"].as_str(),
        // This keeps the matches alone, and the usual patterns match every character.
        ("Split", Some("Removed")) if inverted => {
            step["pattern"]["Regex"].as_str().filter(|pattern| pattern.ends_with(r"|\s+"))
        }
        _ => None,
    }
}

fn tokens_by_id(entries: Entries, added: &[(u32, String)]) -> Result<Strings, String> {
    let ids = entries.ids.iter().copied().chain(added.iter().map(|&(id, _)| id));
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
    let mut tokens = Strings::default();
    let mut added = added.iter().peekable();
    for (entry, id) in entry_of.into_iter().zip(0..) {
        match (added.next_if(|(added, _)| *added == id), entry) {
            (Some((_, name)), _) => tokens.push(name.bytes()),
            (None, Some(entry)) => tokens.push(Spelling(entries.names.get(entry as usize)).bytes()),
            (None, None) => tokens.push([]),
        }
    }
    Ok(tokens)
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
