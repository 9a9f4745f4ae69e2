//! Which failures an elastic job survives, and which ranks are started again.
//!
//! The supervisor takes no part in the job's consensus. It learns who is a member from the ranks'
//! reports. In a job that is not elastic nothing is recorded here, so every failure is fatal.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::telemetry::LauncherReport;

#[derive(Default)]
pub struct RestartPolicy {
    /// It is `None` if there is no limit once the job has begun.
    restarts_left: Option<u32>,
    /// Whether the work is done, or the job has failed or been told to end. Nothing restarts then.
    pub is_ending: bool,
    /// The running processes that have been admitted, by the rank that they were started as.
    members: BTreeMap<usize, Member>,
    /// The newest generation that has started.
    generation: Option<u64>,
    /// How many generations have started.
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

/// What to do about a rank that has exited.
pub enum RestartAction {
    Restart,
    /// The others go on without the rank.
    GoOn,
    /// The whole job has failed.
    FailJob,
    /// The rank has succeeded, or it was not a member of a job that is ending.
    Ignore,
}

impl RestartPolicy {
    pub fn new(max_restarts: Option<u32>, has_cooldown: bool) -> Self {
        Self { restarts_left: max_restarts.or((!has_cooldown).then_some(0)), ..Self::default() }
    }

    pub fn record(&mut self, rank: usize, report: &LauncherReport) {
        use LauncherReport::*;
        match *report {
            Admitted(number) => _ = self.admit(rank, number),
            Members(number, ref ranks) => {
                for &rank in ranks {
                    // This report may be older than the exit of the process that it means.
                    if self.exited_in.get(&rank).is_none_or(|&last| last < number) {
                        self.admit(rank, number).started_at.get_or_insert_with(Instant::now);
                    }
                }
            }
            Started(number) => {
                self.generations += u32::from(Some(number) > self.generation);
                self.generation = self.generation.max(Some(number));
            }
            WorkDone(is_done) => self.members.entry(rank).or_default().is_work_done = is_done,
            PeerError(_) | Hung | Resumed | Summary(..) => {}
        }
    }

    fn admit(&mut self, rank: usize, generation: u64) -> &mut Member {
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
        self.is_ending || self.have_all_members_ended()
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
            it.started_at.is_some_and(|at| it.is_founder || at.elapsed() >= sync_time)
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
        let member = self.members.remove(&rank);
        self.exited_in.extend(member.as_ref().map(|member| (rank, member.generation)));
        let member = member.filter(|member| self.is_current(member));
        self.is_ending |= member.as_ref().is_some_and(|member| member.is_work_done);
        let has_begun = self.has_begun();
        let is_over = self.is_over();
        if !has_failed || (is_over && has_begun && member.is_none()) {
            RestartAction::Ignore
        } else if !is_over && self.restarts_left.map_or(has_begun, |left| left > 0) {
            self.restarts_left = self.restarts_left.map(|left| left - 1);
            RestartAction::Restart
        } else if !is_over && has_begun {
            RestartAction::GoOn
        } else {
            self.is_ending = true;
            RestartAction::FailJob
        }
    }

    fn have_all_members_ended(&self) -> bool {
        self.generation.is_some() && !self.members.values().any(|member| self.is_current(member))
    }

    fn is_current(&self, member: &Member) -> bool {
        Some(member.generation) >= self.generation
    }
}
