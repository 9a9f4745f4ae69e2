//! Averages the ranks' changes while they go on computing, either exactly or in 8 bits.
//!
//! Values in 8 bits cannot be added on their way, so they travel in two phases. First an alltoall
//! brings each block to the rank that *owns* it. The owner adds up the ranks' blocks and encodes the
//! sum, and an allgather brings that to all ranks. A rank thus sends a quarter of the bytes of an
//! allreduce in f32, on any number of ranks.
//!
//! What either phase rounds off goes into the rank's *residual*, which is added to its next change.
//! The residuals of all ranks add up to what the means have missed so far.

use std::ops::Range;

use super::convert::narrow;
use super::eight_bits::{BLOCK_BYTES, BLOCK_VALUES, add_decoded, encode};
use crate::collective::row_share;
use crate::erased::DType;
use crate::error::error;
use crate::training::Strategy;
use crate::training::float::Float;
use crate::{Communicator, Gathered, Pending, Result, bf16, f16};

/// A mean that is being computed.
pub(super) enum Mean<T> {
    Exact(Pending<Vec<T>>),
    F16(Pending<Vec<f16>>),
    Bf16(Pending<Vec<bf16>>),
    ToOwners(Pending<Gathered<Vec<u8>>, Vec<u8>>),
    FromOwners(Pending<Gathered<Vec<u8>>, Vec<u8>>),
}

impl<T: Float> Mean<T> {
    /// Starts to sum `change` over the ranks, and to divide it by `divisor`. An empty `residual` stands
    /// for zeros.
    pub fn start(
        comm: &Communicator,
        name: &str,
        strategy: &Strategy,
        wire: DType,
        mut change: Vec<T>,
        divisor: u64,
        residual: &mut Vec<T>,
    ) -> Self {
        let ranks = T::of(divisor as f64);
        let missed = std::mem::take(residual);
        change.iter_mut().zip(missed).for_each(|(value, missed)| *value = *value + ranks * missed);
        if !strategy.is_quantized {
            // With a compression in place of these types, the mean would be rounded to 16 bits before
            // it is scaled to the divisor, and so be rounded twice.
            let options = strategy.mean(comm, divisor);
            return match wire {
                DType::F16 => {
                    Self::F16(comm.allreduce_async(name, narrow(&change, f16::from_f32), options))
                }
                DType::Bf16 => {
                    Self::Bf16(comm.allreduce_async(name, narrow(&change, bf16::from_f32), options))
                }
                _ => Self::Exact(comm.allreduce_async(name, change, options)),
            };
        }
        let factor = T::of(1.0 / divisor as f64);
        change.iter_mut().for_each(|value| *value = *value * factor);
        let bytes = encode(&mut change);
        *residual = change;
        let split = |rank| owned_blocks(comm, rank, residual.len()).len() * BLOCK_BYTES;
        let splits: Vec<_> = (0..comm.size()).map(split).collect();
        Self::ToOwners(comm.alltoall_async(name, bytes, Some(&splits)))
    }

    /// Starts the second phase if the first has ended. It does not block.
    pub fn poll(self, comm: &Communicator, name: &str, residual: &mut [T]) -> Result<Self> {
        match self {
            Self::ToOwners(blocks) if blocks.is_done() => {
                Ok(Self::send_sums(comm, name, blocks.wait()?.as_slice(), residual))
            }
            other => Ok(other),
        }
    }

    /// Blocks until the mean is known. It has the same bits on all ranks.
    pub fn wait(self, comm: &Communicator, name: &str, residual: &mut [T]) -> Result<Vec<T>> {
        match self {
            Self::Exact(mean) => mean.wait(),
            Self::F16(mean) => Ok(mean.wait()?.iter().map(|it| T::of(it.to_f64())).collect()),
            Self::Bf16(mean) => Ok(mean.wait()?.iter().map(|it| T::of(it.to_f64())).collect()),
            Self::ToOwners(blocks) => {
                let sums = Self::send_sums(comm, name, blocks.wait()?.as_slice(), residual);
                sums.wait(comm, name, residual)
            }
            Self::FromOwners(sums) => {
                let sums = sums.wait()?.into_inner();
                if sums.len() != residual.len().div_ceil(BLOCK_VALUES) * BLOCK_BYTES {
                    return Err(error!(
                        Joined,
                        "{name:?} cannot finish, because a rank has joined. End an uneven epoch with \
                         finish_epoch instead of join"
                    ));
                }
                let mut mean = vec![T::zeroed(); residual.len()];
                add_decoded(&mut mean, &sums);
                Ok(mean)
            }
        }
    }

    /// Adds up, in rank order, the blocks that this rank owns, and starts to send the sums to all.
    fn send_sums(comm: &Communicator, name: &str, received: &[u8], residual: &mut [T]) -> Self {
        let blocks = owned_blocks(comm, comm.rank(), residual.len());
        let [start, end] =
            [blocks.start, blocks.end].map(|at| residual.len().min(at * BLOCK_VALUES));
        let mut sums = vec![T::zeroed(); end - start];
        for of_one_rank in received.chunks((blocks.len() * BLOCK_BYTES).max(1)) {
            add_decoded(&mut sums, of_one_rank);
        }
        let bytes = encode(&mut sums);
        residual[start..end].iter_mut().zip(sums).for_each(|(sum, error)| *sum = *sum + error);
        Self::FromOwners(comm.allgather_async(&format!("{name}, summed"), bytes))
    }
}

/// The blocks that `rank` owns, of those that hold `len` values.
fn owned_blocks(comm: &Communicator, rank: usize, len: usize) -> Range<usize> {
    row_share(len.div_ceil(BLOCK_VALUES), rank, comm.size())
}
