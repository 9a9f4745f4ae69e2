//! Whether a rank has joined or left one process set.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use proto::{Descriptor, Rank, SetId};

use crate::error::{Result, error};

/// The flags are set and tested under the inbox's lock, which orders them with submissions.
pub(crate) struct SetState {
    pub rank: Rank,
    pub id: SetId,
    parent: Option<Arc<SetState>>,
    pub(super) joined: AtomicBool,
    pub(super) left: AtomicBool,
}

impl SetState {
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

    /// Says that the join has ended. The join's completion publishes this to the thread that waited.
    pub fn end_join(&self) {
        self.joined.store(false, Relaxed);
    }

    /// Fails if the rank has joined or left this set, or any set that this set was made from.
    pub(super) fn check_active(&self, descriptor: &Descriptor) -> Result<()> {
        for set in std::iter::successors(Some(self), |set| set.parent.as_deref()) {
            if set.left.load(Relaxed) {
                return Err(error!(Closed, "{descriptor}: this rank has closed the communicator"));
            }
            if set.joined.load(Relaxed) {
                return Err(error!(
                    Joined,
                    "{descriptor}: this rank has joined, and can submit nothing until the join has ended"
                ));
            }
        }
        Ok(())
    }
}
