//! The supervisor, which runs the job. It starts ranks in the hosts' slots, passes the user's signals
//! on to them, and ends the job when a rank fails. In an elastic job, it also follows the list of
//! hosts, and replaces the ranks that fail.

mod slots;

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use crossbeam::channel::Select;
use proto::{Rank, RankSet};
use rustix::process::{Pid, Signal, getppid};

use super::arguments::Arguments;
use super::discovery::DiscoveryScript;
use super::failures::{Exit, Failures};
use super::hosts::{HostId, HostState, Hosts, SlotState};
use super::links::Links;
use super::local_ranks::REPORT_INTERVAL;
use super::messages::{Command, Event};
use super::plan::Plan;
use super::restart::{RestartAction, RestartPolicy};
use super::signals::{self, Caught};
use super::sink::say;
use super::summary::Summary;
use super::variables::JobVariables;
use super::{ending, process_tree};
use crate::bootstrap::Deadline;
use crate::cli::error::Result;
use crate::telemetry::LauncherReport;

/// After a failure, the other ranks get this long to notice it and to say what they were doing.
const TIME_TO_NOTICE: Duration = Duration::from_secs(1);
/// Ranks that outlive a signal for this long are either saving or stuck.
const TIME_TO_EXIT: Duration = Duration::from_secs(3);
/// The survivors of a failure may save too, but more often they wait for the lost rank in other libraries.
const GRACE_AFTER_FAILURE: Duration = Duration::from_mins(1);
/// After a signal and the grace period, how long the supervisor still waits for a host that hangs.
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(10);
/// Ranks that are too few get this long to give up by themselves, with an error that says more.
const TIME_TO_GIVE_UP: Duration = Duration::from_secs(3);
/// The exit status when a host is lost. It is that of ssh.
const HOST_LOST: u8 = 255;

/// Runs the job until all ranks have ended, or until the process `parent` has. Returns the exit
/// status of the rank that failed first. `ringfuse` is the command that starts ringfuse.
pub fn run(arguments: &Arguments, ringfuse: &[OsString], parent: i32) -> Result<u8> {
    let Plan { hosts: listed, ranks, slot_timeout, variables, local_setup, remote_shell } =
        Plan::new(arguments, ringfuse)?;
    let signals = signals::listen()?;
    let mut supervisor = Supervisor {
        arguments,
        ranks,
        variables,
        slot_timeout,
        slot_deadline: Deadline::after(slot_timeout),
        shortage_deadline: None,
        summary: Summary::default(),
        ending_signal: None,
        hosts: Hosts::default(),
        links: Links::new(local_setup, remote_shell)?,
        discovery: arguments.host_discovery_script.clone().map(DiscoveryScript::new),
        discovery_error: None,
        policy: RestartPolicy::new(arguments.max_restarts, !arguments.cooldown.is_empty()),
        failures: Failures::default(),
        next_signal: None,
        exits_due_at: None,
        are_exits_late: false,
        gives_up_at: None,
        status: None,
    };
    supervisor.update_hosts(&listed);
    while supervisor.progress() && Pid::as_raw(getppid()) == parent {
        let mut sources = Select::new();
        sources.recv(&signals);
        sources.recv(&supervisor.links.remote_events);
        let _ = sources.ready_timeout(supervisor.time_to_wait());
        signals.try_iter().for_each(|caught| supervisor.on_signal(&caught));
    }
    let Supervisor { links, summary, status, ending_signal, .. } = supervisor;
    let summary = arguments.summary.then(|| summary.describe());
    // The kernel sends SIGTERM when the parent ends, and that may not have arrived yet.
    let signal = ending_signal.or((Pid::as_raw(getppid()) != parent).then_some(libc::SIGTERM));
    Ok(ending::finish(links.finish(), summary, status.unwrap_or(0), &signals, signal))
}

struct Supervisor<'a> {
    arguments: &'a Arguments,
    /// See [`Plan::ranks`].
    ranks: RangeInclusive<usize>,
    variables: JobVariables,
    slot_timeout: Duration,
    slot_deadline: Deadline,
    /// Set while failures have left an elastic job with fewer processes than its minimum.
    shortage_deadline: Option<Deadline>,
    summary: Summary,
    /// The first signal that has asked the job to end.
    ending_signal: Option<i32>,
    hosts: Hosts,
    links: Links,
    discovery: Option<DiscoveryScript>,
    /// The outcome of the script's latest run: `None` before the first, and else its error, if any.
    discovery_error: Option<Option<String>>,
    policy: RestartPolicy,
    failures: Failures,
    /// The signal that the remaining ranks get next, and when.
    next_signal: Option<(Deadline, Signal)>,
    /// [`TIME_TO_EXIT`] after the ranks have first been told to end.
    exits_due_at: Option<Deadline>,
    are_exits_late: bool,
    /// Set by a signal that ends the job.
    gives_up_at: Option<Deadline>,
    /// The command's exit status, once the job has failed and the cause has been printed.
    status: Option<u8>,
}

impl Supervisor<'_> {
    /// One pass of the event loop. Returns false when the job is over and all hosts have cleaned up.
    fn progress(&mut self) -> bool {
        let events = self.links.poll(|pid, status| {
            if let Some(script) = &mut self.discovery {
                script.on_child_exit(pid, status);
            }
        });
        events.into_iter().for_each(|(id, event)| self.on_event(id, event));
        self.signal(Signal::KILL, |this, rank| this.policy.is_left_out(rank));
        if !self.policy.is_over() {
            self.follow_discovery();
        }
        if !self.policy.is_over() {
            self.connect();
            self.start_ranks();
            self.give_up_slots();
            self.check_shortage();
        }

        let is_hung = |(rank, _)| self.failures.hung.contains_key(&rank);
        let has_only_hung_ranks = self.hosts.running().map(is_hung).min() == Some(true);
        if !self.failures.exits.is_empty() || has_only_hung_ranks {
            self.next_signal.get_or_insert((Deadline::after(TIME_TO_NOTICE), Signal::TERM));
        }
        let due = self.next_signal.filter(|(deadline, _)| deadline.has_passed());
        let is_idle = self.hosts.running().next().is_none();
        let is_last_chance = due.is_some() || is_idle && !self.failures.exits.is_empty();
        self.status = self.status.or_else(|| self.failures.report_cause(is_last_chance));
        if let Some((_, signal)) = self.next_signal.take_if(|_| due.is_some()) {
            self.signal(signal, |_, _| true);
            self.begin_grace_period();
        }
        self.handle_late_exits();
        // Ranks that wait for a cool-down do not count: with no process left, the state is lost.
        self.policy.is_ending |= is_idle && self.hosts.has_started();
        let is_over = is_idle && self.policy.is_ending;
        for (id, host) in self.hosts.all.iter_mut().enumerate() {
            let is_unused = host.listed_slots == 0 && !host.slots.iter().any(|it| it.has_process());
            if host.network().is_some() && (is_over || is_unused) {
                host.state = HostState::Closing;
                self.links.close(id);
            }
        }
        if self.gives_up_at.is_some_and(Deadline::has_passed) {
            self.fail(
                "a host has not confirmed that its ranks have ended",
                HOST_LOST,
                Signal::KILL,
            );
            return false;
        }
        !is_over || self.hosts.all.iter().any(|host| matches!(host.state, HostState::Closing))
    }

    fn grace_period(&self) -> Duration {
        match (self.arguments.grace, self.ending_signal) {
            (None, None) => GRACE_AFTER_FAILURE,
            _ => self.arguments.grace_period(),
        }
    }

    /// The ranks have been told to end. Telling them again does not prolong their time.
    fn begin_grace_period(&mut self) {
        let grace = self.grace_period().max(Duration::from_millis(10));
        let kill = self.next_signal.filter(|&(_, signal)| signal == Signal::KILL);
        self.next_signal = kill.or(Some((Deadline::after(grace), Signal::KILL)));
        self.exits_due_at.get_or_insert(Deadline::after(TIME_TO_EXIT));
        // A stopped rank would neither save nor exit.
        self.signal(Signal::CONT, |_, _| true);
    }

    /// Kills the hung ranks, and says why the job goes on if there are others.
    fn handle_late_exits(&mut self) {
        if !self.exits_due_at.is_some_and(Deadline::has_passed) {
            return;
        }
        let is_given_up = |this: &Self, rank| {
            this.arguments.grace.is_none() && this.failures.hung.contains_key(&rank)
        };
        self.signal(Signal::KILL, is_given_up);
        let running = self.hosts.running().map(|(rank, _)| rank);
        let late: RankSet = running.filter(|&rank| !is_given_up(self, rank)).collect();
        let grace = self.grace_period();
        let is_first_time = !std::mem::replace(&mut self.are_exits_late, true);
        if is_first_time && !late.is_empty() && grace > TIME_TO_EXIT {
            let period = match grace {
                Duration::MAX => "has no end".to_owned(),
                _ => format!("is {}", humantime::format_duration(grace)),
            };
            let verb = late.verb("is", "are");
            say(&format!(
                "{late} {verb} still running, perhaps to save a checkpoint. The grace period {period} \
                 (--grace), and Ctrl-C ends it now"
            ));
        }
    }

    fn time_to_wait(&self) -> Duration {
        if self.links.has_local_events() {
            return Duration::ZERO;
        }
        let regular = if self.arguments.is_elastic() { REPORT_INTERVAL } else { Duration::MAX };
        let deadlines = self.next_signal.map(|(at, _)| at).into_iter().chain(self.gives_up_at);
        let deadlines = deadlines.chain(self.exits_due_at.filter(|_| !self.are_exits_late));
        deadlines.map(Deadline::remaining).fold(regular, Duration::min)
    }

    fn on_signal(&mut self, caught: &Caught) {
        let &Caught { signal, must_forward } = caught;
        if signal != Signal::CHILD {
            // The terminal's signals have reached the ranks of this host already.
            self.signal(signal, |this, rank| {
                must_forward
                    || this.hosts.slot_of(rank).is_some_and(|(id, _)| !this.hosts.all[id].is_local)
            });
        }
        if caught.ends_job() {
            self.policy.is_ending = true;
            self.ending_signal.get_or_insert(signal.as_raw());
            self.begin_grace_period();
            // An early repetition does not count, because one signal may arrive by two ways.
            if self.are_exits_late && signal == Signal::INT {
                self.signal(Signal::KILL, |_, _| true);
                self.gives_up_at = Some(Deadline::after(TIME_TO_CLEAN_UP));
            }
            let time = self.arguments.grace_period().saturating_add(TIME_TO_CLEAN_UP);
            self.gives_up_at.get_or_insert(Deadline::after(time));
            if !self.hosts.has_started() {
                self.status.get_or_insert(128 + signal.as_raw() as u8);
            }
        }
    }

    fn on_event(&mut self, id: HostId, event: Event) {
        let name = self.hosts.all[id].name.clone();
        let is_alone = self.hosts.all.len() == 1 && self.hosts.all[id].is_local;
        match event {
            Event::Ready(network) => self.hosts.all[id].state = HostState::Ready(network),
            Event::Closed(why) => self.on_closed(id, &why),
            Event::CannotStart { rank, why, code } => {
                let place = if is_alone { String::new() } else { format!(" on {name}") };
                let description =
                    format!("cannot start {:?}{place}: {why}", self.arguments.program[0]);
                if !self.policy.has_begun() {
                    self.fail(&description, code, Signal::KILL);
                }
                self.on_exit(Exit { rank, description, code });
            }
            Event::Report { rank, report: LauncherReport::PeerError(why) } => {
                self.failures.peer_errors.insert(rank, why);
            }
            Event::Report { rank, report: LauncherReport::Hung } => {
                let who =
                    if is_alone { format!("rank {rank}") } else { format!("rank {rank} ({name})") };
                if self.arguments.is_elastic() {
                    say(&format!("{who} hung until the stall timeout, so it is killed"));
                    self.signal(Signal::KILL, |_, other| other == rank);
                } else {
                    self.failures.hung.insert(rank, who);
                }
            }
            Event::Report { rank, report: LauncherReport::Resumed } => {
                _ = self.failures.hung.remove(&rank)
            }
            Event::Report { report: LauncherReport::Summary(job, usages), .. } => {
                let host = if self.hosts.all[id].is_local { crate::sys::hostname() } else { name };
                self.summary.add(job, &host, usages);
            }
            Event::Report { rank, report } if self.arguments.is_elastic() => {
                self.policy.record(rank, &report);
                if let LauncherReport::Admitted(_) = report {
                    self.failures.peer_errors.remove(&rank);
                }
                if let Some(limit) =
                    self.arguments.reset_limit.filter(|&limit| self.policy.resets() > limit)
                {
                    let why =
                        format!("the job has regrouped more than {limit} times (--reset-limit)");
                    self.fail(&why, 1, Signal::TERM);
                }
            }
            Event::Exited { rank, pid, status } => {
                let status = ExitStatus::from_raw(status);
                let place = if is_alone { String::new() } else { format!("{name}, ") };
                let description = format!("rank {rank} ({place}pid {pid}) failed with {status}");
                self.on_exit(Exit { rank, description, code: process_tree::exit_code(status) });
            }
            Event::Death(proof) => {
                for other in (0..self.hosts.all.len()).filter(|&other| other != id) {
                    self.links.send(other, Command::Death(proof.clone()));
                }
            }
            Event::Report { .. } | Event::Output { .. } | Event::InputTaken => {}
        }
    }

    fn on_exit(&mut self, exit: Exit) {
        let Some((id, index)) = self.hosts.slot_of(exit.rank) else { return };
        let host = &mut self.hosts.all[id];
        let was_told_to_leave = matches!(host.slots[index].state, SlotState::Leaving(_));
        // In an elastic job, such an error is a stall from which the job cannot recover.
        self.policy.is_ending |=
            exit.code != 0 && self.failures.peer_errors.contains_key(&exit.rank);
        let action = self.policy.on_exit(exit.rank, exit.code != 0 && !was_told_to_leave);
        let is_free = was_told_to_leave || matches!(action, RestartAction::Restart);
        host.slots[index].state = if is_free { SlotState::Free } else { SlotState::Retired };
        match action {
            RestartAction::Ignore => {}
            RestartAction::FailJob => return self.failures.exits.push(exit),
            RestartAction::GoOn => exit.print("; it is not replaced"),
            RestartAction::Restart => {
                // The other founders wait for this rank, so it gets no cool-down before they have it.
                let range =
                    if self.policy.has_begun() { &self.arguments.cooldown[..] } else { &[] };
                exit.print(&match host.cool_down(range) {
                    Some(time) => {
                        format!("; it starts again in {}", humantime::format_duration(time))
                    }
                    None => "; it starts again".to_owned(),
                });
            }
        }
        self.failures.peer_errors.remove(&exit.rank);
        if exit.code != 0 && self.policy.has_begun() {
            let time = self.slot_timeout.saturating_add(TIME_TO_GIVE_UP);
            self.shortage_deadline.get_or_insert(Deadline::after(time));
        }
    }

    /// The host's link has ended, and so have all its ranks.
    fn on_closed(&mut self, id: HostId, why: &str) {
        let host = &mut self.hosts.all[id];
        let name = host.name.clone();
        let state = std::mem::replace(&mut host.state, HostState::Down);
        let ranks: Vec<_> =
            host.slots.iter().filter(|it| it.has_process()).flat_map(|it| it.rank).collect();
        let problem = match state {
            HostState::Closing | HostState::Down => return,
            HostState::Connecting => format!("cannot use the host {name}: {why}"),
            HostState::Ready(_) => format!("the host {name} is lost: {why}"),
        };
        if ranks.is_empty()
            && (self.policy.is_ending || self.hosts.has_started() && !self.arguments.is_elastic())
        {
            // The job does not need this host any more.
        } else if !self.arguments.is_elastic() || !ranks.is_empty() && !self.policy.has_begun() {
            let ranks: RankSet = ranks.iter().copied().collect();
            let had = if ranks.is_empty() { String::new() } else { format!(". It had {ranks}") };
            self.fail(&format!("{problem}{had}"), HOST_LOST, Signal::TERM);
        } else if ranks.is_empty() {
            let host = &mut self.hosts.all[id];
            if let Some(time) = host.cool_down(&self.arguments.cooldown) {
                say(&format!(
                    "{problem}. It is tried again in {}",
                    humantime::format_duration(time)
                ));
            } else if self.arguments.cooldown.is_empty() {
                say(&format!("{problem}. It is not tried again"));
                host.slots.iter_mut().for_each(|slot| slot.state = SlotState::Retired);
            }
        } else {
            say(&problem);
        }
        for rank in ranks {
            self.on_exit(Exit {
                rank,
                description: format!("rank {rank} was lost with {name}"),
                code: HOST_LOST,
            });
        }
    }

    /// Ends the job for a reason that is no rank's exit. The ranks get `signal` at once.
    fn fail(&mut self, why: &str, status: u8, signal: Signal) {
        self.policy.is_ending = true;
        if self.status.is_none() {
            say(why);
            self.status = Some(status);
            self.next_signal.get_or_insert((Deadline::after(Duration::ZERO), signal));
        }
    }

    fn signal(&mut self, signal: Signal, is_target: impl Fn(&Self, Rank) -> bool) {
        let ranks =
            self.hosts.running().map(|(rank, _)| rank).filter(|&rank| is_target(self, rank));
        for rank in ranks.collect::<Vec<_>>() {
            let (id, _) = self.hosts.slot_of(rank).expect("a running rank has a slot");
            self.links.send(id, Command::Signal { rank, number: signal.as_raw() });
        }
    }
}
