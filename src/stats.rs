//! Counters of what a rank has done.

use std::time::Duration;

/// Batches are counted by the power of two that holds their size.
const SIZES: usize = usize::BITS as usize;

/// What one rank has done since the job started, on all its communicators together.
///
/// ```
/// use ringfuse::ReduceOp;
///
/// ringfuse::launch(2, |comm| {
///     let before = comm.stats();
///     comm.allreduce("x", &mut [1.0_f32; 1000], ReduceOp::Sum)?;
///     let step = comm.stats().since(&before);
///     assert_eq!((step.operations(), step.batches(), step.bytes()), (1, 1, 4000));
///     Ok::<_, ringfuse::Error>(())
/// })?;
/// # Ok::<_, ringfuse::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stats {
    operations: u64,
    bytes: u64,
    sizes: [u64; SIZES],
    transfer_time: Duration,
    waited_for: Vec<Duration>,
}

impl Stats {
    pub(crate) fn new(ranks: usize) -> Self {
        let (operations, bytes, transfer_time) = Default::default();
        let waited_for = vec![Duration::ZERO; ranks];
        Self { operations, bytes, sizes: [0; SIZES], transfer_time, waited_for }
    }

    pub(crate) fn add_batch(&mut self, operations: usize, bytes: usize, time: Duration) {
        self.operations += operations as u64;
        self.bytes += bytes as u64;
        self.sizes[bytes.checked_next_power_of_two().map_or(SIZES - 1, |n| n.ilog2() as usize)] +=
            1;
        self.transfer_time += time;
    }

    pub(crate) fn add_wait(&mut self, rank: usize, time: Duration) {
        if let Some(waited) = self.waited_for.get_mut(rank) {
            *waited += time;
        }
    }

    /// How many operations on tensors have succeeded. A group counts once.
    pub fn operations(&self) -> u64 {
        self.operations
    }

    /// The size of their tensors. Allgather and alltoall count the rows of all ranks.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// How many batches they were fused into.
    pub fn batches(&self) -> u64 {
        self.sizes.iter().sum()
    }

    /// Pairs of a power of two and how many batches had at most that many bytes, and more than
    /// half as many. Sizes rise, and those with no batch are left out.
    pub fn batch_sizes(&self) -> Vec<(u64, u64)> {
        let sizes = self.sizes.iter().enumerate().map(|(power, &count)| (1 << power, count));
        sizes.filter(|&(_, count)| count > 0).collect()
    }

    /// How long the batches took to move, from the start of each to its end.
    pub fn transfer_time(&self) -> Duration {
        self.transfer_time
    }

    /// For each rank of the whole job, how long this rank had an operation or a barrier submitted
    /// and nothing to move, because that rank came last. A straggler stands out here. This rank's
    /// own entry is the cost of negotiation when nobody was missing.
    pub fn waited_for(&self) -> &[Duration] {
        &self.waited_for
    }

    /// What has been added since `earlier`.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let waits = self.waited_for.iter().zip(&earlier.waited_for);
        Self {
            operations: self.operations.saturating_sub(earlier.operations),
            bytes: self.bytes.saturating_sub(earlier.bytes),
            sizes: std::array::from_fn(|size| self.sizes[size].saturating_sub(earlier.sizes[size])),
            transfer_time: self.transfer_time.saturating_sub(earlier.transfer_time),
            waited_for: waits.map(|(now, then)| now.saturating_sub(*then)).collect(),
        }
    }
}
