use std::path::{Path, PathBuf};

use burn::module::{Module, Param, ParamGroup};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdafactorConfig, GradientsParams, ModuleOptimizer, SgdConfig};
use burn::tensor::{DType, Tensor};
use ringfuse::training::{Checkpoint, StoredCheckpoint, Strategy};
use ringfuse::{Communicator, ErrorKind, Result};
use ringfuse_burn::{DistributedOptimizer, broadcast_module};

use crate::broadcast::Mixed;
use crate::model::{
    Network, RATE, adamw, device, distribute, noise, share, train, train_alone, weights,
};
use crate::{assert_close, assert_mentions, job, same_on_all_ranks};

const PLAIN: Strategy = Strategy::new();
const SHARDED: Strategy = Strategy::new().sharded();

fn save<M: Module>(
    comm: &Communicator,
    optimizer: &DistributedOptimizer<M>,
    folder: &Path,
) -> Result<()> {
    let mut checkpoint = Checkpoint::new();
    optimizer.save(&mut checkpoint)?;
    checkpoint.save(comm, folder).map(drop)
}

fn load<M: Module>(
    comm: &Communicator,
    optimizer: &mut DistributedOptimizer<M>,
    folder: &Path,
) -> Result<()> {
    optimizer.load(&StoredCheckpoint::open(comm, folder)?.expect("there is a checkpoint"))
}

/// Runs a job whose ranks are given `folder`.
fn job_in<T: Send + 'static>(
    folder: &tempfile::TempDir,
    ranks: usize,
    body: impl Fn(&Communicator, &Path) -> Result<T> + Send + Sync + 'static,
) -> Vec<T> {
    let path = PathBuf::from(folder.path());
    job(ranks, move |comm| body(&comm, &path))
}

/// Trains 2 steps in each of the jobs, which pass the model on through a checkpoint.
fn train_in_turn(optimizer: fn() -> ModuleOptimizer, jobs: &[(usize, Strategy)]) -> Vec<f32> {
    let (folder, mut result) = (tempfile::tempdir().unwrap(), Vec::new());
    for (turn, &(ranks, strategy)) in jobs.iter().enumerate() {
        result = same_on_all_ranks(job_in(&folder, ranks, move |comm, folder| {
            let mut optimizer = distribute(comm, optimizer(), strategy)?;
            if turn > 0 {
                load(comm, &mut optimizer, folder)?;
            }
            train(comm, &mut optimizer, 2 * turn..2 * turn + 2)?;
            save(comm, &optimizer, folder)?;
            Ok(weights(optimizer.module()))
        }));
    }
    result
}

#[test]
fn a_checkpoint_loads_sharded_or_not_on_any_number_of_ranks() {
    let with_group = || {
        let momentum = SgdConfig::new().with_momentum(Some(MomentumConfig::new()));
        adamw().with_group(ParamGroup::from_predicate("bias"), momentum.build(), None)
    };
    let optimizers: [fn() -> ModuleOptimizer; 3] =
        [adamw, with_group, || AdafactorConfig::new().init()];
    for optimizer in optimizers {
        let ours = train_in_turn(
            optimizer,
            &[(2, PLAIN), (3, SHARDED), (6, SHARDED), (2, PLAIN), (1, PLAIN)],
        );
        assert_close(&ours, &train_alone(optimizer(), (0..10).map(|step| share(step, 0, 1))));
    }
}

#[test]
fn both_optimizers_of_local_sgd_are_saved() {
    let strategy = Strategy::new().local_sgd(2).outer_momentum(0.9);
    let unbroken = same_on_all_ranks(job(2, move |comm| {
        let mut optimizer = distribute(&comm, adamw(), strategy)?;
        train(&comm, &mut optimizer, 0..4)?;
        Ok(weights(optimizer.module()))
    }));
    assert_eq!(train_in_turn(adamw, &[(2, strategy); 2]), unbroken);
}

#[test]
fn loading_a_checkpoint_from_before_the_first_step_clears_the_state() {
    let ours = job_in(&tempfile::tempdir().unwrap(), 2, |comm, folder| {
        let mut optimizer = distribute(comm, adamw(), SHARDED)?;
        save(comm, &optimizer, folder)?;
        train(comm, &mut optimizer, 5..7)?;
        load(comm, &mut optimizer, folder)?;
        train(comm, &mut optimizer, 0..2)?;
        assert_eq!(optimizer.steps(), 2);
        Ok(weights(optimizer.module()))
    });
    assert_close(
        &same_on_all_ranks(ours),
        &train_alone(adamw(), (0..2).map(|step| share(step, 0, 1))),
    );
}

#[test]
fn parameters_of_all_types_and_running_statistics_are_saved() {
    job_in(&tempfile::tempdir().unwrap(), 2, |comm, folder| {
        let new = |seed| DistributedOptimizer::new(comm, "mixed", Mixed::new(seed), adamw(), PLAIN);
        let (mut saved, mut loaded) = (new(1)?, new(2)?);
        drop(saved.module().norm.forward(noise(&[comm.rank(), 5], 3, &device())));
        assert_mentions(save(comm, &saved, folder).unwrap_err(), &["norm.running_"]);
        saved.map_module(|mut module| broadcast_module(comm, &mut module, 0).map(|()| module))?;
        save(comm, &saved, folder)?;

        drop(loaded.module().norm.forward(noise(&[3, 4], 3, &device())));
        load(comm, &mut loaded, folder)?;
        assert_eq!(loaded.module().values(), saved.module().values());
        Ok(())
    });
}

#[test]
fn a_checkpoint_that_does_not_fit_is_refused_on_all_ranks_and_changes_nothing() {
    job_in(&tempfile::tempdir().unwrap(), 2, |comm, folder| {
        let mut saved = distribute(comm, adamw(), SHARDED)?;
        train(comm, &mut saved, 0..1)?;
        save(comm, &saved, folder)?;
        let misfits = [
            (Network::with_width(1, 6), adamw(), "[3, 6]"),
            (Network::new(1), SgdConfig::new().init(), "another optimizer"),
        ];
        for (network, optimizer, reason) in misfits {
            let before = weights(&network);
            let mut optimizer =
                DistributedOptimizer::new(comm, "net", network, optimizer, SHARDED)?;
            let error = load(comm, &mut optimizer, folder).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Checkpoint);
            assert_mentions(error, &["hidden.weight", reason]);
            assert_eq!((weights(optimizer.module()), optimizer.steps()), (before, 0));
        }
        Ok(())
    });
}

#[test]
fn a_state_whose_type_burn_would_change_is_refused() {
    job_in(&tempfile::tempdir().unwrap(), 1, |comm, folder| {
        let module = [Param::from_tensor(Tensor::<1>::ones([2], (&device(), DType::F64)))];
        let mut optimizer = DistributedOptimizer::new(comm, "wide", module, adamw(), PLAIN)?;
        let loss = optimizer.module()[0].val().sum();
        let gradients = GradientsParams::from_grads(loss.backward(), optimizer.module());
        optimizer.step(comm, RATE, gradients)?;
        save(comm, &optimizer, folder)?;
        assert_mentions(
            load(comm, &mut optimizer, folder).unwrap_err(),
            &["f64", "f32", "default"],
        );
        Ok(())
    });
}
