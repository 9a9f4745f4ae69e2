//! How a node passes on queries and their answers.

use std::time::Duration;

use super::{Event, Node, PARENT, Phase};
use crate::{Message, Purpose, Query, QueryId, RankSet, Report, WaitingOperation};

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
        report.coordinator = self.coordinator.as_mut().map(|coordinator| coordinator.report(now));
        self.pass_back(id, Box::new(report), now);
    }

    /// Every operation that waits for some rank. Only member 0 knows of any.
    pub fn waiting_operations(&mut self, now: Duration) -> Vec<WaitingOperation> {
        self.coordinator.as_mut().map(|it| it.waiting_operations(now)).unwrap_or_default()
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
            return;
        }
        if id.origin != self.me {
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
}
