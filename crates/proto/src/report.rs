//! What a member says about itself when it is asked, for a stall report or for `ringfuse status`.
//!
//! Any member can ask. Its [`Query`] spreads along the tree, and each answer returns by the same way.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Key, MemberId, Outline, Rank, RankSet};

/// No job runs for a century.
const LONGEST_TIME: Duration = Duration::from_hours(100 * 365 * 24);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Query {
    pub id: QueryId,
    /// The members that serve any of these ranks must answer.
    pub ranks: RankSet,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueryId {
    /// The member that asks.
    pub origin: MemberId,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    /// A user has run `ringfuse status`, with or without `--stacks`.
    Status { wants_stacks: bool },
    /// An operation has stalled. These ranks have not submitted it, and should say where they stand.
    Stall { missing: RankSet },
}

/// One member's answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub ranks: Vec<RankReport>,
    /// Only member 0 has this.
    pub coordinator: Option<CoordinatorReport>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankReport {
    pub rank: Rank,
    pub activity: Activity,
    /// The rank's last operations, oldest first.
    pub done: Vec<String>,
    /// The oldest few of the operations that the rank has submitted and that have no decision.
    pub submitted: Vec<String>,
    /// How many such operations there are.
    pub open: usize,
    /// The time since the rank's last operation ended.
    pub idle: Duration,
    /// The usual time from an operation to the next equal one, if operations repeat.
    pub step: Option<Duration>,
    pub total: Usage,
    /// The last 5 to 10 seconds before the end of the rank's last operation.
    pub recent: Usage,
    /// The line of the program on which the rank stands, such as `train.py:42 in load`.
    pub line: Option<String>,
    /// The stacks of the process's threads.
    pub stacks: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    /// The program is outside ringfuse.
    #[default]
    Computing,
    /// A caller waits for an operation that other ranks have not submitted.
    Waiting,
    Transferring,
    Joined,
    /// The rank has closed its communicator.
    Exited,
}

/// How a rank has spent a period of time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub period: Duration,
    pub operations: u64,
    pub bytes: u64,
    pub waiting: Duration,
    pub transferring: Duration,
    /// The part of `waiting` in which another rank came last to a collective or a barrier.
    pub waiting_for_others: Duration,
    /// The ranks for which this rank has waited longest, and this rank itself.
    pub waited_for: Vec<(Rank, Duration)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CoordinatorReport {
    /// The oldest open operations.
    pub open: Vec<WaitingOperation>,
    /// How many open operations there are.
    pub open_count: usize,
    pub exited: RankSet,
    /// The plans in force, with the longest first.
    pub plans: Vec<Outline>,
}

/// An operation that some ranks have submitted and others have not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitingOperation {
    pub key: Key,
    /// What the missing ranks have to submit, such as `allreduce "loss"`.
    pub title: String,
    pub waiting: RankSet,
    pub missing: RankSet,
    pub waited: Duration,
    /// The part of `waited` that counts toward the stall timeout. For a transfer, that may be none.
    pub stalled: Duration,
}

impl Report {
    /// Whether a member of a job of `size` ranks could have made the report. Its readers then need not
    /// check a rank before they look it up, or a time or count before they add it to others.
    pub fn is_plausible(&self, size: usize) -> bool {
        let job = RankSet::range(0..size);
        let is_time = |time: &Duration| *time <= LONGEST_TIME;
        let is_usage = |it: &Usage| {
            [it.period, it.waiting, it.transferring, it.waiting_for_others].iter().all(is_time)
                && it.waited_for.len() <= size
                && it.waited_for.iter().all(|(rank, time)| *rank < size && is_time(time))
        };
        let is_of_rank = |it: &RankReport| {
            it.rank < size
                && (it.submitted.len()..=u32::MAX as usize).contains(&it.open)
                && it.step.iter().chain([&it.idle]).all(is_time)
                && [&it.total, &it.recent].into_iter().all(is_usage)
        };
        let is_operation = |it: &WaitingOperation| {
            job.includes(&it.waiting)
                && job.includes(&it.missing)
                && [it.waited, it.stalled].iter().all(is_time)
        };
        let is_of_coordinator =
            |it: &CoordinatorReport| job.includes(&it.exited) && it.open.iter().all(is_operation);
        self.ranks.iter().all(is_of_rank) && self.coordinator.iter().all(is_of_coordinator)
    }
}
