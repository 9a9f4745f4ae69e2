//! How a node passes on the votes for plans, and the coordinator's verdicts.

use super::{Event, Node, PARENT};
use crate::{Message, Verdict, Vote};

impl Node {
    pub fn vote(&mut self, vote: Vote) {
        let Some(coordinator) = &mut self.coordinator else {
            return self.send(PARENT, Message::Vote(vote.into()), true);
        };
        if let Some(verdict) = coordinator.count_vote(vote) {
            self.announce_verdict(verdict);
        }
    }

    /// A member that only holds calls is idle, so a verdict is urgent.
    pub(super) fn announce_verdict(&mut self, verdict: Verdict) {
        for link in self.child_links() {
            if self.neighbours[link].subtree.intersects(&verdict.ranks) {
                self.send(link, Message::Verdict(verdict.clone()), true);
            }
        }
        if self.ranks.intersects(&verdict.ranks) {
            self.events.push_back(Event::Verdict(verdict));
        }
    }
}
