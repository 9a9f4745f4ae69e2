//! `ringfuse run`: starts the ranks on this host and on others, and ends or restarts the job when one fails.
//!
//! ```text
//! ringfuse run -- supervisor -+- ranks of this host
//!                             '- ssh ... sshd -- ringfuse run -- agent -- ranks of that host
//! ```
//!
//! On each host the command runs as two processes. The first only starts the [`supervisor`] or the
//! [`agent`], and waits for it. If either process is killed, the other kills all remaining
//! descendants, so not even SIGKILL leaves a process behind.

mod addresses;
mod agent;
mod arguments;
mod clock;
mod discovery;
mod ending;
mod failures;
mod horovod_flags;
mod host_list;
mod hosts;
mod input;
mod links;
mod local_ranks;
mod logins;
#[cfg(test)]
mod message_tests;
mod messages;
mod output;
mod plan;
mod process_tree;
mod restart;
mod signals;
mod sink;
mod ssh;
mod summary;
mod supervisor;
mod suspension;
#[cfg(test)]
mod tests;
mod thread;
mod variables;

use std::ffi::OsString;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

pub use self::arguments::{Arguments, MAX_RANKS, add_second_dashes};
use self::process_tree::Subreaper;
use self::signals::Caught;
use crate::cli::error::Result;

/// `ringfuse` is the command that starts ringfuse. `unparsed` is what followed the word `run`.
pub fn main(arguments: &Arguments, ringfuse: &[OsString], unparsed: &[OsString]) -> Result<u8> {
    match arguments.supervise_for {
        None => launch(ringfuse, unparsed),
        Some(parent) if arguments.agent => agent::run(parent),
        Some(parent) => supervisor::run(arguments, ringfuse, parent).inspect_err(|_| {
            let _ = sink::said().recv_timeout(Duration::from_secs(1));
        }),
    }
}

/// Starts a supervisor or an agent with these `arguments` of `ringfuse run`, and returns its exit status.
pub fn launch(ringfuse: &[OsString], arguments: &[OsString]) -> Result<u8> {
    let signals = signals::listen()?;
    let _subreaper = Subreaper::new()?;
    let mut command = std::process::Command::new(&ringfuse[0]);
    let pid = std::process::id().to_string();
    command.args(&ringfuse[1..]).args(["run", "--supervise-for", &pid]).args(arguments);
    process_tree::signal_when_orphaned(&mut command, Signal::TERM);
    let mut supervisor = command.spawn().map_err(|why| format!("cannot start a process: {why}"))?;
    loop {
        if let Some(status) = supervisor.try_wait()? {
            return Ok(process_tree::exit_code(status));
        }
        if let Caught { signal, must_forward: true } = signals.recv()? {
            // The supervisor has not been reaped, so its pid cannot belong to another process.
            let _ = kill_process(Pid::from_child(&supervisor), signal);
        }
    }
}
