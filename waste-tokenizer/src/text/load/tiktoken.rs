//! tiktoken rank files, with Kimi's pattern and reserved ids.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;

use super::{LoadedVocabulary, read_json, read_text};
use crate::text::added::{AddedToken, AddedTokens};
use crate::text::bpe::{Bpe, Merges};
use crate::text::controls::Controls;
use crate::text::encoder::Encoder;
use crate::text::normalize::Normalizer;
use crate::text::split::{KIMI_PATTERN, PreTokenizer};
use crate::text::vocab::{Strings, Vocab};
use crate::{Error, Result};

/// The number of control ids that follow the ranks.
const RESERVED: u32 = 256;

pub(super) fn read_specials(path: &Path) -> Result<Vec<(u32, String)>> {
    #[derive(Deserialize)]
    struct Special {
        id: u32,
        text: String,
    }
    let specials: Vec<Special> = read_json(path)?;
    Ok(specials.into_iter().map(|special| (special.id, special.text)).collect())
}

/// `named` are the control tokens that the file `source` lists.
pub(super) fn read(
    path: &Path,
    named: Vec<(u32, String)>,
    source: &Path,
) -> Result<LoadedVocabulary> {
    let mut tokens = parse(&read_text(path)?).map_err(|reason| Error::damaged(path, reason))?;
    let ranks = tokens.len() as u32;
    check_length(path, ranks, &named, source)?;

    let min_rows = named.iter().map(|(id, _)| id + 1).max().unwrap_or(ranks) as usize;
    let names = name_reserved(ranks, named);
    let controls = Controls::new(&names).map_err(|reason| Error::damaged(source, reason))?;
    names.iter().for_each(|(_, name)| tokens.push(name.bytes()));
    let vocab = Vocab::new(tokens, |id| id >= ranks);
    if let Some(byte) = (0..=u8::MAX).find(|&byte| vocab.find(&[byte]).is_none()) {
        let reason = format!("the byte {byte:#04x} has no rank; the file is cut or damaged");
        return Err(Error::damaged(path, reason));
    }
    let added = names.into_iter().map(|(id, name)| AddedToken::control(id, name)).collect();
    let added = AddedTokens::new(added, Normalizer::None).map_err(|r| Error::damaged(source, r))?;
    let split = PreTokenizer::isolate(KIMI_PATTERN).expect("the built-in pattern is valid");
    let bpe = Bpe::new(vocab, Merges::ById);
    let encoder =
        Encoder { bpe, controls, added, pre_tokenizers: vec![split], cuts_long_runs: true };
    Ok(LoadedVocabulary { encoder, bos: Some(ranks), eos: Some(ranks + 2), min_rows })
}

fn parse(text: &str) -> Result<Strings, String> {
    let (mut tokens, mut bytes) = (Strings::default(), Vec::new());
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim_ascii().is_empty()) {
        let mut fields = line.split_ascii_whitespace();
        bytes.clear();
        let token = fields.next().and_then(|token| STANDARD.decode_vec(token, &mut bytes).ok());
        let rank = fields.next().and_then(|rank| rank.parse().ok());
        if token.is_none() || rank != Some(tokens.len()) || fields.next().is_some() {
            return Err(format!(
                "line {number} is not a base64 token and the rank {}; the file is cut or damaged",
                tokens.len()
            ));
        }
        tokens.push(bytes.iter().copied());
    }
    Ok(tokens)
}

/// Checks that the rank file is complete. It records no length, but it must end where the ids of
/// the control tokens begin.
fn check_length(path: &Path, ranks: u32, named: &[(u32, String)], source: &Path) -> Result<()> {
    let source = source.file_name().unwrap_or_default().display();
    for (id, name) in named {
        let slots = if name == "[BOS]" { 1 } else { RESERVED };
        if !(ranks..ranks + slots).contains(id) {
            let cause = if *id < ranks { "" } else { "this file is cut short or " };
            let reason = format!(
                "{ranks} ranks do not fit the id {id} that {source} gives {name}; \
                 {cause}the two belong to different models"
            );
            return Err(Error::damaged(path, reason));
        }
    }
    Ok(())
}

/// Adds the names that Moonshot's tokenizer gives the remaining reserved ids.
fn name_reserved(ranks: u32, mut names: Vec<(u32, String)>) -> Vec<(u32, String)> {
    for id in ranks..ranks + RESERVED {
        if names.iter().all(|&(named, _)| named != id) {
            names.push((id, format!("<|reserved_token_{id}|>")));
        }
    }
    names.sort();
    names.dedup();
    names
}
