//! Races between a deadline, a kill, a natural end and a dropped future.

use futures::FutureExt;
use tokio::{sync::Semaphore, time::sleep};
use tokio_util::sync::CancellationToken;

use super::*;
use crate::{
    Runner, SandboxSpec,
    backend::{Control, ExitStatus},
    testing::ScriptedBackend,
};

const DEADLINE: Duration = Duration::from_secs(10);

/// A command that dies by SIGKILL while the out-of-memory counter rises, whoever ends it.
struct Doomed {
    ended: CancellationToken,
    /// Closing stdin waits for a permit, as it would behind a write.
    turn: Semaphore,
    stdin_closed: CancellationToken,
}

#[async_trait::async_trait]
impl Control for Doomed {
    async fn write(&self, _: Bytes) -> Result<()> {
        Ok(())
    }

    async fn close_stdin(&self) -> Result<()> {
        let _turn = self.turn.acquire().await;
        self.stdin_closed.cancel();
        Ok(())
    }

    async fn signal(&self, _: Signal) -> Result<()> {
        Ok(())
    }

    async fn stop(&self, grace: Duration) -> Result<bool> {
        let was_running = !self.ended.is_cancelled();
        sleep(grace).await;
        self.ended.cancel();
        Ok(was_running)
    }
}

async fn doomed() -> (Process, Arc<Doomed>) {
    let sandbox = Runner::new(ScriptedBackend::new()).create(SandboxSpec::new()).await.unwrap();
    let (ended, stdin_closed) = (CancellationToken::new(), CancellationToken::new());
    let control = Arc::new(Doomed { ended: ended.clone(), turn: Semaphore::new(0), stdin_closed });
    let exit = Exit { oom_kills: Some(1), ..Exit::new(ExitStatus::Signal(9)) };
    let events = stream::once(ended.cancelled_owned().map(|()| Ok(RawEvent::Exit(exit))));
    let (started, timeout, output_limit) = (Instant::now(), Some(DEADLINE), Size::kib(1));
    let how = Supervision { started, timeout, input: Input::Piped, terminal: false, output_limit };
    (Process::supervise(sandbox, RawProcess::new(events, control.clone()), how), control)
}

#[tokio::test(start_paused = true)]
async fn whatever_came_first_gives_the_verdict() {
    let (process, control) = doomed().await;
    control.ended.cancel();
    process.kill().await.unwrap();
    assert_eq!(process.wait().await.unwrap().termination, Termination::OutOfMemory);

    let (process, _) = doomed().await;
    sleep(DEADLINE - GRACE / 2).await;
    process.kill().await.unwrap();
    let output = process.wait().await.unwrap();
    assert_eq!((output.termination, output.report.oom_kills), (Termination::Signalled(9), Some(1)));

    let (process, _) = doomed().await;
    sleep(DEADLINE + GRACE / 2).await;
    process.kill().await.unwrap();
    assert_eq!(process.wait().await.unwrap().termination, Termination::TimedOut);
}

#[tokio::test(start_paused = true)]
async fn dropped_close_still_closes_stdin() {
    let (process, control) = doomed().await;
    assert!(process.close_stdin().now_or_never().is_none());
    control.turn.add_permits(1);
    tokio::time::timeout(DEADLINE / 2, control.stdin_closed.cancelled()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn released_command_that_cannot_be_found_again_is_ended() {
    let (process, control) = doomed().await;
    process.release();
    tokio::time::timeout(DEADLINE / 2, control.ended.cancelled()).await.unwrap();
}
