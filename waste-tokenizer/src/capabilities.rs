//! What a request may ask of a model.

use serde_json::{Value, json};

use crate::chat::request::Request;
use crate::chat::{Effort, Prompt};

/// Of the efforts that give the same prompt, the one that comes first here is listed.
const USUAL_FIRST: [Effort; 5] =
    [Effort::High, Effort::Low, Effort::Max, Effort::ExtraHigh, Effort::Medium];

/// What a model's chat format and dialect offer. See [`Tokenizer::capabilities`](crate::Tokenizer::capabilities).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Whether it takes a conversation at all, and not only raw text.
    pub chat: bool,
    /// Whether it takes tools, and its calls of them can be read.
    pub tools: bool,
    /// Whether it can write reasoning before its answer.
    pub thinking: bool,
    /// Whether a request can turn that reasoning on and off.
    pub thinking_switch: bool,
    /// The efforts that it tells apart, from the lowest.
    pub efforts: Vec<Effort>,
}

impl Capabilities {
    /// `efforts` is `None` for a model that cannot think.
    pub(crate) fn probe(
        efforts: Option<Vec<Effort>>,
        render: impl Fn(&Request) -> Option<Prompt>,
    ) -> Self {
        let prompt = |mut request: Value| {
            request["messages"] = json!([{"role": "user", "content": "Hello"}]);
            // A fixed date keeps two prompts alike even across midnight.
            render(&Request::new(&request).date(2026, 1, 1)).map(Prompt::into_ids)
        };
        let at = |effort: Option<Effort>| {
            prompt(json!({"thinking": true, "reasoning_effort": effort.map(Effort::as_str)}))
        };
        let (thinking, accepted) = (efforts.is_some(), efforts.unwrap_or_default());
        let (mut efforts, mut prompts) = (Vec::new(), Vec::new());
        for effort in USUAL_FIRST.into_iter().filter(|effort| accepted.contains(effort)) {
            let prompt = at(Some(effort));
            efforts.extend((!prompts.contains(&prompt)).then_some(effort));
            prompts.push(prompt);
        }
        efforts.sort();
        // A model that always thinks refuses to stop, or takes that for its lowest effort.
        let least = at(efforts.first().copied());
        let can_stop = prompt(json!({"thinking": false})).is_some_and(|off| Some(off) != least);
        let tools = json!([{"type": "function", "function": {"name": "f"}}]);
        Self {
            chat: prompt(json!({})).is_some(),
            tools: prompt(json!({"tools": tools})).is_some(),
            thinking,
            thinking_switch: thinking && can_stop,
            efforts,
        }
    }
}
