//! The value that the consensus chooses: a generation and its members.

use std::net::SocketAddr;

use proto::Rank;
use serde::{Deserialize, Serialize};

/// Identifies a process. It is random, so a restarted process is never taken for its predecessor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PeerId(pub u128);

/// A process of the job, whether it is a member or a candidate.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Peer {
    pub id: PeerId,
    /// The rank that its launcher gave it. Members are sorted by this rank, so that a replacement
    /// gets back the rank of the process that was lost.
    pub launcher_rank: Option<Rank>,
    /// Its host and pid, for error messages and warnings.
    pub description: String,
    /// Where it listens. At least one address works. A job on one host has none.
    pub addresses: Vec<SocketAddr>,
    /// The port on which it hosts the rendezvous of a generation in which it is rank 0.
    pub rendezvous_port: u16,
    /// Whether a new job could start without noticing it: it has neither one of the initial ranks nor
    /// a seed address. Only the sender of a message is up to date in this.
    pub is_hidden: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GenerationId {
    /// Rank 0 of generation 0, whose id tells this job from other jobs at the same addresses.
    pub job: PeerId,
    pub number: u64,
}

impl GenerationId {
    /// Whether `other` is no generation at all, or an earlier generation of the same job.
    pub fn is_after(self, other: Option<Self>) -> bool {
        other.is_none_or(|other| self.job == other.job && self.number > other.number)
    }
}

/// One membership of the job.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Generation {
    pub id: GenerationId,
    /// In rank order.
    pub members: Vec<Peer>,
}

impl Generation {
    pub fn rank_of(&self, id: PeerId) -> Option<Rank> {
        self.members.iter().position(|member| member.id == id)
    }

    pub fn has(&self, id: PeerId) -> bool {
        self.rank_of(id).is_some()
    }
}
