//! Catching the signals that `ringfuse run` passes on to its children.

use crossbeam::channel::{Receiver, unbounded};
use rustix::process::Signal;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

#[derive(Clone, Copy)]
pub struct Caught {
    pub signal: Signal,
    /// False for SIGCHLD, and for a signal from the terminal, which has reached the children too.
    pub must_forward: bool,
}

impl Caught {
    /// Whether this signal asks the job to end.
    pub fn ends_job(&self) -> bool {
        ![Signal::CHILD, Signal::USR1, Signal::USR2].contains(&self.signal)
    }
}

/// Catches signals from now on, and delivers them on the channel.
pub fn listen() -> std::io::Result<Receiver<Caught>> {
    // Under nohup, SIGHUP is ignored. If it were caught here, the ranks would not inherit that.
    let hang_up = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    let numbers = [SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2].into_iter().chain(hang_up);
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(numbers)?;
    let (sender, receiver) = unbounded();
    let send = move |info: libc::siginfo_t| {
        let signal = Signal::from_named_raw(info.si_signo).unwrap_or(Signal::CHILD);
        let is_from_terminal = info.si_code == libc::SI_KERNEL && signal != Signal::HUP;
        sender.send(Caught { signal, must_forward: signal != Signal::CHILD && !is_from_terminal })
    };
    super::thread::spawn(move || signals.forever().try_for_each(send).is_ok())?;
    Ok(receiver)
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
