//! Which samples a rank takes.

use crate::Communicator;

/// Deals the samples `0..len` out to the ranks, in a new order for each epoch.
///
/// Every sample goes to exactly one rank, so shards differ in length by at most one. The order is a
/// function of the seed and the epoch, and is the same in every release. Ranks take its samples in
/// turn, so their first batches together are the first batch of a single process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Sampler {
    len: usize,
    seed: Option<u64>,
}

impl Sampler {
    /// It shuffles, with the seed 0.
    pub const fn new(len: usize) -> Self {
        Self { len, seed: Some(0) }
    }

    /// All ranks must give the same.
    pub const fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Turns shuffling off.
    pub const fn in_order(self) -> Self {
        Self { seed: None, ..self }
    }

    /// This rank's samples. It is a local call.
    pub fn shard(&self, comm: &Communicator, epoch: u64) -> Vec<usize> {
        self.order(epoch).into_iter().skip(comm.rank()).step_by(comm.size()).collect()
    }

    /// This rank's batches of what is left of an epoch, for a job whose size may change.
    ///
    /// `done` is how many samples all ranks together have been through, at whatever sizes. Each batch
    /// comes with the value that it has after that step. All ranks get as many batches, so the last
    /// ones may be short or empty. It is a local call.
    ///
    /// # Panics
    ///
    /// If `batch_size` is 0.
    pub fn batches(
        &self,
        comm: &Communicator,
        epoch: u64,
        done: usize,
        batch_size: usize,
    ) -> impl Iterator<Item = (Vec<usize>, usize)> + use<> {
        assert!(batch_size > 0, "a batch needs at least one sample");
        let (order, rank, size) = (self.order(epoch), comm.rank(), comm.size());
        let step = batch_size.saturating_mul(size);
        (done..order.len()).step_by(step).map(move |start| {
            let end = order.len().min(start.saturating_add(step));
            (order[start..end].iter().copied().skip(rank).step_by(size).collect(), end)
        })
    }

    fn order(&self, epoch: u64) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.len).collect();
        if let Some(seed) = self.seed {
            let stream = mix(mix(seed) ^ epoch);
            for last in 1..self.len {
                let random = u128::from(mix(stream.wrapping_add(last as u64)));
                order.swap(last, ((random * (last as u128 + 1)) >> 64) as usize);
            }
        }
        order
    }
}

/// One step of SplitMix64. Orders of samples and the parts of stored tables depend on these very
/// bits, which a library's generator would not promise.
pub(super) fn mix(value: u64) -> u64 {
    let mut value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
