//! What the page has to know of the model and of the server's defaults.

use serde_json::{Value, json};
use waste_model::Sampling;
use waste_model::tokenizer::Capabilities;

use super::replies::MAX_KEPT_REPLIES;
use crate::api::{Chat, Input, Request, Thinking};
use crate::prepare::prepare;
use crate::shared::Shared;

/// Describes the server. It renders a few trial prompts, so it is work for a worker thread.
pub(crate) fn info(shared: &Shared) -> Value {
    let (sampling, capabilities) = (shared.sampling(), shared.tokenizer().capabilities());
    // Widening would turn 0.7 into 0.699999988.
    let number = |value: f32| value.to_string().parse::<f64>().ok();
    json!({
        "model": shared.model_id,
        "version": env!("CARGO_PKG_VERSION"),
        "context": shared.limits.context,
        "thinking": capabilities.thinking,
        "thinks_by_default": thinks_by_default(shared, &capabilities),
        "efforts": capabilities.efforts.iter().map(|effort| effort.as_str()).collect::<Value>(),
        "images": shared.model.takes_images(),
        "system": shared.settings.system,
        "sampling": {
            "temperature": number(sampling.temperature),
            "top_p": number(sampling.top_p),
            "top_k": sampling.top_k,
            "min_p": number(sampling.min_p),
            "typical_p": number(sampling.typical_p),
            "presence_penalty": number(sampling.presence_penalty),
            "frequency_penalty": number(sampling.frequency_penalty),
            "repeat_penalty": number(sampling.repeat_penalty),
            "seed": sampling.seed,
        },
        "max_tokens": shared.settings.max_tokens,
        "max_body_bytes": shared.limits.body_bytes(),
        "kept_replies": MAX_KEPT_REPLIES,
        "layers": shared.layers(),
        "experts": shared.model.manifest().model().moe().experts,
    })
}

/// The prompt of a short question, unless the model's chat format refuses it.
fn trial_prompt(shared: &Shared, thinking: Thinking) -> Option<Vec<u32>> {
    let conversation = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let request = Request::new(Input::Chat(Chat { conversation, thinking }), Sampling::new());
    Some(prepare(shared, request).ok()?.0.prompts.pop()?.tokens)
}

/// Whether the model thinks if a request does not say. One that can think and has no switch always does.
fn thinks_by_default(shared: &Shared, capabilities: &Capabilities) -> bool {
    let is_off = || trial_prompt(shared, Thinking::Default) == trial_prompt(shared, Thinking::Off);
    capabilities.thinking && !(capabilities.thinking_switch && is_off())
}
