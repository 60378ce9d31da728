//! The commands that show or change a setting. Each returns the text to show.

use anyhow::{Result, bail, ensure};

use super::ChatLoop;
use super::command::THINKING;
use crate::commands::reply_settings::ReplySettings;
use crate::failure::with_advice;

impl ChatLoop<'_> {
    /// `/system`
    pub(super) fn system(&mut self, text: &str) -> Result<String> {
        if !text.is_empty() {
            let text = Some(text).filter(|text| !text.eq_ignore_ascii_case("off"));
            let changed = self.runner.edit(|own, observer| own.set_system(text, observer));
            changed.map_err(|error| with_advice(error, self.runner.model))?;
            self.warn_of_pending();
        }
        Ok(match self.runner.conversation.system_text() {
            Some(text) => format!("system: {text}"),
            None => "there is no system text".into(),
        })
    }

    /// `/think`
    pub(super) fn think(&mut self, word: &str) -> Result<String> {
        ensure!(self.runner.model.tokenizer()?.can_think(), "this model does not think");
        let change = match word.to_ascii_lowercase().as_str() {
            "" => None,
            "on" | "true" => Some((true, None)),
            "off" | "false" | "none" => Some((false, None)),
            effort if THINKING.contains(&effort) => Some((true, Some(effort.to_owned()))),
            _ => bail!("/think takes one of {}", THINKING.join(", ")),
        };
        if let Some((thinks, effort)) = change {
            self.runner
                .edit(|own, observer| own.set_thinking(thinks, effort.as_deref(), observer))
                .map_err(|error| with_advice(error, self.runner.model))?;
            self.warn_of_pending();
        }
        let conversation = &self.runner.conversation;
        Ok(match (conversation.thinks(), conversation.thinking_effort()) {
            (_, Some(effort)) => format!("thinking is on, at {effort} effort"),
            (Some(true), _) => "thinking is on".into(),
            (Some(false), _) => "thinking is off; /think on turns it on".into(),
            (None, _) => {
                "the model's template decides on thinking; /think on or off sets it".into()
            }
        })
    }

    /// `/set`
    pub(super) fn set(&mut self, text: &str) -> Result<String> {
        let words = text.split(|c: char| c.is_whitespace() || c == '=');
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        // Ollama has this word before the name.
        let (name, value) = match words.strip_prefix(&["parameter"]).unwrap_or(&words) {
            [] => (None, None),
            ["system", ..] => bail!("/system sets the system text"),
            ["think" | "nothink", ..] => bail!("/think sets whether the model thinks"),
            [name] => (Some(ReplySettings::name(name)?), None),
            [name, value] => (Some(ReplySettings::name(name)?), Some(value)),
            _ => bail!("/set takes a name and a value, as in /set temp 0.7"),
        };
        if let Some((name, value)) = name.zip(value) {
            self.runner.settings.set(name, value)?;
        }
        let values = self.runner.settings.values(self.runner.conversation.is_raw());
        let shown = values.filter(|(own, _)| name.is_none_or(|name| name == *own));
        let width = name.map_or(18, str::len);
        Ok(Vec::from_iter(shown.map(|(name, value)| format!("{name:width$} {value}"))).join("\n"))
    }
}
