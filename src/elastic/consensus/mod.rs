//! How the processes of an elastic job vote on the members of its next generation. This folder has
//! no IO, threads or clock: the caller passes in what has happened and what time it is.
//!
//! Each generation chooses its successor by one instance of Paxos. Its members are the acceptors,
//! and one of them is also the proposer. A process that is not a member yet is a *candidate*. It
//! does not vote, and is admitted when a proposal that lists it is chosen.
//!
//! A quorum is a majority of the members that are not *proven* dead. A proof of death includes the
//! dead process's last vote, which that process recorded before it told anyone. So a member that
//! resumes after a freeze and finds all others dead learns whether they had gone on without it.
//!
//! # Why a generation has only one successor
//!
//! Let the quorum `Q` accept a proposal at ballot `b`, with the members `D` proven dead. Let the
//! quorum `P` promise a later ballot, with the members `E` proven dead. A proposer starts again if
//! a dead member had promised a higher ballot than its own, so no member of `P` is in `D`. If no
//! member of `Q` were in `P` or `E`, then `Q` would have to be larger than `P`, and `P` larger than
//! `Q`. So the later proposer sees the proposal that `Q` accepted, and proposes the same.
//!
//! # Why a restart starts no second job
//!
//! A restarted process has the settings that it had at first, so it cannot tell that it is a restart.
//! A new job therefore needs a process of each initial rank, and proof that no member listens at any
//! seed address. And every generation needs a member that denies one of the two, by having an initial
//! rank or a seed address.
//!
//! Messages may be lost, duplicated or reordered. A process that waits for an answer sends its
//! message again.

mod acceptor;
mod admission_queue;
mod candidate;
mod generation;
mod membership_vote;
mod message;
mod plausible;
mod proposer;
mod state;

pub(super) use self::generation::{Generation, Peer, PeerId};
pub(super) use self::membership_vote::{Consensus, Event};
pub(super) use self::message::{AcceptorState, Message, Recipient};
pub(super) use self::state::Rules;

#[cfg(test)]
mod tests;
