//! From a calibration text to windows of tokens.

use std::collections::HashSet;
use std::ops::ControlFlow;

use waste_model::probe::BATCH_TOKENS;
use waste_model::tokenizer::{ChatOptions, Error, Message, Mode, Tokenizer};

/// At most this many tokens of a text are used.
const MAX_TOKENS: usize = 32_768;
/// With fewer tokens than this, the moments would be mostly noise.
pub(crate) const MIN_TOKENS: usize = 1024;
/// The number of tokens in a window.
const WINDOW: usize = 512;
/// One window in this many is formatted as a conversation.
const CHAT_EVERY: usize = 4;
/// The number of added windows that have a single token.
///
/// A model treats its first token unlike any other, and all later attention depends on the result.
/// Any token may come first, and the few that start the ordinary windows would not cover that case.
const SINGLE_TOKEN_WINDOWS: usize = 1024;

/// Windows that pass through a layer together, each from an empty state.
#[derive(Default)]
pub(crate) struct Batch {
    /// The length of each window.
    pub windows: Vec<usize>,
    pub ids: Vec<u32>,
}

/// The leading ids of `text`.
pub(crate) fn encode(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>, Error> {
    let mut ids = Vec::new();
    tokenizer.encode_each(text, Mode::Text, |id| {
        ids.push(id);
        if ids.len() < MAX_TOKENS { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    Ok(ids)
}

/// Cuts the ids of a text into windows, and groups those into batches.
pub(crate) fn batches(tokenizer: &Tokenizer, ids: &[u32], vocab: usize) -> Vec<Batch> {
    let window = |(number, ids): (usize, &[u32])| {
        let chat = (number % CHAT_EVERY == 1).then(|| as_chat(tokenizer, ids)).flatten();
        chat.unwrap_or_else(|| ids.to_vec())
    };
    let windows: Vec<_> = ids.chunks(WINDOW).enumerate().map(window).collect();

    // Half come from the text, and half from all over the vocabulary.
    let mut seen = HashSet::new();
    let common = ids.iter().copied().filter(|&id| seen.insert(id)).take(SINGLE_TOKEN_WINDOWS / 2);
    let rare = (0..vocab as u32).step_by(vocab.div_ceil(SINGLE_TOKEN_WINDOWS / 2));
    let singles = common.chain(rare).map(|id| vec![id]);

    let mut batches = Vec::<Batch>::new();
    for window in windows.into_iter().chain(singles) {
        if batches.last().is_none_or(|batch| batch.ids.len() + window.len() > BATCH_TOKENS) {
            batches.push(Batch::default());
        }
        let batch = batches.last_mut().expect("one was just added");
        batch.windows.push(window.len());
        batch.ids.extend(window);
    }
    batches
}

/// Formats the start of a window as a user's turn and the rest as the reply, if the model has a
/// chat format.
fn as_chat(tokenizer: &Tokenizer, ids: &[u32]) -> Option<Vec<u32>> {
    let (question, answer) = ids.split_at(ids.len() / 4);
    let turns =
        [Message::user(tokenizer.decode(question)), Message::assistant(tokenizer.decode(answer))];
    // Today's date would make the container depend on the day.
    let options = ChatOptions::new().generation_prompt(false).date(2025, 1, 1);
    let mut ids = tokenizer.chat().ok()?.render(&turns, &options).ok()?.into_ids();
    ids.truncate(WINDOW);
    Some(ids).filter(|ids| !ids.is_empty())
}
