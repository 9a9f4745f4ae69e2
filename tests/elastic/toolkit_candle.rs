//! candle's distributed optimizer in an elastic job.

use candle_core::{DType, Device, Tensor};
use candle_nn::{Init, VarMap};
use ringfuse::training::candle::{DistributedOptimizer, Resumable};
use ringfuse::training::{Checkpoint, Commits, Optimizer, Strategy};
use rustix::process::{Signal, getpid, kill_process};
use support::program::rank_program;

use crate::training_job::{Job, unbox};

const ADAMW: Optimizer = Optimizer::adamw(0.1);
const TARGET: [f32; 3] = [0.2, -1.0, 3.0];

#[test]
fn a_sharded_optimizer_goes_on_after_a_rank_is_lost_within_its_step() {
    let program = rank_program(|| {
        let ran = ringfuse::elastic::init()?.run(&mut 0, |attempt, steps| {
            let (comm, mut commits) = (attempt.communicator(), Commits::new(attempt));
            let (variables, sharded) = (VarMap::new(), Strategy::new().sharded());
            let weights = variables.get(3, "w", Init::Const(0.0), DType::F32, &Device::Cpu)?;
            let mut optimizer =
                DistributedOptimizer::<Resumable>::new(comm, "model", &variables, ADAMW, sharded)?;
            if let Some(restored) = commits.restore(steps)? {
                optimizer.load(restored.checkpoint())?;
            }
            while *steps < 8 {
                // The other rank learns of this from the optimizer, as an error of candle.
                if (*steps, comm.rank(), comm.size()) == (4, 0, 2) {
                    comm.barrier()?;
                    kill_process(getpid(), Signal::KILL).unwrap();
                } else if (*steps, comm.size()) == (4, 2) {
                    let _ = comm.barrier();
                }
                let errors = (&weights - Tensor::new(&TARGET, &Device::Cpu)?)?;
                optimizer.backward_step(comm, &errors.sqr()?.sum_all()?)?;
                *steps += 1;
                let mut checkpoint = Checkpoint::new();
                optimizer.save(&mut checkpoint)?;
                commits.commit(steps, checkpoint)?;
            }
            Ok((comm.size(), weights.to_vec1::<f32>()?))
        });
        let ((size, ours), mut expected, mut state) = (ran.map_err(unbox)?, [0.0; 3], [0.0; 6]);
        for step in 1..=8 {
            let gradient = [0, 1, 2].map(|at| 2.0 * (expected[at] - TARGET[at]));
            ADAMW.update(&mut expected, &mut state, &gradient, step);
        }
        assert!(
            size == 1 && ours.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5),
            "{ours:?}"
        );
        Ok(())
    });
    let job = Job::new(&program, 2, 1);
    let [_lost, mut survivor] = [0, 1].map(|rank| job.start(rank));
    assert_eq!(survivor.finish(), Some(0), "{}", survivor.output());
}
