//! Negotiation: which operations are ready on all ranks, and in which order they run.
//!
//! Nothing here does IO, starts a thread or reads a clock. Each member feeds its [`Node`] with
//! `handle_*` calls and drains it with `poll_*` calls. Requests travel up a tree to the
//! [`Coordinator`](coordinator::Coordinator) on member 0, and its decisions travel down. Links are
//! reliable and ordered, so all ranks see decisions in the one order in which they were made.
#![forbid(unsafe_code)]

mod clique;
mod codec;
mod coordinator;
mod descriptor;
mod fusion;
mod history;
mod layout;
pub(crate) mod limits;
mod message;
mod node;
mod process_set;
mod rank_set;
mod relay;
mod stall;
pub(crate) mod succession;
mod trace;
mod turn;
mod validate;

#[cfg(feature = "cuda")]
pub(crate) use clique::CliqueId;
pub(crate) use clique::{Bulletin, Clique, Directive};
pub(crate) use codec::{Decoder, Encoder};
pub(crate) use descriptor::{Descriptor, Extents, Key, Kind, Name, SetId, Signature};
pub(crate) use layout::{Layout, Member, MemberId};
pub(crate) use message::{Batch, Decision, Item, Message, Request, Verdict};
pub(crate) use node::{Event, Node, Policy};
pub(crate) use rank_set::{Rank, RankSet};
pub(crate) use trace::{Negotiation, Trace};

#[cfg(test)]
#[path = "../../tests/simulation/mod.rs"]
mod simulation;
