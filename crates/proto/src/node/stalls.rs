//! Stall reports and timeouts. Member 0 asks all ranks where they stand, and makes a warning or a
//! failure of their answers.

use std::time::Duration;

use super::{Event, Node, PARENT, PendingReport, Phase};
use crate::coordinator::Alarm;
use crate::{
    Diagnosis, ErrorKind, Key, Message, Overdue, Purpose, Rank, RankReports, RankSet, SetId,
    WaitingOperation, failure, paragraph,
};

/// A stall report goes without the answers that take longer than this.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// A parent that has sent no heartbeat for this long is not going to pass on a timeout.
const PARENT_SILENCE: Duration = Duration::from_secs(2);
/// At most this many missing ranks are asked where they stand.
const LOCATED: usize = 8;

impl Node {
    /// The ranks whose hang has failed the job. They are known before [`Event::Failed`].
    pub fn hung_ranks(&self) -> &RankSet {
        &self.hung
    }

    /// Says that a caller of `rank` has long been waiting for a decision. The statement expires after
    /// about a tick.
    pub fn blocked(&mut self, rank: Rank, now: Duration) {
        match &mut self.coordinator {
            Some(coordinator) => coordinator.blocked(rank, now),
            None => self.send(PARENT, Message::Blocked(rank), true),
        }
        self.check_parent(now);
    }

    /// Says that `rank` has long been waiting for the transfer of this key, which can stall only then.
    /// The engine must say so at each tick.
    pub fn awaits(&mut self, rank: Rank, key: Key, now: Duration) {
        match &mut self.coordinator {
            Some(coordinator) => coordinator.awaits(rank, key, now),
            None => self.send(PARENT, Message::Awaits(rank, key), false),
        }
        self.check_parent(now);
    }

    /// For a member that waits. The stall timeout comes through the parent, so if the parent is silent,
    /// this member must apply the timeout itself.
    fn check_parent(&mut self, now: Duration) {
        let Some(parent) = self.neighbours.first().filter(|_| self.is_parent(PARENT)) else {
            return;
        };
        if now - parent.last_heard >= self.policy.stall_timeout.max(PARENT_SILENCE) {
            let report = format!("the job has stalled: {}", self.describe_silent_parent());
            self.fail_job(report, parent.own.clone());
        }
    }

    fn describe_silent_parent(&self) -> String {
        let who = self.layout.describe(self.neighbours[PARENT].member);
        format!("no answer has come from {who}, so that process is stopped or cut off")
    }

    /// Says that an operation is past its own timeout. The engine must say so at each tick until the
    /// operation ends, because member 0 works on one report at a time and ignores the others.
    ///
    /// If the operation waits for some ranks, its process set fails. If its data has stopped moving, the
    /// job does, because the links that all sets share are in an unknown state.
    pub fn report_overdue(&mut self, overdue: Box<Overdue>, now: Duration) {
        if self.coordinator.is_some() {
            return self.begin_stall_report(Alarm::Overdue(overdue), now);
        }
        if now - self.neighbours[PARENT].last_heard < PARENT_SILENCE {
            return self.send(PARENT, Message::Overdue(overdue), true);
        }
        let silence = self.describe_silent_parent();
        self.abort(failure!(Stalled, "the job has stalled, {}: {silence}", because(&overdue)));
    }

    /// Tells all members below this one which ranks have hung.
    pub(super) fn announce_hung(&mut self, ranks: RankSet) {
        self.child_links().for_each(|link| self.send(link, Message::Hung(ranks.clone()), true));
        self.hung = ranks;
    }

    /// Must be called at each tick. On member 0, it begins the stall report that has become due.
    pub(super) fn check_stalls(&mut self, now: Duration) {
        if matches!(self.phase, Phase::Retired | Phase::Closing) {
            self.check_parent(now);
        }
        self.finish_stall_report(now);
        let coordinator = self.coordinator.as_mut().filter(|_| self.pending_report.is_none());
        if let Some(alarm) = coordinator.and_then(|it| it.check_stalls(now)) {
            self.begin_stall_report(alarm, now);
        }
    }

    fn begin_stall_report(&mut self, alarm: Alarm, now: Duration) {
        let Some(coordinator) = &mut self.coordinator else { return };
        if self.pending_report.is_some() {
            return;
        }
        let asked = coordinator.active_ranks();
        let limit = coordinator.limit_for(&alarm);
        let is_concerned = |it: &&WaitingOperation| match &alarm {
            Alarm::Overdue(overdue) => is_same(overdue, it),
            _ => it.stalled >= limit,
        };
        let mut missing = RankSet::default();
        let mut waiting = RankSet::default();
        for operation in coordinator.waiting_operations(now).iter().filter(is_concerned) {
            missing.add(&operation.missing);
            waiting.add(&operation.waiting);
        }
        let outside = missing.difference(&waiting);
        let inside = missing.intersection(&waiting);
        let missing = outside.iter().chain(inside.iter()).take(LOCATED).collect();
        let number = self.ask(asked.clone(), Purpose::Stall { missing });
        let deadline = now + ANSWER_TIMEOUT;
        let answers = RankReports::new();
        self.pending_report =
            Some(Box::new(PendingReport { alarm, number, deadline, asked, answers }));
    }

    /// Gives the warning or the failure, once all ranks have answered or their time is up. If the
    /// missing ranks have come meanwhile, nothing happens.
    pub(super) fn finish_stall_report(&mut self, now: Duration) {
        let is_due =
            |it: &mut Box<PendingReport>| it.answers.len() == it.asked.len() || now >= it.deadline;
        let (Some(pending), Some(coordinator)) =
            (self.pending_report.take_if(is_due), &mut self.coordinator)
        else {
            return;
        };
        let PendingReport { alarm, asked, answers, .. } = *pending;
        let open = coordinator.waiting_operations(now);
        let limit = coordinator.limit_for(&alarm);
        let diagnosis = match &alarm {
            Alarm::Overdue(overdue) => {
                Diagnosis::of(&open, |it| is_same(overdue, it), limit, &self.layout, &answers)
            }
            _ => Diagnosis::new(&open, limit, &self.layout, &answers),
        };
        let lacks_ranks = diagnosis.is_some();
        let (mut sentences, hung) = match (diagnosis, &alarm) {
            (Some(diagnosis), _) => (diagnosis.sentences(), diagnosis.hung),
            // The operations of a set that has failed only wait for their turn to get the error.
            (None, Alarm::Overdue(overdue))
                if overdue.is_stuck && !coordinator.has_failed(overdue.key.set) =>
            {
                let who = self.layout.describe_rank(overdue.rank);
                (vec![format!("the data of {who} has stopped moving")], RankSet::default())
            }
            (None, _) => return,
        };
        let silent = asked.difference(&answers.keys().copied().collect());
        if !silent.is_empty() {
            sentences.push(format!(
                "no answer has come from {silent}, so a process is stopped or cut off"
            ));
        }
        match alarm {
            Alarm::Deadlock => {
                let text = format!("every rank is waiting for another: {}", paragraph(&sentences));
                self.events.push_back(Event::Warning(text));
            }
            Alarm::Warning => self.events.push_back(Event::Warning(paragraph(&sentences))),
            Alarm::Timeout => {
                if !hung.is_empty() {
                    sentences.push(
                        "if such a wait is expected, raise RINGFUSE_STALL_TIMEOUT".to_owned(),
                    );
                }
                self.fail_job(format!("the job has stalled: {}", paragraph(&sentences)), hung);
            }
            Alarm::Overdue(overdue) => {
                let report = format!("{}: {}", because(&overdue), paragraph(&sentences));
                if lacks_ranks && overdue.key.set != SetId::WORLD {
                    let what = "the process set has stalled and is unusable";
                    coordinator.fail_set(
                        overdue.key.set,
                        failure!(Stalled, "{what}, {report}"),
                        now,
                    );
                } else {
                    self.fail_job(format!("the job has stalled, {report}"), hung);
                }
            }
        }
    }

    fn fail_job(&mut self, report: String, hung: RankSet) {
        let mut cause = failure!(Stalled, "{report}");
        if self.policy.is_elastic && !hung.is_empty() {
            cause.kind = ErrorKind::PeerLost;
        }
        self.announce_hung(hung);
        self.abort(cause);
    }
}

/// An operation that is queued behind an earlier one of its key waits for the same ranks as that one. A
/// round that has opened since is another operation, although it has the same key.
fn is_same(overdue: &Overdue, open: &WaitingOperation) -> bool {
    open.key == overdue.key && open.waiting.contains(overdue.rank) && open.waited >= overdue.timeout
}

fn because(Overdue { title, timeout, .. }: &Overdue) -> String {
    format!("because {title} has timed out after {} s", timeout.as_secs_f64())
}
