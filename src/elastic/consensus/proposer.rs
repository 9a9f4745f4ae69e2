//! The proposer of one ballot: it collects promises, proposes the surviving members together with
//! the candidates as the next generation, and counts who accepts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use proto::limits;

use super::generation::{Generation, GenerationId, Peer, PeerId};
use super::message::{Ballot, Body, Tally, Vote};
use super::state::{State, should_send};

#[derive(Default)]
pub(super) struct Proposer {
    pub ballot: Ballot,
    started_at: Duration,
    sent_at: Option<Duration>,
    /// The latest answer of each member that has promised this ballot.
    answers: BTreeMap<PeerId, Answer>,
    proposal: Option<Arc<Generation>>,
}

struct Answer {
    vote: Vote,
    candidates: Vec<Peer>,
    is_hidden: bool,
    received_at: Duration,
}

impl Proposer {
    pub fn new(ballot: Ballot, now: Duration) -> Self {
        Self { ballot, started_at: now, ..Self::default() }
    }

    pub fn record(&mut self, from: &Peer, vote: Vote, candidates: Vec<Peer>, now: Duration) {
        if vote.promised == self.ballot {
            let answer = Answer { vote, candidates, is_hidden: from.is_hidden, received_at: now };
            self.answers.insert(from.id, answer);
        }
    }

    /// Asks all members to promise the ballot or, once there is a proposal, to accept that.
    pub fn send_requests(&mut self, state: &mut State, tally: Tally, now: Duration) {
        if should_send(&mut self.sent_at, now) {
            let ballot = self.ballot;
            let proposal = self.proposal.clone();
            let request = Body::PrepareOrAccept { ballot, proposal, tally };
            state.current().members.iter().for_each(|member| state.send(member, request.clone()));
        }
    }

    /// Makes the proposal, and returns it that one time. This happens when a quorum has promised, no
    /// other member is worth waiting for, and there are enough processes for the minimum size.
    pub fn try_propose(
        &mut self,
        state: &State,
        unreachable: &BTreeSet<PeerId>,
        now: Duration,
    ) -> Option<Arc<Generation>> {
        let Tally { present, voters, .. } = self.tally(state, now);
        let may_answer = |Peer { id, .. }: &Peer| {
            !self.answers.contains_key(id) && !state.is_dead(*id) && !unreachable.contains(id)
        };
        let waits =
            now - self.started_at <= answer_timeout(state) && state.members().any(may_answer);
        if self.proposal.is_some() || 2 * present <= voters || waits {
            return None;
        }
        let dead = state.votes_of_dead();
        let votes = self.answers.values().map(|it| &it.vote).chain(dead.iter().map(|(_, it)| it));
        let accepted = votes.flat_map(|vote| &vote.accepted).max_by_key(|(ballot, _)| *ballot);
        // An accepted proposal may have been chosen already, so it must be proposed again. If it
        // lists members that have died since, the generation after it drops them.
        let earlier = accepted.map(|(_, proposal)| proposal.clone());
        self.proposal = Some(earlier.or_else(|| self.survivors_and_candidates(state, now))?);
        self.sent_at = None;
        self.proposal.clone()
    }

    /// The proposal, if a quorum has accepted it.
    pub fn chosen(&self, state: &State) -> Option<Arc<Generation>> {
        let living = self.answers.iter().filter(|(id, _)| !state.is_dead(**id));
        let accepted = living.flat_map(|(_, answer)| &answer.vote.accepted);
        let count = accepted.filter(|(ballot, _)| *ballot == self.ballot).count();
        self.proposal.clone().filter(|_| 2 * count > voters(state))
    }

    pub fn tally(&self, state: &State, now: Duration) -> Tally {
        let present = self.present(state, now);
        let candidates = self.candidates(state, now);
        let are_all_hidden = present.values().all(|answer| answer.is_hidden)
            && candidates.values().all(|peer| peer.is_hidden);
        Tally {
            present: present.len(),
            voters: voters(state),
            candidates: candidates.len(),
            are_all_hidden,
        }
    }

    /// A new proposal, unless it would have fewer members than the minimum, or only hidden ones.
    fn survivors_and_candidates(&self, state: &State, now: Duration) -> Option<Arc<Generation>> {
        let present = self.present(state, now);
        let id = state.current().id;
        let survivors = state.members().filter(|member| present.contains_key(&member.id));
        let all = survivors.chain(self.candidates(state, now).into_values());
        let mut members: Vec<_> = all.take(limits::ELASTIC_RANKS).cloned().collect();
        members.sort_by_key(|member| member.launcher_rank.unwrap_or(usize::MAX));
        let id = GenerationId { number: id.number + 1, ..id };
        let is_viable =
            members.len() >= state.rules.min_ranks && !self.tally(state, now).are_all_hidden;
        is_viable.then(|| Arc::new(Generation { id, members }))
    }

    /// The answers of the members that have answered recently and are not proven dead.
    fn present(&self, state: &State, now: Duration) -> BTreeMap<PeerId, &Answer> {
        let answers = self.answers.iter().map(|(id, answer)| (*id, answer));
        let recent =
            answers.filter(|(_, answer)| now - answer.received_at <= answer_timeout(state));
        recent.filter(|(id, _)| !state.is_dead(*id)).collect()
    }

    /// The candidates that the present members know of, each once.
    fn candidates(&self, state: &State, now: Duration) -> BTreeMap<PeerId, &Peer> {
        let current = state.current();
        let all = self.present(state, now).into_values().flat_map(|answer| &answer.candidates);
        let waiting = all.filter(|peer| !current.has(peer.id) && !state.is_dead(peer.id));
        waiting.map(|peer| (peer.id, peer)).collect()
    }
}

/// The number of members of which a quorum is the majority.
fn voters(state: &State) -> usize {
    state.members().filter(|member| !state.is_dead(member.id)).count()
}

/// How long the proposer waits for a silent member. The others must have enough of the start timeout
/// left to go on without that member.
fn answer_timeout(state: &State) -> Duration {
    state.rules.peer_timeout.min(state.rules.start_timeout / 2)
}
