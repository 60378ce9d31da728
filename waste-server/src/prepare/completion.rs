//! Preparing prompts that are continued without a chat format.

use waste_model::Image;
use waste_model::tokenizer::Mode;

use super::infill::Infill;
use super::overflow::{refuse_if_far_too_long, too_long};
use super::prepared::PreparedRequest;
use super::tokens::{encode_up_to, set_prompt};
use super::{MAX_CHOICES, images};
use crate::api::{Completion, Prompt, Result, invalid, unsupported};
use crate::shared::Shared;

/// Fills in the prompts of `prepared`, and whether its replies repeat them.
pub(super) fn prepare(
    shared: &Shared,
    completion: Completion,
    prepared: &mut PreparedRequest,
) -> Result<()> {
    refuse_combinations(&completion, prepared.choices)?;
    let Completion { prompts, images, echo, suffix, parse_special } = completion;
    let parse_special = parse_special.unwrap_or(shared.settings.parse_special);
    let mode = if parse_special { Mode::Markup } else { Mode::Text };
    let suffix = match suffix.filter(|suffix| !suffix.is_empty()) {
        Some(text) => Some((infill(shared)?, encode(shared, "suffix", &text, mode)?)),
        None => None,
    };
    prepared.echo = echo;
    prepared.stop_ids.extend(suffix.iter().flat_map(|(infill, _)| &infill.stop_ids));

    let sources = images.iter().enumerate();
    let mut pictures =
        images::decode(shared, sources.map(|(i, url)| (format!("images[{i}]"), url)))?;
    let markup: String = pictures.iter().map(|picture| Image::markup_for(picture.size())).collect();
    let (is_list, limit) = (prompts.len() > 1, shared.limits.prompt_tokens());
    for (index, prompt) in prompts.into_iter().enumerate() {
        let param = if is_list { format!("prompt[{index}]") } else { "prompt".into() };
        let mut ids = match prompt {
            Prompt::Text(text) => {
                let markup = encode(shared, &param, &markup, Mode::Markup)?;
                [markup, encode(shared, &param, &text, mode)?].concat()
            }
            Prompt::Tokens(ids) => ids,
        };
        if let Some((infill, suffix)) = &suffix {
            ids = infill.prompt(&ids, suffix);
        }
        set_prompt(shared, prepared, &param, &ids, std::mem::take(&mut pictures))?;
        if prepared.prompt_tokens() > limit {
            return Err(invalid("prompt", format!("has more than {limit} tokens in all")));
        }
    }
    Ok(())
}

/// Refuses fields that cannot go together, in a request for so many `choices` to each prompt.
fn refuse_combinations(completion: &Completion, choices: usize) -> Result<()> {
    let Completion { prompts, images, echo, suffix, .. } = completion;
    if prompts.len() * choices > MAX_CHOICES {
        let reason = format!("the prompts times `n` are over the limit of {MAX_CHOICES} replies");
        Err(invalid("prompt", reason))
    } else if prompts.len() > 1 && !images.is_empty() {
        Err(invalid("images", "cannot go with a list of several prompts"))
    } else if *echo && suffix.as_ref().is_some_and(|suffix| !suffix.is_empty()) {
        Err(invalid("echo", "cannot go with `suffix`"))
    } else {
        Ok(())
    }
}

fn infill(shared: &Shared) -> Result<Infill> {
    Infill::of(shared.tokenizer())
        .ok_or_else(|| unsupported("suffix", "this model has no tokens for filling in the middle"))
}

fn encode(shared: &Shared, param: &str, text: &str, mode: Mode) -> Result<Vec<u32>> {
    let limit = shared.request_memory.far_too_many_tokens();
    if let Some(ids) = encode_up_to(shared, param, text, mode, limit)? {
        return Ok(ids);
    }
    refuse_if_far_too_long(shared, param, &[text], mode)?;
    Err(too_long(shared, param, limit, false))
}
