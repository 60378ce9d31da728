//! Tokenizers and chat formats for WASTE models.
//!
//! [`Tokenizer::open`] reads a container, a checkpoint or a folder of tokenizer files:
//!
//! | Files | Meaning |
//! |---|---|
//! | `tokenizer.model` or `tiktoken.model` | Kimi's tiktoken ranks |
//! | `specials.json`, else `tokenizer_config.json` | the names of their control tokens |
//! | `tokenizer.json` | a byte-level BPE in the Hugging Face format, such as Granite's |
//! | `chat.json`, else `chat_template.jinja`, else `tokenizer_config.json` | the chat format, unless one is built in for the vocabulary |
//!
//! Text is encoded in one of two [modes](Mode). Only markup can become a control token, and a
//! [`Chat`] keeps what the format writes apart from what users write. For tools and reasoning,
//! [`Tokenizer::render`] takes a [`Request`] in JSON, and a [`ReplyParser`] reads the answer.
//!
//! ```no_run
//! use waste_tokenizer::{ChatOptions, Message, Tokenizer, Utf8Decoder};
//!
//! # fn generate(prompt: &[u32], stop: &[u32]) -> Vec<u32> { Vec::new() }
//! let tokenizer = Tokenizer::open("granite.waste")?;
//! let (chat, options) = (tokenizer.chat()?, ChatOptions::new());
//! let prompt = chat.render(&[Message::user("Why is the sky blue?")], &options)?;
//!
//! let reply = generate(prompt.ids(), chat.stop_ids());
//! let mut decoder = Utf8Decoder::new();
//! for &id in reply.iter().filter(|id| !chat.stop_ids().contains(id)) {
//!     print!("{}", decoder.push(tokenizer.token_bytes(id).unwrap_or_default()));
//! }
//! println!("{}", decoder.finish());
//!
//! // The model has seen the prompt and its reply, so the next turn only appends.
//! let more = chat.follow_up(&reply, &[Message::user("And at sunset?")], &options)?;
//! # Ok::<(), waste_tokenizer::Error>(())
//! ```
//!
//! The source has three folders, each of which uses only those before it: `text` turns text into
//! ids and back, `chat` holds messages, requests and chat templates, and `dialects` has one module
//! for each way in which models write reasoning and tool calls.

mod capabilities;
mod chat;
mod dialects;
mod error;
mod json;
mod nesting;
mod stack;
mod text;
mod tokenizer;

pub use capabilities::Capabilities;
pub use chat::request::{Continued, Request};
pub use chat::{Chat, ChatOptions, Effort, Message, Prompt, Role, Segment};
pub use dialects::{Event, ReplyParser, default_chat_json};
pub use error::{Error, Result};
pub use stack::{has_large_stack, spawn_with_large_stack};
pub use text::{Mode, Utf8Decoder};
pub use tokenizer::Tokenizer;
