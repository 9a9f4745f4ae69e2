//! How a node ends: with a goodbye when no other member needs it, or with the whole job when a
//! neighbour has died, fallen silent or sent nonsense.

use std::time::Duration;

use super::{Event, Neighbour, Node, PARENT, Phase};
use crate::{Failure, MemberId, Message, NETWORK_FAULT, closed_after_silence, failure, link_down};

impl Node {
    /// Says that this member's ranks have all left the job, and that their operations have ended.
    pub fn retire(&mut self) {
        if self.phase == Phase::Running {
            self.phase = Phase::Retired;
            self.close_if_unneeded();
        }
    }

    /// Ends the job on all members. If the job has already ended, the new cause is ignored.
    pub fn abort(&mut self, cause: Failure) {
        if self.phase != Phase::Ended {
            for link in 0..self.neighbours.len() {
                self.send(link, Message::Abort(cause.clone()), true);
            }
            self.end(Event::Failed(cause));
        }
    }

    /// Says that the link brought bytes that are not a valid message.
    pub fn handle_bad_message(&mut self, link: usize, why: &str) {
        let who = self.layout.describe(self.neighbours[link].member);
        self.abort(failure!(PeerLost, "{who} sent a bad message: {why}"));
    }

    /// Says that the link has closed, after all its messages have been handled.
    pub fn handle_link_closed(&mut self, link: usize, now: Duration) {
        if !std::mem::take(&mut self.neighbours[link].open) {
            return;
        }
        if self.phase == Phase::Closing {
            return self.end(Event::Finished);
        }
        let Neighbour { member, last_heard, .. } = self.neighbours[link];
        let who = self.layout.describe(member);
        self.abort(match closed_after_silence(&who, now - last_heard, self.policy.peer_timeout) {
            Some(text) => failure!(PeerLost, "{text}{}", self.network_hint(member)),
            None => failure!(
                PeerLost,
                "{who} has crashed, or exited without closing its communicator. If ranks have different \
                 numbers of batches, call join() on every rank after its last one"
            ),
        });
    }

    /// Says that the link is being made again. The neighbour's silence does not count meanwhile.
    pub fn handle_link_interrupted(&mut self, link: usize, now: Duration) {
        self.neighbours[link].last_interrupted = now;
    }

    /// Says that the link has been interrupted for too long.
    pub fn handle_link_down(&mut self, link: usize) {
        if !std::mem::take(&mut self.neighbours[link].open) {
            return;
        }
        // The parent does not stay until its answer to a goodbye has arrived.
        if self.phase == Phase::Closing {
            return self.end(Event::Finished);
        }
        let [ours, theirs] =
            [self.me, self.neighbours[link].member].map(|it| self.layout.describe(it));
        self.abort(failure!(PeerLost, "{}", link_down(&ours, &theirs)));
    }

    /// Continues a sentence on why `member` is silent. It is empty if that member is on this host.
    fn network_hint(&self, member: MemberId) -> String {
        let members = self.layout.members();
        if members[member].host == members[self.me].host {
            String::new()
        } else {
            format!(", or the network from it to {} {NETWORK_FAULT}", self.layout.describe(self.me))
        }
    }

    /// The job's failure, if a neighbour has sent nothing for the peer timeout.
    pub(super) fn silent_neighbour(&self, now: Duration) -> Option<Failure> {
        let timeout = self.policy.peer_timeout;
        let is_silent =
            |it: &&Neighbour| it.open && now - it.last_heard.max(it.last_interrupted) > timeout;
        let member = self.neighbours.iter().find(is_silent)?.member;
        let who = self.layout.describe(member);
        let network = self.network_hint(member);
        Some(failure!(
            PeerLost,
            "{who} has been unresponsive for {timeout:?} (RINGFUSE_PEER_TIMEOUT): the process is \
             stopped or starved{network}"
        ))
    }

    pub(super) fn close_if_unneeded(&mut self) {
        let needed = self.child_links().any(|link| self.neighbours[link].open);
        if self.phase != Phase::Retired || needed {
            return;
        }
        if self.coordinator.is_some() {
            self.end(Event::Finished);
        } else {
            self.send(PARENT, Message::Goodbye, true);
            self.phase = Phase::Closing;
        }
    }

    pub(super) fn end(&mut self, event: Event) {
        self.phase = Phase::Ended;
        self.neighbours.iter_mut().for_each(|neighbour| neighbour.open = false);
        self.events.push_back(event);
    }
}
