//! Finds and stops the descendants of this process, and makes sure that none outlives it.

use std::collections::{HashMap, HashSet};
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

/// Stops `roots` and their descendants.
pub fn stop_all(roots: impl Iterator<Item = Pid> + Clone) {
    let mut stopped = HashSet::new();
    // A process may start another until it is stopped, so repeat until there is no new one.
    loop {
        let mut found = with_descendants(roots.clone());
        found.retain(|&pid| stopped.insert(pid) && kill_process(pid, Signal::STOP).is_ok());
        if found.is_empty() {
            return;
        }
    }
}

/// Continues `roots` and their descendants.
pub fn continue_all(roots: impl Iterator<Item = Pid>) {
    // Children come first. A stopped parent reaps none, so their pids cannot have passed to others.
    for pid in with_descendants(roots).into_iter().rev() {
        let _ = kill_process(pid, Signal::CONT);
    }
}

/// Whether a signal has stopped the process.
pub fn is_stopped(pid: Pid) -> bool {
    status_field(pid, "State").is_some_and(|state| state.starts_with('T'))
}

fn children() -> Vec<Pid> {
    children_by_parent().remove(&getpid()).unwrap_or_default()
}

/// Each parent comes before its children.
fn with_descendants(roots: impl Iterator<Item = Pid>) -> Vec<Pid> {
    let mut children = children_by_parent();
    let mut found: Vec<_> = roots.collect();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    found
}

fn children_by_parent() -> HashMap<Pid, Vec<Pid>> {
    let parse = |text: &str| Pid::from_raw(text.parse().ok()?);
    let mut children = HashMap::<_, Vec<_>>::new();
    for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(parse)
            && let Some(parent) = status_field(pid, "PPid").as_deref().and_then(parse)
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    children
}

fn status_field(pid: Pid, name: &str) -> Option<String> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let value = |line: &str| Some(line.strip_prefix(name)?.strip_prefix(":\t")?.to_owned());
    String::from_utf8_lossy(&status).lines().find_map(value)
}
