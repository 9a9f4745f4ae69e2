//! A rank's standing in one process set: whether it has joined or left it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Result, error};
use crate::protocol::{Descriptor, Rank, SetId};

/// The flags are set and tested under the inbox's lock, which orders them with submissions.
pub(crate) struct Scope {
    pub rank: Rank,
    pub id: SetId,
    parent: Option<Arc<Scope>>,
    pub(super) joined: AtomicBool,
    pub(super) left: AtomicBool,
}

impl Scope {
    pub(super) fn world(rank: Rank) -> Self {
        Self { rank, id: SetId::WORLD, parent: None, joined: false.into(), left: false.into() }
    }

    pub fn subset(self: Arc<Self>, id: SetId) -> Self {
        let rank = self.rank;
        Self { id, parent: Some(self), ..Self::world(rank) }
    }

    pub(super) fn has_left(&self) -> bool {
        self.left.load(Relaxed)
    }

    /// The join has ended. Its completion publishes this to whoever waited for it.
    pub fn unjoin(&self) {
        self.joined.store(false, Relaxed);
    }

    /// Joining or leaving a set counts for the sets made from it.
    pub(super) fn admit(&self, descriptor: &Descriptor) -> Result<()> {
        for scope in std::iter::successors(Some(self), |scope| scope.parent.as_deref()) {
            if scope.left.load(Relaxed) {
                return Err(error!(Closed, "{descriptor}: this rank has closed the communicator"));
            }
            if scope.joined.load(Relaxed) {
                return Err(error!(
                    Joined,
                    "{descriptor}: this rank has joined, and can submit nothing until the join has ended"
                ));
            }
        }
        Ok(())
    }
}
