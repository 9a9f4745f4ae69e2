//! Requests that wait until the batches which their member has launched ahead are decided.
//!
//! A caller that launches a batch ahead goes on where it would otherwise have blocked until the decision. The
//! engine does that waiting in its place. So the coordinator hears nothing that it could not have heard
//! without the launch, and never puts another batch before one that is on a stream already.

use std::collections::VecDeque;
use std::time::Duration;

use proto::{Key, LeaveCause, Node, Rank, Request, SetId, Signature, Vote};

/// What a member tells the coordinator for its ranks. These keep their order.
pub(super) enum Statement {
    Request(Request),
    Vote(Vote),
    Leave(Rank, SetId, LeaveCause),
}

#[derive(Default)]
pub(super) struct Postponed {
    /// How many batches have been launched ahead, and how many of those have been decided.
    launched: u64,
    decided: u64,
    /// The key of those that have not.
    key: Option<Key>,
    /// Each with the number of batches that must have been decided first.
    statements: VecDeque<(u64, Statement)>,
}

impl Postponed {
    pub fn note_launch(&mut self, key: Key) {
        self.launched += 1;
        self.key = Some(key);
    }

    /// Gives the statement to the node, now or later.
    #[inline]
    pub fn send(&mut self, statement: Statement, node: &mut Node, now: Duration) {
        let must_wait = self.decided < self.launched && self.could_overtake(&statement);
        if must_wait || !self.statements.is_empty() {
            self.statements.push_back((if must_wait { self.launched } else { 0 }, statement));
        } else {
            statement.send(node, now);
        }
    }

    /// Sends what has waited for no more than `decided` batches.
    #[inline]
    pub fn release(&mut self, decided: u64, node: &mut Node, now: Duration) {
        self.decided = decided;
        while let Some((_, statement)) = self.statements.pop_front_if(|it| it.0 <= decided) {
            statement.send(node, now);
        }
    }

    /// Requests of one key never overtake each other, and the order of tensors on the host does not matter.
    fn could_overtake(&self, statement: &Statement) -> bool {
        let Statement::Request(Request { descriptor, .. }) = statement else { return false };
        let first = descriptor.first_call();
        (first.is_on_device() || first.signature == Signature::Control)
            && self.key.as_ref() != Some(&descriptor.key)
    }
}

impl Statement {
    #[inline]
    fn send(self, node: &mut Node, now: Duration) {
        match self {
            Self::Request(request) => node.submit(request, now),
            Self::Vote(vote) => node.vote(vote),
            Self::Leave(rank, set, cause) => node.leave(rank, set, cause, now),
        }
    }
}
