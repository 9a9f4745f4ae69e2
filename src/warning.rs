//! Warnings that reach the user whether or not the program has set up `tracing`.

use std::io::Write;

use tracing::subscriber::NoSubscriber;

pub(crate) fn warn(text: &str) {
    if tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>()) {
        // One write, so that the lines of several ranks do not interleave. A closed stderr is no
        // reason to fail a job.
        let _ = std::io::stderr().write_all(format!("ringfuse: warning: {text}\n").as_bytes());
    } else {
        tracing::warn!(target: "ringfuse", "{text}");
    }
}
