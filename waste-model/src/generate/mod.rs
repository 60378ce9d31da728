//! Generating replies.
//!
//! A [`ReplyInProgress`](reply::ReplyInProgress) turns logits into tokens, text, thoughts and tool
//! calls. A [`Generator`](generator::Generator) runs the model's passes for it, with drafts where they
//! pay, and a [`Conversation`](conversation::Conversation) adds the chat format.

// Each module uses only those that come before it in this order: settings, output, grammar, reply,
// draft, generator, conversation.
pub(crate) mod conversation;
pub(crate) mod draft;
pub(crate) mod generator;
#[cfg(feature = "grammar")]
pub(crate) mod grammar;
pub(crate) mod output;
pub(crate) mod reply;
pub(crate) mod settings;
