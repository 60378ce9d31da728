//! The wire protocols, each a module that translates between its own JSON and the types in `api`.
//!
//! To add one, write its module and list it in [`all`]. `docs/adding-a-protocol.md` has the steps.

mod anthropic;
mod custom_tools;
mod fields;
mod keys;
mod ollama;
mod openai;
mod protocol;
mod responses;
mod sampling;
pub(crate) mod sse;
mod stamps;
#[cfg(test)]
mod tests;
mod thinking;

pub(crate) use self::openai::chat_request;
pub(crate) use self::protocol::{
    Conventions, Encoder, Generation, Handler, JsonParts, Listing, Outcome, Protocol, Route,
    StreamEncoder, WholeEncoder,
};
pub(crate) use self::responses::may_name_stored;

/// The table of protocols. It is built once for each server.
///
/// The first one's conventions also hold for `/health`, `/metrics` and paths that no protocol has.
pub(crate) fn all() -> Vec<Protocol> {
    vec![openai::protocol(), responses::protocol(), anthropic::protocol(), ollama::protocol()]
}
