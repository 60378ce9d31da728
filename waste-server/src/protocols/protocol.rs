//! What a protocol gives to the rest of the server.

use std::sync::Arc;

use axum::http::{HeaderMap, Method};
use serde_json::Value;

use crate::api::{ApiError, Reply, ReplyEvent, Request, ResponseState, Result};
use crate::shared::Shared;

/// A wire protocol: its routes, and what holds for all of them.
pub(crate) struct Protocol {
    pub routes: Vec<Route>,
    pub conventions: Conventions,
}

/// How the clients of a protocol send their key, and how they expect errors.
#[derive(Clone, Copy)]
pub(crate) struct Conventions {
    /// Finds the API key in the headers of a request.
    pub api_key: fn(&HeaderMap) -> Option<&[u8]>,
    /// The header that a client without the right key is told to send.
    pub api_key_example: &'static str,
    /// The body of a response that reports an error.
    pub error_body: fn(&ApiError) -> Value,
}

/// A method and a path, with the function that handles them.
pub(crate) struct Route {
    pub method: Method,
    /// It may have parameters, such as `{id}`, or `{*id}` for all the rest of the path.
    pub path: &'static str,
    pub handler: Handler,
}

/// A function of a route's input. It may capture state that the protocol keeps between requests.
///
/// For a `POST`, the input is the JSON object in the body, and the function runs on a worker thread.
/// Otherwise it is an object of the path's parameters, and the function runs on the thread that
/// handles HTTP, so it must be quick.
type RouteFn<T> = Arc<dyn Fn(&Arc<Shared>, Value) -> Result<T> + Send + Sync>;

/// What a route does.
#[derive(Clone)]
pub(crate) enum Handler {
    /// It answers with JSON, without running the model.
    Query(RouteFn<Value>),
    /// It does the same with an answer that may be too long to hold as JSON.
    Listing(RouteFn<Listing>),
    /// It has the model generate replies, unless the request needs none.
    Generate(RouteFn<Outcome>),
    /// It answers with this text.
    Text(&'static str),
    /// It answers with a 404 that gives this reason.
    Missing(&'static str),
}

impl Route {
    /// A route that answers with JSON, without running the model.
    pub fn query(
        method: Method,
        path: &'static str,
        answer: impl Fn(&Arc<Shared>, Value) -> Result<Value> + Send + Sync + 'static,
    ) -> Self {
        Self { method, path, handler: Handler::Query(Arc::new(answer)) }
    }

    /// A route that answers with JSON of any length, without running the model.
    pub fn listing(
        method: Method,
        path: &'static str,
        answer: impl Fn(&Arc<Shared>, Value) -> Result<Listing> + Send + Sync + 'static,
    ) -> Self {
        Self { method, path, handler: Handler::Listing(Arc::new(answer)) }
    }

    /// A `POST` route that has the model generate replies.
    pub fn generate(
        path: &'static str,
        read: impl Fn(&Arc<Shared>, Value) -> Result<Generation> + Send + Sync + 'static,
    ) -> Self {
        Self::generate_or_answer(path, move |shared, json| {
            Ok(Outcome::Generate(read(shared, json)?.into()))
        })
    }

    /// A `POST` route that has the model generate replies for some requests, and answers others at once.
    pub fn generate_or_answer(
        path: &'static str,
        read: impl Fn(&Arc<Shared>, Value) -> Result<Outcome> + Send + Sync + 'static,
    ) -> Self {
        Self { method: Method::POST, path, handler: Handler::Generate(Arc::new(read)) }
    }

    /// A `GET` route that always answers with `text`.
    pub fn text(path: &'static str, text: &'static str) -> Self {
        Self { method: Method::GET, path, handler: Handler::Text(text) }
    }

    /// A route that the protocol has and this server lacks, with the `reason` to give its clients.
    pub fn missing(method: Method, path: &'static str, reason: &'static str) -> Self {
        Self { method, path, handler: Handler::Missing(reason) }
    }
}

/// What a request to a route that generates leads to.
pub(crate) enum Outcome<T = Box<Generation>> {
    Generate(T),
    /// The model has nothing to do, and this JSON is the response.
    Answer(Value),
}

/// An answer that is written only as it is sent.
pub(crate) struct Listing {
    /// The memory that `parts` holds until then.
    pub bytes: usize,
    pub parts: JsonParts,
}

/// What a protocol makes of a body: what to generate, and how to write the response.
pub(crate) struct Generation {
    pub request: Request,
    pub encoder: Encoder,
}

/// Writes the response to one request.
pub(crate) enum Encoder {
    /// The response is one JSON value, written when all replies have finished.
    Whole(WholeEncoder),
    /// The response is written event by event.
    Stream(Box<dyn StreamEncoder>),
}

/// Writes a whole response from its finished replies.
pub(crate) type WholeEncoder = Box<dyn FnOnce(&ResponseState, Vec<Reply>) -> JsonParts + Send>;

/// JSON text in parts, so that a large response need not be in memory all at once.
pub(crate) type JsonParts = Box<dyn Iterator<Item = String> + Send>;

/// Writes a streamed response. Each method returns the next text to send, which may be empty.
pub(crate) trait StreamEncoder: Send {
    /// The `Content-Type` of the response.
    fn content_type(&self) -> &'static str;

    /// Opens the stream, as soon as the request has been queued.
    fn start(&mut self, state: &ResponseState) -> String;

    /// Writes an event of the reply with this `index`. `state` already counts the event.
    fn event(&mut self, state: &ResponseState, index: usize, event: ReplyEvent) -> String;

    /// Writes something that clients ignore, to show that a silent stream is still alive.
    fn keep_alive(&mut self) -> String;

    /// Ends the stream after its last event.
    fn finish(&mut self, state: &ResponseState) -> String;

    /// Ends the stream with an error, in place of [`finish`](Self::finish).
    fn fail(&mut self, error: &ApiError) -> String;

    /// More of a text that was too large to return at once. After each of the other methods, this is
    /// called until it returns `None`.
    fn backlog(&mut self) -> Option<String> {
        None
    }
}
