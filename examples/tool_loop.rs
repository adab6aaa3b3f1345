//! An agent's tool loop: `cargo run --example tool_loop`.
//!
//! The model here is a stand-in that reads the last result and picks the next call, so the example needs no key and
//! no network. For a real one, send `tools` and `messages` to a chat completion API in `complete`.

use sandbox_runner::agent::{Checkpoint, Tools};
use sandbox_runner::{Error, Result, Settings, Size};
use serde_json::{Value, json};

const MOST_TURNS: usize = 10;

#[tokio::main]
async fn main() -> Result<()> {
    let settings = Settings::load()?;
    let runner = settings.runner().await?;
    let sandbox = runner.create(settings.spec(&runner).await?).await?;
    sandbox.write("area.sh", "area() { echo $(($1 + $2)); }\n").await?;
    sandbox
        .write("test.sh", ". ./area.sh\n[ \"$(area 6 7)\" = 42 ] || { echo 'area 6 7 is not 42'; exit 1; }\n")
        .await?;

    let folder = tempfile::tempdir().map_err(|error| Error::io("cannot make a folder", error))?;
    let before = Checkpoint::save(&sandbox, folder.path().join("before.tar"), Size::mib(100)).await?;

    let tools = Tools::new(&sandbox);
    let offered: Vec<_> = tools
        .definitions()
        .map(|tool| json!({"name": tool.name(), "description": tool.description(), "parameters": tool.schema()}))
        .collect();
    let mut messages = vec![json!({"role": "user", "content": "Make test.sh pass."})];
    for _ in 0..MOST_TURNS {
        let Some((name, arguments)) = complete(&offered, &messages) else { break };
        println!("> {name} {arguments}");
        messages.push(json!({"role": "assistant", "name": name, "arguments": arguments}));
        // A mistake of the model's comes back as text for it to read. Only a failed sandbox is an error here.
        let result = tools.call(name, arguments).await?;
        println!("{}\n", result.text);
        messages.push(json!({"role": "tool", "content": result.text}));
    }

    for change in before.changes(&sandbox).await? {
        println!("{:?}: {}", change.kind, change.path);
    }
    sandbox.destroy().await
}

/// The next tool call, or `None` when the work is done.
fn complete(_tools: &[Value], messages: &[Value]) -> Option<(&'static str, Value)> {
    let last = messages.last()?["content"].as_str()?;
    Some(if last.contains("Exit code 0") {
        return None;
    } else if last.contains("is not 42") {
        ("search", json!({"pattern": r"\barea\s*\(\)"}))
    } else if last.contains("$1 + $2") {
        ("edit_file", json!({"path": "area.sh", "old_text": "$1 + $2", "new_text": "$1 * $2"}))
    } else {
        ("run_command", json!({"command": "sh test.sh"}))
    })
}
