//! Random programs of collectives and transfers, and a model that knows the results they must give.
//!
//! Real ranks run a program. All inputs follow from the program's seed, so each rank can work out
//! the inputs of the other ranks, and from them its own results, without any communication.

mod memory;
mod operation;
mod value;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use ringfuse::{Communicator, Result, UNNAMED};

pub use self::memory::{Host, Memory};
use self::operation::{Call, Check, Operation};
pub use self::value::Value;

/// A training loop in which ranks take different numbers of steps, and join after each epoch.
#[derive(Clone, Debug)]
pub struct Program {
    /// The number of ranks.
    pub size: usize,
    /// The fusion threshold in bytes.
    pub threshold: usize,
    /// Whether each rank is in the program's one process set.
    in_set: Vec<bool>,
    /// For each epoch, how many steps each rank takes before it joins.
    epochs: Vec<Vec<usize>>,
    /// The operations that each step submits.
    operations: Vec<Operation>,
    style: Style,
    seed: u64,
}

/// How the ranks make the calls of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    /// Blocking calls, in the same order on all ranks.
    Blocking,
    /// Asynchronous calls, in a random order on each rank.
    Shuffled,
    /// Asynchronous calls, whose order and shapes mostly repeat, so that the ranks learn plans. Now and
    /// then a rank shuffles its calls, or all ranks leave one out.
    Repeating,
    /// Calls that repeat in one order, each of which is waited for at once, but only until its launch. On
    /// GPUs they are launched ahead.
    Streamed,
}

/// The further steps that each rank takes in an epoch of the repeating style.
const REPEATS: usize = 6;

/// Generates programs whose number of ranks lies in `sizes`.
#[inline]
pub fn programs(sizes: std::ops::RangeInclusive<usize>) -> impl Strategy<Value = Program> {
    sizes.prop_flat_map(|size| {
        let steps = prop_oneof![Just(vec![2; size]), vec(0..=3_usize, size)];
        let threshold = select(&[0, 100, 10_000, 16 << 20][..]);
        (
            threshold,
            vec(prop::bool::weighted(0.7), size),
            vec(steps, 1..=2),
            vec(operation::any(), 1..8),
            select(&[Style::Blocking, Style::Shuffled, Style::Repeating][..]),
            any::<u64>(),
        )
            .prop_map(move |(threshold, in_set, epochs, operations, style, seed)| {
                // Only calls that can be fused share a bucket.
                let copies = if style == Style::Repeating { 2 } else { 1 };
                let operations = operations.into_iter().flat_map(|it| vec![it; copies]).collect();
                Program { size, threshold, in_set, epochs, operations, style, seed }
            })
    })
}

impl Program {
    /// The same operations in the style that only GPUs have.
    pub fn streamed(self) -> Self {
        Self { style: Style::Streamed, ..self }
    }

    /// Runs this rank's part of the program with all tensors in host memory.
    // Examples are built with this crate. Inlining leaves the model's many instances to the tests.
    #[inline]
    pub fn run_on_host(&self, comm: &Communicator) -> Result<()> {
        self.run(comm, |operation, call| operation.submit(call, &Host))
    }

    /// Runs this rank's part of the program, and panics at a wrong result. `submit` must call
    /// `Operation::submit`, and chooses the memory for it.
    pub fn run(
        &self,
        world: &Communicator,
        submit: impl Fn(&Operation, &Call<'_>) -> Check,
    ) -> Result<()> {
        let rank = world.rank();
        let everyone: Vec<usize> = (0..self.size).collect();
        let set_ranks: Vec<usize> = (0..self.size).filter(|&rank| self.in_set[rank]).collect();
        let set = self.in_set[rank].then(|| world.process_set(set_ranks.clone())).transpose()?;
        let mut rng = fastrand::Rng::with_seed(self.seed ^ rank as u64);
        let on_stream = self.style == Style::Streamed;
        let is_unnamed = |index: usize| self.seed >> index & if on_stream { 3 } else { 1 } != 0;
        for (epoch, steps) in self.epochs.iter().enumerate() {
            let is_repeating = self.style == Style::Repeating || on_stream;
            let repeats = if is_repeating { REPEATS } else { 0 };
            let steps = Vec::from_iter(steps.iter().map(|steps| steps + repeats));
            for step in 0..steps[rank] {
                let mut order: Vec<_> = self.operations.iter().enumerate().collect();
                if self.style == Style::Shuffled
                    || (self.style == Style::Repeating && rng.usize(..8 * self.size) == 0)
                {
                    rng.shuffle(&mut order);
                    // Unnamed calls must keep their order, but named ones may come between them.
                    let mut unnamed =
                        self.operations.iter().enumerate().filter(|it| is_unnamed(it.0));
                    for place in order.iter_mut().filter(|it| is_unnamed(it.0)) {
                        *place = unnamed.next().unwrap();
                    }
                }
                if is_repeating && step == 4 + (self.seed >> 32) as usize % 8 {
                    order.retain(|(index, _)| *index != (self.seed >> 40) as usize % 8);
                }
                let mut checks = Vec::new();
                for (index, operation) in order {
                    let (comm, ranks) = if operation.on_set {
                        (set.as_ref(), &set_ranks)
                    } else {
                        (Some(world), &everyone)
                    };
                    let Some(comm) = comm else { continue };
                    let active = ranks.iter().map(|&rank| steps[rank] > step).collect();
                    let seed = self.seed ^ ((epoch * 1000 + step * 100 + index) as u64) << 8;
                    let root_seed =
                        if is_repeating { self.seed ^ (index / 2) as u64 } else { seed };
                    let call = Call {
                        comm,
                        name: if is_unnamed(index) { UNNAMED.into() } else { index.to_string() },
                        active,
                        seed,
                        root: fastrand::Rng::with_seed(root_seed).usize(..comm.size()),
                        blocking: self.style == Style::Blocking || on_stream,
                        on_stream,
                    };
                    // The error for a root that has joined would come after the launch, and end the job.
                    if on_stream && operation.has_root() && !call.active[call.root] {
                        continue;
                    }
                    checks.push(submit(operation, &call));
                }
                rng.shuffle(&mut checks);
                checks.into_iter().for_each(|check| check());
            }
            let last = world.join()?.last_rank();
            if self.operations.iter().any(|operation| !operation.on_set && operation.always_runs())
                && steps.iter().any(|&steps| steps > 0)
                && !is_repeating
            {
                assert_eq!(Some(&steps[last]), steps.iter().max(), "the last rank took every step");
            }
        }
        Ok(())
    }
}
