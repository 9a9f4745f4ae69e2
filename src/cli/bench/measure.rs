//! Timing one case, and checking its results.

use std::time::{Duration, Instant};

use crate::{Buffer, Communicator, Gathered, Pending, ReduceOp, Shaped};

use super::case::{Case, Collective, Device};
use super::cuda;
use super::memory::{Host, Memory};
use super::value::{ForType, PERIOD, Value, input};
use crate::cli::Failure;

pub const SAMPLES: usize = 9;
/// A single tensor below this size is timed over `SHORT_CALLS` calls in each sample.
const SHORT_BYTES: usize = 16 << 20;
const SHORT_CALLS: u32 = 20;
const SUM: ReduceOp = ReduceOp::Sum;

/// The same on all ranks.
pub struct Measurement {
    pub tensors: usize,
    pub bytes: usize,
    /// The median time of a step on the slowest rank.
    pub micros: f64,
    /// The same for bare NCCL calls.
    pub bare_micros: Option<f64>,
    pub batches: f64,
    /// Wrong elements on all ranks, in a step before the timed ones and in one after them.
    pub wrong: u64,
}

/// `sampled` is called after each sample.
pub fn measure(
    comm: &Communicator,
    case: Case<'_>,
    sampled: &dyn Fn(),
) -> Result<Measurement, Failure> {
    case.element.dispatch(Task { comm, case, sampled })
}

#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub comm: &'a Communicator,
    case: Case<'a>,
    sampled: &'a dyn Fn(),
}

impl ForType for Task<'_> {
    type Output = Result<Measurement, Failure>;

    fn call<T: Value>(self) -> Self::Output {
        match self.case.device {
            Device::Host => self.run::<T, _>(&Host::HEAP),
            Device::Shared => self.run::<T, _>(&Host::SHARED),
            Device::Cuda => cuda::run::<T>(self),
        }
    }
}

impl Task<'_> {
    pub fn run<T: Value, M: Memory<T>>(self, memory: &M) -> Result<Measurement, Failure> {
        let Self { comm, case, .. } = self;
        let (rank, size) = (comm.rank(), comm.size());
        let lengths = case.workload.lengths(case.element)?;
        let lengths: Vec<_> =
            lengths.iter().map(|&len| case.collective.whole_length(len, size)).collect();
        let bytes = lengths.iter().sum::<usize>() * size_of::<T>();
        let calls = if lengths.len() == 1 && bytes < SHORT_BYTES { SHORT_CALLS } else { 1 };
        let mut step = Step {
            task: self,
            memory,
            names: (0..lengths.len()).map(|index| format!("tensor {index}")).collect(),
            pattern: (0..PERIOD).map(|index| T::of(input::<T>(index, rank, size))).collect(),
            tensors: Vec::new(),
            lengths,
        };

        let mut wrong = [step.count_wrong()?];
        let before = comm.stats();
        let median = step.time(calls, |step| step.run().map(drop))?;
        let batches =
            comm.stats().since(&before).batches() as f64 / f64::from(SAMPLES as u32 * calls);
        let micros = slowest(comm, median)?;
        wrong[0] += step.count_wrong()?;
        comm.allreduce("wrong", &mut wrong, SUM)?;
        step.prepare()?;
        let bare_micros = match memory.bare(comm, case.collective, &step.tensors)? {
            Some(mut bare) => {
                Some(slowest(comm, step.time(calls, |step| bare(&mut step.tensors))?)?)
            }
            None => None,
        };
        Ok(Measurement {
            tensors: step.lengths.len(),
            bytes,
            micros,
            bare_micros,
            batches,
            wrong: wrong[0],
        })
    }
}

struct Step<'a, T: Value, M: Memory<T>> {
    task: Task<'a>,
    memory: &'a M,
    lengths: Vec<usize>,
    names: Vec<String>,
    pattern: Vec<T>,
    /// Empty after asynchronous calls that use up their inputs.
    tensors: Vec<M::Buffer>,
}

type Results<B> = Vec<<B as Buffer>::Owned>;

impl<T: Value, M: Memory<T>> Step<'_, T, M> {
    fn time(
        &mut self,
        calls: u32,
        mut call: impl FnMut(&mut Self) -> Result<(), Failure>,
    ) -> Result<Duration, Failure> {
        let mut samples = [Duration::ZERO; SAMPLES];
        for sample in &mut samples {
            self.prepare()?;
            self.task.comm.barrier()?;
            let start = Instant::now();
            (0..calls).try_for_each(|_| call(self))?;
            *sample = start.elapsed() / calls;
            (self.task.sampled)();
        }
        samples.sort();
        Ok(samples[SAMPLES / 2])
    }

    fn prepare(&mut self) -> Result<(), Failure> {
        let Task { comm, case, .. } = self.task;
        let shares = if case.collective == Collective::Allgather { comm.size() } else { 1 };
        for &length in &self.lengths[self.tensors.len()..] {
            self.tensors.push(self.memory.allocate(comm, length / shares)?);
        }
        self.tensors.iter_mut().try_for_each(|tensor| self.memory.fill(tensor, &self.pattern))
    }

    /// One tensor or a group is one blocking call. Otherwise all are submitted, then waited for.
    fn run(&mut self) -> Result<Results<M::Buffer>, Failure> {
        let Task { comm, case, .. } = self.task;
        let (name, tensors) = (&self.names[0], &mut self.tensors[..]);
        if tensors.len() > 1 && !case.is_grouped {
            return Ok(self.run_asynchronously()?);
        }
        compute(case.compute * tensors.len() as u32);
        Ok(match case.collective {
            Collective::Allreduce => {
                comm.grouped_allreduce(name, tensors, SUM).map(|()| Vec::new())?
            }
            Collective::Broadcast => {
                comm.grouped_broadcast(name, tensors, 0).map(|()| Vec::new())?
            }
            Collective::Allgather => comm
                .grouped_allgather(name, tensors)?
                .into_iter()
                .map(Gathered::into_inner)
                .collect(),
            Collective::Reducescatter => {
                let shares = comm.grouped_reducescatter(name, tensors, SUM)?;
                shares.into_iter().map(Shaped::into_inner).collect()
            }
            Collective::Alltoall => vec![comm.alltoall(name, &tensors[0], None)?.into_inner()],
        })
    }

    fn run_asynchronously(&mut self) -> crate::Result<Results<M::Buffer>> {
        let comm = self.task.comm;
        self.tensors = match self.task.case.collective {
            Collective::Allreduce => {
                self.each(|name, tensor| comm.allreduce_async(name, tensor, SUM))?
            }
            Collective::Broadcast => {
                self.each(|name, tensor| comm.broadcast_async(name, tensor, 0))?
            }
            Collective::Allgather => {
                let gathered = self.each(|name, tensor| comm.allgather_async(name, tensor))?;
                return Ok(gathered.into_iter().map(Gathered::into_inner).collect());
            }
            Collective::Reducescatter => {
                let shares =
                    self.each(|name, tensor| comm.reducescatter_async(name, tensor, SUM))?;
                return Ok(shares.into_iter().map(Shaped::into_inner).collect());
            }
            Collective::Alltoall => {
                let received = self.each(|name, tensor| comm.alltoall_async(name, tensor, None))?;
                return Ok(received.into_iter().map(Gathered::into_inner).collect());
            }
        };
        Ok(Vec::new())
    }

    fn each<R>(
        &mut self,
        submit: impl Fn(&str, M::Buffer) -> Pending<R, M::Buffer>,
    ) -> crate::Result<Vec<R>> {
        let submit = |(name, tensor): (&String, _)| {
            compute(self.task.case.compute);
            submit(name, tensor)
        };
        let pending: Vec<_> = self.names.iter().zip(self.tensors.drain(..)).map(submit).collect();
        pending.into_iter().map(Pending::wait).collect()
    }

    fn count_wrong(&mut self) -> Result<u64, Failure> {
        let (rank, size) = (self.task.comm.rank(), self.task.comm.size());
        let collective = self.task.case.collective;
        let sum = |index| T::of((0..size).map(|rank| input::<T>(index, rank, size)).sum());
        let sums: Vec<T> = (0..PERIOD).map(sum).collect();
        let count = |values: &[T], length: usize| {
            let share = length / size;
            let expected = |index: usize| match collective {
                Collective::Allreduce => sums[index % PERIOD],
                Collective::Reducescatter => sums[(rank * share + index) % PERIOD],
                Collective::Broadcast => T::of(input::<T>(index, 0, size)),
                Collective::Allgather => T::of(input::<T>(index % share, index / share, size)),
                Collective::Alltoall => {
                    T::of(input::<T>(rank * share + index % share, index / share, size))
                }
            };
            let length = if collective == Collective::Reducescatter { share } else { length };
            let right = values
                .iter()
                .enumerate()
                .take(length)
                .filter(|&(index, &value)| value == expected(index));
            (length.max(values.len()) - right.count()) as u64
        };
        self.prepare()?;
        let (mut results, mut wrong) = (self.run()?.into_iter(), 0);
        for (index, &length) in self.lengths.iter().enumerate() {
            wrong += match results.next() {
                Some(result) => count(&self.memory.read_result(result)?, length),
                None => count(&self.memory.read(&self.tensors[index])?, length),
            };
        }
        Ok(wrong)
    }
}

/// In microseconds.
fn slowest(comm: &Communicator, time: Duration) -> crate::Result<f64> {
    let mut micros = [time.as_secs_f64() * 1e6];
    comm.allreduce("slowest", &mut micros, ReduceOp::Max).map(|()| micros[0])
}

/// Keeps the core busy, as a backward pass would.
fn compute(time: Duration) {
    if !time.is_zero() {
        let start = Instant::now();
        while start.elapsed() < time {
            std::hint::spin_loop();
        }
    }
}
