//! The parent of the ranks: it passes on their output and its signals, and names the first cause.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant, SystemTime};

use crossbeam::channel::Receiver;
use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, Signal, WaitOptions, geteuid, getppid, kill_process, wait};

use super::family::{self, Descendants, Event};
use super::{Arguments, output};
use crate::Failure;

/// After a failure, the other ranks get this long to notice and to say what they were doing.
const TIME_TO_NOTICE: Duration = Duration::from_secs(1);

pub fn run(arguments: &Arguments, parent: i32) -> Result<ExitCode, Failure> {
    let (sender, events) = crossbeam::channel::unbounded();
    family::listen(sender)?;
    let name =
        format!("run {} {}", std::process::id(), SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
    let reports = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    reports.set_nonblocking(true)?;
    let (size, ranks_ended) = (usize::from(arguments.ranks), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        let mut job = Job {
            running: Vec::new(),
            failures: Vec::new(),
            reports,
            blames: BTreeMap::new(),
            descendants: Some(Descendants::adopt()?),
            ranks_ended,
        };
        for rank in 0..size {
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
            match command.spawn() {
                Ok(child) => job.running.push((rank, child)),
                Err(why) => {
                    eprintln!("ringfuse: cannot start {:?}: {why}", arguments.program[0]);
                    // As a shell would.
                    return Ok(if why.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into());
                }
            }
        }
        Ok(job.supervise(&events, arguments.grace, parent)?.into())
    })
}

fn rank_command(Arguments { program, ranks, .. }: &Arguments, rank: usize, job: &str) -> Command {
    let mut command = Command::new(&program[0]);
    command.args(&program[1..]).stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
    command.env("RINGFUSE_RANK", rank.to_string()).env("RINGFUSE_SIZE", ranks.to_string());
    command.env("RINGFUSE_JOB", job).env("RINGFUSE_LAUNCHER", job);
    // Python holds back what it prints to a pipe.
    command.env("PYTHONUNBUFFERED", std::env::var_os("PYTHONUNBUFFERED").unwrap_or("1".into()));
    family::tie(&mut command, Signal::KILL);
    command
}

struct Job<'a> {
    running: Vec<(usize, Child)>,
    /// In the order in which they were seen, each with its rank and pid.
    failures: Vec<(usize, u32, ExitStatus)>,
    /// A rank writes here when another one has failed it.
    reports: UnixListener,
    blames: BTreeMap<usize, String>,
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
            let event = match next_blow {
                Some((due, _)) => events.recv_deadline(due).ok(),
                None => events.recv().ok(),
            };
            if let Some(Event::Signal { signal, is_from_terminal }) = event {
                if !is_from_terminal {
                    self.signal(signal);
                }
                if signal != Signal::USR1 && signal != Signal::USR2 {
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
        self.failures.extend(exits.into_iter().filter(|(.., status)| !status.success()));

        // After the exits, so that every report of a rank that has exited is in.
        while let Ok((stream, _)) = self.reports.accept() {
            let mut report = String::new();
            stream.set_read_timeout(Some(Duration::from_millis(100)))?;
            if socket_peercred(&stream).is_ok_and(|peer| peer.uid == geteuid())
                && stream.take(1 << 16).read_to_string(&mut report).is_ok()
                && let Some((rank, cause)) = report.split_once(' ')
                && let Ok(rank) = rank.parse()
            {
                self.blames.insert(rank, cause.to_owned());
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
        let _ = io::stderr().write_all(
            format!("ringfuse: rank {rank} (pid {pid}) failed with {status}{because}\n").as_bytes(),
        );
        Some(family::code(status))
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
        self.descendants = None;
        self.ranks_ended.store(true, Release);
    }
}
