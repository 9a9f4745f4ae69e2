//! A member's part in the vote on the next generation. Every member is an acceptor, and answers
//! proposers. A member that hears from no proposer becomes one, the lowest rank first.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::generation::{Generation, Peer, PeerId};
use super::message::{Ballot, Body, Tally, Vote};
use super::proposer::Proposer;
use super::state::{State, should_send};
use crate::error::{Error, error};

/// Before a member becomes the proposer, it waits this long for each member of lower rank.
const PROPOSER_DELAY: Duration = Duration::from_millis(300);

#[derive(Default)]
pub(super) struct Acceptor {
    pub vote: Vote,
    /// The members at whose addresses nothing listens. Nobody waits for them, but they are not
    /// proven dead, so they still count when the size of a quorum is computed.
    pub unreachable: BTreeSet<PeerId>,
    /// Since when the generation has needed a successor. `None` while it needs none.
    started_at: Option<Duration>,
    /// When this member last heard of another proposer's ballot, and the highest such ballot.
    other_ballot: Option<(Duration, Ballot)>,
    start_sent_at: Option<Duration>,
    proposer: Option<Proposer>,
    tally: Tally,
}

impl Acceptor {
    pub fn start_vote(&mut self, now: Duration) {
        self.started_at.get_or_insert(now);
    }

    pub fn is_voting(&self) -> bool {
        self.started_at.is_some()
    }

    /// Handles a message from a member of the same generation.
    pub fn handle(&mut self, state: &mut State, from: &Peer, body: Body, now: Duration) {
        self.unreachable.remove(&from.id);
        match body {
            Body::StartVote => self.start_vote(now),
            Body::PrepareOrAccept { ballot, proposal, tally } => {
                self.start_vote(now);
                if self.vote.cast(ballot, proposal) {
                    self.note_tally(tally, state);
                    self.yield_to(ballot, now);
                }
                let deaths = state.votes_of_dead();
                let candidates = state.candidates.peers();
                state.send(from, Body::Voted { vote: self.vote.clone(), deaths, candidates });
            }
            Body::Voted { vote, deaths, candidates } => {
                let generation = state.generation_id();
                state.deaths.extend(deaths.into_iter().map(|(id, vote)| (id, (generation, vote))));
                match &mut self.proposer {
                    Some(own) if vote.promised > own.ballot => self.yield_to(vote.promised, now),
                    Some(own) => own.record(from, vote, candidates, now),
                    None => {}
                }
            }
            _ => {}
        }
    }

    /// Returns the next generation, once a ballot of this member's own has chosen it.
    pub fn advance(&mut self, state: &mut State, now: Duration) -> Option<Arc<Generation>> {
        let started_at = self.started_at?;
        if state.is_work_done {
            state.end(error!(Closed, "the job has finished its work"));
            return None;
        } else if now - started_at > state.rules.start_timeout {
            state.end(timeout_error(self.tally, state.rules.min_ranks));
            return None;
        }
        self.choose_proposer(state, started_at, now);
        // The proposer sends no messages to itself, so this member's own votes are passed to it here.
        let proposer = self.proposer.as_mut()?;
        proposer.record(&state.me, self.vote.clone(), state.candidates.peers(), now);
        if let Some(proposal) = proposer.try_propose(state, &self.unreachable, now) {
            self.vote.cast(proposer.ballot, Some(proposal));
            proposer.record(&state.me, self.vote.clone(), Vec::new(), now);
        }
        let tally = proposer.tally(state, now);
        let chosen = proposer.chosen(state);
        if chosen.is_none() {
            proposer.send_requests(state, tally, now);
        }
        self.note_tally(tally, state);
        chosen
    }

    /// Keeps the tally that will explain a timeout. Members time out at slightly different moments, and
    /// the first to leave must not lower the number that the others report. So while the job is below
    /// its minimum size, the highest tally is kept.
    fn note_tally(&mut self, tally: Tally, state: &State) {
        let size = |tally: Tally| tally.present + tally.candidates;
        if !is_below_minimum(self.tally, state.rules.min_ranks) || size(tally) >= size(self.tally) {
            self.tally = tally;
        }
    }

    /// Starts a ballot if this member has waited long enough for the others, or if its own ballot
    /// has been outbid. A member that is still waiting asks the lowest living member to start one.
    fn choose_proposer(&mut self, state: &mut State, started_at: Duration, now: Duration) {
        let highest = (state.votes_of_dead().iter().map(|(_, vote)| vote.promised))
            .chain(self.other_ballot.map(|(_, ballot)| ballot))
            .fold(self.vote.promised, Ballot::max);
        let current = state.current();
        let lower: Vec<_> = (current.members.iter().take_while(|peer| peer.id != state.me.id))
            .filter(|peer| !state.is_dead(peer.id) && !self.unreachable.contains(&peer.id))
            .collect();
        let waits_from = match self.other_ballot {
            Some((heard_at, ballot)) if state.is_dead(ballot.proposer) => heard_at,
            Some((heard_at, _)) => heard_at + PROPOSER_DELAY,
            None => started_at,
        };
        let has_waited = now >= waits_from + PROPOSER_DELAY * lower.len() as u32;
        if self.proposer.as_ref().map_or(has_waited, |own| own.ballot < highest) {
            let ballot = Ballot { number: highest.number + 1, proposer: state.me.id };
            self.proposer = Some(Proposer::new(ballot, now));
            self.vote.cast(ballot, None);
        } else if self.proposer.is_none()
            && let Some(lowest) = lower.first()
            && should_send(&mut self.start_sent_at, now)
        {
            state.send(lowest, Body::StartVote);
        }
    }

    /// Gives up this member's own ballot, if it has one, in favour of another proposer's.
    fn yield_to(&mut self, ballot: Ballot, now: Duration) {
        let highest = self.other_ballot.map_or(ballot, |(_, known)| known.max(ballot));
        self.proposer = None;
        self.other_ballot = Some((now, highest));
    }
}

impl Vote {
    /// Promises `ballot` and accepts its proposal. Returns false, and does neither, if a higher
    /// ballot has been promised.
    fn cast(&mut self, ballot: Ballot, proposal: Option<Arc<Generation>>) -> bool {
        if ballot < self.promised {
            return false;
        }
        self.promised = ballot;
        if let Some(proposal) = proposal {
            self.accepted = Some((ballot, proposal));
        }
        true
    }
}

/// Whether a quorum has answered, but there are too few processes for a new generation.
fn is_below_minimum(Tally { present, voters, candidates, .. }: Tally, min_ranks: usize) -> bool {
    2 * present > voters && present + candidates < min_ranks
}

/// Says which condition for a new generation was not met: the minimum size, a member that is not
/// hidden, or the quorum.
fn timeout_error(tally: Tally, min_ranks: usize) -> Error {
    let Tally { present, voters, candidates, are_all_hidden } = tally;
    let size = present + candidates;
    let quorum = voters / 2 + 1;
    let ranks = |count| if count == 1 { "1 rank".to_owned() } else { format!("{count} ranks") };
    if is_below_minimum(tally, min_ranks) {
        return error!(
            PeerLost,
            "at its largest, the job has {} and needs {min_ranks} (RINGFUSE_MIN_RANKS). No others came within \
             RINGFUSE_START_TIMEOUT",
            ranks(size)
        );
    } else if are_all_hidden && present >= quorum {
        return error!(
            PeerLost,
            "the job has lost all of its initial ranks, and no other rank listens at an address of \
             RINGFUSE_COORDINATOR, so a restart would run a second job beside this one. List the \
             hosts of newcomers there too"
        );
    }
    error!(
        PeerLost,
        "the job has {} and needs {quorum}, a majority of the {voters} that are not known to be \
         dead. The others did not answer within RINGFUSE_START_TIMEOUT. If the network is \
         partitioned, they may have gone on without this process",
        ranks(present)
    )
}
