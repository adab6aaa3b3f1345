//! Timing. Only ratios within one run mean anything, so contenders take turns and share the machine's noise.

use std::time::{Duration, Instant};

use futures::future::LocalBoxFuture;

use crate::Outcome;

/// One thing to time.
pub type Contender<'a> = &'a dyn Fn() -> LocalBoxFuture<'a, Outcome>;

/// The median time of each contender, over `rounds` turns of `batch` runs, after one run that is not counted.
pub async fn race<const N: usize>(
    rounds: usize,
    batch: usize,
    contenders: [Contender<'_>; N],
) -> Outcome<[Duration; N]> {
    let mut samples = [const { Vec::new() }; N];
    for contender in contenders {
        contender().await?;
    }
    for _ in 0..rounds {
        for (contender, samples) in contenders.iter().zip(&mut samples) {
            for _ in 0..batch {
                samples.push(time(contender()).await?);
            }
        }
    }
    Ok(samples.map(median))
}

/// How long a future takes.
pub async fn time<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<Duration> {
    let start = Instant::now();
    work.await?;
    Ok(start.elapsed())
}

/// The middle sample.
pub fn median(mut samples: Vec<Duration>) -> Duration {
    samples.sort_unstable();
    samples[samples.len() / 2]
}

/// What a figure should be.
#[derive(Clone, Copy, Debug)]
pub enum Aim {
    /// This or more.
    AtLeast(f64),
    /// This or less.
    AtMost(f64),
    /// It is given for information.
    None,
}

/// Prints one row of the report.
pub fn report(what: &str, figure: f64, unit: &str, aim: Aim, detail: &str) {
    let verdict = |met: bool| if met { "met" } else { "MISSED" };
    let aim = match aim {
        Aim::AtLeast(least) => format!("≥ {least}, {}", verdict(figure >= least)),
        Aim::AtMost(most) => format!("≤ {most}, {}", verdict(figure <= most)),
        Aim::None => String::new(),
    };
    println!("| {what} | {figure:.2}{unit} | {aim} | {detail} |");
}

/// Prints the ratio of two times.
pub fn report_ratio(what: &str, above: Duration, below: Duration, aim: Aim) {
    report(what, above.div_duration_f64(below), "×", aim, &format!("{above:.2?} ÷ {below:.2?}"));
}

/// The number of KiB on one line of a `/proc/PID/status`, in MiB.
pub fn mebibytes(status: &str, field: &str) -> Outcome<f64> {
    let line = status.lines().find_map(|line| line.strip_prefix(field)).ok_or("no such field")?;
    Ok(line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>()? / 1024.0)
}

/// By how many MiB this process's peak resident size rises above its present size during `work`.
pub async fn memory_growth<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<f64> {
    // Writing 5 resets the peak to the present size.
    std::fs::write("/proc/self/clear_refs", "5")?;
    let peak = || mebibytes(&std::fs::read_to_string("/proc/self/status")?, "VmHWM:");
    let before = peak()?;
    work.await?;
    Ok(peak()? - before)
}
