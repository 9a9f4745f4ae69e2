//! Starting processes that cannot outlive this one, and the signals that it passes on to them.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use crossbeam::channel::Sender;
use rustix::process::{Pid, Signal, WaitOptions, getpid, getppid, kill_process, waitpid};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

pub enum Event {
    ChildEnded,
    Signal {
        signal: Signal,
        /// Then it has reached the children too.
        is_from_terminal: bool,
    },
}

pub fn listen<E: From<Event> + Send + 'static>(events: Sender<E>) -> io::Result<()> {
    // Catching SIGHUP under nohup would take its protection from the ranks too.
    let hang_up = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    let numbers = [SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2].into_iter().chain(hang_up);
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(numbers)?;
    let event = |info: libc::siginfo_t| match Signal::from_named_raw(info.si_signo) {
        Some(Signal::CHILD) | None => Event::ChildEnded,
        Some(signal) => Event::Signal {
            signal,
            is_from_terminal: info.si_code == libc::SI_KERNEL && signal != Signal::HUP,
        },
    };
    std::thread::spawn(move || {
        signals.forever().try_for_each(|info| events.send(event(info).into())).is_ok()
    });
    Ok(())
}

#[allow(unsafe_code)]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only writes the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Has the kernel send `signal` to the command's process when this one dies.
#[allow(unsafe_code)]
pub fn tie(command: &mut Command, signal: Signal) {
    let parent = getpid();
    let tie = move || {
        rustix::process::set_parent_process_death_signal(Some(signal))?;
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
    };
    // SAFETY: between fork and exec the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(tie) };
}

/// As a shell reports it.
pub fn code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// Makes this process the parent of all orphans among its descendants. Dropping it kills them all.
pub struct Descendants {
    /// Children from before an `exec`, such as a shell's process substitutions, which are not ours.
    inherited: Vec<Pid>,
}

impl Descendants {
    pub fn adopt() -> io::Result<Self> {
        rustix::process::set_child_subreaper(Some(getpid()))?;
        Ok(Self { inherited: children() })
    }
}

impl Drop for Descendants {
    fn drop(&mut self) {
        // Each generation hands its own children to us as it dies. Only we reap a child, so its id
        // cannot have passed to another process.
        loop {
            let mut doomed = children();
            doomed.retain(|child| {
                !self.inherited.contains(child) && kill_process(*child, Signal::KILL).is_ok()
            });
            if doomed.is_empty() {
                return;
            }
            for child in doomed {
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
