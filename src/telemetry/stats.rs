//! Counters of what a rank has done.

use std::cmp::Reverse;
use std::time::Duration;

use proto::{Rank, Usage};

/// Batches are counted by the power of two that holds their size.
const SIZES: usize = usize::BITS as usize;
/// A report names at most this many of the ranks for which a rank has waited.
const REPORTED_WAITS: usize = 16;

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
    fallbacks: u64,
    planned: u64,
    sizes: [u64; SIZES],
    elapsed: Duration,
    wait_time: Duration,
    transfer_time: Duration,
    waited_for: Vec<Duration>,
}

impl Stats {
    pub(crate) fn new(ranks: usize) -> Self {
        let waited_for = vec![Duration::ZERO; ranks];
        Self {
            operations: 0,
            bytes: 0,
            fallbacks: 0,
            planned: 0,
            sizes: [0; SIZES],
            elapsed: Duration::ZERO,
            wait_time: Duration::ZERO,
            transfer_time: Duration::ZERO,
            waited_for,
        }
    }

    pub(crate) fn add_batch(&mut self, operations: usize, bytes: usize, time: Duration) {
        self.operations += operations as u64;
        self.bytes += bytes as u64;
        self.sizes[bytes.checked_next_power_of_two().map_or(SIZES - 1, |n| n.ilog2() as usize)] +=
            1;
        self.transfer_time += time;
    }

    pub(crate) fn add_planned(&mut self, count: usize) {
        self.planned += count as u64;
    }

    pub(crate) fn add_fallbacks(&mut self, count: usize) {
        self.fallbacks += count as u64;
    }

    /// `late` is the rank to which the wait is charged, if there is one.
    pub(crate) fn add_wait(&mut self, late: Option<Rank>, time: Duration) {
        self.wait_time += time;
        if let Some(waited) = late.and_then(|rank| self.waited_for.get_mut(rank)) {
            *waited += time;
        }
    }

    pub(crate) fn set_elapsed(&mut self, time: Duration) {
        self.elapsed = time;
    }

    /// The counters of `rank` as a report has them.
    pub(crate) fn usage(&self, rank: Rank) -> Usage {
        let waits = self.waited_for.iter().copied().enumerate();
        let mut waited_for: Vec<_> = waits.filter(|(_, time)| !time.is_zero()).collect();
        let waiting_for_others =
            waited_for.iter().filter(|(late, _)| *late != rank).map(|it| it.1).sum();
        waited_for.sort_by_key(|&(late, time)| (late != rank, Reverse(time)));
        waited_for.truncate(REPORTED_WAITS);
        let &Self { operations, bytes, elapsed, wait_time, transfer_time, .. } = self;
        Usage {
            // A wait is counted before its operation ends, and that operation may never end.
            period: elapsed.max(wait_time + transfer_time),
            operations,
            bytes,
            waiting: wait_time,
            transferring: transfer_time,
            waiting_for_others,
            waited_for,
        }
    }

    /// How many operations on tensors have succeeded. A group counts once.
    pub fn operations(&self) -> u64 {
        self.operations
    }

    /// The size of the tensors of those operations. Gather, allgather and alltoall count the rows of
    /// all ranks, and a scatter counts one rank's part.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// How many of those operations had an input in a [shared buffer](crate::Communicator::shared_buffer)
    /// on this rank, but fell back to copies. A blocking call of a few kilobytes is not counted if it
    /// was copied only because that is quicker.
    pub fn fallbacks(&self) -> u64 {
        self.fallbacks
    }

    /// How many of those operations were negotiated by a [plan](crate::Config::plans), and not one by one.
    pub fn planned(&self) -> u64 {
        self.planned
    }

    /// How many batches those operations were fused into.
    pub fn batches(&self) -> u64 {
        self.sizes.iter().sum()
    }

    /// A histogram of the batches' sizes, as pairs of a power of two and a count. For example, `(4096, 3)`
    /// says that 3 batches had more than 2,048 and at most 4,096 bytes. The pairs are in rising order, and
    /// sizes with no batch are left out.
    pub fn batch_sizes(&self) -> Vec<(u64, u64)> {
        let sizes = self.sizes.iter().enumerate().map(|(power, &count)| (1 << power, count));
        sizes.filter(|&(_, count)| count > 0).collect()
    }

    /// The time from the start of the job to the end of this rank's last operation. It is the sum of
    /// [`compute_time`](Self::compute_time), [`wait_time`](Self::wait_time) and
    /// [`transfer_time`](Self::transfer_time).
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// How long this rank had no operation under way. A program that makes asynchronous calls also
    /// computes during the other two times.
    pub fn compute_time(&self) -> Duration {
        self.elapsed.saturating_sub(self.wait_time + self.transfer_time)
    }

    /// How long this rank has had an operation that other ranks had not submitted yet, and no data to move.
    pub fn wait_time(&self) -> Duration {
        self.wait_time
    }

    /// How long the batches took to move, from the start of each to its end.
    pub fn transfer_time(&self) -> Duration {
        self.transfer_time
    }

    /// For each rank of the whole job, how long this rank has waited for it. A wait is the time for which
    /// this rank had submitted a collective or a barrier and had no data to move. It counts toward the
    /// rank that submitted last, so a slow rank stands out here. This rank's own entry is the time that
    /// negotiation took when no other rank was late.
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
            fallbacks: self.fallbacks.saturating_sub(earlier.fallbacks),
            planned: self.planned.saturating_sub(earlier.planned),
            sizes: std::array::from_fn(|size| self.sizes[size].saturating_sub(earlier.sizes[size])),
            elapsed: self.elapsed.saturating_sub(earlier.elapsed),
            wait_time: self.wait_time.saturating_sub(earlier.wait_time),
            transfer_time: self.transfer_time.saturating_sub(earlier.transfer_time),
            waited_for: waits.map(|(now, then)| now.saturating_sub(*then)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_period_of_a_report_includes_the_wait_for_an_operation_that_has_not_ended() {
        let [second, minute] = [1, 60].map(Duration::from_secs);
        let mut stats = Stats::new(2);
        stats.add_batch(1, 8, second);
        stats.set_elapsed(second);
        stats.add_wait(Some(1), minute);
        assert_eq!(stats.usage(0).period, second + minute);
    }
}
