//! What a rank reports for the timeline. Times are nanoseconds since the job started.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Descriptor, Rank};

/// One decision, as one rank carried it out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Trace<D = Arc<Descriptor>> {
    pub rank: Rank,
    /// `None` for an operation that moved no data.
    pub bytes: Option<usize>,
    pub decided: u64,
    pub started: u64,
    pub ended: u64,
    pub operations: Vec<Negotiation<D>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Negotiation<D = Arc<Descriptor>> {
    pub descriptor: D,
    pub submitted: u64,
    /// The rank that the others waited for.
    pub last: Rank,
}

impl<D> Trace<D> {
    pub(super) fn try_map<T, E>(self, mut f: impl FnMut(D) -> Result<T, E>) -> Result<Trace<T>, E> {
        let Self { rank, bytes, decided, started, ended, operations } = self;
        let operations =
            operations.into_iter().map(|Negotiation { descriptor, submitted, last }| {
                Ok(Negotiation { descriptor: f(descriptor)?, submitted, last })
            });
        let operations = operations.collect::<Result<_, E>>()?;
        Ok(Trace { rank, bytes, decided, started, ended, operations })
    }
}
