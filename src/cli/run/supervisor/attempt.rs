//! One attempt at the job, from the first login until every host has cleaned up. It starts ranks in the
//! hosts' slots, passes the user's signals on to them, and ends them when one fails. In an elastic job,
//! it also follows the list of hosts, and replaces the ranks that fail.

use std::io;
use std::ops::RangeInclusive;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::{Receiver, Select};
use proto::Rank;
use rustix::process::{Pid, Signal, getppid};

use crate::cli::error::Result;
use crate::cli::run::arguments::Arguments;
use crate::cli::run::clock::{self, Deadline};
use crate::cli::run::discovery::DiscoveryScript;
use crate::cli::run::failures::Failures;
use crate::cli::run::hosts::{HostState, Hosts};
use crate::cli::run::links::Links;
use crate::cli::run::local_ranks::REPORT_INTERVAL;
use crate::cli::run::messages::Command;
use crate::cli::run::plan::Plan;
use crate::cli::run::process_tree;
use crate::cli::run::restart::{Ending, RestartPolicy};
use crate::cli::run::signals::Caught;
use crate::cli::run::sink::say;
use crate::cli::run::summary::Summary;

/// After a failure, the other ranks get this long to notice it and to say what they were doing.
const TIME_TO_NOTICE: Duration = Duration::from_secs(1);
/// The exit status when a host is lost. It is that of ssh.
pub(super) const HOST_LOST: u8 = 255;

pub(super) struct Outcome {
    pub status: u8,
    /// The number of the signal that has ended the attempt, if one has.
    pub signal: Option<i32>,
    /// It is `None` if no other attempt may follow.
    pub next_policy: Option<RestartPolicy>,
    /// The threads that print the last output of this host's ranks.
    pub last_output: Vec<JoinHandle<io::Result<()>>>,
}

pub(super) struct Attempt<'a> {
    pub(super) arguments: &'a Arguments,
    pub(super) plan: &'a Plan,
    /// See [`Plan::ranks`].
    pub(super) ranks: RangeInclusive<usize>,
    /// See [`Plan::attempt_variables`].
    pub(super) variables: Vec<(String, String)>,
    pub(super) slot_deadline: Deadline,
    /// Set while failures have left an elastic job with fewer processes than its minimum.
    pub(super) shortage_deadline: Option<Deadline>,
    pub(super) summary: &'a mut Summary,
    /// The first signal that has asked the job to end.
    pub(super) ending_signal: Option<i32>,
    pub(super) hosts: Hosts,
    pub(super) links: Links,
    pub(super) discovery: Option<DiscoveryScript>,
    /// The outcome of the script's latest run: `None` before the first, and else its error, if any.
    pub(super) discovery_error: Option<Option<String>>,
    pub(super) policy: RestartPolicy,
    pub(super) failures: Failures,
    /// The signal that the remaining ranks get next, and when.
    pub(super) next_signal: Option<(Deadline, Signal)>,
    /// When the ranks that have been told to end count as late.
    pub(super) exits_due_at: Option<Deadline>,
    pub(super) are_exits_late: bool,
    /// Set by a signal that ends the job.
    pub(super) gives_up_at: Option<Deadline>,
    /// The command's exit status, once the job has failed and the cause has been printed.
    pub(super) status: Option<u8>,
}

impl<'a> Attempt<'a> {
    /// `restarts` is the number of earlier attempts.
    pub(super) fn new(
        arguments: &'a Arguments,
        plan: &'a Plan,
        policy: RestartPolicy,
        restarts: u32,
        summary: &'a mut Summary,
    ) -> Result<Self> {
        // An elastic job may have lost hosts since it first started.
        let min_ranks = arguments.min_ranks.filter(|_| policy.has_ever_begun());
        let mut attempt = Self {
            arguments,
            plan,
            ranks: min_ranks.map_or(*plan.ranks.start(), usize::from)..=*plan.ranks.end(),
            variables: plan.attempt_variables(restarts)?,
            slot_deadline: Deadline::after(plan.slot_timeout),
            shortage_deadline: None,
            summary,
            ending_signal: None,
            hosts: Hosts::default(),
            links: Links::new(plan.local_setup.clone(), plan.remote_shell.clone())?,
            discovery: arguments.host_discovery_script.clone().map(DiscoveryScript::new),
            discovery_error: None,
            policy,
            failures: Failures::default(),
            next_signal: None,
            exits_due_at: None,
            are_exits_late: false,
            gives_up_at: None,
            status: None,
        };
        attempt.update_hosts(&plan.hosts);
        Ok(attempt)
    }

    /// Returns when all ranks have ended, or when the process `parent` has.
    pub(super) fn run(mut self, signals: &Receiver<Caught>, parent: Pid) -> Outcome {
        while self.progress() && getppid() == Some(parent) {
            let mut sources = Select::new();
            sources.recv(signals);
            sources.recv(&self.links.remote_events);
            let _ = sources.ready_timeout(self.time_to_wait());
            self.suspend_while_stopped(parent);
            signals.try_iter().for_each(|caught| self.on_signal(&caught));
        }
        let last_output = self.links.finish();
        // The kernel sends SIGTERM when the parent ends, and that may not have arrived yet.
        let is_orphan = getppid() != Some(parent);
        Outcome {
            status: self.status.unwrap_or(0),
            signal: self.ending_signal.or(is_orphan.then_some(libc::SIGTERM)),
            next_policy: self.policy.for_next_attempt(),
            last_output,
        }
    }

    /// One pass of the event loop. Returns false when the attempt is over and all hosts have cleaned up.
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
        if is_idle && self.hosts.has_started() {
            self.policy.end(Ending::Final);
        }
        let is_over = is_idle && self.policy.is_ending();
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

    fn time_to_wait(&self) -> Duration {
        if self.links.has_local_events() {
            return Duration::ZERO;
        }
        let deadlines = self.next_signal.map(|(at, _)| at).into_iter().chain(self.gives_up_at);
        let deadlines = deadlines.chain(self.exits_due_at.filter(|_| !self.are_exits_late));
        deadlines.map(Deadline::remaining).fold(REPORT_INTERVAL, Duration::min)
    }

    /// See [`suspension`](crate::cli::run::suspension). The connections' threads go on meanwhile.
    fn suspend_while_stopped(&mut self, parent: Pid) {
        if !process_tree::is_stopped(parent) {
            return;
        }
        let hosts = 0..self.hosts.all.len();
        hosts.clone().for_each(|id| self.links.send(id, Command::Suspend));
        clock::pause_during(|| {
            while process_tree::is_stopped(parent) {
                std::thread::sleep(REPORT_INTERVAL);
            }
        });
        hosts.for_each(|id| self.links.send(id, Command::Resume));
    }

    /// Ends the attempt for a reason that is no rank's exit. The ranks get `signal` at once. This also ends
    /// the job, unless the policy has been given another ending before.
    pub(super) fn fail(&mut self, why: &str, status: u8, signal: Signal) {
        self.policy.end(Ending::Final);
        if self.status.is_none() {
            say(why);
            self.status = Some(status);
            self.next_signal.get_or_insert((Deadline::after(Duration::ZERO), signal));
        }
    }

    pub(super) fn signal(&mut self, signal: Signal, is_target: impl Fn(&Self, Rank) -> bool) {
        let ranks =
            self.hosts.running().map(|(rank, _)| rank).filter(|&rank| is_target(self, rank));
        for rank in ranks.collect::<Vec<_>>() {
            let (id, _) = self.hosts.slot_of(rank).expect("a running rank has a slot");
            self.links.send(id, Command::Signal { rank, number: signal.as_raw() });
        }
    }
}
