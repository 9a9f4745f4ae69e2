//! The rules of local SGD that every front follows: when a period ends, and in which types it computes.

use crate::Result;
use crate::erased::DType;
use crate::training::Strategy;

/// Counts the steps that a rank takes alone.
#[derive(Clone, Copy, Debug)]
pub struct Period {
    length: u64,
    /// The steps since the ranks last combined their weights.
    pub local_steps: u64,
}

impl Period {
    /// Checks the strategy. `None` if it is not local SGD.
    pub fn of(strategy: &Strategy) -> Result<Option<Self>> {
        strategy.check()?;
        Ok(strategy.period.map(|length| Self { length, local_steps: 0 }))
    }

    /// Counts a local step.
    pub fn count_step(&mut self) {
        self.local_steps += 1;
    }

    /// Whether the rank must now combine its weights with the others'.
    pub fn is_over(&self) -> bool {
        self.local_steps >= self.length
    }

    /// Whether the rank has a change to contribute to the mean.
    pub fn has_begun(&self) -> bool {
        self.local_steps > 0
    }

    /// Starts the next period.
    pub fn restart(&mut self) {
        self.local_steps = 0;
    }
}

/// The types of the outer step, for weights of one type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OuterTypes {
    /// The type of the changes, of the outer momentum, and of the update. A momentum in 16 bits would lose
    /// every change below 1/256 of itself.
    pub arithmetic: DType,
    /// The type in which the changes are averaged. A strategy's compression applies only if it has more
    /// than 16 bits.
    pub wire: DType,
}

impl OuterTypes {
    /// The changes of 16-bit weights are computed in f32, and travel in the weights' own type.
    pub fn of(weights: DType) -> Self {
        let is_narrow = matches!(weights, DType::F16 | DType::Bf16);
        Self { arithmetic: if is_narrow { DType::F32 } else { weights }, wire: weights }
    }
}
