//! `waste tokenize` and `waste detokenize`.

use anyhow::Result;
use serde_json::json;
use waste_model::tokenizer::{Mode, Tokenizer};

use crate::args::{Detokenize, TextArgs, Tokenize};
use crate::input::{self, Newlines, Text};
use crate::{models, output};

pub fn tokenize(args: &Tokenize) -> Result<()> {
    let TextArgs { shared: flags, text } = &args.input;
    let text = Text::open("text", text.as_deref(), flags.file.as_deref(), Newlines::Exact)
        .map_err(|error| models::blame_missing(error, "tokenize", flags, text.as_deref()))?
        .into_whole()?;
    let tokenizer = Tokenizer::open(models::folder(&flags.model, flags)?)?;
    let ids = tokenizer.encode(&text, if args.plain { Mode::Text } else { Mode::Markup })?;
    if flags.json {
        return output::line(json!({ "n": ids.len(), "ids": ids }));
    }
    output::line(ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" "))
}

pub fn detokenize(Detokenize { shared: flags, ids }: &Detokenize) -> Result<()> {
    let text = Text::open("ids", ids.as_deref(), flags.file.as_deref(), Newlines::Exact)
        .map_err(|error| models::blame_missing(error, "detokenize", flags, ids.as_deref()))?
        .into_whole()?;
    let ids = input::ids(&text)?;
    let tokenizer = Tokenizer::open(models::folder(&flags.model, flags)?)?;
    if let Some(id) = ids.iter().find(|&&id| tokenizer.token_bytes(id).is_none()) {
        output::notice(format_args!("warning: ids such as {id} are no token, and add nothing"));
    }
    if flags.json {
        return output::line(json!({ "text": tokenizer.decode(&ids) }));
    }
    let mut bytes = tokenizer.decode_bytes(&ids);
    bytes.push(b'\n');
    output::write(bytes)
}
