//! The text of a whole conversation, for people to read.

use waste_tokenizer::Event;

use super::Conversation;
use super::history::{Contents, Turn};
use crate::generate::generator::unknown_len;

impl Conversation<'_> {
    /// The text of every turn, [dropped](Self::drop_old_turns) or not.
    ///
    /// Each part has a heading on a line of its own: `[system]`, `[user]`, `[thinking]` or
    /// `[assistant]`. A [raw](Self::raw) conversation has no headings. `[image]` stands for an image.
    pub fn transcript(&self) -> String {
        let (contents, mut text) = (self.contents(), String::new());
        if let Some(system) = self.system_text() {
            add_part(&mut text, "system", system);
        }
        text += &contents.history.dropped;
        self.transcribe(&contents, contents.history.turns.len(), &mut text);
        text
    }

    /// Appends the first `count` turns of `contents` to `text`.
    pub(super) fn transcribe(&self, contents: &Contents, count: usize, text: &mut String) {
        for (number, turn) in contents.history.turns[..count].iter().enumerate() {
            let Turn { start, reply, message } = turn;
            let images = contents.images_in(*start..*reply).count();
            let message = "[image]\n".repeat(images) + message;
            let (prompt, reply) = (&contents.tokens[*start..*reply], contents.reply(number));
            if let unknown @ 1.. = unknown_len(reply) {
                *text += &format!("[{unknown} tokens of the C engine, which saves no text]\n\n");
            }
            if self.is_raw() {
                *text += &(message + &self.format.tokenizer.decode(reply));
            } else if prompt.is_empty() {
                add_part(text, "conversation", &self.format.tokenizer.decode(reply));
            } else {
                let (thoughts, answer) = self.read_reply(prompt, reply);
                add_part(text, "user", &message);
                add_part(text, "thinking", &thoughts);
                add_part(text, "assistant", &answer);
            }
        }
    }

    /// The thoughts and the answer in the `reply` to `prompt`.
    fn read_reply(&self, prompt: &[u32], mut reply: &[u32]) -> (String, String) {
        let (mut thoughts, mut answer) = (String::new(), String::new());
        let format = self.format.for_reply_to(prompt);
        if let Some(mut parser) = format.parser(prompt) {
            let mut events = Vec::new();
            while !parser.is_complete()
                && let Some(&id) = reply.split_off_first()
            {
                events.extend(parser.push(id));
            }
            for event in events.into_iter().chain(parser.finish()) {
                match event {
                    Event::Reasoning(text) => thoughts += &text,
                    Event::Content(text) => answer += &text,
                    Event::Call { name, arguments, .. } => {
                        answer += &format!("{name}({arguments})")
                    }
                    _ => {}
                }
            }
        }
        let is_stop = |id: &u32| {
            self.model.is_eos(*id) || format.chat.is_some_and(|chat| chat.stop_ids().contains(id))
        };
        let len = reply.len() - usize::from(reply.last().is_some_and(is_stop));
        (thoughts, answer + &self.format.tokenizer.decode(&reply[..len]))
    }
}

fn add_part(text: &mut String, heading: &str, part: &str) {
    if !part.is_empty() {
        *text += &format!("[{heading}]\n{part}\n\n");
    }
}
