//! One use of a launcher's store: some ranks put a value, all wait in a barrier, and some read.

use std::ops::Range;

use proto::Rank;

use super::failure::Failure;

/// One rank's part in a round.
pub(super) struct Round {
    pub rank: Rank,
    /// What this rank puts, in hexadecimal, because both kinds of store hold text.
    pub value: Option<String>,
    /// The ranks whose values this rank reads.
    pub sources: Range<Rank>,
}

/// The key of `rank`'s value in this process's `count`-th round. A store keeps a key's first value,
/// so each round needs new keys.
pub(super) fn key(count: usize, rank: Rank) -> String {
    format!("ringfuse-{count}-{rank}")
}

pub(super) fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Decodes `length` bytes.
pub(super) fn from_hex(text: &str, length: usize) -> Result<Vec<u8>, Failure> {
    let byte = |index: usize| u8::from_str_radix(text.get(2 * index..2 * index + 2)?, 16).ok();
    let bytes: Option<Vec<u8>> = (0..length).map(byte).collect();
    bytes.ok_or_else(|| Failure::Unusable("its store has damaged a value".to_owned()))
}
