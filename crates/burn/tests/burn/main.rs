//! These tests compare several ranks with one process that uses only burn. They are one program,
//! because linking burn takes longer than running them.

mod broadcast;
mod checkpoints;
mod elastic;
#[cfg(feature = "train")]
mod learner;
mod model;
mod steps;

use std::fmt::Debug;
use std::panic::resume_unwind;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use ringfuse::{Communicator, Result};

/// How long a test waits before it decides that a job hangs. It is far longer than any test needs.
const DEADLINE: Duration = Duration::from_secs(120);

/// Runs `body` on so many ranks, with a deadline, and returns each rank's result.
fn job<T: Send + 'static>(
    ranks: usize,
    body: impl Fn(Communicator) -> Result<T> + Send + Sync + 'static,
) -> Vec<T> {
    // The channel disconnects when the thread ends, whether it returns or panics.
    let (alive, ended) = channel::<()>();
    let thread = std::thread::spawn(move || {
        let _alive = alive;
        ringfuse::launch(ranks, body)
    });
    assert_eq!(ended.recv_timeout(DEADLINE), Err(RecvTimeoutError::Disconnected), "the job hangs");
    thread.join().unwrap_or_else(|panic| resume_unwind(panic)).unwrap()
}

/// Asserts that all ranks have the same result, and returns that result.
#[track_caller]
fn same_on_all_ranks<T: PartialEq + Debug>(mut results: Vec<T>) -> T {
    assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
    results.swap_remove(0)
}

#[track_caller]
fn assert_within(tolerance: f32, ours: &[f32], expected: &[f32]) {
    let is_close = ours.len() == expected.len()
        && ours.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(is_close, "{ours:?}\nis not\n{expected:?}");
}

#[track_caller]
fn assert_close(ours: &[f32], expected: &[f32]) {
    assert_within(1e-5, ours, expected);
}

#[track_caller]
fn assert_mentions(text: impl ToString, phrases: &[&str]) {
    let text = text.to_string();
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is missing from:\n{text}");
    }
}
