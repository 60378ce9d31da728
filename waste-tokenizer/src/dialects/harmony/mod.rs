//! Harmony, the dialect of gpt-oss. A reply is a row of messages, each with a header that names its
//! channel, and a tool if it is a call. The prompt ends with the first `<|start|>assistant`.
//!
//! ```text
//! <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant
//! <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
//! ```
//!
//! The answer is the channel `final`, or `commentary` without a recipient.

mod parser;

use super::arguments::json_object;
use super::grammar::{ANY_TEXT, GrammarBuilder, ReplySyntax, json_matching};
use super::parser::DialectParser;
use super::{Dialect, ModelText};
use crate::Result;
use crate::chat::Prompt;
use crate::chat::request::{Continued, Conversation, Request};

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
/// It ends a message, but not the turn.
const END: &str = "<|end|>";
const RETURN: &str = "<|return|>";
const CALL: &str = "<|call|>";
const RECIPIENT: &str = "to=";
const FUNCTIONS: &str = "functions.";

pub(super) struct Harmony;

impl Dialect for Harmony {
    fn detect(model: ModelText) -> Option<Self> {
        let template = model.template()?;
        [START, CHANNEL, MESSAGE].iter().all(|marker| template.contains(marker)).then_some(Self)
    }

    fn can_think(&self) -> bool {
        true
    }

    fn render(
        &self,
        model: ModelText,
        request: &Request,
        conversation: &Conversation,
    ) -> Result<Prompt> {
        model.chat()?.render_request(request, conversation, self.can_think())
    }

    fn parser(&self, model: ModelText, request: &Request) -> Box<dyn DialectParser> {
        Box::new(parser::Parser::new(model.encoder, request))
    }

    fn syntax(&self, request: &Request, grammar: &mut GrammarBuilder) -> Result<ReplySyntax> {
        let constraints = grammar.constraints;
        let header = |grammar: &GrammarBuilder, rest: &str| {
            grammar.markup(&format!("{CHANNEL}{rest}{MESSAGE}"))
        };
        let until_next = format!(
            "{} {}",
            grammar.text_until(ANY_TEXT, END)?,
            grammar.markup(&format!("{START}assistant"))
        );
        let mut before_answer = match request.continued() {
            None => format!("({} {until_next})?", header(grammar, "analysis")),
            Some(Continued::Thought) => until_next.clone(),
            Some(Continued::Answer) if constraints.must_call => {
                grammar.markup(&format!("{END}{START}assistant"))
            }
            Some(Continued::Answer) => {
                let body = match &constraints.answer {
                    Some(schema) => json_matching(schema),
                    None => grammar.text_without(&[END, RETURN, CALL])?,
                };
                return Ok(ReplySyntax { body: Some(body), ..ReplySyntax::default() });
            }
        };
        let mut choices = Vec::new();
        if !constraints.must_call {
            choices.push(match &constraints.answer {
                Some(schema) => {
                    let [plain, typed] = ["final".into(), format!("final {CONSTRAIN}json")]
                        .map(|channel: String| header(grammar, &channel));
                    format!("({plain} | {typed}) {}", json_matching(schema))
                }
                None => {
                    before_answer += &format!(" ({} {until_next})?", header(grammar, "commentary"));
                    let text = grammar.text_without(&[END, RETURN, CALL])?;
                    format!("{} {text}", header(grammar, "final"))
                }
            });
        }
        // A turn has one call. The model writes its header in the first form, and the template in the
        // second.
        for tool in &constraints.tools {
            let to = format!(" {RECIPIENT}{FUNCTIONS}");
            let headers = [
                (format!("{CHANNEL}commentary{to}"), format!(" {CONSTRAIN}json{MESSAGE}")),
                (to, format!("{CHANNEL}commentary json{MESSAGE}")),
            ];
            let headers = headers.map(|(before, after)| grammar.around(&before, tool.name, &after));
            let arguments = json_object(grammar, &tool.parameters)?;
            let call = format!("({}) {arguments}", headers.join(" | "));
            choices.push(grammar.add(&call)?);
        }
        Ok(ReplySyntax { before_answer, body: Some(choices.join(" | ")), ..ReplySyntax::default() })
    }

    fn end_of_turn(&self) -> &'static [&'static str] {
        &[RETURN, CALL, "<|endoftext|>"]
    }

    fn stop_ids(&self, model: ModelText) -> Vec<u32> {
        model.token_ids(self.end_of_turn())
    }
}
