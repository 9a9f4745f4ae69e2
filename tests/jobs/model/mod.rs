//! Random programs, run by real ranks and compared with a sequential model.

mod operation;
mod value;

use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use ringfuse::{Communicator, Config, Result, Transport};

use self::operation::{Operation, Turn};
use crate::support::hosts::Hosts;
use crate::{job, job_on_hosts};

#[derive(Clone, Debug)]
struct Program {
    size: usize,
    threshold: usize,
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

fn programs() -> impl Strategy<Value = Program> {
    (1..=7_usize).prop_flat_map(|size| {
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
    fn run(&self, world: &Communicator) -> Result<()> {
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
                    checks.push(operation.submit(&turn));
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

    fn check(self, transport: Transport) {
        job(
            Config::new().transport(transport).fusion_threshold(self.threshold),
            self.size,
            move |comm| self.run(&comm),
        );
    }
}

/// `PROPTEST_CASES` asks for more.
fn settings() -> ProptestConfig {
    ProptestConfig { failure_persistence: None, max_shrink_iters: 200, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(settings())]

    #[test]
    fn shared_memory_matches_the_model(program in programs()) {
        program.check(Transport::Shm);
    }

    #[test]
    fn tcp_matches_the_model(program in programs()) {
        program.check(Transport::Tcp);
    }
}

#[test]
fn several_hosts_match_the_model() {
    let Some(hosts) = Hosts::new(3).map(Arc::new) else { return };
    proptest!(settings(), |(program in programs(), placement in vec(0..3_usize, 7))| {
        let (config, placement) = (Config::new().fusion_threshold(program.threshold), placement[..program.size].to_vec());
        job_on_hosts(&hosts, config, placement, move |comm| program.run(&comm)).into_iter().for_each(Result::unwrap);
    });
}
