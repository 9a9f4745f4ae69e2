//! Making sure that no descendant of this process outlives it.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, kill_process, waitpid};

/// Makes the kernel send `signal` to the command's process when this process dies.
#[allow(unsafe_code)]
pub fn signal_when_orphaned(command: &mut Command, signal: Signal) {
    let parent = getpid();
    let arrange = move || {
        rustix::process::set_parent_process_death_signal(Some(signal))?;
        // If the parent has died before the call above, the signal will never come.
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
    };
    // SAFETY: between fork and exec the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(arrange) };
}

/// The status as a shell reports it: the exit code, or 128 plus the number of the fatal signal.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// Makes this process the parent of every orphan among its descendants. Dropping the value kills all
/// descendants.
pub struct Subreaper {
    /// Children that this process had before an `exec`, such as a shell's process substitutions.
    /// They are not part of the job, and are left alone.
    inherited: Vec<Pid>,
}

impl Subreaper {
    pub fn new() -> io::Result<Self> {
        rustix::process::set_child_subreaper(Some(getpid()))?;
        Ok(Self { inherited: children() })
    }
}

impl Drop for Subreaper {
    fn drop(&mut self) {
        // When a child dies, its own children become ours, so repeat until none is left. Only this
        // process reaps its children, so a child's pid cannot have passed to another process.
        loop {
            let mut killed = children();
            killed.retain(|child| {
                !self.inherited.contains(child) && kill_process(*child, Signal::KILL).is_ok()
            });
            if killed.is_empty() {
                return;
            }
            for child in killed {
                let _ = waitpid(Some(child), WaitOptions::empty());
            }
        }
    }
}

fn children() -> Vec<Pid> {
    let ours = format!("PPid:\t{}", std::process::id());
    let child = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let status = std::fs::read(entry.path().join("status")).ok()?;
        String::from_utf8_lossy(&status).lines().any(|line| line == ours).then_some(pid)
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
