//! Runs the user's host discovery script again and again, one run at a time.

use std::ffi::OsString;
use std::fs::File;
use std::io::Seek;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};

use super::clock::Deadline;
use super::host_list::{self, ListedHost};
use crate::cli::error::Result;
use crate::cli::text_file;

/// The pause between two runs.
const INTERVAL: Duration = Duration::from_secs(1);
/// A run that takes longer is killed, and counts as failed.
const TIME_LIMIT: Duration = Duration::from_secs(60);

pub struct DiscoveryScript {
    /// A line for the shell.
    command: OsString,
    /// The process of the current run, and the file to which it prints.
    running: Option<(Pid, File)>,
    /// When the current run is killed, or else when the next one starts.
    due_at: Deadline,
    outcome: Option<Result<Vec<ListedHost>>>,
}

impl DiscoveryScript {
    pub fn new(command: OsString) -> Self {
        Self { command, running: None, due_at: Deadline::after(Duration::ZERO), outcome: None }
    }

    /// Starts a run if one is due, and returns the outcome of a run that has ended.
    pub fn poll(&mut self) -> Option<Result<Vec<ListedHost>, String>> {
        if self.due_at.has_passed() {
            match &self.running {
                // The process has not been reaped, so its id cannot belong to another group.
                Some((pid, _)) => _ = kill_process_group(*pid, Signal::KILL),
                None => self.start().unwrap_or_else(|why| self.end_run(Err(why))),
            }
        }
        let failed = |why| format!("the discovery script {:?} has failed: {why}", self.command);
        Some(self.outcome.take()?.map_err(failed))
    }

    /// Must be told of each child that has been reaped.
    pub fn on_child_exit(&mut self, pid: Pid, status: ExitStatus) {
        let Some((_, mut output)) = self.running.take_if(|(own, _)| *own == pid) else { return };
        let mut read = || {
            if self.due_at.has_passed() {
                return Err(format!("it has not ended within {TIME_LIMIT:?}").into());
            } else if !status.success() {
                return Err(status.to_string().into());
            }
            output.rewind()?;
            let text = text_file::read_from(&output, text_file::SMALL_FILE_MIB)?;
            Ok(host_list::parse_file(&text)?)
        };
        let outcome = read();
        self.end_run(outcome);
    }

    fn start(&mut self) -> Result<()> {
        let output = File::from(memfd_create("ringfuse-hosts", MemfdFlags::CLOEXEC)?);
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(&self.command).stdin(Stdio::null()).stdout(output.try_clone()?);
        self.running = Some((Pid::from_child(&command.process_group(0).spawn()?), output));
        self.due_at = Deadline::after(TIME_LIMIT);
        Ok(())
    }

    fn end_run(&mut self, outcome: Result<Vec<ListedHost>>) {
        self.outcome = Some(outcome);
        self.due_at = Deadline::after(INTERVAL);
    }
}
