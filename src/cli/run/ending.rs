//! The supervisor's last step, in which it waits for its output to be written.

use std::io;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{Receiver, bounded, select};

use super::messages::Stream;
use super::signals::Caught;
use super::sink::{self, Sink, say};
use super::thread;
use crate::bootstrap::Deadline;

/// After a signal that ends the job, output that nobody reads is given up after this time.
const TIME_AFTER_SIGNAL: Duration = Duration::from_secs(2);

/// Waits for the `forwarders`, prints the `summary`, and returns the command's exit status. `status` is
/// that of the job. `signal` is the number of the signal that has ended the job, if one has.
pub fn finish(
    forwarders: Vec<JoinHandle<io::Result<()>>>,
    summary: Option<String>,
    status: u8,
    signals: &Receiver<Caught>,
    mut signal: Option<i32>,
) -> u8 {
    let (sender, written) = bounded::<()>(0);
    let write = move || {
        forwarders.into_iter().for_each(|thread| drop(thread.join()));
        if let Some(summary) = summary {
            say(&summary);
        }
        Sink::of(Stream::Stdout).lock().finish();
        if let Some(why) = sink::loss() {
            say(&format!("some output is lost: {why}"));
        }
        let _ = sink::said().recv();
        Sink::of(Stream::Stderr).lock().finish();
        drop(sender);
    };
    let is_writing = thread::spawn(write).is_ok();
    let after =
        |signal: Option<i32>| Deadline::after(signal.map_or(Duration::MAX, |_| TIME_AFTER_SIGNAL));
    let mut deadline = after(signal);
    let failure = loop {
        select! {
            recv(written) -> _ => break sink::loss().map(|_| 1),
            recv(signals) -> caught => if let Ok(caught) = caught && signal.is_none() {
                signal = caught.ends_job().then(|| caught.signal.as_raw());
                deadline = after(signal);
            },
            default(deadline.remaining()) => break signal.map(|number| 128 + number as u8),
        }
    };
    if !is_writing {
        let _ = sink::said().recv_timeout(TIME_AFTER_SIGNAL);
    }
    if status == 0 { failure.unwrap_or(0) } else { status }
}
