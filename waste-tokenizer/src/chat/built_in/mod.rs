//! Jinja templates for models that are released without one. A vocabulary's added tokens say which
//! it needs, so a fine-tune gets that of its base model.
//!
//! DeepSeek-V3.2, V4 and the first V4.1 come with Python encoders instead. Each template here is the
//! settings of one version, followed by `deepseek_turns.jinja`, which writes the conversation.
//!
//! The sections that declare tools and the notes on effort are the words that the models were trained
//! on, and must not change. They are DeepSeek's, from those encoders and from `deepseek-recipe` 0.2.0
//! (MIT licence).

/// What an error calls such a template, in place of a path.
pub(super) const NAME: &str = "the built-in chat template";

/// The tokens that all of DeepSeek's templates write.
const DEEPSEEK: [&str; 7] = [
    "<｜begin▁of▁sentence｜>",
    "<｜end▁of▁sentence｜>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "<think>",
    "</think>",
    "｜DSML｜",
];

macro_rules! joined {
    ($($file:literal),+) => { concat!($(include_str!($file)),+) };
}

/// Each template from the newest to the oldest, with a token that came with its version.
const TEMPLATES: [(&str, &str); 3] = [
    (
        "<｜System｜>",
        joined!("deepseek_v4_1.jinja", "deepseek_v4_shared.jinja", "deepseek_turns.jinja"),
    ),
    (
        "<｜latest_reminder｜>",
        joined!("deepseek_v4.jinja", "deepseek_v4_shared.jinja", "deepseek_turns.jinja"),
    ),
    ("｜DSML｜", joined!("deepseek_v3_2.jinja", "deepseek_turns.jinja")),
];

/// Returns the template for a vocabulary, given whether it has an added token of each name.
pub(crate) fn template(has_token: &dyn Fn(&str) -> bool) -> Option<&'static str> {
    let (_, template) = TEMPLATES.into_iter().find(|(token, _)| has_token(token))?;
    DEEPSEEK.into_iter().all(has_token).then_some(template)
}
