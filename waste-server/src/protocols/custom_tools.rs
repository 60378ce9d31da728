//! OpenAI's custom tools, which take free text. The model sees each as a function of one string.

use serde_json::{Value, json};

/// The one parameter of the function that stands for a custom tool.
pub(super) const CUSTOM_INPUT: &str = "input";

/// The schema of a custom tool, whose text has this `format`.
pub(super) fn custom_parameters(format: &Value) -> Value {
    let mut input = json!({"type": "string"});
    match (format["syntax"].as_str(), format["definition"].as_str()) {
        (Some("regex"), Some(regex)) => {
            let regex = regex.strip_prefix('^').unwrap_or(regex);
            let unanchored = regex.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
            input["pattern"] = format!("^(?:{})$", unanchored.unwrap_or(regex)).into();
        }
        (_, Some(grammar)) => {
            input["description"] = format!("Text that follows this grammar:\n{grammar}").into();
        }
        _ => {}
    }
    json!({
        "type": "object",
        "properties": {CUSTOM_INPUT: input},
        "required": [CUSTOM_INPUT],
        "additionalProperties": false,
    })
}

/// The text for a custom tool, from the arguments that the model gave its function. A model that has
/// misnamed the parameter, or has written the text bare, still means that text.
pub(super) fn custom_input(arguments: String) -> String {
    let json: Value = serde_json::from_str(&arguments).unwrap_or_default();
    let only = json.as_object().filter(|members| members.len() == 1);
    let only = only.and_then(|members| members.values().next());
    let text = [Some(&json[CUSTOM_INPUT]), only, Some(&json)].into_iter().flatten();
    text.filter_map(Value::as_str).next().map_or(arguments, str::to_owned)
}
