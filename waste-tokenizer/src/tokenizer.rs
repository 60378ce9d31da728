//! The tokenizer of one model.

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use crate::chat::request::{ReplyConstraints, Request};
use crate::chat::{Chat, ChatFormat, Prompt, built_in};
use crate::dialects::{self, Dialect, ModelText, ReplyParser};
use crate::text::load::{Files, LoadedVocabulary};
use crate::text::{Encoder, Mode};
use crate::{Capabilities, Error, Result};

/// A model's vocabulary and chat format. It is immutable, and threads may share it.
pub struct Tokenizer {
    encoder: Encoder,
    bos: Option<u32>,
    eos: Option<u32>,
    chat: Option<ChatFormat>,
    dialect: Box<dyn Dialect>,
    end_of_turn: Vec<u32>,
    /// The file of the vocabulary.
    path: PathBuf,
    /// The fewest token ids that a model with this vocabulary can have.
    min_rows: usize,
}

impl Tokenizer {
    /// Reads the tokenizer in a container, a checkpoint or a folder of tokenizer files.
    ///
    /// Each file is UTF-8, or UTF-16 with a byte order mark. It may have any line endings, and is
    /// at most 256 MiB.
    ///
    /// # Errors
    ///
    /// [`Error::NoTokenizer`] if the folder has none. Any other error names a file that is
    /// unreadable, damaged or unsupported. A chat format that is whole but unusable is reported by
    /// [`chat`](Self::chat) instead, since raw text does not need it.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let files = Files::find(dir.as_ref())?;
        let config = files.read_config()?;
        let LoadedVocabulary { encoder, bos, eos, min_rows } =
            files.read_vocabulary(&config, built_in::template)?;
        let chat = ChatFormat::read(&files, &config, &encoder, eos)?;
        let model = ModelText { encoder: &encoder, format: chat.as_ref() };
        let dialect = dialects::detect(model);
        let end_of_turn = model.token_ids(dialect.end_of_turn());
        Ok(Self {
            encoder,
            bos,
            eos,
            chat,
            dialect,
            end_of_turn,
            path: files.vocabulary_path().into(),
            min_rows,
        })
    }

    /// Checks that this can be the tokenizer of a model with `rows` token ids.
    ///
    /// # Errors
    ///
    /// [`Error::Damaged`] if its files name an id that the model lacks, other than an added token
    /// of a `tokenizer.json`, or if they leave more rows unused than padding explains: 1,024, or an
    /// eighth of them if that is more.
    pub fn check_fit(&self, rows: usize) -> Result<()> {
        let needed = self.min_rows;
        if needed <= rows && rows <= self.vocab_size() + (rows / 8).max(1024) {
            return Ok(());
        }
        let reason =
            format!("it has {needed} tokens and the model {rows}; the two do not belong together");
        Err(Error::damaged(&self.path, reason))
    }

    /// Records that the chat format belongs in the file `path`, which is missing. Unless another file
    /// has supplied one, [`chat`](Self::chat) then fails with an [`Error::Io`] that names it, so
    /// that callers do not take the model for one without a chat format.
    pub fn report_missing_chat_format(&mut self, path: PathBuf) {
        self.chat.take_if(|format| format.is_built_in());
        self.chat.get_or_insert(ChatFormat::Missing { path });
    }

    /// An upper bound on the resident bytes that opening the tokenizer in `dir` and using it from
    /// one thread add to a process, from the sizes of its files alone. It is 0 if there is none.
    ///
    /// The bound holds for any text, but leaves out the text itself, the few copies that
    /// rendering and normalizing make of it, and its ids.
    pub fn memory_estimate(dir: impl AsRef<Path>) -> u64 {
        Files::find(dir.as_ref()).map_or(0, |files| files.memory_estimate())
    }

    /// The ids of `text`, without a BOS token.
    ///
    /// # Errors
    ///
    /// [`Error::RunTooLong`] or [`Error::Unspellable`]; neither occurs with tiktoken ranks.
    pub fn encode(&self, text: &str, mode: Mode) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.encoder.encode(text, mode, &mut ids)?;
        Ok(ids)
    }

    /// Hands the ids of [`encode`](Self::encode) to `each`, until it breaks. The rest of the text
    /// is not encoded, and no more ids are held than those of one word.
    pub fn encode_each(
        &self,
        text: &str,
        mode: Mode,
        mut each: impl FnMut(u32) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut hand_over =
            |ids: &mut Vec<u32>| ids.drain(..).try_for_each(&mut each).continue_value().ok_or(None);
        let ending: Result<(), Option<Error>> =
            self.encoder.encode_with(text, mode, &mut Vec::new(), &mut hand_over);
        ending.err().flatten().map_or(Ok(()), Err)
    }

    /// The bytes of a token, which need not be whole characters; see [`Utf8Decoder`]. A control
    /// token gives its name, and an id outside the vocabulary `None`.
    ///
    /// [`Utf8Decoder`]: crate::Utf8Decoder
    pub fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.encoder.token_bytes(id)
    }

    /// The bytes of all `ids`. Those outside the vocabulary add nothing.
    pub fn decode_bytes(&self, ids: &[u32]) -> Vec<u8> {
        ids.iter().filter_map(|&id| self.token_bytes(id)).flatten().copied().collect()
    }

    /// The text of all `ids`, with U+FFFD for bytes that are not UTF-8.
    pub fn decode(&self, ids: &[u32]) -> String {
        String::from_utf8_lossy(&self.decode_bytes(ids)).into_owned()
    }

    /// One more than the highest id. With tiktoken ranks this counts all 256 reserved ids, so a
    /// model may have fewer rows than this, as well as more.
    pub fn vocab_size(&self) -> usize {
        self.encoder.bpe.vocab.len()
    }

    /// The control token with this name, such as `<|im_end|>`.
    pub fn control_id(&self, name: &str) -> Option<u32> {
        self.encoder.controls.id(name)
    }

    /// Whether only markup can produce this id.
    ///
    /// An added token of a `tokenizer.json` is a control token if it is special, has the form
    /// `<|…|>`, or is a marker of the chat format, such as `<think>`. Any other is an ordinary word.
    pub fn is_control(&self, id: u32) -> bool {
        self.encoder.controls.contains(id)
    }

    /// The token that marks the start of a text. Nothing here adds it, unless a template does.
    pub fn bos_id(&self) -> Option<u32> {
        self.bos
    }

    /// The token that ends generation when the model's own config names none: the third reserved
    /// id with tiktoken ranks, else the `eos_token` of `tokenizer_config.json`.
    pub fn eos_id(&self) -> Option<u32> {
        self.eos
    }

    /// The model's chat format.
    ///
    /// # Errors
    ///
    /// [`Error::NoChatFormat`] if there is none, and [`Error::Unsupported`] if it cannot be used.
    pub fn chat(&self) -> Result<Chat<'_>> {
        self.model_text().chat()
    }

    /// Renders the prompt for a request in the model's dialect, which its template or its tokens identify.
    /// Kimi's dialects have a prompt format built in, and the others use [`chat`](Self::chat).
    ///
    /// # Errors
    ///
    /// [`Error::Request`], and those of [`chat`](Self::chat) and [`Chat::render`].
    pub fn render(&self, request: &Request) -> Result<Prompt> {
        request.within_limits(|| dialects::render(&*self.dialect, self.model_text(), request))
    }

    /// A parser for the tokens that follow the prompt of `request`. Some prompts end inside a thought,
    /// so it may render the prompt again, unless the request [has it](Request::prompt).
    pub fn reply_parser(&self, request: &Request) -> ReplyParser<'_> {
        ReplyParser::new(&*self.dialect, self.model_text(), self.eos, request)
    }

    /// The grammar of the replies that `request` allows, or `None` if it allows all. It is in
    /// llguidance's variant of Lark, and an end-of-text token follows it.
    ///
    /// It enforces `response_format`, `tool_choice`, `parallel_tool_calls`, and the `parameters` of a
    /// tool once the model has opened a call. Reasoning is never constrained.
    ///
    /// A schema may still prove too costly, or contradict itself, when the grammar is compiled.
    /// [`compile_reply_grammar`](Self::compile_reply_grammar) gets past that unless it is `strict`.
    ///
    /// # Errors
    ///
    /// [`Error::Request`] if one of those is malformed, or a strict schema is over 256 KiB.
    pub fn reply_grammar(&self, request: &Request) -> Result<Option<String>> {
        self.compile_reply_grammar(request, |grammar| Ok::<_, Error>(grammar.to_owned()))
    }

    /// Hands the [grammar](Self::reply_grammar) of `request` to `compile`, and returns the result.
    ///
    /// If `compile` refuses it, it is called again to find the schemas at fault. Those that are not
    /// `strict` are loosened as little as possible, and the other tools keep theirs.
    ///
    /// # Errors
    ///
    /// As [`reply_grammar`](Self::reply_grammar), and [`Error::Request`] if a strict schema does not
    /// compile. It names the tool.
    pub fn compile_reply_grammar<T: Send, E: fmt::Display>(
        &self,
        request: &Request,
        mut compile: impl FnMut(&str) -> Result<T, E> + Send,
    ) -> Result<Option<T>> {
        request.within_limits(|| {
            let compile = &mut |grammar: &str| compile(grammar).map_err(|error| error.to_string());
            dialects::compile_reply_grammar(&*self.dialect, self.model_text(), request, compile)
        })
    }

    /// The ids that the [grammar](Self::reply_grammar) of `request` has to accept before the reply's
    /// own. There are some only if the reply [goes on with](Request::continued) an answer in JSON, since
    /// its schema describes the whole answer.
    ///
    /// # Errors
    ///
    /// Those of [`reply_grammar`](Self::reply_grammar) and [`encode`](Self::encode).
    pub fn reply_grammar_prefix(&self, request: &Request) -> Result<Vec<u32>> {
        let Some(turn) = request.continued_turn().filter(|_| request.wants_json()) else {
            return Ok(Vec::new());
        };
        match request.within_limits(|| Ok(ReplyConstraints::read(request.json)?.must_call))? {
            true => Ok(Vec::new()),
            false => self.encode(turn.text().trim_start(), Mode::Text),
        }
    }

    /// Whether the model can write reasoning before its answer, as Kimi K3 can.
    pub fn can_think(&self) -> bool {
        self.dialect.can_think()
    }

    /// What a request may ask of the model. It renders a few trial prompts.
    pub fn capabilities(&self) -> Capabilities {
        let efforts = self.can_think().then(|| self.dialect.efforts(self.model_text()));
        Capabilities::probe(efforts, |request| self.render(request).ok())
    }

    /// The tokens with which the model's dialect ends a turn, and which its config may leave out.
    pub fn end_of_turn_ids(&self) -> &[u32] {
        &self.end_of_turn
    }

    fn model_text(&self) -> ModelText<'_> {
        ModelText { encoder: &self.encoder, format: self.chat.as_ref() }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}
