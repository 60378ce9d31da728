//! Refusing the keys of a config that we do not know.
//!
//! Where transformers is the reference, its code shows which keys act. A family without such a reference
//! lists every key that it knows, and any other is refused unless it is harmless in every model.

use wildmatch::WildMatch;

use super::Config;
use crate::files::fields::{Fields, Result};

/// Patterns for the keys that change no logit of a text, separated by spaces.
const HARMLESS: &[&str] = &[
    // What transformers records of any model.
    "_* architectures auto_map model_type transformers_version dtype torch_dtype use_bfloat16 use_cache \
     output_attentions output_hidden_states output_router_logits output_scores return_dict* torchscript \
     id2label label2id problem_type finetuning_task task_specific_params tokenizer_class prefix \
     chunk_size_feed_forward is_decoder is_encoder_decoder add_cross_attention tie_encoder_decoder \
     pruned_heads tf_legacy_loss unsloth_*",
    // Its defaults for generation.
    "do_sample temperature top_k top_p typical_p min_length max_length early_stopping num_beam* \
     num_return_sequences repetition_penalty length_penalty diversity_penalty *no_repeat_ngram_size \
     exponential_decay_length_penalty bad_words_ids *suppress_tokens remove_invalid_values \
     forced_?os_token_id decoder_start_token_id pad_token_id sep_token_id",
    // Training, and the spreading of a model over devices.
    "initializer_range *_dropout *aux_loss* seq_aux ignore_index pretraining_tp ep_size",
    // Images and draft heads.
    "vision_* image_* video_* media_* use_unified_vision_chunk language_model_only \
     num_nextn_predict_layers mtp_* dspark_* index_share_for_mtp_iteration",
];

/// The keys that are read for every family, in the text model or around it.
const SHARED: &str =
    "text_config quantization_config tie_word_embeddings bos_token_id eos_token_id";

/// The keys that are read for every family, in the text model alone.
const SHARED_TEXT: &str = "hidden_size vocab_size num_hidden_layers rms_norm_eps hidden_act \
     max_position_embeddings model_max_length attention_bias mlp_bias";

impl Config<'_> {
    /// Refuses each key that is not shared, harmless or among the family's `own`, which are separated
    /// by spaces.
    pub fn refuse_unknown_keys(&self, own: &str) -> Result<()> {
        let anywhere = [HARMLESS, &[SHARED]].concat().join(" ");
        if let Some(wrapper) = &self.wrapper {
            // Some tools repeat the text model's keys around it.
            let is_copy = |key: &&String| wrapper.get(key) == self.text.get(key);
            refuse_others(wrapper, wrapper.map().keys().filter(|key| !is_copy(key)), &anywhere)?;
        }
        let known = [&anywhere, SHARED_TEXT, own].join(" ");
        refuse_others(&self.text, self.text.map().keys(), &known)
    }

    /// The same for the object under `key` of the text model, if there is one. It has only `own` keys.
    pub fn refuse_unknown_keys_in(&self, key: &str, own: &str) -> Result<()> {
        let Some(object) = self.text.object(key)? else { return Ok(()) };
        refuse_others(&object, object.map().keys(), own)
    }
}

fn refuse_others<'a>(
    fields: &Fields,
    keys: impl Iterator<Item = &'a String>,
    known: &str,
) -> Result<()> {
    let patterns: Vec<_> = known.split_whitespace().map(WildMatch::new).collect();
    let mut present = keys.filter(|key| fields.get(key).is_some());
    match present.find(|key| !patterns.iter().any(|pattern| pattern.matches(key))) {
        None => Ok(()),
        Some(key) => Err(fields.invalid(
            key,
            "is unknown to this version and may change the result; if it does not, remove it",
        )),
    }
}
