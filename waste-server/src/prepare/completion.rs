//! Preparing a prompt that is continued without a chat format.

use waste_model::Image;
use waste_model::tokenizer::Mode;
use waste_model::vision::Picture;

use super::images;
use super::prepared::PreparedRequest;
use super::tokens::{refuse_if_far_too_long, set_prompt, tokenizer_error};
use crate::api::{Completion, Prompt, Result};
use crate::shared::Shared;

/// Fills in the prompt, the images and the echo of `prepared`.
pub(super) fn prepare(
    shared: &Shared,
    completion: Completion,
    prepared: &mut PreparedRequest,
) -> Result<()> {
    let sources = completion.images.iter().enumerate();
    let pictures = images::decode(shared, sources.map(|(i, url)| (format!("images[{i}]"), url)))?;
    let prompt = match completion.prompt {
        Prompt::Text(text) => encode(shared, &text, &pictures)?,
        Prompt::Tokens(ids) => ids,
    };
    set_prompt(shared, prepared, "prompt", &prompt, pictures)?;
    if completion.echo {
        prepared.echo = shared.tokenizer().decode(&prepared.prompt);
    }
    Ok(())
}

/// The tokens of the markup for `pictures`, followed by those of `text`.
fn encode(shared: &Shared, text: &str, pictures: &[Picture]) -> Result<Vec<u32>> {
    refuse_if_far_too_long(shared, "prompt", &[text])?;
    let markup: String = pictures.iter().map(|picture| Image::markup_for(picture.size())).collect();
    let encode = |text, mode| {
        shared.tokenizer().encode(text, mode).map_err(|error| tokenizer_error("prompt", error))
    };
    Ok([encode(&markup, Mode::Markup)?, encode(text, Mode::Text)?].concat())
}
