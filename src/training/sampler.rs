//! Decides which samples each rank trains on.

use crate::Communicator;

/// Divides the samples `0..len` among the ranks, in a new order for each epoch.
///
/// Every sample goes to exactly one rank, so the ranks' shards differ in length by at most one. The
/// order depends only on the seed and the epoch, and is the same in every release of ringfuse.
///
/// Of `n` ranks, rank `r` takes the samples at the positions `r`, `r + n`, `r + 2n` and so on of
/// that order. So 4 ranks with batches of 8 see, in each step, the samples that one process would
/// see with batches of 32.
#[doc(alias("DistributedSampler", "ElasticSampler"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Sampler {
    len: usize,
    seed: Option<u64>,
}

impl Sampler {
    /// Makes a sampler that shuffles `len` samples with the seed 0.
    pub const fn new(len: usize) -> Self {
        Self { len, seed: Some(0) }
    }

    /// Sets the seed of the shuffle. If the ranks use different seeds, their next step fails.
    pub const fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Turns shuffling off.
    pub const fn in_order(self) -> Self {
        Self { seed: None, ..self }
    }

    /// Returns this rank's samples for `epoch`. It does not communicate.
    pub fn shard(&self, comm: &Communicator, epoch: u64) -> Vec<usize> {
        self.order(comm, epoch).into_iter().skip(comm.rank()).step_by(comm.size()).collect()
    }

    /// Returns this rank's batches for the rest of an epoch, for a job whose size may change. It
    /// does not communicate.
    ///
    /// `done` is the number of samples that all ranks together have already used in this epoch,
    /// whatever the job's size was then. Each batch comes with the value that `done` has after the
    /// step on that batch. All ranks get the same number of batches, so the last batch may be short
    /// or empty.
    ///
    /// # Panics
    ///
    /// Panics if `batch_size` is 0.
    pub fn batches(
        &self,
        comm: &Communicator,
        epoch: u64,
        done: usize,
        batch_size: usize,
    ) -> impl Iterator<Item = (Vec<usize>, usize)> + use<> {
        assert!(batch_size > 0, "a batch needs at least one sample");
        let (order, rank, size) = (self.order(comm, epoch), comm.rank(), comm.size());
        let step = batch_size.saturating_mul(size);
        (done..order.len()).step_by(step).map(move |start| {
            let end = order.len().min(start.saturating_add(step));
            (order[start..end].iter().copied().skip(rank).step_by(size).collect(), end)
        })
    }

    fn order(&self, comm: &Communicator, epoch: u64) -> Vec<usize> {
        let how = self.seed.map_or("in_order()".into(), |seed| format!("seed({seed})"));
        comm.samplers().note(format!("Sampler::new({}).{how}", self.len));
        let mut order: Vec<usize> = (0..self.len).collect();
        if let Some(seed) = self.seed {
            let stream = splitmix64(splitmix64(seed) ^ epoch);
            for last in 1..self.len {
                let random = u128::from(splitmix64(stream.wrapping_add(last as u64)));
                order.swap(last, ((random * (last as u128 + 1)) >> 64) as usize);
            }
        }
        order
    }
}

/// One step of SplitMix64. The order of the samples, and the part of an embedding table that holds
/// a key, must never change between releases. A library's generator would not promise that.
pub(super) fn splitmix64(value: u64) -> u64 {
    let mut value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
