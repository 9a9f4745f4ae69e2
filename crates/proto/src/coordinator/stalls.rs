//! The coordinator's view of the operations that wait for some ranks, and when such a wait is too long.

use std::cmp::Reverse;
use std::time::Duration;

use super::Coordinator;
use crate::mailbox::{Awaited, Posted};
use crate::process_set::ProcessSet;
use crate::{CoordinatorReport, Key, Name, Overdue, Rank, RankSet, SetId, WaitingOperation};

/// If nothing has been decided for this long and every rank is blocked, the job looks deadlocked.
/// That is only a warning, because another thread of some rank may yet submit something.
const DEADLOCK_TIME: Duration = Duration::from_millis(750);
/// A rank no longer awaits a transfer if it has not said so for this long.
const AWAIT_EXPIRY: Duration = Duration::from_secs(2);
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

    pub fn awaits(&mut self, rank: Rank, key: Key, now: Duration) {
        let since = self.awaited.get(&rank).filter(|it| it.key == key).map_or(now, |it| it.since);
        self.awaited.insert(rank, Awaited { key, since, confirmed: now });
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
        self.awaited.retain(|_, it| now - it.confirmed < AWAIT_EXPIRY);
        let longest = self.longest_stall(now).or_else(|| Some(self.closing(now)?.stalled));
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
            let operation = |name: &Name, title, waiting, missing, since| {
                let (key, waited) = (Key { set: id, name: name.clone() }, now - since);
                WaitingOperation { key, title, waiting, missing, waited, stalled: waited }
            };
            for (round, missing) in set.open_rounds() {
                let (name, title) = (&round.descriptor.key.name, round.descriptor.title());
                open.push(operation(name, title, round.arrived.clone(), missing, round.since));
            }
            for posted in set.mailbox.open() {
                let name = &posted.descriptor.key.name;
                let title = match name {
                    Name::Send(envelope) => format!("a receive with tag {}", envelope.tag),
                    Name::Receive(envelope) => format!("a send with tag {}", envelope.tag),
                    _ => unreachable!("a mailbox has only transfers"),
                };
                let waiting = RankSet::single(posted.rank);
                open.push(WaitingOperation {
                    stalled: self.stall_of_transfer(posted, now).unwrap_or_default(),
                    ..operation(name, title, waiting, set.peers(name), posted.since)
                });
            }
            if let Some((waiting, since)) = self.joining(set) {
                let title = "join".to_owned();
                open.push(operation(&Name::Join, title, waiting, set.not_joined(), since));
            }
        }
        // A close waits for the ranks of any other stall too, so it would only obscure that one.
        if self.longest_stall(now).is_none() {
            open.extend(self.closing(now));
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

    /// The longest [stall](WaitingOperation::stalled) of a round, a join or a transfer.
    fn longest_stall(&self, now: Duration) -> Option<Duration> {
        let sets = || self.sets.values();
        let rounds = sets().flat_map(ProcessSet::open_rounds).map(|(round, _)| now - round.since);
        let joins = sets().filter_map(|set| Some(now - self.joining(set)?.1));
        let posted = sets().flat_map(|set| set.mailbox.open());
        rounds.chain(joins).chain(posted.filter_map(|it| self.stall_of_transfer(it, now))).max()
    }

    /// A transfer may be started long before its match. So its wait counts only while its rank awaits it
    /// or is closing, and as for a join, only while no round closes.
    fn stall_of_transfer(&self, posted: &Posted, now: Duration) -> Option<Duration> {
        if self.sets.get(&SetId::WORLD)?.left.contains(posted.rank) {
            return Some(self.stall_of_close(now));
        }
        let awaited =
            self.awaited.get(&posted.rank).filter(|it| it.key == posted.descriptor.key)?;
        Some(awaited.confirmed - awaited.since)
    }

    /// The wait of the members that have closed, but that others still need as coordinator or relay.
    fn closing(&self, now: Duration) -> Option<WaitingOperation> {
        let left = &self.sets.get(&SetId::WORLD)?.left;
        let (mut waiting, mut missing) = (RankSet::default(), RankSet::default());
        for member in left.iter().map(|rank| self.layout.member_of(rank)) {
            let own = RankSet::range(self.layout.members()[member].ranks.clone());
            let active = self.layout.subtree(member).difference(left);
            if left.includes(&own) && !active.is_empty() {
                waiting.add(&own);
                missing.add(&active);
            }
        }
        let (key, waited) =
            (Key { set: SetId::WORLD, name: Name::Close }, self.stall_of_close(now));
        let title = "close".to_owned();
        let close = WaitingOperation { key, title, waiting, missing, waited, stalled: waited };
        (!close.waiting.is_empty()).then_some(close)
    }

    /// The other ranks are still at work as long as rounds close or ranks leave.
    fn stall_of_close(&self, now: Duration) -> Duration {
        now - self.last_progress.max(self.last_exit)
    }

    /// The ranks that wait in `join` on the set, and since when. Their wait counts only while no round
    /// closes, because until then the other ranks are still at work.
    fn joining(&self, set: &ProcessSet) -> Option<(RankSet, Duration)> {
        set.joining().map(|(ranks, since)| (ranks, since.max(self.last_progress)))
    }
}
