//! The options that say how the ranks combine their work.

use super::Optimizer;
use crate::error::error;
use crate::{Communicator, Compression, ReduceOp, ReduceOptions, Result};

/// The outer optimizer whose step averages the ranks' weights.
pub(super) const AVERAGING: Optimizer = Optimizer::sgd(1.0).nesterov();

/// How the ranks combine their work. All ranks must use the same strategy.
///
/// By default, every batch leads to a step. A step applies the mean of the gradients of all the
/// batches that went into it, on all ranks. So a rank that has run out of batches does not make the
/// step smaller.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Strategy {
    pub(super) accumulation: u64,
    pub(super) compression: Compression,
    /// `None` unless local SGD is on.
    pub(super) period: Option<u64>,
    pub(super) outer: Optimizer,
    pub(super) is_sharded: bool,
    pub(super) overlaps: bool,
    pub(super) is_quantized: bool,
    pub(super) is_verified: bool,
}

impl Default for Strategy {
    fn default() -> Self {
        Self::new()
    }
}

impl Strategy {
    /// Makes one step for each batch, and sends the gradients without compression.
    pub const fn new() -> Self {
        Self {
            accumulation: 1,
            compression: Compression::None,
            period: None,
            outer: AVERAGING,
            is_sharded: false,
            overlaps: false,
            is_quantized: false,
            is_verified: true,
        }
    }

    /// Accumulates the gradients of this many batches on each rank, and then makes one step.
    #[doc(alias("backward_passes_per_step", "gradient_accumulation_steps", "no_sync"))]
    pub const fn accumulate(self, batches: u64) -> Self {
        Self { accumulation: batches, ..self }
    }

    /// Sends dense gradients in 16 bits. Under local SGD this applies to the changes of the
    /// weights.
    #[doc(alias("fp16_compress_hook", "bf16_compress_hook"))]
    pub const fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Makes each of `n` ranks keep and step only 1/`n` of the optimizer's state. Every rank still has
    /// all weights, and the results are those of the unsharded optimizer.
    ///
    /// The optimizer must treat each weight by itself, as SGD and AdamW do. An uneven epoch must end
    /// with [`finish_epoch`](super::finish_epoch). Local SGD cannot be sharded.
    #[doc(alias("ZeRO", "ZeroRedundancyOptimizer"))]
    pub const fn sharded(self) -> Self {
        Self { is_sharded: true, ..self }
    }

    /// Turns on local SGD. Each rank takes `period` steps alone, with an optimizer state of its
    /// own.
    ///
    /// The ranks then average how far their weights have moved, leaving out ranks that took no
    /// step. An outer SGD takes that mean as its gradient, and updates the weights from which all
    /// ranks start the next period.
    #[doc(alias("DiLoCo", "PostLocalSGDOptimizer", "PeriodicModelAverager"))]
    pub const fn local_sgd(self, period: u64) -> Self {
        Self { period: Some(period), ..self }
    }

    /// Sets the learning rate of the outer SGD. With the default of 1 and no momentum, an outer
    /// step simply averages the ranks' weights.
    pub const fn outer_rate(mut self, rate: f64) -> Self {
        self.outer.rate = rate;
        self
    }

    /// Sets the Nesterov momentum of the outer SGD. The default is 0.
    pub const fn outer_momentum(self, momentum: f64) -> Self {
        Self { outer: self.outer.momentum(momentum), ..self }
    }

    /// Under local SGD, lets the ranks take the next period's steps while their changes travel. The
    /// outer step then comes one period late, and until then a rank's own change stands in for the mean.
    ///
    /// The ranks have the same weights only after [`finish_epoch`](super::finish_epoch). Call it at the
    /// end of the training, and before a model is saved.
    #[doc(alias("eager", "delayed", "streaming"))]
    pub const fn outer_overlap(self) -> Self {
        Self { overlaps: true, ..self }
    }

    /// Under local SGD, sends the changes of the weights in 8 bits. What the rounding leaves out is
    /// added to the next period's change.
    ///
    /// An uneven epoch must end with [`finish_epoch`](super::finish_epoch).
    #[doc(alias("quantize", "int8", "error_feedback"))]
    pub const fn outer_8_bit(self) -> Self {
        Self { is_quantized: true, ..self }
    }

    /// Lets the ranks' weights differ, which is otherwise an error. It is for ranks whose hardware rounds
    /// the optimizer's step differently.
    pub const fn unverified(self) -> Self {
        Self { is_verified: false, ..self }
    }

    /// The settings in which the ranks could differ without an error from a collective.
    pub(super) fn settings(&self) -> Vec<(&'static str, String)> {
        vec![
            ("local_sgd", self.period.is_some().to_string()),
            ("outer_rate", self.outer.rate.to_string()),
            ("outer_momentum", self.outer.momentum.to_string()),
            ("outer_overlap", self.overlaps.to_string()),
        ]
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.outer.check().is_err() {
            let Optimizer { rate, momentum, .. } = self.outer;
            return Err(error!(
                InvalidArgument,
                "outer_rate must be at least 0, and outer_momentum at least 0 and below 1, but they are \
                 {rate} and {momentum}"
            ));
        }
        let is_local = self.period.is_some();
        let why = if self.accumulation == 0 || self.period == Some(0) {
            "the accumulation and the period must be at least 1"
        } else if !is_local && self.outer != AVERAGING {
            "an outer rate or momentum needs local_sgd"
        } else if !is_local && (self.overlaps || self.is_quantized) {
            "outer_overlap and outer_8_bit need local_sgd"
        } else if is_local && self.is_sharded {
            "local SGD cannot be sharded, because each rank takes its local steps alone"
        } else if self.is_quantized && self.compression != Compression::None {
            "the changes travel either with a compression to 16 bits or with outer_8_bit, not with both"
        } else {
            return Ok(());
        };
        Err(error!(InvalidArgument, "{why}"))
    }

    /// Whether each rank has a part in a step that no other rank can take over, so that none may join.
    pub(super) fn needs_all_ranks(&self) -> bool {
        self.is_sharded || self.overlaps || self.is_quantized
    }

    /// The options with which a reduction gives the sum over the ranks divided by `divisor`.
    pub(super) fn mean(&self, comm: &Communicator, divisor: u64) -> ReduceOptions {
        // This is a scaled average and not a scaled sum, because a sum could overflow in 16 bits.
        ReduceOptions::new(ReduceOp::Average)
            .postscale(comm.size() as f64 / divisor as f64)
            .compression(self.compression)
    }
}
