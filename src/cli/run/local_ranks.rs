//! Starts, signals and reaps the ranks of this host, and receives their reports. The supervisor uses
//! this for its own host, and an agent for each other host.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::os::unix::process::ExitStatusExt;
use std::process::{self, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use proto::Rank;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

use super::addresses::HostNetwork;
use super::messages::{self, Command, Event, Setup, Stream};
use super::process_tree::{self, Subreaper};
use super::sink::say;
use super::{output, suspension};
use crate::cli::error::Result;
use crate::elastic::DeathWatch;
use crate::sys::{cpus, unix};
use crate::telemetry::LauncherReport;

/// How often the reports of an elastic job's ranks must be read.
pub const REPORT_INTERVAL: Duration = Duration::from_millis(100);

/// PyTorch and the libraries of linear algebra take all cores in each rank unless this is set.
const THREADS: &str = "OMP_NUM_THREADS";

/// Gives the place to which a rank's stream is copied. Without one, the rank shares this process's.
pub type OpenOutput = Box<dyn Fn(Rank, Stream) -> Option<Box<dyn Write + Send>>>;

pub struct LocalRanks {
    setup: Setup,
    open_output: OpenOutput,
    /// Rank 0's standard input. If rank 0 starts again, its new process reads on.
    input: Option<OwnedFd>,
    /// The name of `reports`.
    name: String,
    reports: UnixListener,
    /// Whether the user has been told that a report cannot be read.
    has_warned_of_reports: bool,
    death_watch: Option<DeathWatch>,
    running: HashMap<Pid, Rank>,
    /// How many cores the ranks share.
    cores: usize,
    events: Vec<Event>,
    forwarders: Vec<JoinHandle<io::Result<()>>>,
    ranks_ended: Arc<AtomicBool>,
    subreaper: Option<Subreaper>,
    reserved_ports: Vec<OwnedFd>,
}

impl LocalRanks {
    /// Without an `input`, rank 0 shares this process's standard input.
    pub fn new(setup: Setup, open_output: OpenOutput, input: Option<OwnedFd>) -> Result<Self> {
        let name =
            format!("run {} {}", process::id(), SystemTime::UNIX_EPOCH.elapsed()?.as_nanos());
        let reports = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        reports.set_nonblocking(true)?;
        Ok(Self {
            death_watch: setup.proves_deaths.then(|| DeathWatch::bind(&name)).transpose()?,
            subreaper: Some(Subreaper::new()?),
            setup,
            open_output,
            input,
            name,
            reports,
            has_warned_of_reports: false,
            running: HashMap::new(),
            cores: cpus::cores(),
            events: Vec::new(),
            forwarders: Vec::new(),
            ranks_ended: Arc::default(),
            reserved_ports: Vec::new(),
        })
    }

    /// Prepares this host's network for the ranks. The answer is the event `Ready` or `Closed`.
    pub fn open(&mut self) {
        let Setup { ports, interface, .. } = &self.setup;
        self.events.push(match HostNetwork::of_this_host(*ports, interface.as_deref()) {
            Ok((network, sockets)) => {
                self.reserved_ports = sockets;
                Event::Ready(network)
            }
            Err(why) => Event::Closed(why.to_string()),
        });
    }

    pub fn execute(&mut self, command: Command) {
        match command {
            Command::Start { rank, variables, local_ranks } => {
                match self.start(rank, variables, local_ranks) {
                    Ok(pid) => _ = self.running.insert(pid, rank),
                    Err(why) => {
                        let code = if why.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
                        self.events.push(Event::CannotStart { rank, why: why.to_string(), code });
                    }
                }
            }
            Command::Signal { rank, number } => {
                if let Some(signal) = Signal::from_named_raw(number) {
                    self.signal(signal, Some(rank));
                }
            }
            Command::Suspend => process_tree::stop_all(self.running.keys().copied()),
            Command::Resume => process_tree::continue_all(self.running.keys().copied()),
            Command::Death(proof) => {
                if let Some(watch) = &mut self.death_watch {
                    watch.deliver(&proof);
                }
            }
            Command::Input(_) => unreachable!("an agent feeds rank 0 itself"),
        }
    }

    /// Signals one rank, or all.
    pub fn signal(&self, signal: Signal, only: Option<Rank>) {
        let targets =
            self.running.iter().filter(|(_, rank)| only.is_none_or(|only| only == **rank));
        for (&pid, _) in targets {
            // The process has not been reaped, so its pid cannot belong to another process.
            let _ = kill_process(pid, signal);
        }
    }

    /// Whether [`poll`](Self::poll) has something to return that no signal will announce.
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// Returns what has happened since the last call. This reaps every child of the process, and
    /// passes those that are no ranks to `on_other_exit`.
    pub fn poll(&mut self, mut on_other_exit: impl FnMut(Pid, ExitStatus)) -> Vec<Event> {
        let mut exits = Vec::new();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let status = ExitStatus::from_raw(status.as_raw());
            match self.running.remove(&pid) {
                Some(rank) => exits.push((rank, pid.as_raw_pid(), status)),
                None => on_other_exit(pid, status),
            }
        }
        // Of the exits that are seen together, one by a signal is more likely to be the cause.
        exits.sort_by_key(|(_, _, status)| status.signal().is_none());
        // The reports are read after the exits, so all reports of a rank that has exited are there.
        self.read_reports();
        let proofs = self.death_watch.iter_mut().flat_map(DeathWatch::poll).map(Event::Death);
        let exited = |(rank, pid, status): (_, _, ExitStatus)| Event::Exited {
            rank,
            pid,
            status: status.into_raw(),
        };
        self.events.drain(..).chain(proofs).chain(exits.into_iter().map(exited)).collect()
    }

    /// Kills all descendants of this process, and returns the last events.
    pub fn kill_all(&mut self) -> Vec<Event> {
        self.subreaper = None;
        self.running.clear();
        self.ranks_ended.store(true, Release);
        self.poll(|_, _| {})
    }

    /// Kills all descendants of this process, and returns the threads that copy their last output.
    pub fn into_forwarders(mut self) -> impl Iterator<Item = JoinHandle<io::Result<()>>> {
        self.kill_all();
        self.forwarders.into_iter()
    }

    fn start(
        &mut self,
        rank: Rank,
        variables: Vec<(String, String)>,
        local_ranks: usize,
    ) -> io::Result<Pid> {
        let Setup { program, environment, .. } = &self.setup;
        let mut command = process::Command::new(&program[0]);
        command.args(&program[1..]).env_clear().envs(environment.iter().cloned()).envs(variables);
        let chosen_threads = environment.iter().rfind(|(name, _)| name == THREADS);
        if chosen_threads.is_none_or(|(_, value)| value.is_empty()) {
            command.env(THREADS, (self.cores / local_ranks).max(1).to_string());
        }
        command.env("RINGFUSE_LAUNCHER", &self.name).stdin(match &self.input {
            _ if rank != 0 => Stdio::null(),
            Some(pipe) => pipe.try_clone()?.into(),
            None => Stdio::inherit(),
        });
        // Each rank has two pipes, two files and a deposit.
        crate::sys::allow_open_files(6 * self.running.len());
        self.forwarders.retain(|thread| !thread.is_finished());
        for stream in [Stream::Stdout, Stream::Stderr] {
            let Some(output) = (self.open_output)(rank, stream) else { continue };
            let (pipe, end) = io::pipe()?;
            let ranks_ended = self.ranks_ended.clone();
            if stream == Stream::Stdout {
                command.stdout(end)
            } else {
                command.stderr(end)
            };
            // If our output closes, so does the rank's, as it would without a launcher.
            let forward = move || output::forward(pipe, output, &ranks_ended);
            self.forwarders.push(super::thread::spawn(forward)?);
        }
        suspension::restore_stop_signals(&mut command);
        process_tree::signal_when_orphaned(&mut command, Signal::KILL);
        Ok(Pid::from_child(&command.spawn()?))
    }

    /// Each connection carries one report. Those of other users' processes are ignored.
    fn read_reports(&mut self) {
        while let Ok((mut stream, _)) = self.reports.accept() {
            if unix::peer_is_same_user(&stream)
                && stream.set_read_timeout(Some(Duration::from_secs(1))).is_ok()
                && let Ok(body) = messages::read_body(&mut stream)
            {
                match LauncherReport::decode(&body) {
                    Ok((rank, report)) => self.events.push(Event::Report { rank, report }),
                    Err(_) if self.has_warned_of_reports => {}
                    Err(why) => {
                        self.has_warned_of_reports = true;
                        say(&why);
                    }
                }
            }
        }
    }
}
