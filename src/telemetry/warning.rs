//! Warnings that reach the user whether or not the program has set up `tracing`.

use std::io::Write;
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, bounded};
use tracing::Dispatch;
use tracing::subscriber::NoSubscriber;

/// Further warnings are dropped while this many wait for an output that is blocked.
const BACKLOG: usize = 256;
/// How long the owner of a [`WarningQueue`] waits for such an output when it ends.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// This blocks for as long as stderr or the subscriber does.
pub(crate) fn warn(text: &str) {
    if tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>()) {
        // One write, so that the lines of several ranks do not interleave. A closed stderr is no
        // reason to fail a job.
        let _ = std::io::stderr().write_all(format!("ringfuse: warning: {text}\n").as_bytes());
    } else {
        tracing::warn!(target: "ringfuse", "{text}");
    }
}

/// Gives warnings for a thread that must never block, because other ranks wait for its heartbeats. The
/// first warning starts a thread that does the writing.
#[derive(Default)]
pub(crate) struct WarningQueue(Option<Writer>);

struct Writer {
    warnings: Sender<(String, Dispatch)>,
    /// Closes when the thread ends.
    ended: Receiver<()>,
}

impl WarningQueue {
    pub fn push(&mut self, text: String) {
        self.0 = self.0.take().or_else(Writer::start);
        let dispatch = tracing::dispatcher::get_default(Dispatch::clone);
        self.0
            .iter()
            .zip([text])
            .for_each(|(it, text)| drop(it.warnings.try_send((text, dispatch.clone()))));
    }
}

impl Writer {
    fn start() -> Option<Self> {
        let (warnings, queued) = bounded::<(String, Dispatch)>(BACKLOG);
        let (end, ended) = bounded(0);
        let write = move || {
            for (text, dispatch) in queued {
                tracing::dispatcher::with_default(&dispatch, || warn(&text));
            }
            drop(end);
        };
        let thread = std::thread::Builder::new().name("ringfuse-warn".to_owned()).spawn(write);
        thread.ok().map(|_| Self { warnings, ended })
    }
}

impl Drop for WarningQueue {
    fn drop(&mut self) {
        if let Some(Writer { warnings, ended }) = self.0.take() {
            drop(warnings);
            let _ = ended.recv_timeout(FLUSH_TIMEOUT);
        }
    }
}
