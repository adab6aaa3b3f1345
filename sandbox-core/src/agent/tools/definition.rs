//! A tool's description, from which come both its JSON Schema and the check of a call's arguments.

use serde_json::{Map, Value, json};

use super::text::shortened;

/// What a model is told about one tool.
#[derive(Debug)]
pub struct ToolDefinition {
    pub(super) name: &'static str,
    pub(super) description: &'static str,
    pub(super) read_only: bool,
    pub(super) parameters: &'static [Parameter],
}

#[derive(Debug)]
pub(super) struct Parameter {
    name: &'static str,
    kind: Kind,
    required: bool,
    description: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Text,
    Flag,
    Number { minimum: u64 },
}

pub(super) const fn required(name: &'static str, kind: Kind, description: &'static str) -> Parameter {
    Parameter { name, kind, required: true, description }
}

pub(super) const fn optional(name: &'static str, kind: Kind, description: &'static str) -> Parameter {
    Parameter { name, kind, required: false, description }
}

impl ToolDefinition {
    /// The name by which the model calls the tool.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// What the tool does, written for a model.
    pub fn description(&self) -> &'static str {
        self.description
    }

    /// Whether a call changes nothing, so that a framework can run it without asking or alongside others.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    /// The JSON Schema of the arguments.
    pub fn schema(&self) -> Map<String, Value> {
        let properties: Map<_, _> = self.parameters.iter().map(|each| (each.name.into(), each.schema())).collect();
        let required: Vec<_> = self.parameters.iter().filter(|each| each.required).map(|each| each.name).collect();
        Map::from_iter([
            ("type".into(), "object".into()),
            ("properties".into(), properties.into()),
            ("required".into(), required.into()),
            ("additionalProperties".into(), false.into()),
        ])
    }

    pub(super) fn check(&self, arguments: Value) -> Result<Arguments, String> {
        let mut given = match arguments {
            Value::Object(given) => given,
            Value::Null => Map::new(),
            // Chat completion APIs deliver the arguments as JSON inside a string.
            Value::String(text) if text.trim().is_empty() => Map::new(),
            Value::String(text) => {
                serde_json::from_str(&text).map_err(|error| format!("The arguments are not a JSON object: {error}."))?
            }
            _ => return Err("The arguments must be a JSON object.".into()),
        };
        given.retain(|_, value| !value.is_null());
        if let Some(unknown) = given.keys().find(|name| !self.parameters.iter().any(|each| each.name == *name)) {
            let known: Vec<_> = self.parameters.iter().map(|each| each.name).collect();
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            return Err(format!("{} has no argument `{}`. It takes: {known}.", self.name, shortened(unknown, 60)));
        }
        for parameter in self.parameters {
            match given.get_mut(parameter.name) {
                Some(value) => parameter.normalise(value)?,
                None if parameter.required => return Err(format!("The argument `{}` is missing.", parameter.name)),
                None => {}
            }
        }
        Ok(Arguments(given))
    }
}

impl Parameter {
    fn schema(&self) -> Value {
        match self.kind {
            Kind::Text => json!({"type": "string", "description": self.description}),
            Kind::Flag => json!({"type": "boolean", "description": self.description}),
            Kind::Number { minimum } => json!({"type": "integer", "minimum": minimum, "description": self.description}),
        }
    }

    /// Models often write `"30"`, `30.0` or `"true"`, whose meaning is plain.
    fn normalise(&self, value: &mut Value) -> Result<(), String> {
        let spelling = || value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let wrong = |expected: &str| format!("The argument `{}` must be {expected}.", self.name);
        *value = match self.kind {
            Kind::Text => return if value.is_string() { Ok(()) } else { Err(wrong("a string")) },
            Kind::Flag => spelling().parse::<bool>().map_err(|_| wrong("true or false"))?.into(),
            Kind::Number { minimum } => {
                let number = spelling().trim_end_matches(".0").parse::<u64>().ok().filter(|number| *number >= minimum);
                number.ok_or_else(|| wrong(&format!("a whole number of at least {minimum}")))?.into()
            }
        };
        Ok(())
    }
}

/// Arguments that have passed [`ToolDefinition::check`].
#[derive(Debug)]
pub(super) struct Arguments(Map<String, Value>);

impl Arguments {
    /// A text, which is empty if it was left out.
    pub(super) fn text(&self, name: &str) -> &str {
        self.0.get(name).and_then(Value::as_str).unwrap_or_default()
    }

    pub(super) fn non_empty(&self, name: &str) -> Option<&str> {
        Some(self.text(name)).filter(|text| !text.is_empty())
    }

    pub(super) fn number(&self, name: &str) -> Option<u64> {
        self.0.get(name).and_then(Value::as_u64)
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.0.get(name).and_then(Value::as_bool).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOOL: ToolDefinition = ToolDefinition {
        name: "tool",
        description: "",
        read_only: true,
        parameters: &[
            required("path", Kind::Text, ""),
            optional("line", Kind::Number { minimum: 1 }, ""),
            optional("all", Kind::Flag, ""),
        ],
    };

    #[test]
    fn the_spellings_that_models_use_are_read() {
        for arguments in [
            json!({"path": "a", "line": 30, "all": true}),
            json!({"path": "a", "line": "30", "all": "true"}),
            json!({"path": "a", "line": 30.0, "all": true, "other": null}),
            json!(r#"{"path": "a", "line": 30, "all": true}"#),
        ] {
            let read = TOOL.check(arguments).unwrap();
            assert_eq!((read.text("path"), read.number("line"), read.flag("all")), ("a", Some(30), true));
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (arguments, expected) in [
            (json!({}), "`path` is missing"),
            (json!({"path": 1}), "`path` must be a string"),
            (json!({"path": "a", "line": 0}), "at least 1"),
            (json!({"path": "a", "line": 1.5}), "whole number"),
            (json!({"path": "a", "all": 2}), "true or false"),
            (json!({"path": "a", "image": "x"}), "no argument `image`. It takes: path, line, all"),
            (json!([]), "JSON object"),
            (json!("{"), "not a JSON object"),
        ] {
            let problem = TOOL.check(arguments).unwrap_err();
            assert!(problem.contains(expected), "{problem}");
        }
    }
}
