//! `ringfuse run`: starts the ranks, and ends the job when one of them fails.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant, SystemTime};

use crossbeam::channel::{self, Receiver};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::{Failure, output};

pub const MOST_RANKS: i64 = 1024;
/// After a failure, the other ranks get this long to notice and to say what they were doing.
const TIME_TO_NOTICE: Duration = Duration::from_secs(1);
/// Then they get SIGTERM, and this long to clean up before SIGKILL.
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Arguments {
    /// How many ranks to start (also -np)
    #[arg(short = 'n', long, alias = "np", value_parser = clap::value_parser!(u16).range(1..=MOST_RANKS))]
    ranks: u16,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode, Failure> {
    launch(arguments.ranks.into(), &arguments.program, true)
}

/// Returns the exit status of the first rank to fail. Untagged ranks write to our own outputs.
pub fn launch(size: usize, program: &[OsString], tagged: bool) -> Result<ExitCode, Failure> {
    let signals = listen_for_signals()?;
    let name =
        format!("run {} {}", std::process::id(), SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
    let ranks_ended = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let mut job = Job { running: Vec::new(), ranks_ended };
        for rank in 0..size {
            let mut command = rank_command(program, rank, size, &name);
            if tagged {
                let tag = format!("[{rank:>width$}] ", width = (size - 1).to_string().len());
                let [(stdout, stdout_end), (stderr, stderr_end)] = [io::pipe()?, io::pipe()?];
                command.stdout(stdout_end).stderr(stderr_end);
                // If our output closes, so does the rank's, as it would without a launcher.
                let same_tag = tag.clone();
                scope.spawn(move || output::forward(stdout, io::stdout(), &tag, ranks_ended));
                scope.spawn(move || output::forward(stderr, io::stderr(), &same_tag, ranks_ended));
            }
            match command.spawn() {
                Ok(child) => job.running.push((rank, child)),
                Err(why) => {
                    eprintln!("ringfuse: cannot start {:?}: {why}", program[0]);
                    // As a shell would.
                    return Ok(if why.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into());
                }
            }
        }
        Ok(job.supervise(&signals)?.into())
    })
}

#[allow(unsafe_code)]
fn rank_command(program: &[OsString], rank: usize, size: usize, job: &str) -> Command {
    let mut command = Command::new(&program[0]);
    command.args(&program[1..]).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
    command
        .env("RINGFUSE_RANK", rank.to_string())
        .env("RINGFUSE_SIZE", size.to_string())
        .env("RINGFUSE_JOB", job);
    // Python holds back what it prints to a pipe.
    command.env("PYTHONUNBUFFERED", std::env::var_os("PYTHONUNBUFFERED").unwrap_or("1".into()));
    let launcher = rustix::process::getpid();
    let die_with_launcher = move || {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let is_orphan = rustix::process::getppid() != Some(launcher);
        if is_orphan { Err(io::ErrorKind::NotFound.into()) } else { Ok(()) }
    };
    // SAFETY: between fork and exec the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(die_with_launcher) };
    command
}

/// Each signal's number, and whether a terminal sent it.
fn listen_for_signals() -> io::Result<Receiver<(i32, bool)>> {
    let mut signals =
        SignalsInfo::<WithRawSiginfo>::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    let (sender, receiver) = channel::unbounded();
    std::thread::spawn(move || {
        signals
            .forever()
            .try_for_each(|info| sender.send((info.si_signo, info.si_code == libc::SI_KERNEL)))
    });
    Ok(receiver)
}

struct Job<'a> {
    running: Vec<(usize, Child)>,
    ranks_ended: &'a AtomicBool,
}

impl Job<'_> {
    fn supervise(&mut self, signals: &Receiver<(i32, bool)>) -> io::Result<u8> {
        let mut status = 0;
        let mut next_blow: Option<(Instant, Signal)> = None;
        loop {
            if let Some((rank, pid, failure)) = self.reap()?.filter(|_| status == 0) {
                eprintln!("ringfuse: rank {rank} (pid {pid}) failed with {failure}");
                status = failure.code().or(failure.signal().map(|signal| 128 + signal)).unwrap_or(1)
                    as u8;
                next_blow = next_blow.or(Some((Instant::now() + TIME_TO_NOTICE, Signal::TERM)));
            }
            if self.running.is_empty() {
                return Ok(status);
            }
            let received = match next_blow {
                Some((due, _)) => signals.recv_deadline(due).ok(),
                None => signals.recv().ok(),
            };
            match received {
                Some((SIGCHLD, _)) => {}
                Some((number, from_terminal)) => {
                    // A terminal's signal has reached the ranks too. Those that catch it decide
                    // for themselves how long they take, as they would without a launcher.
                    if let Some(signal) = Signal::from_named_raw(number).filter(|_| !from_terminal)
                    {
                        self.signal(signal);
                    }
                }
                None => {
                    let signal = next_blow.map_or(Signal::KILL, |(_, signal)| signal);
                    self.signal(signal);
                    next_blow = Some((Instant::now() + TIME_TO_CLEAN_UP, Signal::KILL));
                }
            }
        }
    }

    /// Forgets the ranks that have exited, and returns one that failed. A rank that a signal killed
    /// is more likely the cause than one that chose to exit.
    fn reap(&mut self) -> io::Result<Option<(usize, u32, ExitStatus)>> {
        let mut exits = Vec::new();
        for (rank, child) in &mut self.running {
            exits.extend(child.try_wait()?.map(|status| (*rank, child.id(), status)));
        }
        self.running.retain(|(rank, _)| exits.iter().all(|(exited, ..)| exited != rank));
        Ok(exits
            .into_iter()
            .filter(|(.., status)| !status.success())
            .min_by_key(|(.., status)| status.signal().is_none()))
    }

    fn signal(&self, signal: Signal) {
        for (_, child) in &self.running {
            // The process has not been reaped, so its id is still its own.
            let _ = kill_process(Pid::from_child(child), signal);
        }
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        self.running.iter_mut().for_each(|(_, child)| drop(child.wait()));
        self.ranks_ended.store(true, Release);
    }
}
