//! The soak's chats in the other protocols, which must give the text of the chat completion.

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug)]
pub enum Protocol {
    Responses,
    Anthropic,
    Ollama,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Responses, Self::Anthropic, Self::Ollama];

    pub fn path(self) -> &'static str {
        match self {
            Self::Responses => "/v1/responses",
            Self::Anthropic => "/v1/messages",
            Self::Ollama => "/api/chat",
        }
    }

    /// Translates the request of a chat completion. Its other fields stay as they are.
    pub fn request(self, chat: &Value, stream: bool) -> Value {
        let mut request = chat.clone();
        let mut take = |name| request.as_object_mut().unwrap().remove(name).unwrap_or_default();
        let (messages, max_tokens) = (take("messages"), take("max_tokens"));
        let (format, stop) = (take("response_format"), take("stop"));
        let schema = format.pointer("/json_schema/schema");
        let format =
            schema.map(|schema| json!({"type": "json_schema", "name": "s", "schema": schema}));
        let sampling = json!({
            "num_predict": max_tokens, "stop": stop, "seed": chat["seed"],
            "temperature": chat["temperature"], "logit_bias": chat["logit_bias"],
        });
        let fields = match self {
            // The metadata fills the store, so that responses are evicted from it.
            Self::Responses => json!({
                "input": messages, "max_output_tokens": max_tokens, "stop": stop,
                "text": {"format": format}, "metadata": {"padding": " ".repeat(16_000)},
            }),
            Self::Anthropic => json!({
                "messages": messages, "max_tokens": max_tokens, "output_config": {"format": format},
                "stop_sequences": Vec::from_iter(stop.as_str()), "logprobs": null, "top_logprobs": null,
            }),
            Self::Ollama => json!({"messages": messages, "format": schema, "options": sampling}),
        };
        request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        (request["model"], request["stream"]) = ("any".into(), stream.into());
        request
    }

    /// The text of a whole response.
    pub fn text(self, response: &Value) -> String {
        let texts = |parts: &Value, kind: &str| -> String {
            let parts = parts.as_array().into_iter().flatten().filter(|part| part["type"] == kind);
            parts.map(|part| part["text"].as_str().unwrap()).collect()
        };
        assert!(response["error"].is_null(), "{self:?}: {response}");
        match self {
            Self::Responses => {
                let items = response["output"].as_array().unwrap().iter();
                items.map(|item| texts(&item["content"], "output_text")).collect()
            }
            Self::Anthropic => texts(&response["content"], "text"),
            Self::Ollama => response["message"]["content"].as_str().unwrap().into(),
        }
    }

    /// The text of a streamed response, which must end properly.
    pub fn streamed_text(self, body: &str) -> String {
        let lines = body.lines().map(|line| line.strip_prefix("data: ").unwrap_or(line));
        let events: Vec<Value> = lines
            .filter(|line| line.starts_with('{'))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        let last = events.last().unwrap();
        let has_ended = match self {
            Self::Responses => {
                last["type"] == "response.completed" || last["type"] == "response.incomplete"
            }
            Self::Anthropic => last["type"] == "message_stop",
            Self::Ollama => last["done"] == true,
        };
        assert!(has_ended, "{self:?}: {last}");
        let pieces = events.iter().filter_map(|event| match self {
            Self::Responses if event["type"] != "response.output_text.delta" => None,
            Self::Responses => event["delta"].as_str(),
            Self::Anthropic => event["delta"]["text"].as_str(),
            Self::Ollama => event["message"]["content"].as_str(),
        });
        pieces.collect()
    }
}
