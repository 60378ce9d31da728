//! The dialect of a model that has no known way to call tools: its whole reply is content.

use super::grammar::{GrammarBuilder, ReplySyntax};
use super::parser::{DialectParser, Event};
use super::{Dialect, ModelText, template};
use crate::Result;
use crate::chat::request::{Conversation, Request, unsupported_field};
use crate::chat::{Prompt, without_tools};

const NO_TOOLS: &str = "this model's chat format has no tools";

pub(super) struct Plain;

impl Dialect for Plain {
    fn detect(_: ModelText) -> Option<Self> {
        Some(Self)
    }

    fn render(
        &self,
        model: ModelText,
        request: &Request,
        conversation: &Conversation,
    ) -> Result<Prompt> {
        conversation.require_text_only(request)?;
        let chat = model.chat()?;
        if conversation.tools.is_some() {
            return unsupported_field("tools", NO_TOOLS);
        }
        template::render(chat, request, conversation, without_tools)
    }

    fn parser(&self, _: ModelText, _: &Request) -> Box<dyn DialectParser> {
        Box::new(Parser)
    }

    fn syntax(&self, _: &Request, _: &mut GrammarBuilder) -> Result<ReplySyntax> {
        Ok(ReplySyntax::default())
    }
}

struct Parser;

impl DialectParser for Parser {
    fn text(&mut self, text: &str, out: &mut Vec<Event>) {
        out.push(Event::Content(text.into()));
    }

    fn control(&mut self, _: u32, _: &mut Vec<Event>) -> bool {
        false
    }

    fn end(&mut self, _: bool, _: &mut Vec<Event>) {}
}
