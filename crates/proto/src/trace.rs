//! What a rank reports for the timeline. Times are nanoseconds since the job started.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Descriptor, Rank};

/// One decision, as one rank carried it out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    pub rank: Rank,
    /// `None` for an operation that moved no data.
    pub bytes: Option<usize>,
    /// Whether the batch is a bucket of a plan.
    pub is_planned: bool,
    pub decided: u64,
    pub started: u64,
    pub ended: u64,
    pub operations: Vec<Negotiation>,
}

/// One operation of a decision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Negotiation {
    #[serde(skip, default = "Descriptor::placeholder")]
    pub descriptor: Arc<Descriptor>,
    pub submitted: u64,
    /// The rank that the others waited for.
    pub last: Rank,
}
