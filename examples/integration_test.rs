//! How a program that uses this library tests itself: `cargo test --features testing --example integration_test`.
//!
//! Its logic is tested on the scripted backend, which starts no process, and the whole on a real one.

use std::time::Duration;

use sandbox_runner::{Command, Result, Runner, SandboxSpec, Settings, Termination};

#[derive(Debug, PartialEq)]
enum Grade {
    Correct,
    Wrong(String),
    TooSlow,
    Crashed,
}

/// The code under test: it grades a script that should double the number on its stdin.
async fn grade(runner: &Runner, spec: SandboxSpec, submission: &str, limit: Duration) -> Result<Grade> {
    let sandbox = runner.create(spec).await?;
    sandbox.write("submission.sh", submission).await?;
    let output = sandbox.exec(Command::new(["sh", "submission.sh"]).stdin("21\n").timeout(limit)).await?;
    sandbox.destroy().await?;
    Ok(match (output.termination, output.stdout.text().trim()) {
        (Termination::Exited(0), "42") => Grade::Correct,
        (Termination::Exited(0), other) => Grade::Wrong(other.to_owned()),
        (Termination::TimedOut, _) => Grade::TooSlow,
        _ => Grade::Crashed,
    })
}

const DOUBLES: &str = "read n; echo $((n * 2))";
const AMPLE: Duration = Duration::from_mins(2);

#[tokio::main]
async fn main() -> Result<()> {
    let settings = Settings::load()?;
    let runner = settings.runner().await?;
    println!("{:?}", grade(&runner, settings.spec(&runner).await?, DOUBLES, AMPLE).await?);
    Ok(())
}

#[cfg(test)]
mod tests {
    use sandbox_runner::testing::ScriptedBackend;
    use sandbox_runner::{Network, Output};

    use super::*;

    #[tokio::test]
    async fn running_out_of_memory_is_a_crash_whatever_was_printed() -> Result<()> {
        let backend = ScriptedBackend::new().on("submission.sh", Output::new(Termination::OutOfMemory, "42", ""));
        assert_eq!(grade(&Runner::new(backend.clone()), SandboxSpec::new(), "", AMPLE).await?, Grade::Crashed);
        assert_eq!(backend.specs()[0].details().network, Network::None);
        Ok(())
    }

    /// `SANDBOX_BACKEND` and `SANDBOX_IMAGE` move this test to another backend.
    #[tokio::test]
    #[ignore = "needs a backend that works on this machine"]
    async fn real_submissions_get_their_grades() -> Result<()> {
        let settings = Settings::load()?;
        let runner = settings.runner().await?;
        let spec = settings.spec(&runner).await?;
        for (submission, limit, expected) in [
            (DOUBLES, AMPLE, Grade::Correct),
            ("cat", AMPLE, Grade::Wrong("21".into())),
            ("sleep 3000", Duration::from_millis(200), Grade::TooSlow),
            ("exit 124", AMPLE, Grade::Crashed),
        ] {
            assert_eq!(grade(&runner, spec.clone(), submission, limit).await?, expected);
        }
        Ok(())
    }
}
