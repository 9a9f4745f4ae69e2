//! One ballot, as its leader sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::letter::{Ballot, Count};
use super::{Desk, Note, Peer, PeerId, Roster, Vote, is_due};
use crate::protocol::limits;

pub(super) struct Campaign {
    pub ballot: Ballot,
    since: Duration,
    canvassed: Option<Duration>,
    /// Of those who have promised this ballot.
    answers: BTreeMap<PeerId, Answer>,
    proposal: Option<Arc<Roster>>,
}

struct Answer {
    accepted: Option<(Ballot, Arc<Roster>)>,
    newcomers: Vec<Peer>,
    heard: Duration,
}

impl Campaign {
    pub fn new(ballot: Ballot, now: Duration) -> Self {
        Self { ballot, since: now, canvassed: None, answers: BTreeMap::new(), proposal: None }
    }

    pub fn note(&mut self, from: PeerId, vote: Vote, newcomers: Vec<Peer>, heard: Duration) {
        if vote.promised == self.ballot {
            self.answers.insert(from, Answer { accepted: vote.accepted, newcomers, heard });
        }
    }

    pub fn canvass(&mut self, desk: &mut Desk, count: Count, now: Duration) {
        if is_due(&mut self.canvassed, now) {
            let note =
                Note::Canvass { ballot: self.ballot, proposal: self.proposal.clone(), count };
            desk.roster().members.iter().for_each(|member| desk.send(member, note.clone()));
        }
    }

    /// The proposal, at the moment at which it is made: when a quorum has promised, nobody else is
    /// worth waiting for, and there are enough for the minimum.
    pub fn propose(
        &mut self,
        desk: &Desk,
        deaths: &[(PeerId, Vote)],
        absent: &BTreeSet<PeerId>,
        now: Duration,
    ) -> Option<Arc<Roster>> {
        let (roster, Count { present, voters, .. }) = (desk.roster(), self.count(desk, now));
        let is_awaited = |member: &Peer| {
            !self.answers.contains_key(&member.id)
                && !desk.deaths.contains_key(&member.id)
                && !absent.contains(&member.id)
                && now - self.since <= patience(desk)
        };
        if self.proposal.is_some() || 2 * present <= voters || roster.members.iter().any(is_awaited)
        {
            return None;
        }
        let of_the_living = self.answers.values().map(|answer| &answer.accepted);
        let accepted = of_the_living.chain(deaths.iter().map(|(_, vote)| &vote.accepted)).flatten();
        self.proposal = match accepted.max_by_key(|(ballot, _)| *ballot) {
            // It may have been chosen already. Its dead are dropped by the generation after it.
            Some((_, earlier)) => Some(earlier.clone()),
            None => {
                let survivors =
                    roster.members.iter().filter(|it| self.is_present(desk, it.id, now));
                let newcomers = self.newcomers(desk, now).into_values();
                let mut members: Vec<_> =
                    survivors.chain(newcomers).take(limits::ELASTIC_RANKS).cloned().collect();
                members.sort_by_key(|member| member.seat.unwrap_or(usize::MAX));
                let next = Roster { members, generation: roster.generation + 1, ..*roster };
                (next.members.len() >= desk.terms.min_ranks).then(|| Arc::new(next))
            }
        };
        if self.proposal.is_some() {
            self.canvassed = None;
        }
        self.proposal.clone()
    }

    /// The proposal, if a quorum has accepted it.
    pub fn chosen(&self, desk: &Desk) -> Option<Arc<Roster>> {
        let accepts = |(id, answer): &(&PeerId, &Answer)| {
            !desk.deaths.contains_key(id)
                && answer.accepted.as_ref().is_some_and(|(ballot, _)| *ballot == self.ballot)
        };
        self.proposal
            .clone()
            .filter(|_| 2 * self.answers.iter().filter(accepts).count() > voters(desk))
    }

    pub fn count(&self, desk: &Desk, now: Duration) -> Count {
        Count {
            present: self.answers.keys().filter(|&&id| self.is_present(desk, id, now)).count(),
            voters: voters(desk),
            newcomers: self.newcomers(desk, now).len(),
        }
    }

    fn is_present(&self, desk: &Desk, id: PeerId, now: Duration) -> bool {
        !desk.deaths.contains_key(&id)
            && self.answers.get(&id).is_some_and(|answer| now - answer.heard <= patience(desk))
    }

    fn newcomers(&self, desk: &Desk, now: Duration) -> BTreeMap<PeerId, &Peer> {
        let roster = desk.roster();
        (self.answers.iter().filter(|(id, _)| self.is_present(desk, **id, now)))
            .flat_map(|(_, answer)| &answer.newcomers)
            .filter(|peer| !roster.has(peer.id) && !desk.deaths.contains_key(&peer.id))
            .map(|peer| (peer.id, peer))
            .collect()
    }
}

fn voters(desk: &Desk) -> usize {
    desk.roster().members.iter().filter(|member| !desk.deaths.contains_key(&member.id)).count()
}

/// How long a silent member is waited for. The others must have time left to go on without it.
fn patience(desk: &Desk) -> Duration {
    desk.terms.peer_timeout.min(desk.terms.start_timeout / 2)
}
