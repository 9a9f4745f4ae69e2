//! Local SGD with an overlapped outer step, and with changes that travel in 8 bits.

use std::sync::Arc;

use ringfuse::training::*;
use ringfuse::{Communicator, Compression, ErrorKind, Result, Shaped};
use support::assert_mentions;
use tempfile::TempDir;

use crate::{assert_close, job, noise, same_on_all_ranks};

/// Two full blocks of the 8-bit form and a short one, so that one of 4 ranks owns none.
const LEN: usize = 600;
const LOCAL: Strategy = Strategy::new().local_sgd(2);

fn zeros(comm: &Communicator, strategy: Strategy) -> Result<Replica> {
    let parameters = [("w", Shaped::new(vec![0.0; LEN], [LEN]))];
    Replica::new(comm, "model", parameters, Optimizer::sgd(0.125), strategy)
}

/// Pulls the weights towards a target of the rank's own.
fn pull(weights: &[f32], rank: usize) -> Vec<f32> {
    weights.iter().enumerate().map(|(index, weight)| weight - noise(rank, index)).collect()
}

#[test]
fn an_overlapped_outer_step_comes_one_period_late_and_no_local_step_is_lost() {
    const BATCHES: [usize; 3] = [1, 4, 7];
    let ours = same_on_all_ranks(job(3, |comm| -> Result<_> {
        let mut model = zeros(comm, LOCAL.outer_rate(0.7).outer_momentum(0.5).outer_overlap())?;
        for _epoch in 0..2 {
            for _ in 0..BATCHES[comm.rank()] {
                model.step(comm, Gradients::new().dense("w", pull(&model["w"], comm.rank())))?;
            }
            finish_epoch(comm, &mut [&mut model])?;
        }
        Ok([model["w"][0], model.steps() as f32])
    }));

    // Returns the weight and the momentum after an outer step.
    let outer = |(weight, momentum): (f32, f32), change: f32| {
        let momentum = 0.5 * momentum + change;
        (weight - 0.7 * (change + 0.5 * momentum), momentum)
    };
    let mut global = (0.0, 0.0);
    for _epoch in 0..2 {
        let (mut starts, mut travelling) = ([global.0; 3], None);
        for period in 0..4 {
            let steps = BATCHES.map(|batches| batches.saturating_sub(2 * period).min(2));
            let changes = [0, 1, 2].map(|rank| {
                let step = |own: f32, _| own - 0.125 * (own - noise(rank, 0));
                starts[rank] - (0..steps[rank]).fold(starts[rank], step)
            });
            let active = steps.iter().filter(|&&steps| steps > 0).count() as f32;
            let arrived = travelling.replace(changes.iter().sum::<f32>() / active);
            global = arrived.map_or(global, |mean| outer(global, mean));
            starts = changes.map(|own| outer(global, own).0);
        }
        global = outer(global, travelling.unwrap());
    }
    assert_close(&ours, &[global.0, 8.0]);
}

#[test]
fn error_feedback_delivers_changes_that_are_too_small_for_8_bits() {
    // In each block one value is 1,000 times as large as the others, so each of those rounds to zero.
    let gradient = |index: usize| if index.is_multiple_of(256) { 1.0 } else { 0.001 };
    for (ranks, strategy) in [(1, LOCAL), (4, LOCAL), (2, LOCAL.outer_overlap())] {
        let ours = same_on_all_ranks(job(ranks, move |comm| -> Result<_> {
            let mut model = zeros(comm, strategy.outer_8_bit())?;
            for _ in 0..160 - 20 * comm.rank() {
                model.step(comm, Gradients::new().dense("w", (0..LEN).map(gradient).collect()))?;
            }
            finish_epoch(comm, &mut [&mut model])?;
            Ok(model["w"].to_vec())
        }));
        // Each of the two phases holds back at most half a unit of one period's change.
        let errors: Vec<_> = (0..LEN).map(|at| (ours[at] + 20.0 * gradient(at)).abs()).collect();
        assert!(errors.iter().all(|&error| error <= 0.25 / 127.0), "{errors:?}");
        assert!(errors[1] > 1e-5, "nothing was rounded");
    }
}

#[test]
fn a_checkpoint_keeps_what_the_rounding_has_held_back() {
    // Runs jobs of these sizes one after the other. In each, the ranks take so many steps.
    let run = |jobs: &[(usize, &'static [usize])], last: Strategy| {
        let (folder, mut weights) = (Arc::new(tempfile::tempdir().unwrap()), Vec::new());
        for (at, &(ranks, epochs)) in jobs.iter().enumerate() {
            let strategy = if at + 1 == jobs.len() { last } else { LOCAL.outer_8_bit() };
            let folder = folder.clone();
            weights = same_on_all_ranks(job(ranks, move |comm| -> Result<_> {
                let mut model = zeros(comm, strategy)?;
                if let Some(stored) = StoredCheckpoint::open(comm, &*folder)? {
                    model.load(&stored)?;
                }
                for &seed in epochs {
                    let own = |at| if seed == 0 { 0.0 } else { noise(seed + comm.rank(), at) };
                    model.step(comm, Gradients::new().dense("w", (0..LEN).map(own).collect()))?;
                    finish_epoch(comm, &mut [&mut model])?;
                }
                let mut checkpoint = Checkpoint::new();
                model.save(&mut checkpoint).and(checkpoint.save(comm, &*folder))?;
                Ok(model["w"].to_vec())
            }));
        }
        weights
    };
    let eight = LOCAL.outer_8_bit();
    assert_eq!(run(&[(3, &[10]), (3, &[20])], eight), run(&[(3, &[10, 20])], eight));
    // One exact step without a gradient, on fewer ranks, delivers all that was held back.
    assert_close(&run(&[(3, &[10]), (2, &[0])], LOCAL), &run(&[(3, &[10])], LOCAL));
}

/// Runs jobs one after the other, each from the checkpoint of the last, and each with so many ranks and
/// epochs. In an epoch the ranks take different numbers of steps. Returns the weights and the folder.
fn resumed(rule: Optimizer, jobs: &[(usize, Strategy, usize)]) -> (Vec<f32>, Arc<TempDir>) {
    let (folder, mut weights) = (Arc::new(tempfile::tempdir().unwrap()), Vec::new());
    for &(ranks, strategy, epochs) in jobs {
        let folder = folder.clone();
        weights = same_on_all_ranks(job(ranks, move |comm| -> Result<_> {
            let parameters = [("w", Shaped::new(vec![0.0; LEN], [LEN]))];
            let mut model = Replica::new(comm, "model", parameters, rule, strategy)?;
            StoredCheckpoint::open(comm, &*folder)?.map(|it| model.load(&it)).transpose()?;
            for _ in 0..epochs {
                for _ in 0..3 + comm.rank() {
                    model
                        .step(comm, Gradients::new().dense("w", pull(&model["w"], comm.rank())))?;
                }
                finish_epoch(comm, &mut [&mut model])?;
            }
            let mut checkpoint = Checkpoint::new();
            model.save(&mut checkpoint).and(checkpoint.save(comm, &*folder))?;
            Ok(model["w"].to_vec())
        }));
    }
    (weights, folder)
}

/// Reads tensors of the newest checkpoint.
fn stored<const N: usize>(folder: &TempDir, names: [&str; N]) -> [Vec<f32>; N] {
    let stored = crate::checkpoints::open(folder.path()).unwrap().unwrap();
    names.map(|name| stored.read(&format!("model/{name}/w")).unwrap().into_inner())
}

#[test]
fn a_resumed_job_has_the_bits_of_one_that_never_stopped() {
    let (adamw, outer) = (Optimizer::adamw(0.1), LOCAL.outer_momentum(0.5));
    for strategy in [LOCAL, outer, outer.outer_overlap().outer_8_bit()] {
        let unbroken = resumed(adamw, &[(3, strategy, 2)]).0;
        assert!(resumed(adamw, &[(3, strategy, 1); 2]).0 == unbroken, "{strategy:?}");
    }
}

#[test]
fn on_another_number_of_ranks_the_inner_states_are_dealt_in_turn() {
    let state_after = |jobs: &[_]| resumed(Optimizer::adamw(0.1), jobs).1;
    let [first, second] =
        stored(&state_after(&[(2, LOCAL, 1)]), ["inner/0/state", "inner/1/state"]);
    assert_ne!(first, second);
    let grown = state_after(&[(2, LOCAL, 1), (4, LOCAL, 0)]);
    assert_eq!(stored(&grown, ["inner/2/state", "inner/3/state"]), [first.clone(), second]);
    let shrunk = state_after(&[(2, LOCAL, 1), (1, LOCAL, 0)]);
    assert_eq!(stored(&shrunk, ["inner/0/state"]), [first]);
}

#[test]
fn the_inner_and_the_outer_momentum_are_never_taken_for_each_other() {
    let state_after = |jobs: &[_]| resumed(Optimizer::sgd(0.1).momentum(0.9), jobs).1;
    const OUTER: Strategy = LOCAL.outer_momentum(0.5);
    const PLAIN: Strategy = Strategy::new();
    assert_eq!(
        stored(&state_after(&[(2, OUTER, 1), (2, PLAIN, 0)]), ["state"]),
        stored(&state_after(&[(2, OUTER, 1)]), ["inner/0/state"])
    );
    let [plain] = stored(&state_after(&[(2, PLAIN, 1)]), ["state"]);
    assert_eq!(
        stored(&state_after(&[(2, PLAIN, 1), (2, OUTER, 0)]), ["inner/1/state", "state"]),
        [plain, vec![0.0; LEN]]
    );
}

#[test]
fn a_change_that_is_not_finite_is_not_hidden_by_the_8_bits() {
    for bad in [f32::NAN, f32::INFINITY] {
        let seen = job(2, move |comm| -> Result<_> {
            let (mut model, mut gradient) = (zeros(comm, LOCAL.outer_8_bit())?, vec![1.0; LEN]);
            gradient[5] = [1.0, bad][comm.rank()];
            model.step(comm, Gradients::new().dense("w", gradient))?;
            finish_epoch(comm, &mut [&mut model])?;
            Ok([5, 300].map(|index| model["w"][index].is_finite()))
        });
        assert_eq!(seen, [[false, true]; 2]);
    }
}

#[test]
fn what_would_lose_an_outer_step_is_refused() {
    job(2, |comm| {
        for (strategy, expected) in [
            (Strategy::new().outer_overlap(), "need local_sgd"),
            (Strategy::new().outer_8_bit(), "need local_sgd"),
            (LOCAL.sharded(), "cannot be sharded"),
            (LOCAL.outer_8_bit().compression(Compression::F16), "not with both"),
        ] {
            assert_mentions(zeros(comm, strategy).err().unwrap(), &[expected]);
        }
        let mut model = zeros(comm, Strategy::new().local_sgd(1).outer_overlap().outer_8_bit())?;
        model.step(comm, Gradients::new())?;
        assert_mentions(model.save(&mut Checkpoint::new()).unwrap_err(), &["Call finish_epoch"]);
        assert_mentions(model.broadcast(comm, 0).unwrap_err(), &["Call finish_epoch"]);
        finish_epoch(comm, &mut [&mut model])?;
        let (mut checkpoint, alone) = (Checkpoint::new(), comm.process_set([comm.rank()])?);
        model.save(&mut checkpoint)?;
        let error = checkpoint.save(&alone, tempfile::tempdir().unwrap()).unwrap_err();
        assert_mentions(error, &["the communicator with which it was made"]);
        drop(checkpoint);
        if comm.rank() == 0 {
            assert_eq!(model.step(comm, Gradients::new()).unwrap_err().kind(), ErrorKind::Joined);
        }
        comm.join().map(drop)
    });
}
