//! What the processes of an elastic job say to each other, and what they leave behind.

use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::protocol::Rank;
use crate::protocol::message::mirror;

/// Random, so a restarted process is never taken for the one that it replaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PeerId(pub u128);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Peer {
    pub id: PeerId,
    /// The rank that its launcher gave it. Members are in this order, so that a replacement gets
    /// back the rank of the one that was lost.
    pub seat: Option<Rank>,
    /// Its host and pid, for messages.
    pub who: String,
    /// At least one leads to it. Empty in a job that stays on one host.
    pub addresses: Vec<SocketAddr>,
    /// The port on which it listens while a generation starts in which it is rank 0.
    pub meeting_port: u16,
}

/// One membership of the job.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// Tells this job from others at the same addresses.
    pub founder: PeerId,
    pub generation: u64,
    /// In rank order.
    pub members: Vec<Peer>,
}

impl Roster {
    pub fn rank_of(&self, id: PeerId) -> Option<Rank> {
        self.members.iter().position(|member| member.id == id)
    }

    pub fn has(&self, id: PeerId) -> bool {
        self.rank_of(id).is_some()
    }

    pub(super) fn stamp(&self) -> Stamp {
        Stamp { founder: self.founder, generation: self.generation }
    }
}

/// Which roster a process knows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    founder: PeerId,
    generation: u64,
}

impl Stamp {
    pub(super) fn is_after(self, other: Option<Self>) -> bool {
        other
            .is_none_or(|other| self.founder == other.founder && self.generation > other.generation)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub round: u64,
    pub leader: PeerId,
}

/// Where a member stands on the successor of its generation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Vote {
    /// It takes no part in lower ballots.
    pub promised: Ballot,
    pub accepted: Option<(Ballot, Arc<Roster>)>,
}

/// A process's last state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Testament {
    /// `None` if it was never admitted.
    pub(super) roster: Option<Arc<Roster>>,
    pub(super) vote: Vote,
    pub(super) is_work_done: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Letter {
    pub from: Peer,
    pub(super) stamp: Option<Stamp>,
    pub(super) note: Note,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// A candidate asks to be let in. At the first door it may offer to found a job of that size.
    Knock {
        shared: Vec<(String, String)>,
        founders: Option<usize>,
    },
    Refusal(#[serde(with = "mirror::error")] Error),
    /// Only the stamp: a sign of life, or a question from one who is behind.
    Here,
    /// This has been chosen.
    Roster(Arc<Roster>),
    /// The generation needs a successor.
    Alarm,
    /// A leader asks for promises, and then for the acceptance of a `proposal`.
    Canvass {
        ballot: Ballot,
        proposal: Option<Arc<Roster>>,
        count: Count,
    },
    /// The answer, with what else the leader needs to know.
    Report {
        vote: Vote,
        deaths: Vec<(PeerId, Vote)>,
        newcomers: Vec<Peer>,
    },
    Farewell(Testament),
}

/// What a leader has so far.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Count {
    /// The members that have answered.
    pub present: usize,
    /// The members that are not proven dead.
    pub voters: usize,
    pub newcomers: usize,
}

#[derive(Clone, Debug)]
pub(crate) enum Recipient {
    Peer(Peer),
    /// Whoever listens at the job's first address. There is never more than one.
    FirstDoor,
    /// Whoever listens at the others.
    OtherDoors,
}
