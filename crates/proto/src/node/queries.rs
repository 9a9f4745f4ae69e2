//! How a node passes on queries and their answers, and how member 0 turns the answers into a stall report.

use std::time::Duration;

use super::{Event, Node, PARENT, PendingReport, Phase};
use crate::coordinator::Alarm;
use crate::{
    Diagnosis, Message, OpenOperation, Purpose, Query, QueryId, RankReports, RankSet, Report,
    failure, paragraph,
};

/// A stall report goes without the answers that take longer than this.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// At most this many missing ranks are asked where they stand.
const LOCATED: usize = 8;

impl Node {
    /// Asks the members of `ranks` for their reports, which come as [`Event::Answered`] with the number
    /// that this returns. A member that is frozen, or that lies behind a frozen one, does not answer.
    pub fn ask(&mut self, ranks: RankSet, purpose: Purpose) -> u64 {
        self.queries += 1;
        let id = QueryId { origin: self.me, number: self.queries };
        self.spread(Query { id, ranks, purpose }, None);
        self.queries
    }

    /// Gives this member's answer to an [`Event::Asked`].
    pub fn answer(&mut self, id: QueryId, mut report: Report, now: Duration) {
        report.coordinator = self.coordinator.as_ref().map(|coordinator| coordinator.report(now));
        self.pass_back(id, Box::new(report), now);
    }

    /// Every operation that waits for some rank. Only member 0 knows of any.
    pub fn open_operations(&self, now: Duration) -> Vec<OpenOperation> {
        self.coordinator.iter().flat_map(|coordinator| coordinator.open_operations(now)).collect()
    }

    /// The ranks whose hang has failed the job. They are known before [`Event::Failed`].
    pub fn hung_ranks(&self) -> &RankSet {
        &self.hung
    }

    /// Passes a query to each link that leads to some of its ranks, except the link that brought it.
    pub(super) fn spread(&mut self, query: Query, source: Option<usize>) {
        if matches!(self.phase, Phase::Closing | Phase::Ended) {
            return;
        }
        let mut above = query.ranks.difference(&self.ranks);
        for link in self.child_links() {
            let subtree = &self.neighbours[link].subtree;
            above = above.difference(subtree);
            if subtree.intersects(&query.ranks) && source != Some(link) {
                self.send(link, Message::Query(Box::new(query.clone())), true);
            }
        }
        if !above.is_empty() && self.is_parent(PARENT) && source != Some(PARENT) {
            self.send(PARENT, Message::Query(Box::new(query.clone())), true);
        }
        if self.ranks.intersects(&query.ranks) {
            self.events.push_back(Event::Asked(query));
        }
    }

    /// Passes an answer toward the member that has asked.
    pub(super) fn pass_back(&mut self, id: QueryId, report: Box<Report>, now: Duration) {
        let Some(origin) = self.layout.members().get(id.origin) else { return };
        if matches!(self.phase, Phase::Closing | Phase::Ended) {
        } else if id.origin != self.me {
            let leads_there =
                |&link: &usize| self.neighbours[link].subtree.contains(origin.ranks.start);
            let link = self.child_links().find(leads_there).unwrap_or(PARENT);
            self.send(link, Message::Answer(id, report), true);
        } else if let Some(pending) =
            self.pending_report.as_mut().filter(|it| it.number == id.number)
        {
            let answers = report.ranks.into_iter().filter(|it| pending.asked.contains(it.rank));
            pending.answers.extend(answers.map(|it| (it.rank, it)));
            self.finish_stall_report(now);
        } else {
            self.events.push_back(Event::Answered(id.number, report));
        }
    }

    /// Tells all members below this one which ranks have hung.
    pub(super) fn announce_hung(&mut self, ranks: RankSet) {
        self.child_links().for_each(|link| self.send(link, Message::Hung(ranks.clone()), true));
        self.hung = ranks;
    }

    /// On member 0, asks all ranks for their reports when a stall report becomes due.
    pub(super) fn check_stalls(&mut self, now: Duration) {
        self.finish_stall_report(now);
        let Some(coordinator) = self.coordinator.as_mut().filter(|_| self.pending_report.is_none())
        else {
            return;
        };
        let Some(alarm) = coordinator.check_stalls(now) else { return };
        let (asked, limit) = (coordinator.active_ranks(), coordinator.limit_for(alarm));
        let (mut missing, mut waiting) = (RankSet::default(), RankSet::default());
        for operation in coordinator.open_operations(now).iter().filter(|it| it.waited >= limit) {
            missing.add(&operation.missing);
            waiting.add(&operation.waiting);
        }
        let (outside, inside) = (missing.difference(&waiting), missing.intersection(&waiting));
        let missing = outside.iter().chain(inside.iter()).take(LOCATED).collect();
        let number = self.ask(asked.clone(), Purpose::Stall { missing });
        let (deadline, answers) = (now + ANSWER_TIMEOUT, RankReports::new());
        self.pending_report =
            Some(Box::new(PendingReport { alarm, number, deadline, asked, answers }));
    }

    /// Gives the warning or fails the job, once all ranks have answered or their time is up. If the
    /// missing ranks have come meanwhile, nothing happens.
    fn finish_stall_report(&mut self, now: Duration) {
        let is_due =
            |it: &mut Box<PendingReport>| it.answers.len() == it.asked.len() || now >= it.deadline;
        let (Some(pending), Some(coordinator)) =
            (self.pending_report.take_if(is_due), &self.coordinator)
        else {
            return;
        };
        let (open, limit) =
            (coordinator.open_operations(now), coordinator.limit_for(pending.alarm));
        let Some(diagnosis) = Diagnosis::new(&open, limit, &self.layout, &pending.answers) else {
            return;
        };
        let (mut sentences, hung) = (diagnosis.sentences(), diagnosis.hung);
        let silent = pending.asked.difference(&pending.answers.keys().copied().collect());
        if !silent.is_empty() {
            sentences.push(format!(
                "no answer has come from {silent}, so a process is stopped or cut off"
            ));
        }
        match pending.alarm {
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
                let mut cause = failure!(Stalled, "the job has stalled: {}", paragraph(&sentences));
                if self.policy.is_elastic && !hung.is_empty() {
                    cause.kind = crate::ErrorKind::PeerLost;
                }
                self.announce_hung(hung);
                self.abort(cause);
            }
        }
    }
}
