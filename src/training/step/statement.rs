//! How the ranks tell each other something, such as a status, their parameters' names, or a checksum.
//!
//! Mostly all ranks say the same. So they first sum a digest of what they say, in one small allreduce
//! whose size does not grow with the job. Only if the sum shows a difference do they gather it all.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::error;
use crate::training::agreement::digest;

/// The name of the allreduce of [`Statement::summands`].
pub const SUM_NAME: &str = "ringfuse.backward or step";
/// The name of the allgather of [`Statement::bytes`].
pub const GATHER_NAME: &str = "ringfuse.status of each rank";

/// What a statement is about. Ranks differ in this only if one has been interrupted between two rounds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Topic {
    Status,
    Names,
    Checksum,
    ShardedStep,
    Fingerprint,
    Description,
}

/// What this rank says in one round.
#[derive(Debug)]
pub struct Statement {
    bytes: Vec<u8>,
    /// `None` if the ranks gather their statements at once.
    digest: Option<u64>,
}

impl Statement {
    pub(super) fn new(topic: Topic, value: &impl Serialize) -> Self {
        let bytes = encode(&(topic, value));
        Self { digest: Some(digest(&bytes)), bytes }
    }

    /// Leaves out the sum. All ranks must do so in the same round.
    pub(super) fn always_gathered(self) -> Self {
        Self { digest: None, ..self }
    }

    /// The numbers for the ranks to sum, with wrapping. `None` if they are to gather at once.
    pub fn summands(&self) -> Option<[u64; 2]> {
        self.digest.map(|digest| [1, digest])
    }

    /// Takes the sums. `None` means that the statements differ, which all ranks find alike.
    pub fn if_unanimous(&self, [ranks, digests]: [u64; 2]) -> Option<Heard> {
        let is_unanimous = self.digest?.wrapping_mul(ranks) == digests;
        is_unanimous.then(|| Heard { active: ranks as usize, parts: vec![(0, self.bytes.clone())] })
    }

    /// The bytes for the ranks to gather.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// The statements of all ranks that have not joined.
#[derive(Clone, Debug)]
pub struct Heard {
    active: usize,
    /// Each rank with its statement, or one statement that stands for all.
    parts: Vec<(usize, Vec<u8>)>,
}

impl Heard {
    /// Takes the result of the allgather. `ranks` has the number by which errors name each rank.
    pub fn gathered(
        mut bytes: &[u8],
        counts: &[usize],
        ranks: impl IntoIterator<Item = usize>,
    ) -> Self {
        let mut parts = Vec::new();
        for (rank, &count) in ranks.into_iter().zip(counts) {
            let (part, rest) = bytes.split_at(count);
            bytes = rest;
            if count > 0 {
                parts.push((rank, part.to_vec()));
            }
        }
        Self { active: parts.len(), parts }
    }

    pub(super) fn decode<T: DeserializeOwned>(&self, topic: Topic) -> Result<Said<T>> {
        let mut values = Vec::with_capacity(self.parts.len());
        for (rank, bytes) in &self.parts {
            match postcard::from_bytes::<(Topic, T)>(bytes) {
                Ok((theirs, value)) if theirs == topic => values.push((*rank, value)),
                _ => {
                    return Err(error!(
                        Mismatch,
                        "rank {rank} is at another point of a step than this rank. A step may have been \
                         interrupted on only some ranks"
                    ));
                }
            }
        }
        Ok(Said { active: self.active, values })
    }
}

/// The decoded statements of a round.
pub(super) struct Said<T> {
    /// How many ranks have not joined.
    pub active: usize,
    values: Vec<(usize, T)>,
}

impl<T> Said<T> {
    /// Every value that a rank has said, at least once.
    pub fn values(&self) -> impl Iterator<Item = &T> + Clone {
        self.values.iter().map(|(_, value)| value)
    }

    /// The values with their ranks. The rank is meaningful only if the values differ.
    pub fn by_rank(&self) -> impl Iterator<Item = (usize, &T)> + Clone {
        self.values.iter().map(|(rank, value)| (*rank, value))
    }

    /// Adds up a number over all ranks.
    pub fn sum(&self, term: impl Fn(&T) -> u64) -> u64 {
        let ranks_of_each_value = (self.active / self.values.len()) as u64;
        ranks_of_each_value * self.values().map(term).sum::<u64>()
    }
}

/// Two ranks whose values differ, if there are any.
pub(super) fn differing<V: PartialEq>(
    mut values: impl Iterator<Item = (usize, V)>,
) -> Option<(usize, usize)> {
    let (first, expected) = values.next()?;
    let (other, _) = values.find(|(_, value)| *value != expected)?;
    Some((first, other))
}

/// A 64-bit hash that is the same in every process.
pub(crate) fn digest_of(value: &impl Serialize) -> u64 {
    digest(&encode(value))
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("a Vec takes any statement")
}
