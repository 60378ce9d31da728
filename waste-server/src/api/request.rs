//! What a client asks the model to generate.

use serde_json::Value;
use waste_model::Sampling;
use waste_model::tokenizer::Effort;

use super::FieldNames;

/// A request for one or more replies to one input. `prepare` holds it to the server's limits.
pub(crate) struct Request {
    pub input: Input,
    pub sampling: Sampling,
    /// The most tokens in each reply. Without it, the server's default applies. With 0 the prompt is
    /// computed, and the reply is empty.
    pub max_tokens: Option<usize>,
    /// Texts that end a reply when they appear in its content. Empty ones are ignored.
    pub stops: Vec<String>,
    /// The number of replies to each prompt, from 1.
    pub choices: usize,
    /// Whether to give each token's log probability, and if so with how many alternatives.
    pub logprobs: Option<usize>,
    /// A grammar in GBNF that the text of each reply follows.
    pub gbnf: Option<String>,
    /// How errors name the fields that the protocol has moved or renamed.
    pub field_names: FieldNames,
    /// The memory that the response's encoder keeps of the request. It takes room in the queue.
    pub encoder_bytes: usize,
}

impl Request {
    /// A request for one reply, of the server's default length, without stops or log probabilities.
    pub fn new(input: Input, sampling: Sampling) -> Self {
        Self {
            input,
            sampling,
            max_tokens: None,
            stops: Vec::new(),
            choices: 1,
            logprobs: None,
            gbnf: None,
            field_names: FieldNames::default(),
            encoder_bytes: 0,
        }
    }
}

/// What the model replies to.
pub(crate) enum Input {
    Chat(Chat),
    Completion(Completion),
}

/// A conversation, to be rendered in the model's chat format.
pub(crate) struct Chat {
    /// A JSON object with the messages, the tools and the format of the answer, as
    /// [`waste_model::tokenizer::Request`] reads them. Its keys about thinking are overwritten.
    pub conversation: Value,
    pub thinking: Thinking,
}

/// Whether the model thinks before it answers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Thinking {
    /// The server's default holds, or else that of the chat format.
    Default,
    Off,
    /// The model has to think. If it cannot, the error names the field `param`.
    On {
        param: &'static str,
    },
    /// The model thinks if it can, and this hard if an effort is given.
    IfAble(Option<Effort>),
    /// The model thinks this hard. If it has to and cannot, the error names the field `param`.
    Effort {
        effort: Effort,
        param: &'static str,
    },
}

/// Prompts that the model continues as they are, with no chat format.
pub(crate) struct Completion {
    /// There is at least one. The replies are numbered by prompt, and then among those to each.
    pub prompts: Vec<Prompt>,
    /// Each image is a `data:` URL or a local file, given as a string or as an object with `url`.
    pub images: Vec<Value>,
    /// Whether the content of each reply starts with its prompt. If the request asks for log
    /// probabilities, it then gets those of every token of the prompt and of the reply.
    pub echo: bool,
    /// The text that follows the reply, which then fills in the middle. An empty one is ignored.
    pub suffix: Option<String>,
    /// Whether the names of control tokens in the prompt's text become those tokens. Without it, the
    /// server's default applies.
    pub parse_special: Option<bool>,
}

impl Completion {
    /// A prompt with no images and no suffix, which the response does not repeat.
    pub fn new(prompt: Prompt) -> Self {
        let prompts = vec![prompt];
        Self { prompts, images: Vec::new(), echo: false, suffix: None, parse_special: None }
    }
}

/// A prompt of a [`Completion`].
pub(crate) enum Prompt {
    /// Text. The images go before it.
    Text(String),
    /// Token ids, with one placeholder for each image.
    Tokens(Vec<u32>),
}
