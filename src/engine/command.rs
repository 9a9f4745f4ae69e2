//! What callers ask of the engine.

use std::sync::Arc;

use proto::{Key, LeaveCause, Outgoing, Rank, Request, SetId, Vote};

use super::{Completion, Operation};
use crate::error::Error;
use crate::telemetry::Stacks;

pub(super) enum Command {
    Submit(Request, Operation),
    SubmitBucket(Request, Vec<Operation>),
    /// A caller is launching an operation of this key ahead of its decision.
    LaunchedAhead(Key),
    Vote(Vote),
    Leave(Rank, SetId, LeaveCause),
    Abort(Error),
    /// `None` starts recording the timeline. `Some` stops it, and is completed when the last trace is in.
    Record(Option<Arc<Completion>>),
    /// The stacks for which some queries wait.
    Stacks(Option<Stacks>),
}

impl From<Outgoing<Operation>> for Command {
    #[inline]
    fn from(outgoing: Outgoing<Operation>) -> Self {
        match outgoing {
            Outgoing::Call(request, operation) => Self::Submit(request, operation),
            Outgoing::Bucket(request, operations) => Self::SubmitBucket(request, operations),
            Outgoing::Vote(vote) => Self::Vote(vote),
        }
    }
}
