//! What any message from a correct process satisfies. The consensus checks that once, on arrival. It may
//! then count with the numbers, and rely on a generation to have members.

use std::collections::BTreeSet;

use proto::limits::ELASTIC_RANKS;

use super::generation::Generation;
use super::message::{AcceptorState, Body, Message, Tally, Vote};

/// No job has so many generations or ballots.
const LARGEST_NUMBER: u64 = 1 << 48;

impl Message {
    pub(super) fn is_plausible(&self) -> bool {
        match &self.body {
            Body::Chosen(generation) => generation.is_plausible(),
            Body::PrepareOrAccept { ballot, proposal, tally } => {
                let Tally { present, voters, candidates, .. } = *tally;
                ballot.number <= LARGEST_NUMBER
                    && proposal.iter().all(|it| it.is_plausible())
                    && present.max(voters) <= ELASTIC_RANKS
                    // Each present member may know other candidates.
                    && candidates <= ELASTIC_RANKS * ELASTIC_RANKS
            }
            Body::Voted { vote, deaths, candidates } => {
                vote.is_plausible()
                    && deaths.len().max(candidates.len()) <= ELASTIC_RANKS
                    && deaths.iter().all(|(_, vote)| vote.is_plausible())
            }
            Body::Leave(last_state) => last_state.is_plausible(),
            Body::AdmissionRequest { .. }
            | Body::AdmissionRefused(_)
            | Body::Ping
            | Body::StartVote
            | Body::Probe(_)
            | Body::NoJob(_) => true,
        }
    }
}

impl AcceptorState {
    pub(super) fn is_plausible(&self) -> bool {
        self.vote.is_plausible() && self.generation.iter().all(|it| it.is_plausible())
    }
}

impl Vote {
    fn is_plausible(&self) -> bool {
        self.promised.number <= LARGEST_NUMBER
            && self.accepted.iter().all(|(_, proposal)| proposal.is_plausible())
    }
}

impl Generation {
    fn is_plausible(&self) -> bool {
        let ids: BTreeSet<_> = self.members.iter().map(|member| member.id).collect();
        self.id.number <= LARGEST_NUMBER
            && (1..=ELASTIC_RANKS).contains(&ids.len())
            && ids.len() == self.members.len()
    }
}
