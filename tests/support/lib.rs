//! What the tests and the benchmarks share.
//!
//! - [`faults`] damages, resets and drops packets at random.
//! - [`hosts`] makes several hosts on one machine.
//! - [`model`] generates random programs and knows the results that they must give.
//! - [`program`] starts processes, and lets a test be the program that its ranks run.
//! - [`skip`] reports a test that cannot run.
//! - [`wire`] passes packets between hosts, and lets a test see and change them.

pub mod faults;
pub mod hosts;
pub mod model;
pub mod program;
pub mod skip;
pub mod wire;

use std::panic::resume_unwind;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

/// How long a test waits before it decides that a job hangs. It is far longer than any test needs.
pub const DEADLINE: Duration = Duration::from_secs(120);

pub const SECRET: &str = "a secret of the tests";

/// Runs `work` on another thread, and fails the test if `work` has not ended by the [`DEADLINE`].
pub fn within_deadline<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    // The channel disconnects when the thread ends, whether it returns or panics.
    let (alive, ended) = channel::<()>();
    let thread = std::thread::spawn(move || {
        let _alive = alive;
        work()
    });
    assert_eq!(ended.recv_timeout(DEADLINE), Err(RecvTimeoutError::Disconnected), "the job hangs");
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

/// Checks that `text` contains each of the phrases.
#[track_caller]
pub fn assert_mentions(text: impl ToString, phrases: &[&str]) {
    let text = text.to_string();
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is missing from:\n{text}");
    }
}
