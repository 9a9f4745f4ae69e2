//! The parent of the ranks: it passes on their output and its signals, and names the first cause.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant, SystemTime};

use crossbeam::channel::Receiver;
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, Signal, WaitOptions, geteuid, getppid, kill_process, wait};

use super::elastic::{Elastic, Fate};
use super::family::{self, Descendants, Event};
use super::{Arguments, output};
use crate::cli::Failure;
use crate::report::Report;

/// After a failure, the other ranks get this long to notice and to say what they were doing.
const TIME_TO_NOTICE: Duration = Duration::from_secs(1);

/// How often the reports of an elastic job are read.
const LOOK: Duration = Duration::from_millis(250);

pub fn run(arguments: &Arguments, parent: i32) -> Result<u8, Failure> {
    let (sender, events) = crossbeam::channel::unbounded();
    family::listen(sender)?;
    let name =
        format!("run {} {}", std::process::id(), SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
    let reports = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    reports.set_nonblocking(true)?;
    let (size, ranks_ended) = (usize::from(arguments.ranks), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        let start = |rank: usize| {
            let mut command = rank_command(arguments, rank, &name);
            if !arguments.no_tags {
                let tag = format!("[{rank:>width$}] ", width = (size - 1).to_string().len());
                let [(stdout, stdout_end), (stderr, stderr_end)] = [io::pipe()?, io::pipe()?];
                command.stdout(stdout_end).stderr(stderr_end);
                // If our output closes, so does the rank's, as it would without a launcher.
                let same_tag = tag.clone();
                scope.spawn(move || output::forward(stdout, io::stdout(), &tag, ranks_ended));
                scope.spawn(move || output::forward(stderr, io::stderr(), &same_tag, ranks_ended));
            }
            command.spawn()
        };
        let mut job = Job {
            start: &start,
            running: Vec::new(),
            failures: Vec::new(),
            reports,
            blames: BTreeMap::new(),
            elastic: arguments.min_ranks.map(|_| Elastic::new(arguments.max_restarts)),
            descendants: Some(Descendants::adopt()?),
            ranks_ended,
        };
        for rank in 0..size {
            match start(rank) {
                Ok(child) => job.running.push((rank, child)),
                Err(why) => {
                    eprintln!("ringfuse: cannot start {:?}: {why}", arguments.program[0]);
                    // As a shell would.
                    return Ok(if why.kind() == io::ErrorKind::NotFound { 127 } else { 126 });
                }
            }
        }
        Ok(job.supervise(&events, arguments.grace, parent)?)
    })
}

fn rank_command(arguments: &Arguments, rank: usize, job: &str) -> Command {
    let Arguments { program, ranks, min_ranks, .. } = arguments;
    let mut command = Command::new(&program[0]);
    command.args(&program[1..]).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
    command.env("RINGFUSE_RANK", rank.to_string()).env("RINGFUSE_SIZE", ranks.to_string());
    command.env("RINGFUSE_JOB", job).env("RINGFUSE_LAUNCHER", job);
    command.envs(min_ranks.map(|least| ("RINGFUSE_MIN_RANKS", least.to_string())));
    // Python holds back what it prints to a pipe.
    command.env("PYTHONUNBUFFERED", std::env::var_os("PYTHONUNBUFFERED").unwrap_or("1".into()));
    family::tie(&mut command, Signal::KILL);
    command
}

struct Job<'a> {
    start: &'a dyn Fn(usize) -> io::Result<Child>,
    running: Vec<(usize, Child)>,
    /// In the order in which they were seen, each with its rank and pid.
    failures: Vec<(usize, u32, ExitStatus)>,
    /// Where the ranks write their reports.
    reports: UnixListener,
    blames: BTreeMap<usize, String>,
    elastic: Option<Elastic>,
    descendants: Option<Descendants>,
    ranks_ended: &'a AtomicBool,
}

impl Job<'_> {
    /// Returns the exit status of the rank that failed first.
    fn supervise(
        &mut self,
        events: &Receiver<Event>,
        grace: Duration,
        parent: i32,
    ) -> io::Result<u8> {
        let mut status = None;
        let mut next_blow: Option<(Instant, Signal)> = None;
        let after = |time| Instant::now().checked_add(time);
        loop {
            self.reap()?;
            if !self.failures.is_empty() {
                next_blow = next_blow.or(after(TIME_TO_NOTICE).zip(Some(Signal::TERM)));
            }
            let is_due = next_blow.is_some_and(|(due, _)| Instant::now() >= due);
            status = status.or_else(|| self.name_cause(is_due || self.running.is_empty()));
            if self.running.is_empty() || Pid::as_raw(getppid()) != parent {
                return Ok(status.unwrap_or(0));
            }
            if let Some((_, signal)) = next_blow.filter(|_| is_due) {
                self.signal(signal);
                next_blow = after(grace.max(Duration::from_millis(10))).zip(Some(Signal::KILL));
            }
            let next_look = self.elastic.as_ref().and(after(LOOK));
            let event = match next_blow.map(|(due, _)| due).into_iter().chain(next_look).min() {
                Some(due) => events.recv_deadline(due).ok(),
                None => events.recv().ok(),
            };
            if let Some(Event::Signal { signal, is_from_terminal }) = event {
                if !is_from_terminal {
                    self.signal(signal);
                }
                if signal != Signal::USR1 && signal != Signal::USR2 {
                    self.elastic.iter_mut().for_each(Elastic::end);
                    let kill = next_blow.filter(|&(_, signal)| signal == Signal::KILL);
                    next_blow = kill.or(after(grace).zip(Some(Signal::KILL)));
                }
            }
        }
    }

    fn reap(&mut self) -> io::Result<()> {
        let mut exits = Vec::new();
        // Adopted orphans end here too.
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            for (rank, child) in
                self.running.extract_if(.., |(_, child)| Pid::from_child(child) == pid)
            {
                exits.push((rank, child.id(), ExitStatus::from_raw(status.as_raw())));
            }
        }
        // Of those seen together, one that a signal killed is more likely the cause.
        exits.sort_by_key(|(.., status)| status.signal().is_none());
        // After the exits, so that every report of a rank that has exited is in.
        self.read_reports()?;
        for (rank, pid, status) in exits {
            let consequence = match self.elastic.as_mut().map(|elastic| elastic.bury(rank)) {
                _ if status.success() => continue,
                Some(Fate::Ignored) => continue,
                None | Some(Fate::Fatal) => {
                    self.elastic.iter_mut().for_each(Elastic::end);
                    self.failures.push((rank, pid, status));
                    continue;
                }
                Some(Fate::Missed) => "it is not replaced",
                Some(Fate::Replaced) => {
                    self.elastic.iter_mut().for_each(Elastic::count_restart);
                    match (self.start)(rank) {
                        Ok(child) => {
                            self.running.push((rank, child));
                            "it starts again"
                        }
                        Err(why) => &format!("it cannot start again: {why}"),
                    }
                }
            };
            tell(rank, pid, status, &format!("; {consequence}"));
        }
        for (rank, child) in &mut self.running {
            if self.elastic.as_ref().is_some_and(|elastic| elastic.is_stranded(*rank)) {
                let _ = kill_process(Pid::from_child(child), Signal::KILL);
            }
        }
        Ok(())
    }

    fn read_reports(&mut self) -> io::Result<()> {
        while let Ok((stream, _)) = self.reports.accept() {
            stream.set_read_timeout(Some(Duration::from_millis(100)))?;
            if socket_peercred(&stream).is_ok_and(|peer| peer.uid == geteuid())
                && let Ok((rank, report)) =
                    serde_json::from_reader(BufReader::new(stream.take(1 << 16)))
            {
                self.elastic.iter_mut().for_each(|elastic| elastic.hear(rank, &report));
                if let Report::Blame(cause) = report {
                    self.blames.insert(rank, cause);
                }
            }
        }
        Ok(())
    }

    /// A rank that fails the others may well exit after them. So one that was itself failed by
    /// another is named only as a `last_resort`, with what it was told.
    fn name_cause(&self, last_resort: bool) -> Option<u8> {
        let original = self.failures.iter().find(|(rank, ..)| !self.blames.contains_key(rank));
        let &(rank, pid, status) = original.or(self.failures.first().filter(|_| last_resort))?;
        let because =
            self.blames.get(&rank).map(|cause| format!(", because {cause}")).unwrap_or_default();
        tell(rank, pid, status, &because);
        Some(family::code(status))
    }

    fn signal(&self, signal: Signal) {
        for (_, child) in &self.running {
            // The process has not been reaped, so its id is still its own.
            let _ = kill_process(Pid::from_child(child), signal);
        }
    }
}

/// In one write, so that no rank's line comes between.
fn tell(rank: usize, pid: u32, status: ExitStatus, rest: &str) {
    let line = format!("ringfuse: rank {rank} (pid {pid}) failed with {status}{rest}\n");
    let _ = io::stderr().write_all(line.as_bytes());
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.descendants = None;
        self.ranks_ended.store(true, Release);
    }
}
