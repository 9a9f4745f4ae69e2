//! Plans, by which a repeating step is negotiated in a few requests.
//!
//! - A *burst* is the asynchronous calls that a rank makes on one process set between two waits, such as
//!   the gradients of a backward pass.
//! - A *plan* cuts a burst that repeats into [buckets](crate::Bucket).
//! - A *slot* is the place of a call in its plan, so a bucket is a range of slots.
//!
//! Each rank's `planner` learns a plan from its own calls, and votes for it. The plan is *in force* once
//! the coordinator has `votes` from all ranks of the set. A rank then holds each call until its bucket is
//! whole. A rank whose burst differs sends what it holds as single requests, and takes its vote back, which
//! ends the plan on all ranks.
//!
//! Holding delays a set's requests, but never changes them or their order. So the votes decide only how fast a
//! step is.

mod cut;
mod planner;
mod votes;

use serde::{Deserialize, Serialize};

pub use self::cut::BucketSizes;
pub use self::planner::{Outgoing, Planner};
pub(crate) use self::votes::Votes;
use crate::{Digest, Rank, RankSet, SetId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PlanId {
    pub set: SetId,
    /// Stands for the plan's buckets.
    pub digest: Digest,
}

/// What `ringfuse status` shows of a plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    pub set: SetId,
    /// The title of the first call.
    pub first: String,
    pub buckets: Vec<BucketOutline>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BucketOutline {
    pub calls: u32,
    pub bytes: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vote {
    pub rank: Rank,
    pub plan: PlanId,
    /// `None` takes the vote back.
    pub outline: Option<Outline>,
}

/// The coordinator's word that a plan has come into force, or has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub ranks: RankSet,
    pub plan: PlanId,
    pub is_in_force: bool,
}

impl Outline {
    pub fn calls(&self) -> u64 {
        self.buckets.iter().map(|bucket| u64::from(bucket.calls)).sum()
    }
}
