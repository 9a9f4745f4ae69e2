//! The supervisor, which runs the job as one [attempt] or, with restarts, as several.
//!
//! Attempts share only the command's output. Each logs in to the hosts anew, and has its own ports, name
//! and secret. Before the next one starts, the hosts kill every process that the ranks have started.

mod attempt;
mod events;
mod grace;
mod slots;

use std::ffi::OsString;

use rustix::process::Pid;

use self::attempt::{Attempt, Outcome};
use super::arguments::Arguments;
use super::plan::Plan;
use super::restart::RestartPolicy;
use super::signals::{self, Caught};
use super::sink::say;
use super::summary::Summary;
use super::{ending, suspension};
use crate::cli::error::Result;

/// Runs the job until all ranks have ended, or until the process `parent` has. Returns the exit status
/// of the rank that failed first in the last attempt. `ringfuse` is the command that starts ringfuse.
pub fn run(arguments: &Arguments, ringfuse: &[OsString], parent: i32) -> Result<u8> {
    let parent = Pid::from_raw(parent).ok_or("--supervise-for takes a pid")?;
    let plan = Plan::new(arguments, ringfuse)?;
    let signals = signals::listen()?;
    suspension::ignore_stop_signals();
    let mut policy = RestartPolicy::new(arguments.max_restarts, !arguments.cooldown.is_empty());
    let mut summary = Summary::default();
    let mut forwarders = Vec::new();
    let mut restarts = 0;
    loop {
        let attempt = Attempt::new(arguments, &plan, policy, restarts, &mut summary)?;
        let Outcome { status, signal, next_policy, last_output } = attempt.run(&signals, parent);
        forwarders.extend(last_output);
        // A signal may have come while the attempt was cleaning up.
        let late_signal = || Some(signals.try_iter().find(Caught::ends_job)?.signal.as_raw());
        let signal = signal.or_else(late_signal);
        let Some(next_policy) = next_policy.filter(|_| signal.is_none()) else {
            let summary = arguments.summary.then(|| summary.describe());
            return Ok(ending::finish(forwarders, summary, status, &signals, signal));
        };
        forwarders.retain(|thread| !thread.is_finished());
        policy = next_policy;
        restarts += 1;
        say(&describe_restart(arguments, &policy));
    }
}

/// `policy` is that of the attempt which is about to start.
fn describe_restart(arguments: &Arguments, policy: &RestartPolicy) -> String {
    let mut text = "all ranks start again".to_owned();
    if let Some((limit, left)) = arguments.max_restarts.zip(policy.restarts_left())
        && left < limit
    {
        text += &format!(" (restart {} of {limit})", limit - left);
    }
    text + ". The program resumes from its checkpoint, if it loads one"
}
