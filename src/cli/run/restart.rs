//! What follows a failure: one rank starts again, the others go on without it, or the attempt ends. In
//! that last case, the whole job may start again.
//!
//! The supervisor takes no part in an elastic job's consensus. It learns from the ranks' reports that
//! the program is elastic, and who is a member. Without such reports, every failure ends the attempt.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::clock;
use crate::telemetry::LauncherReport;

#[derive(Default)]
pub struct RestartPolicy {
    /// It is `None` if there is no limit once the job has begun.
    restarts_left: Option<u32>,
    /// Once this is set, no further rank starts in this attempt.
    ending: Option<Ending>,
    /// Whether a rank has said that it belongs to an elastic job. The command's flags only allow that.
    is_elastic: bool,
    /// The ranks that are newcomers and have not been admitted yet, or whose restart has been counted
    /// against the limit and is still to come.
    newcomers: BTreeSet<usize>,
    /// The running processes that have been admitted, by the rank that they were started as.
    members: BTreeMap<usize, Member>,
    /// The newest generation that has started.
    generation: Option<u64>,
    /// How many generations have started, in all attempts.
    generations: u32,
    /// For each rank whose process has exited, the last generation that the process was in.
    exited_in: BTreeMap<usize, u64>,
}

#[derive(Default)]
struct Member {
    generation: u64,
    /// When the member first was in a generation that started. It is `None` before that.
    started_at: Option<Instant>,
    is_founder: bool,
    is_work_done: bool,
}

/// Why an attempt ends.
#[derive(Clone, Copy)]
pub enum Ending {
    /// The work is done, the job has been told to end, or another attempt would fail in the same way.
    Final,
    /// A rank or a host has failed. Another attempt takes one restart.
    Failure,
    /// Only newcomers are left of an elastic job. Another attempt replaces their start, and so takes no
    /// restart of its own.
    StateLost,
}

/// What to do about a rank that has exited.
pub enum RestartAction {
    Restart,
    /// The others go on without the rank.
    GoOn,
    /// The attempt has failed.
    FailAttempt,
    /// The rank has succeeded, or it was not a member of a job that is ending.
    Ignore,
}

impl RestartPolicy {
    pub fn new(max_restarts: Option<u32>, has_cooldown: bool) -> Self {
        Self { restarts_left: max_restarts.or((!has_cooldown).then_some(0)), ..Self::default() }
    }

    /// Returns the policy of the next attempt, if one may follow this one.
    pub fn for_next_attempt(&self) -> Option<Self> {
        let restarts_left = match self.ending? {
            Ending::Final => return None,
            // Without a limit, a program that always fails would be started for ever.
            Ending::Failure => Some(self.restarts_left?.checked_sub(1)?),
            Ending::StateLost => self.restarts_left,
        };
        Some(Self { restarts_left, generations: self.generations, ..Self::default() })
    }

    /// The first reason counts.
    pub fn end(&mut self, ending: Ending) {
        self.ending.get_or_insert(ending);
    }

    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    pub fn restarts_left(&self) -> Option<u32> {
        self.restarts_left
    }

    /// Whether a rank has said that the program is elastic.
    pub fn is_elastic(&self) -> bool {
        self.is_elastic
    }

    /// Records that a process has been started for the rank.
    pub fn on_start(&mut self, rank: usize) {
        if self.has_begun() {
            self.newcomers.insert(rank);
        }
    }

    pub fn record(&mut self, rank: usize, report: &LauncherReport) {
        use LauncherReport::*;
        match *report {
            Elastic => self.is_elastic = true,
            Admitted(number) => _ = self.admit(rank, number),
            Members(number, ref ranks) => {
                for &rank in ranks {
                    // This report may be older than the exit of the process that it means.
                    if self.exited_in.get(&rank).is_none_or(|&last| last < number) {
                        self.admit(rank, number).started_at.get_or_insert_with(clock::now);
                    }
                }
            }
            Started(number) => {
                self.generations += u32::from(Some(number) > self.generation);
                self.generation = self.generation.max(Some(number));
            }
            WorkDone(is_done) => self.members.entry(rank).or_default().is_work_done = is_done,
            PeerError(_) | Hung | Resumed | Summary(..) | StateLost => {}
        }
    }

    fn admit(&mut self, rank: usize, generation: u64) -> &mut Member {
        self.is_elastic = true;
        self.newcomers.remove(&rank);
        let member = self.members.entry(rank).or_default();
        member.generation = member.generation.max(generation);
        member.is_founder |= generation == 0;
        member
    }

    /// Whether the first generation has started.
    pub fn has_begun(&self) -> bool {
        self.generation.is_some()
    }

    /// Whether no further rank may start.
    pub fn is_over(&self) -> bool {
        self.is_ending() || self.have_all_members_ended()
    }

    /// Whether the first generation has started in this attempt or in an earlier one.
    pub fn has_ever_begun(&self) -> bool {
        self.generations > 0
    }

    /// How many generations have started after the first.
    pub fn resets(&self) -> u32 {
        self.generations.saturating_sub(1)
    }

    /// The ranks of the newest generation that are still running. There are none before it begins.
    pub fn members(&self) -> Vec<usize> {
        let current = self.members.iter().filter(|(_, it)| self.has_begun() && self.is_current(it));
        current.map(|(&rank, _)| rank).collect()
    }

    /// Whether the rank holds the job's state. A newcomer is given `sync_time` to fetch it.
    pub fn has_state(&self, rank: usize, sync_time: Duration) -> bool {
        let member = self.members.get(&rank).filter(|member| self.is_current(member));
        member.is_some_and(|it| {
            it.started_at.is_some_and(|at| it.is_founder || clock::now() - at >= sync_time)
        })
    }

    /// Whether the rank's process has no part in the job and never will. Either the others have gone
    /// on without it, or all members have ended while it waited to be admitted.
    pub fn is_left_out(&self, rank: usize) -> bool {
        match self.members.get(&rank) {
            Some(member) => !self.is_current(member),
            None => self.have_all_members_ended(),
        }
    }

    /// Records that the rank's process has exited, and decides what follows.
    pub fn on_exit(&mut self, rank: usize, has_failed: bool) -> RestartAction {
        self.newcomers.remove(&rank);
        let member = self.members.remove(&rank);
        self.exited_in.extend(member.as_ref().map(|member| (rank, member.generation)));
        let member = member.filter(|member| self.is_current(member));
        if member.as_ref().is_some_and(|member| member.is_work_done) {
            self.end(Ending::Final);
        }
        let has_begun = self.has_begun();
        let is_over = self.is_over();
        let may_go_on = self.is_elastic && !is_over;
        if !has_failed || (is_over && has_begun && member.is_none()) {
            RestartAction::Ignore
        } else if may_go_on && self.restarts_left.map_or(has_begun, |left| left > 0) {
            self.restarts_left = self.restarts_left.map(|left| left - 1);
            if has_begun && self.restarts_left.is_some() {
                self.newcomers.insert(rank);
            }
            RestartAction::Restart
        } else if may_go_on && has_begun {
            RestartAction::GoOn
        } else {
            self.end(if self.newcomers.is_empty() { Ending::Failure } else { Ending::StateLost });
            RestartAction::FailAttempt
        }
    }

    fn have_all_members_ended(&self) -> bool {
        self.generation.is_some() && !self.members.values().any(|member| self.is_current(member))
    }

    fn is_current(&self, member: &Member) -> bool {
        Some(member.generation) >= self.generation
    }
}
