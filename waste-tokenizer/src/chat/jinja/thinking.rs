//! Tells a template whether and how hard the model is to think, in the template's own variables.

use serde_json::{Map, Value};

use super::Template;
use crate::chat::{ChatOptions, Effort, Message, Renderer, Turns, probe_options};
use crate::text::Encoder;

/// The variables that templates use as their thinking switch.
pub(crate) const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
/// The variable that templates take the effort from.
pub(crate) const EFFORT: &str = "reasoning_effort";

/// What trial renderings show of a template's thinking.
pub(super) struct ThinkingSupport {
    efforts: Vec<Effort>,
    /// Whether it fails if its switch is off.
    refuses_off: bool,
}

impl Template {
    /// Returns the variables for the switch and the effort of `options`.
    pub(super) fn thinking_variables(
        &self,
        encoder: &Encoder,
        options: &ChatOptions,
    ) -> Map<String, Value> {
        let mut variables = Map::new();
        let Some(is_on) = options.thinking.or(options.effort.map(Effort::thinks)) else {
            return variables;
        };
        let support = self.thinking.get_or_init(|| self.probe_thinking(encoder));
        // An effort asks for the nearest that the model can do, whereas a switch may be refused.
        if is_on || options.thinking.is_some() || !support.refuses_off {
            let names = SWITCHES.into_iter().filter(|name| self.source.has_name(name));
            variables.extend(names.map(|name| (name.to_owned(), is_on.into())));
        }
        // A switch among the caller's own variables has only the effect that it has in Python.
        let is_variable = SWITCHES.iter().any(|name| options.variables.contains_key(*name));
        let effort = match is_on || is_variable {
            true => options.effort.filter(|effort| effort.thinks()),
            false => Some(Effort::None),
        };
        let effort = effort.and_then(|effort| effort.nearest(&support.efforts));
        variables.extend(effort.map(|effort| (EFFORT.to_owned(), effort.as_str().into())));
        variables
    }

    /// Returns the efforts that the template accepts, from the lowest.
    pub(super) fn accepted_efforts(&self, encoder: &Encoder) -> Vec<Effort> {
        let support = self.thinking.get_or_init(|| self.probe_thinking(encoder));
        Effort::LEVELS.into_iter().filter(|effort| support.efforts.contains(effort)).collect()
    }

    fn probe_thinking(&self, encoder: &Encoder) -> ThinkingSupport {
        let render = |is_on: bool, effort: Option<&str>| {
            let switch = |options: ChatOptions, name| options.variable(name, is_on.into());
            let mut options = SWITCHES.into_iter().fold(probe_options(), switch);
            options.variables.extend(effort.map(|word| (EFFORT.to_owned(), word.into())));
            let (messages, options) = (&[Message::user("Hello")], &options);
            self.render(encoder, &Turns { after_reply: false, messages, options }).ok()
        };
        let (mut efforts, mut prompts) = (Vec::new(), Vec::new());
        if self.source.has_name(EFFORT) {
            for effort in Effort::LEVELS.into_iter().filter(|e| self.source.quotes(e.as_str())) {
                let prompt = render(true, Some(effort.as_str()));
                efforts.extend(prompt.is_some().then_some(effort));
                prompts.extend(prompt);
            }
            // A template that prints any word, or has a level for all the words that it does not
            // know, takes OpenAI's three.
            if render(true, Some("unheard")).is_some_and(|prompt| !prompts.contains(&prompt)) {
                efforts.extend([Effort::Low, Effort::Medium, Effort::High]);
            }
        }
        ThinkingSupport { efforts, refuses_off: render(false, None).is_none() }
    }
}
