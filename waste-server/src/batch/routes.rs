//! Taking a line to its protocol's route, as the server takes a body.

use std::sync::Arc;

use serde_json::Value;

use super::row::Fault;
use super::slips;
use crate::api::{ApiError, Result};
use crate::http;
use crate::memory::Purpose;
use crate::prepare::{GrammarSource, PreparedRequest, prepare};
use crate::protocols::{self, Conventions, Encoder, Generation, Handler, Outcome, WholeEncoder};
use crate::shared::Shared;

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const PATHS: [&str; 4] = [CHAT, COMPLETIONS, RESPONSES, MESSAGES];
/// The member by which a request without a URL shows its route.
const TELLING_MEMBERS: [(&str, &str); 3] =
    [("messages", CHAT), ("prompt", COMPLETIONS), ("input", RESPONSES)];

/// A route that a batch may name.
pub(super) struct Route {
    path: &'static str,
    handler: Handler,
    pub conventions: Conventions,
}

/// The routes that a batch may name.
pub(super) struct Routes(Vec<Route>);

impl Routes {
    pub fn new() -> Self {
        let routes = protocols::all().into_iter().flat_map(|protocol| {
            let conventions = protocol.conventions;
            let routes = protocol.routes.into_iter();
            routes.map(move |route| Route { path: route.path, handler: route.handler, conventions })
        });
        Self(routes.filter(|route| PATHS.contains(&route.path)).collect())
    }

    /// Parses a line, and gives its route and its body. `inspect` sees the line, and the request in it.
    pub fn find(
        &self,
        shared: &Shared,
        text: Vec<u8>,
        mut inspect: impl FnMut(&Value),
    ) -> Result<(&Route, Value), Fault> {
        let mut line = http::parse_body(shared, text)
            .map_err(|error| Fault::of_json(&error.message.replacen("the body", "the line", 1)))?;
        inspect(&line);
        let take = |key: &str| remove(&mut line, key).filter(|value| !value.is_null());
        let [_, method, url, body, params] =
            ["custom_id", "method", "url", "body", "params"].map(take);
        let is_post =
            |method: &Value| method.as_str().is_some_and(|m| m.eq_ignore_ascii_case("POST"));
        if !method.as_ref().is_none_or(is_post) {
            return Err(Fault::new("invalid_method", Some("method"), "method: must be POST"));
        }
        // A line of Anthropic's batches has its request in `params`.
        let implied = (body.is_none() && params.is_some()).then_some(MESSAGES);
        let is_bare = body.is_none() && params.is_none();
        let mut body = body.or(params).inspect(inspect).unwrap_or(line);
        let telling = TELLING_MEMBERS.iter().find(|(key, _)| body.get(key).is_some());
        if !body.is_object() || (telling.is_none() && (is_bare || url.is_none())) {
            let message = "the line needs a request with `messages`, `prompt` or `input`, either as \
                           the whole line or as an object in `body`";
            return Err(Fault::new("missing_required_parameter", Some("body"), message));
        }
        let path = match &url {
            Some(url) => url.as_str().and_then(path_of),
            None => implied.or(telling.map(|(_, path)| *path)),
        };
        let Some(route) = self.0.iter().find(|route| Some(route.path) == path) else {
            let message = format!("url: must be one of {}", PATHS.join(", "));
            return Err(Fault::new("invalid_url", Some("url"), message));
        };
        match route.path {
            CHAT | MESSAGES => slips::require_content(&body, "messages")?,
            RESPONSES => slips::require_content(&body, "input")?,
            _ => {}
        }
        // A row holds a whole response, and no later request could name one that is stored.
        remove(&mut body, "stream");
        remove(&mut body, "stream_options");
        if route.path == RESPONSES {
            body["store"] = false.into();
        }
        Ok((route, body))
    }
}

fn remove(object: &mut Value, key: &str) -> Option<Value> {
    object.as_object_mut()?.shift_remove(key)
}

/// The path that a line's `url` stands for. Azure's batches leave out the `/v1`.
fn path_of(url: &str) -> Option<&'static str> {
    let short = |path: &str| {
        let path = path.trim_matches('/').to_ascii_lowercase();
        path.strip_prefix("v1/").unwrap_or(&path).to_owned()
    };
    PATHS.into_iter().find(|path| short(path) == short(url))
}

impl Route {
    /// Checks and tokenizes a request. Its grammar, if it has one, has yet to be compiled.
    pub fn prepare(
        &self,
        shared: &Arc<Shared>,
        body: Value,
    ) -> Result<(PreparedRequest, Option<GrammarSource>, WholeEncoder)> {
        if let Handler::Generate(read) = &self.handler
            && let Outcome::Generate(generation) = read(shared, body)?
            && let Generation { request, encoder: Encoder::Whole(encoder) } = *generation
        {
            let (request, grammar) = prepare(shared, request)?;
            if request.response_bytes() > shared.limits.bytes(Purpose::Responses) {
                return Err(http::response_too_large(&request));
            }
            return Ok((request, grammar, encoder));
        }
        Err(ApiError::engine(format_args!("{} gave no whole response", self.path)))
    }
}
