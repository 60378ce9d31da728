//! Reads `tool_choice`: which tools the model may call, and whether it has to.

use std::collections::HashSet;

use serde_json::Value;

use super::invalid_field;
use crate::Result;

pub(super) struct ToolChoice<'a> {
    /// The only tools that may be called, if it names them or allows none.
    names: Option<HashSet<&'a str>>,
    /// The field that has those names.
    field: &'static str,
    pub must_call: bool,
    /// Whether it asks for exactly one call.
    pub is_single: bool,
}

/// Returns the name of a tool, in the nested form of a declaration or in the flat one.
pub(super) fn tool_name(tool: &Value) -> Option<&str> {
    tool.get("function").unwrap_or(tool)["name"].as_str()
}

impl<'a> ToolChoice<'a> {
    pub fn read(choice: &'a Value) -> Result<Self> {
        let auto = Self { names: None, field: "tool_choice", must_call: false, is_single: false };
        match (choice.as_str(), choice["function"]["name"].as_str()) {
            (None, None) if choice.is_null() => Ok(auto),
            (Some("auto"), _) => Ok(auto),
            (Some("none"), _) => Ok(Self { names: Some(HashSet::new()), ..auto }),
            (Some("required"), _) => Ok(Self { must_call: true, ..auto }),
            (_, Some(name)) => Ok(Self {
                names: Some([name].into()),
                field: "tool_choice.function.name",
                must_call: true,
                is_single: true,
            }),
            _ if choice["type"] == "allowed_tools" => Self::allowed(&choice["allowed_tools"]),
            _ => {
                let forms = r#""auto", "none", "required", a named tool or `allowed_tools`"#;
                invalid_field("tool_choice", format!("must be {forms}"))
            }
        }
    }

    fn allowed(allowed: &'a Value) -> Result<Self> {
        let (field, mode) = ("tool_choice.allowed_tools.tools", &allowed["mode"]);
        if !mode.is_null() && mode != "auto" && mode != "required" {
            return invalid_field("tool_choice.allowed_tools.mode", "must be auto or required");
        }
        match allowed["tools"].as_array().and_then(|all| all.iter().map(tool_name).collect()) {
            None => invalid_field(field, "must be a list of tools, each with its name"),
            names => Ok(Self { names, field, must_call: mode == "required", is_single: false }),
        }
    }

    pub fn allows(&self, name: &str) -> bool {
        self.names.as_ref().is_none_or(|names| names.contains(name))
    }

    /// Refuses a choice that the `declared` tools cannot meet.
    pub fn check(&self, declared: &HashSet<&str>) -> Result<()> {
        if let Some(name) = self.names.iter().flatten().filter(|n| !declared.contains(*n)).min() {
            invalid_field(self.field, format!("`{name}` is not one of `tools`"))
        } else if self.must_call && !declared.iter().any(|name| self.allows(name)) {
            invalid_field(self.field, "needs at least one of `tools`")
        } else {
            Ok(())
        }
    }
}
