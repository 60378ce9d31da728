//! The names by which a client knows the fields of a request that its protocol has translated.

use super::ApiError;

/// Pairs of paths: that of a field in the translated request, and that of its source in the body.
#[derive(Default)]
pub(crate) struct FieldNames(Vec<(String, String)>);

impl FieldNames {
    /// Records that the field at `translated`, with all that is in it, comes from the one at `source`.
    pub fn add(&mut self, translated: impl Into<String>, source: impl Into<String>) {
        self.0.push((translated.into(), source.into()));
    }

    /// Makes an error name its field as the client does. The longest path that fits is replaced.
    pub fn restate(&self, mut error: ApiError) -> ApiError {
        let Some(param) = &mut error.param else { return error };
        let fits = |(translated, _): &&(String, String)| {
            let rest = param.strip_prefix(translated.as_str());
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        };
        let best = self.0.iter().filter(fits).max_by_key(|(translated, _)| translated.len());
        if let Some((translated, source)) = best {
            for text in [param, &mut error.message] {
                if text.starts_with(translated.as_str()) {
                    text.replace_range(..translated.len(), source);
                }
            }
        }
        error
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::invalid;

    #[test]
    fn the_longest_whole_path_is_replaced() {
        let mut names = FieldNames::default();
        names.add("stop", "stop_sequences");
        names.add("messages[1]", "input[0]");
        names.add("messages[1].content[0]", "input[0].images[2]");
        for (translated, source) in [
            ("messages[1].role", "input[0].role"),
            ("messages[1].content[0]", "input[0].images[2]"),
            ("messages[10]", "messages[10]"),
            ("stop_token_ids", "stop_token_ids"),
        ] {
            let error = names.restate(invalid(translated, "is bad"));
            assert_eq!(error.param.as_deref(), Some(source));
            assert_eq!(error.message, format!("{source}: is bad"));
        }
    }
}
