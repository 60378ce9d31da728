//! Finding the turns of a conversation whose file does not list them, by the markup around them.

use std::ops::Range;

use waste_tokenizer::Tokenizer;

use super::Conversation;
use super::history::{Contents, Turn};
use crate::Session;
use crate::generate::generator::unknown_len;

/// A message that no chat format has among its own words.
const PROBE: &str = "7310958264";

impl Conversation<'_> {
    /// The turns of `contents`, which has tokens. Text in which none can be found counts as one.
    pub(super) fn recover_turns(&self, contents: &Contents) -> Vec<Turn> {
        let mut turns = match self.is_raw() {
            true => lines(self.format.tokenizer, &contents.tokens),
            false => self.markup().map_or(Vec::new(), |markup| markup.find_turns(self, contents)),
        };
        if turns.first().is_none_or(|turn| turn.start > 0) {
            turns.insert(0, Turn::undivided(0));
        }
        turns
    }

    /// Learns the markup of the chat format by rendering a message.
    fn markup(&self) -> Option<Markup> {
        let spell = |tokens: &[u32]| Spelling::new(self.format.tokenizer, tokens).bytes;
        let split = |tokens: &[u32]| {
            let text = spell(tokens);
            let message = find(&text, PROBE.as_bytes())?;
            Some((text[..message.start].to_vec(), text[message.end..].to_vec()))
        };
        let (first, _) = split(&self.format.render(PROBE, &[], &[]).ok()?)?;
        // A turn that follows the C engine's tokens does not close their reply.
        let later = self.format.render(PROBE, &[], &[Session::UNKNOWN_TOKEN]).ok()?;
        let owed = self.format.thinking.as_ref().map_or(0, |thinking| thinking.closing.len());
        let (before, after) = split(&later[owed..])?;
        let closing =
            self.format.chat.map_or(Ok(Vec::new()), |chat| self.format.closing(chat, &[])).ok()?;
        let markup = Markup { first, before, after, closing: spell(&closing) };
        (!markup.before.is_empty() && !markup.after.is_empty()).then_some(markup)
    }
}

/// A raw text has no markup, so each of its lines stands for a turn.
fn lines(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<Turn> {
    let known = unknown_len(tokens);
    let ends_line = |id| tokenizer.token_bytes(id).is_some_and(|bytes| bytes.ends_with(b"\n"));
    let starts = (known..tokens.len()).filter(|&at| at == known || ends_line(tokens[at - 1]));
    starts.map(Turn::undivided).collect()
}

/// What a chat format puts around a message, as a [`Spelling`] has it.
struct Markup {
    /// All that goes before the first message, with the system turn.
    first: Vec<u8>,
    /// What goes before a later message.
    before: Vec<u8>,
    /// What goes between a message and its reply.
    after: Vec<u8>,
    /// What goes after a reply.
    closing: Vec<u8>,
}

impl Markup {
    fn find_turns(&self, conversation: &Conversation, contents: &Contents) -> Vec<Turn> {
        let spelling = Spelling::new(conversation.format.tokenizer, &contents.tokens);
        let (text, known) = (&spelling.bytes[..], unknown_len(&contents.tokens));
        // `floor` is where the last reply that was found starts, and `cursor` where the search goes on.
        let (mut turns, mut floor, mut cursor) = (Vec::new(), spelling.offsets[known], 0);
        while let Some(found) = find(&text[cursor.max(floor)..], &self.after) {
            let end = cursor.max(floor) + found.start;
            cursor = end + self.after.len();
            // A reply starts with a token of its own.
            let Ok(reply) = spelling.offsets[known..].binary_search(&cursor) else { continue };
            let Some(opening) = rfind(&text[floor..end], &self.before) else { continue };
            let (earlier, reply) = (&text[floor..floor + opening.start], known + reply);
            let (mut start, mut message) = (0, floor + opening.end);
            if turns.is_empty() && known == 0 && find(earlier, &self.before).is_none() {
                // Some templates put the system text into the first message.
                if text[..end].starts_with(&self.first) {
                    message = self.first.len();
                }
            } else {
                let open_reply = earlier.strip_suffix(&self.closing[..]).unwrap_or(earlier);
                start = spelling.token_at(floor + open_reply.len());
            }
            // The text follows the images, each of which ends with one token of markup.
            if let Some((first, image)) = contents.images_in(start..reply).last() {
                let next = reply.min(first + image.positions() + 1);
                message = spelling.offsets[next].clamp(message, end);
            }
            let message = String::from_utf8_lossy(&text[message..end]).into_owned();
            turns.push(Turn { start, reply, message });
            floor = cursor;
        }
        turns
    }
}

/// The bytes of some tokens. A control token is marked, so that no message can spell it.
struct Spelling {
    bytes: Vec<u8>,
    /// Where each token starts, and where the last one ends.
    offsets: Vec<usize>,
}

impl Spelling {
    /// A byte that UTF-8 never has.
    const CONTROL: u8 = 0xff;

    fn new(tokenizer: &Tokenizer, tokens: &[u32]) -> Self {
        let (mut bytes, mut offsets) = (Vec::new(), vec![0]);
        for &id in tokens {
            bytes.extend(tokenizer.is_control(id).then_some(Self::CONTROL));
            bytes.extend_from_slice(tokenizer.token_bytes(id).unwrap_or_default());
            offsets.push(bytes.len());
        }
        Self { bytes, offsets }
    }

    /// The token that holds the byte at `offset`.
    fn token_at(&self, offset: usize) -> usize {
        self.offsets.partition_point(|&start| start <= offset) - 1
    }
}

fn find(text: &[u8], part: &[u8]) -> Option<Range<usize>> {
    text.windows(part.len()).position(|window| window == part).map(|at| at..at + part.len())
}

fn rfind(text: &[u8], part: &[u8]) -> Option<Range<usize>> {
    text.windows(part.len()).rposition(|window| window == part).map(|at| at..at + part.len())
}
