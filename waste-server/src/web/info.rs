//! What the page has to know of the model and of the server's defaults.

use serde_json::{Value, json};
use waste_model::Sampling;
use waste_model::tokenizer::Effort;

use super::replies::MAX_KEPT_REPLIES;
use crate::api::{Chat, Input, Request, Thinking};
use crate::prepare::prepare;
use crate::shared::Shared;

/// Describes the server. It renders a few trial prompts, so it is work for a worker thread.
pub(crate) fn info(shared: &Shared) -> Value {
    let (sampling, can_think) = (shared.sampling(), shared.tokenizer().can_think());
    // Widening would turn 0.7 into 0.699999988.
    let number = |value: f32| value.to_string().parse::<f64>().ok();
    json!({
        "model": shared.model_id,
        "version": env!("CARGO_PKG_VERSION"),
        "context": shared.limits.context,
        "thinking": can_think,
        "thinks_by_default": can_think && thinks_by_default(shared),
        "efforts": if can_think { efforts(shared) } else { Vec::new() },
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

/// Whether a model that can think does so if a request does not say. One without a switch always does.
fn thinks_by_default(shared: &Shared) -> bool {
    let [default, off, on] = [Thinking::Default, Thinking::Off, Thinking::IfAble(None)]
        .map(|thinking| trial_prompt(shared, thinking));
    default != off || off == on
}

/// The efforts that the model tells apart. Of several that give the same prompt, it lists the one
/// that the prompt names.
fn efforts(shared: &Shared) -> Vec<&'static str> {
    let levels = [Effort::Low, Effort::Medium, Effort::High, Effort::ExtraHigh, Effort::Max];
    let trial = |effort: Effort| {
        let prompt = trial_prompt(shared, Thinking::IfAble(Some(effort)))?;
        Some((effort.as_str(), shared.tokenizer().decode(&prompt).to_lowercase()))
    };
    let trials: Vec<_> = levels.into_iter().filter_map(trial).collect();
    // A prompt may also list all efforts, so the one in force is the one that it names most often.
    let mentions = |(name, prompt): &&(&str, String)| {
        prompt.split(|letter: char| !letter.is_alphabetic()).filter(|word| word == name).count()
    };
    let alike = trials.chunk_by(|(_, first), (_, second)| first == second);
    let named = alike.filter_map(|trials| trials.iter().max_by_key(mentions));
    let names: Vec<_> = named.map(|&(name, _)| name).collect();
    if names.len() > 1 { names } else { Vec::new() }
}
