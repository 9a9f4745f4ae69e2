//! `Strategy::sharded` on a `Replica`: its steps, and checkpoints that hold slices.

use std::ops::Range;
use std::path::{Path, PathBuf};

use ringfuse::training::*;
use ringfuse::{Communicator, ErrorKind, Result};
use support::assert_mentions;

use crate::steps::{ADAM, flat, gradients, model};
use crate::{assert_close, job, same_on_all_ranks, share};

const SHARDED: Strategy = Strategy::new().sharded();

/// Goes on from the newest checkpoint in `folder`, if there is one, and makes these steps.
fn resume(
    comm: &Communicator,
    folder: &Path,
    strategy: Strategy,
    steps: Range<usize>,
) -> Result<Replica> {
    let mut model = model(comm, "model", ADAM, strategy)?;
    if let Some(stored) = StoredCheckpoint::open(comm, folder)? {
        model.load(&stored)?;
    }
    for step in steps {
        model.step(comm, gradients(&model, &share(step, comm.rank(), comm.size())))?;
    }
    Ok(model)
}

/// Runs a job that resumes, steps and saves. Returns its weights and its checkpoint.
fn run(
    ranks: usize,
    folder: &Path,
    strategy: Strategy,
    steps: Range<usize>,
) -> (Vec<f32>, PathBuf) {
    let folder = folder.to_owned();
    same_on_all_ranks(job(ranks, move |comm| -> Result<_> {
        let (model, mut checkpoint) =
            (resume(comm, &folder, strategy, steps.clone())?, Checkpoint::new());
        model.save(&mut checkpoint)?;
        Ok((flat(&model), checkpoint.save(comm, &folder)?))
    }))
}

fn uninterrupted(steps: usize) -> Vec<f32> {
    run(1, tempfile::tempdir().unwrap().path(), Strategy::new(), 0..steps).0
}

fn manifest(checkpoint: &Path) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(checkpoint.join("manifest.json")).unwrap()).unwrap()
}

#[test]
fn sharded_steps_equal_unsharded_ones_on_uneven_epochs() {
    // On 4 ranks, one share of the 3 dense weights is empty, and shares end within rows of the table.
    for ranks in [1, 2, 4] {
        for optimizer in [ADAM, Optimizer::sgd(0.1), Optimizer::sgd(0.1).momentum(0.9)] {
            let [sharded, plain] = [SHARDED, Strategy::new()].map(|strategy| {
                same_on_all_ranks(job(ranks, move |comm| -> Result<_> {
                    let mut model = model(comm, "model", optimizer, strategy.accumulate(2))?;
                    for epoch in 0..2 {
                        for batch in 0..[3, 8, 0, 5][comm.rank()] {
                            let mut own =
                                gradients(&model, &share(epoch * 8 + batch, comm.rank(), 4));
                            if (comm.rank(), batch) == (1, 2) {
                                own = own.dense("table", vec![0.01; 90]);
                            }
                            model.step(comm, own)?;
                        }
                        finish_epoch(comm, &mut [&mut model])?;
                    }
                    model.broadcast(comm, ranks - 1)?;
                    model.step(comm, gradients(&model, &[comm.rank()]))?;
                    Ok(flat(&model))
                }))
            });
            assert_close(&sharded, &plain);
        }
    }
}

#[test]
fn a_checkpoint_loads_sharded_or_not_on_any_number_of_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let jobs = [
        (4, SHARDED),
        (3, SHARDED),
        (2, Strategy::new()),
        (4, SHARDED),
        (1, SHARDED),
        (6, SHARDED),
    ];
    for (at, (ranks, strategy)) in jobs.into_iter().enumerate() {
        let (weights, path) = run(ranks, folder.path(), strategy, 3 * at..3 * at + 3);
        assert_close(&weights, &uninterrupted(3 * at + 3));
        assert_eq!(manifest(&path)["version"], 2);
    }
}

#[test]
fn each_rank_writes_only_its_share_and_a_reader_sees_the_whole_state() {
    let [sharded, plain] = [SHARDED, Strategy::new()].map(|strategy| {
        let folder = tempfile::tempdir().unwrap();
        let (_, path) = run(3, folder.path(), strategy, 0..4);
        let bytes = std::fs::read(path.join("rank-00002.safetensors")).unwrap();
        let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let written = file.tensor("model/state/table").map_or(0, |it| it.shape()[0]);
        let stored = StoredCheckpoint::open(&ringfuse::init().unwrap(), path).unwrap().unwrap();
        (written, stored.read::<f32>("model/state/table").unwrap().into_inner())
    });
    assert_eq!((sharded.0, plain.0, sharded.1.len()), (60, 0, 180));
    assert_close(&sharded.1, &plain.1);
}

#[test]
fn slices_that_do_not_fit_together_are_refused() {
    for (field, value) in
        [("start", 0.into()), ("start", u64::MAX.into()), ("shape", serde_json::json!([182]))]
    {
        let folder = tempfile::tempdir().unwrap();
        let (_, path) = run(2, folder.path(), SHARDED, 0..1);
        let mut damaged = manifest(&path);
        damaged["shards"][1]["slices"]["model/state/table"][field] = value;
        std::fs::write(path.join("manifest.json"), damaged.to_string()).unwrap();
        let error = StoredCheckpoint::open(&ringfuse::init().unwrap(), path).unwrap_err();
        assert_mentions(error, &["it is damaged", "\"model/state/table\""]);
    }
}

/// `TEST_WRITE_FIXTURE=1` writes the fixture if there is none.
#[test]
fn training_goes_on_from_a_checkpoint_of_version_2() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/training/fixtures/version-2");
    if std::env::var_os("TEST_WRITE_FIXTURE").is_some() && !fixture.exists() {
        run(4, &fixture, SHARDED, 0..8);
    }
    assert_eq!(manifest(&fixture.join("checkpoint-000001"))["version"], 2);
    for (ranks, strategy) in [(3, SHARDED), (2, Strategy::new())] {
        let fixture = fixture.clone();
        let resumed =
            job(ranks, move |comm| resume(comm, &fixture, strategy, 8..12).map(|it| flat(&it)));
        assert_close(&same_on_all_ranks(resumed), &uninterrupted(12));
    }
}

#[test]
fn a_step_without_the_share_of_a_joined_rank_is_refused() {
    job(2, |comm| {
        let mut model = model(comm, "model", ADAM, SHARDED)?;
        if comm.rank() == 0 {
            let before = flat(&model);
            let error = model.step(comm, gradients(&model, &[0])).unwrap_err();
            assert_eq!((error.kind(), flat(&model)), (ErrorKind::Joined, before));
            assert_mentions(error, &["needs all 2 ranks", "finish_epoch"]);
            let error = model.step(&ringfuse::init()?, Gradients::new()).unwrap_err();
            assert_mentions(error, &["was made for another communicator"]);
        }
        comm.join().map(drop)
    });
}
