//! The coordinator's view of the operations that wait for some ranks, and when such a wait is too long.

use std::cmp::Reverse;
use std::time::Duration;

use super::Coordinator;
use crate::process_set::ProcessSet;
use crate::{CoordinatorReport, Key, Name, Overdue, Rank, RankSet, SetId, WaitingOperation};

/// If nothing has been decided for this long and every rank is blocked, the job looks deadlocked.
/// That is only a warning, because another thread of some rank may yet submit something.
const DEADLOCK_TIME: Duration = Duration::from_millis(750);
/// How many open operations, and how many plans, a [`CoordinatorReport`] lists.
const REPORTED: usize = 1000;

/// Why a stall report is due.
pub(crate) enum Alarm {
    Deadlock,
    Warning,
    /// The job's stall timeout has run out.
    Timeout,
    /// The timeout of one operation has run out.
    Overdue(Box<Overdue>),
}

impl Coordinator {
    pub fn blocked(&mut self, rank: Rank, now: Duration) {
        self.blocked.insert(rank, now);
    }

    /// The ranks that have not left the job.
    pub fn active_ranks(&self) -> RankSet {
        self.sets
            .get(&SetId::WORLD)
            .map(|world| world.ranks.difference(&world.left))
            .unwrap_or_default()
    }

    /// Says whether a stall report is due. Each warning is due only once.
    pub fn check_stalls(&mut self, now: Duration) -> Option<Alarm> {
        let rounds =
            self.sets.values().flat_map(ProcessSet::open_rounds).map(|(round, _)| round.since);
        let joins = self.sets.values().filter_map(|set| Some(self.joining(set)?.1));
        let longest = rounds.chain(joins).min().map(|since| now - since);
        let is_blocked =
            |rank| self.blocked.get(&rank).is_some_and(|&said| now - said < DEADLOCK_TIME);
        let alarm = if longest >= Some(self.policy.stall_timeout) {
            Alarm::Timeout
        } else if !self.is_deadlock_known
            && self.policy.stall_warning != Duration::MAX
            && now - self.last_progress >= DEADLOCK_TIME
            && !self.blocked.is_empty()
            && self.active_ranks().iter().all(is_blocked)
        {
            self.is_deadlock_known = true;
            Alarm::Deadlock
        } else if longest >= Some(self.policy.stall_warning) && now >= self.next_warning {
            Alarm::Warning
        } else {
            return None;
        };
        self.next_warning = now.saturating_add(self.policy.stall_warning);
        Some(alarm)
    }

    /// How long an operation must have waited to be in the report for this alarm.
    pub fn limit_for(&self, alarm: &Alarm) -> Duration {
        match alarm {
            Alarm::Deadlock if self.is_deadlock_known => Duration::ZERO,
            // A round has closed since the alarm, so there is nothing to report.
            Alarm::Deadlock => Duration::MAX,
            Alarm::Warning => self.policy.stall_warning,
            Alarm::Timeout => self.policy.stall_timeout,
            Alarm::Overdue(overdue) => overdue.timeout,
        }
    }

    /// Every operation that waits for some rank, the oldest first. This splits the open buckets.
    pub fn waiting_operations(&mut self, now: Duration) -> Vec<WaitingOperation> {
        self.sets.values_mut().for_each(ProcessSet::split_buckets);
        let mut open = Vec::new();
        for (&id, set) in &self.sets {
            let mut add = |name: &Name, title, waiting, missing, since| {
                let key = Key { set: id, name: name.clone() };
                open.push(WaitingOperation { key, title, waiting, missing, waited: now - since });
            };
            for (round, missing) in set.open_rounds() {
                let (name, title) = (&round.descriptor.key.name, round.descriptor.title());
                add(name, title, round.arrived.clone(), missing, round.since);
            }
            for posted in set.mailbox.open() {
                let name = &posted.descriptor.key.name;
                let title = match name {
                    Name::Send(envelope) => format!("a receive with tag {}", envelope.tag),
                    Name::Receive(envelope) => format!("a send with tag {}", envelope.tag),
                    _ => unreachable!("a mailbox has only transfers"),
                };
                add(name, title, RankSet::single(posted.rank), set.peers(name), posted.since);
            }
            if let Some((waiting, since)) = self.joining(set) {
                add(&Name::Join, "join".to_owned(), waiting, set.not_joined(), since);
            }
        }
        open.sort_by(|a, b| b.waited.cmp(&a.waited).then_with(|| a.title.cmp(&b.title)));
        open
    }

    pub fn report(&mut self, now: Duration) -> CoordinatorReport {
        let plans = self.sets.values().flat_map(|set| set.votes.in_force(&set.ranks));
        let mut plans: Vec<_> = plans.cloned().collect();
        plans.sort_by_key(|plan| Reverse(plan.calls()));
        plans.truncate(REPORTED);
        let mut open = self.waiting_operations(now);
        let open_count = open.len();
        open.truncate(REPORTED);
        let exited = RankSet::range(0..self.layout.size()).difference(&self.active_ranks());
        CoordinatorReport { open, open_count, exited, plans }
    }

    /// The ranks that wait in `join` on the set, and since when. Their wait counts only while no round
    /// closes, because until then the other ranks are still at work.
    fn joining(&self, set: &ProcessSet) -> Option<(RankSet, Duration)> {
        set.joining().map(|(ranks, since)| (ranks, since.max(self.last_progress)))
    }
}
