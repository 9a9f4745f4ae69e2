//! Deadlines, checks of messages, test hosts and rank programs.
#![allow(dead_code, reason = "each test crate uses a part")]

pub mod hosts;
pub mod program;

use std::panic::resume_unwind;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

/// Far longer than any test needs. It turns a hang into a failure.
pub const DEADLINE: Duration = Duration::from_secs(120);

pub fn within_deadline<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (alive, ended) = channel::<()>();
    let thread = std::thread::spawn(move || {
        let _alive = alive;
        work()
    });
    assert_eq!(ended.recv_timeout(DEADLINE), Err(RecvTimeoutError::Disconnected), "the job hangs");
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, phrases: &[&str]) {
    let text = text.to_string();
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is missing from:\n{text}");
    }
}
