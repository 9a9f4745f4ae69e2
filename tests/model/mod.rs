//! Random programs, run by real ranks and compared with a sequential model.

mod memory;
mod operation;
mod value;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use ringfuse::{Communicator, Result};

pub use self::memory::{Host, Memory};
use self::operation::{Check, Operation, Turn};
pub use self::value::Value;

#[derive(Clone, Debug)]
pub struct Program {
    pub size: usize,
    pub threshold: usize,
    /// Whether each rank is in the process set.
    in_set: Vec<bool>,
    /// For each epoch, how many steps each rank takes before it joins.
    epochs: Vec<Vec<usize>>,
    /// What a step consists of.
    operations: Vec<Operation>,
    /// Blocking calls in one order, or asynchronous ones in an order of each rank's own.
    blocking: bool,
    seed: u64,
}

pub fn programs(sizes: std::ops::RangeInclusive<usize>) -> impl Strategy<Value = Program> {
    sizes.prop_flat_map(|size| {
        let steps = prop_oneof![Just(vec![2; size]), vec(0..=3_usize, size)];
        let threshold = select(&[0, 100, 10_000, 16 << 20][..]);
        (
            threshold,
            vec(prop::bool::weighted(0.7), size),
            vec(steps, 1..=2),
            vec(operation::any(), 1..8),
            any::<bool>(),
            any::<u64>(),
        )
            .prop_map(move |(threshold, in_set, epochs, operations, blocking, seed)| {
                Program { size, threshold, in_set, epochs, operations, blocking, seed }
            })
    })
}

impl Program {
    /// `submit` chooses the memory of each operation.
    pub fn run(
        &self,
        world: &Communicator,
        submit: impl Fn(&Operation, &Turn<'_>) -> Check,
    ) -> Result<()> {
        let rank = world.rank();
        let everyone: Vec<usize> = (0..self.size).collect();
        let members: Vec<usize> = (0..self.size).filter(|&rank| self.in_set[rank]).collect();
        let set = self.in_set[rank].then(|| world.process_set(members.clone())).transpose()?;
        let mut rng = fastrand::Rng::with_seed(self.seed ^ rank as u64);
        for (epoch, steps) in self.epochs.iter().enumerate() {
            for step in 0..steps[rank] {
                let mut order: Vec<_> = self.operations.iter().enumerate().collect();
                if !self.blocking {
                    rng.shuffle(&mut order);
                }
                let mut checks = Vec::new();
                for (index, operation) in order {
                    let (comm, ranks) = if operation.on_set {
                        (set.as_ref(), &members)
                    } else {
                        (Some(world), &everyone)
                    };
                    let Some(comm) = comm else { continue };
                    let active = ranks.iter().map(|&rank| steps[rank] > step).collect();
                    let seed = self.seed ^ ((epoch * 1000 + step * 100 + index) as u64) << 8;
                    let turn = Turn {
                        comm,
                        name: index.to_string(),
                        active,
                        seed,
                        blocking: self.blocking,
                    };
                    checks.push(submit(operation, &turn));
                }
                rng.shuffle(&mut checks);
                checks.into_iter().for_each(|check| check());
            }
            let last = world.join()?.last_rank();
            if self.operations.iter().any(|operation| !operation.on_set && operation.always_runs())
                && steps.iter().any(|&steps| steps > 0)
            {
                assert_eq!(Some(&steps[last]), steps.iter().max(), "the last rank took every step");
            }
        }
        Ok(())
    }
}
