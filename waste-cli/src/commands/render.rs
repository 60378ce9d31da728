//! The `waste render` command.

use anyhow::Result;
use serde_json::{Value, json};
use waste_model::tokenizer::{Error, Mode, Request, Tokenizer};

use crate::args::TextArgs;
use crate::failure::usage;
use crate::input::{Newlines, Text};
use crate::{models, output};

pub fn render(TextArgs { shared: flags, text }: &TextArgs) -> Result<()> {
    let text = Text::open("request", text.as_deref(), flags.file.as_deref(), Newlines::Exact)
        .map_err(|error| models::blame_missing(error, "render", flags, text.as_deref()))?;
    let json: Value = serde_json::from_str(&text.into_whole()?)
        .map_err(|cause| usage(format_args!("the request is not valid JSON: {cause}")))?;
    let mut request = Request::new(&json).placeholders(true);
    let blocks: Option<Vec<String>> = serde_json::from_value(json["image_prompts"].clone())
        .map_err(|_| usage("image_prompts: must be a list of strings"))?;
    if let Some(blocks) = blocks {
        request = request.images(blocks);
    }
    let tokenizer = Tokenizer::open(models::folder(&flags.model, flags)?)?;
    let prompt = tokenizer.render(&request).map_err(|error| match error {
        Error::Request { .. } => usage(error),
        other => other.into(),
    })?;
    if !flags.json {
        return output::line(prompt.text());
    }
    let segments = prompt.segments().iter();
    let segments = segments.map(|s| json!({ "text": s.text, "markup": s.mode == Mode::Markup }));
    output::line(json!({ "segments": segments.collect::<Value>(), "ids": prompt.ids() }))
}
