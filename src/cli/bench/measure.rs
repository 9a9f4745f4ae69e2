//! Timing one case, and checking its results.
//!
//! A *step* sends each of the workload's tensors once. A *sample* is the time of one step, or the
//! mean of several short ones. The tensors hold small whole numbers, so every result is exact.

use std::time::{Duration, Instant};

use super::case::Collective::*;
use super::case::{Case, Device};
use super::memory::{Host, Memory};
use crate::ReduceOp::Sum;
use crate::cli::error::Result;
use crate::{Buffer, Element, Gathered, Pending, ReduceOp, Shaped};

/// How many samples a timing takes. The median is reported.
pub const SAMPLES: usize = 9;
/// If the workload is one tensor below this size, each sample is the mean of `SHORT_STEPS` steps.
const SHORT_BYTES: usize = 16 << 20;
const SHORT_STEPS: u32 = 20;
/// The inputs repeat after this many elements. It is prime, so that a misplaced chunk is noticed.
const PERIOD: usize = 251;

/// An element type that a benchmark can fill with whole numbers.
pub trait Value: Element + PartialEq {
    /// The type holds every whole number up to this one exactly.
    const EXACT: usize;
    /// Converts such a number.
    const OF: fn(usize) -> Self;
}

/// The input of `rank` at `index`. The sum of the inputs of all `size` ranks is exact in `T`.
fn input<T: Value>(index: usize, rank: usize, size: usize) -> usize {
    let most = (T::EXACT / size).max(1);
    if rank < T::EXACT { (index + 7 * rank) % PERIOD % (most + 1) } else { 0 }
}

#[derive(Clone, Copy)]
pub struct Measurement {
    pub tensors: usize,
    pub bytes: usize,
    /// The median time of a step on the slowest rank, in microseconds.
    pub micros: f64,
    /// The same time for bare NCCL calls, if the tensors are on a GPU.
    pub bare_micros: Option<f64>,
    /// The mean number of batches in a step.
    pub batches: f64,
    /// The wrong elements of all ranks, in one step before the timed steps and one step after them.
    pub wrong: u64,
}

pub fn on_host<T: Value>(case: Case<'_>) -> Result<Measurement> {
    match case.device {
        Device::Shared => in_memory(case, &Host(&|len| Ok(case.comm.shared_buffer::<T>(len)?))),
        _ => in_memory(case, &Host(&|len| Ok(vec![T::OF(0); len]))),
    }
}

pub fn in_memory<T: Value, M: Memory<T>>(case: Case<'_>, memory: &M) -> Result<Measurement> {
    let comm = case.comm;
    let rank = case.comm.rank();
    let size = case.comm.size();
    let mut lengths = case.workload.lengths(T::DTYPE)?;
    lengths.iter_mut().for_each(|len| *len = case.collective.divisible_length(*len, size));
    let tensors = lengths.len();
    let bytes = lengths.iter().sum::<usize>() * size_of::<T>();
    let steps = if tensors == 1 && bytes < SHORT_BYTES { SHORT_STEPS } else { 1 };
    let names = (0..tensors).map(|index| format!("tensor {index}")).collect();
    let pattern = (0..PERIOD).map(|index| T::OF(input::<T>(index, rank, size))).collect();
    let output = match case.collective {
        Allgather | Alltoall if case.has_outputs => Some(memory.allocate(lengths[0])?),
        Reducescatter if case.has_outputs => Some(memory.allocate(lengths[0] / size)?),
        _ => None,
    };
    let mut step = Step { case, memory, lengths, names, pattern, tensors: Vec::new(), output };

    let mut wrong = [step.count_wrong()?];
    let before = comm.stats();
    let median = step.time(steps, |step| Ok(step.run().map(drop)?))?;
    let batches = comm.stats().since(&before).batches() as f64 / f64::from(SAMPLES as u32 * steps);
    let micros_of_slowest_rank = |time: Duration| {
        let mut micros = [time.as_secs_f64() * 1e6];
        comm.allreduce("slowest", &mut micros, ReduceOp::Max)?;
        crate::Result::<_>::Ok(micros[0])
    };
    let micros = micros_of_slowest_rank(median)?;
    wrong[0] += step.count_wrong()?;
    comm.allreduce("wrong", &mut wrong, Sum)?;

    step.prepare()?;
    let bare = memory.bare_step(case, &step.tensors)?;
    let bare = bare.map(|mut bare| step.time(steps, |step| bare(&mut step.tensors))).transpose()?;
    let bare_micros = bare.map(micros_of_slowest_rank).transpose()?;
    Ok(Measurement { tensors, bytes, micros, bare_micros, batches, wrong: wrong[0] })
}

struct Step<'a, T: Value, M: Memory<T>> {
    case: Case<'a>,
    memory: &'a M,
    lengths: Vec<usize>,
    names: Vec<String>,
    /// One period of this rank's input.
    pattern: Vec<T>,
    /// This is empty after asynchronous calls that consume their inputs.
    tensors: Vec<M::Buffer>,
    /// The buffer for the result of the one tensor, if the case has outputs.
    output: Option<M::Buffer>,
}

/// The results of a step. There are none if the collective works in place.
type Results<B> = Vec<<B as Buffer>::Owned>;

impl<T: Value, M: Memory<T>> Step<'_, T, M> {
    /// The median of the samples, each of which calls `run` for the given number of `steps`.
    fn time(
        &mut self,
        steps: u32,
        mut run: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<Duration> {
        let mut samples = [Duration::ZERO; SAMPLES];
        for sample in &mut samples {
            self.prepare()?;
            self.case.comm.barrier()?;
            let start = Instant::now();
            (0..steps).try_for_each(|_| run(self))?;
            *sample = start.elapsed() / steps;
            self.case.progress.inc(1);
        }
        samples.sort();
        Ok(samples[SAMPLES / 2])
    }

    /// Allocates the tensors that are missing, and fills all tensors with this rank's input.
    fn prepare(&mut self) -> Result<()> {
        let shares = if self.case.collective == Allgather { self.case.comm.size() } else { 1 };
        for &length in &self.lengths[self.tensors.len()..] {
            self.tensors.push(self.memory.allocate(length / shares)?);
        }
        self.tensors.iter_mut().try_for_each(|tensor| self.memory.fill(tensor, &self.pattern))
    }

    /// A single tensor or a group is one blocking call. Otherwise the calls are asynchronous.
    fn run(&mut self) -> crate::Result<Results<M::Buffer>> {
        let comm = self.case.comm;
        let name = &self.names[0];
        let tensors = &mut self.tensors[..];
        if tensors.len() > 1 && !self.case.is_grouped {
            return self.run_async();
        }
        compute(self.case.compute * tensors.len() as u32);
        if let Some(output) = &mut self.output {
            match self.case.collective {
                Allgather => comm.allgather_into(name, &tensors[0], output).map(drop)?,
                Alltoall => comm.alltoall_into(name, &tensors[0], output, None).map(drop)?,
                _ => comm.reducescatter_into(name, &tensors[0], output, Sum).map(drop)?,
            }
            return Ok(Vec::new());
        }
        Ok(match self.case.collective {
            Allreduce => comm.grouped_allreduce(name, tensors, Sum).map(|()| Vec::new())?,
            Broadcast => comm.grouped_broadcast(name, tensors, 0).map(|()| Vec::new())?,
            Allgather => gathered(comm.grouped_allgather(name, tensors)?),
            Reducescatter => shares(comm.grouped_reducescatter(name, tensors, Sum)?),
            Alltoall => vec![comm.alltoall(name, &tensors[0], None)?.into_inner()],
        })
    }

    fn run_async(&mut self) -> crate::Result<Results<M::Buffer>> {
        let comm = self.case.comm;
        match self.case.collective {
            Allreduce => {
                self.tensors = self.each(|name, it| comm.allreduce_async(name, it, Sum))?
            }
            Broadcast => self.tensors = self.each(|name, it| comm.broadcast_async(name, it, 0))?,
            Allgather => return self.each(|name, it| comm.allgather_async(name, it)).map(gathered),
            Reducescatter => {
                return self.each(|name, it| comm.reducescatter_async(name, it, Sum)).map(shares);
            }
            Alltoall => {
                return self.each(|name, it| comm.alltoall_async(name, it, None)).map(gathered);
            }
        }
        Ok(Vec::new())
    }

    /// Submits every tensor, and then waits for all of them.
    fn each<R>(
        &mut self,
        submit: impl Fn(&str, M::Buffer) -> Pending<R, M::Buffer>,
    ) -> crate::Result<Vec<R>> {
        let inputs = self.names.iter().zip(self.tensors.drain(..));
        let mut pending = Vec::with_capacity(self.names.len());
        for (name, tensor) in inputs {
            compute(self.case.compute);
            pending.push(submit(name, tensor));
        }
        pending.into_iter().map(Pending::wait).collect()
    }

    /// Runs one step, and counts the elements of its results that are wrong, missing or surplus.
    fn count_wrong(&mut self) -> Result<u64> {
        let Case { comm, collective, .. } = self.case;
        let (rank, size) = (comm.rank(), comm.size());
        let value = |index, rank| T::OF(input::<T>(index, rank, size));
        let sum = |index| T::OF((0..size).map(|rank| input::<T>(index, rank, size)).sum());
        let sums: Vec<T> = (0..PERIOD).map(sum).collect();
        self.prepare()?;
        let mut results = self.run()?.into_iter();
        let mut wrong = 0;
        for (index, &length) in self.lengths.iter().enumerate() {
            let values = match results.next() {
                Some(result) => self.memory.read_result(result)?.into(),
                None => self.memory.read(self.output.as_ref().unwrap_or(&self.tensors[index]))?,
            };
            let share = length / size;
            let length = if collective == Reducescatter { share } else { length };
            let expected = (0..length).map(|index| match collective {
                Allreduce => sums[index % PERIOD],
                Reducescatter => sums[(rank * share + index) % PERIOD],
                Broadcast => value(index, 0),
                Allgather => value(index % share, index / share),
                Alltoall => value(rank * share + index % share, index / share),
            });
            let right = expected.zip(values.iter()).filter(|(expected, value)| expected == *value);
            wrong += (length.max(values.len()) - right.count()) as u64;
        }
        Ok(wrong)
    }
}

fn gathered<B>(results: Vec<Gathered<B>>) -> Vec<B> {
    results.into_iter().map(Gathered::into_inner).collect()
}

fn shares<B>(results: Vec<Shaped<B>>) -> Vec<B> {
    results.into_iter().map(Shaped::into_inner).collect()
}

/// Keeps the core busy, as a backward pass would. For no time at all, the clock is not even read.
fn compute(time: Duration) {
    let start = (!time.is_zero()).then(Instant::now);
    while start.is_some_and(|start| start.elapsed() < time) {
        std::hint::spin_loop();
    }
}
