//! Decides whether a sharded optimizer may step, for a front whose ranks end an epoch with `join`.
//!
//! Each rank has a share of the optimizer's state, so a step needs the joined ranks too. The other ranks
//! must [recall](crate::Communicator::recall_async) them first.

use super::statement::{Heard, Statement, Topic, differing, digest_of};
use crate::Result;
use crate::error::error;

/// The one round before the ranks work on their shares.
pub struct ShardedStep<'a> {
    /// Describes the parameters, and what the ranks are about to do with them.
    pub description: &'a str,
    /// The ranks of the optimizer's process set, by their numbers in the job.
    pub ranks: &'a [usize],
    /// Whether the ranks join on this process set itself. A recall reaches no others.
    pub can_recall: bool,
}

impl ShardedStep<'_> {
    /// What this rank says.
    pub fn statement(&self) -> Statement {
        let statement = Statement::new(Topic::ShardedStep, &digest_of(&self.description));
        // Only a gather shows which rank has joined, and the error is to name that rank.
        if self.can_recall { statement } else { statement.always_gathered() }
    }

    /// Whether ranks have joined and must be recalled. It fails if the step cannot be made.
    pub fn needs_recall(&self, heard: &Heard) -> Result<bool> {
        let said = heard.decode::<u64>(Topic::ShardedStep)?;
        if let Some((first, other)) = differing(said.by_rank()) {
            return Err(error!(
                Mismatch,
                "ranks {first} and {other} differ in a sharded optimizer. All ranks must have the same \
                 parameters in the same order and memory format, and must step or consolidate together \
                 with gradients for the same parameters, after the same changes to the optimizer's state"
            ));
        }
        let has_joined_ranks = said.active < self.ranks.len();
        if has_joined_ranks && !self.can_recall {
            let is_joined = |&&rank: &&usize| said.by_rank().all(|(active, _)| active != rank);
            let rank = self.ranks.iter().find(is_joined).expect("a rank is missing");
            return Err(error!(
                Mismatch,
                "rank {rank} has joined, but has a share of the optimizer's state. Uneven epochs with a \
                 sharded optimizer need the global process set"
            ));
        }
        Ok(has_joined_ranks)
    }
}
