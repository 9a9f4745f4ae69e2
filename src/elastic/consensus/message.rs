//! The messages of the consensus, and the state that a process leaves behind when it ends.

use std::sync::Arc;

use proto::Failure;
use serde::{Deserialize, Serialize};

use super::generation::{Generation, GenerationId, Peer, PeerId};

/// Identifies one try of one proposer. Ballots are ordered by number first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub number: u64,
    pub proposer: PeerId,
}

/// What a member has promised and accepted in the vote on its generation's successor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Vote {
    /// The member takes no part in ballots below this one.
    pub promised: Ballot,
    pub accepted: Option<(Ballot, Arc<Generation>)>,
}

/// The state that must outlive a process. A proof of the process's death includes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct AcceptorState {
    /// `None` if the process was never admitted.
    pub generation: Option<Arc<Generation>>,
    pub vote: Vote,
    pub is_work_done: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Message {
    pub from: Peer,
    /// The newest generation that the sender knows of.
    pub generation: Option<GenerationId>,
    pub body: Body,
}

/// The name and value of each setting that must be the same in all processes.
pub(crate) type SharedSettings = Vec<(String, String)>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Body {
    /// A candidate asks to be admitted. With an `initial_size`, which only the first seed address
    /// is sent, the candidate also offers to be in generation 0 of a new job of that size.
    AdmissionRequest { settings: SharedSettings, initial_size: Option<usize> },
    /// The candidate cannot be admitted, for this reason.
    AdmissionRefused(Failure),
    /// Shows that the sender is alive. If the sender is behind, it is answered with `Chosen`.
    Ping,
    /// This generation has been chosen.
    Chosen(Arc<Generation>),
    /// The current generation needs a successor.
    StartVote,
    /// Paxos's *prepare* if there is no `proposal`, and its *accept* if there is one.
    PrepareOrAccept { ballot: Ballot, proposal: Option<Arc<Generation>>, tally: Tally },
    /// The answer to either, with the deaths and the candidates that the acceptor knows of.
    Voted { vote: Vote, deaths: Vec<(PeerId, Vote)>, candidates: Vec<Peer> },
    /// The sender is leaving the job. This counts as a proof of its death.
    Leave(AcceptorState),
    /// Before it starts a new job, rank 0 asks at the seed address with this index for a running one.
    Probe(usize),
    /// The answer of a process that knows of no job.
    NoJob(usize),
}

/// How far a proposer has got. The acceptors are told, so that each can explain a timeout.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    /// The members that have answered.
    pub present: usize,
    /// The members that are not proven dead.
    pub voters: usize,
    pub candidates: usize,
    /// Whether the present members and the candidates are all [hidden](Peer::is_hidden).
    pub are_all_hidden: bool,
}

/// Where a message goes. A *seed address* is one that every process knows from its settings.
pub(crate) enum Recipient {
    Peer(Peer),
    /// The process that listens at the seed address with this index. There is never more than one.
    Seed(usize),
    /// The processes that listen at all seed addresses but the first.
    OtherSeeds,
}
