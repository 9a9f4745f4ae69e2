//! `Embedding`: admission, eviction, uneven epochs, and checkpoints that load on fewer ranks.

use std::sync::Arc;

use ringfuse::training::*;
use ringfuse::{Communicator, ErrorKind, ReduceOp, Result};
use support::assert_mentions;

use crate::steps::{self, ADAM};
use crate::{assert_close, job, noise, same_on_all_ranks, share};

pub const TABLE: EmbeddingOptions =
    EmbeddingOptions::new(2, ADAM).parts(10).admit_after(3).evict_after(4);

fn key(sample: usize) -> u64 {
    u64::MAX - (noise(sample, 1).abs() * 40.0) as u64
}

pub fn train(comm: &Communicator, table: &mut Embedding, samples: &[usize]) -> Result<()> {
    let keys: Vec<u64> = samples.iter().map(|&sample| key(sample)).collect();
    let rows = table.lookup(comm, &keys)?;
    let slope = |(at, value): (usize, &f32)| {
        (value - noise(samples[at / 2], 2 + at % 2)) / keys.len() as f32
    };
    table.step(comm, &keys, &rows.iter().enumerate().map(slope).collect::<Vec<_>>())
}

pub fn all_rows(comm: &Communicator, table: &mut Embedding) -> Result<Vec<f32>> {
    table.peek(comm, &(u64::MAX - 40..=u64::MAX).collect::<Vec<_>>())
}

#[test]
fn ranks_match_one_process_with_the_combined_batch() {
    let twenty_steps = |comm: &Communicator| {
        let mut table = Embedding::new(comm, "table", TABLE)?;
        (0..20)
            .try_for_each(|step| train(comm, &mut table, &share(step, comm.rank(), comm.size())))?;
        all_rows(comm, &mut table)
    };
    let alone = same_on_all_ranks(job(1, twenty_steps));
    assert!(alone.contains(&0.0) && alone.iter().any(|value| value.abs() > 0.06), "{alone:?}");
    for ranks in [3, 4, 12] {
        assert_close(&same_on_all_ranks(job(ranks, twenty_steps)), &alone);
    }
}

#[test]
fn a_key_is_admitted_at_its_tenth_lookup_and_evicted_after_its_idle_steps() {
    job(2, |comm| {
        let options = EmbeddingOptions::new(1, Optimizer::sgd(1.0)).admit_after(10).evict_after(3);
        let mut table = Embedding::new(comm, "table", options)?;
        assert_eq!(table.lookup(comm, &[7; 4])?, [0.0; 4]);
        table.step(comm, &[7], &[100.0])?;
        assert_eq!(table.lookup(comm, &[7][..comm.rank()])?, [0.0][..comm.rank()]);
        assert_eq!(table.peek(comm, &[7; 9])?, [0.0; 9]);
        table.lookup(comm, &[7][..comm.rank()])?;
        let first = table.peek(comm, &[7])?[0];
        assert!(first != 0.0 && first.abs() < 0.05);
        table.step(comm, &[7, 7], &[0.25, comm.rank() as f32])?;
        for _idle in 0..3 {
            assert_eq!(table.peek(comm, &[7])?, [first - 0.75]);
            table.step(comm, &[], &[])?;
        }
        assert_eq!((table.local_rows(), table.lookup(comm, &[7])?), (0, vec![0.0]));
        Result::<_>::Ok(())
    });
}

#[test]
fn it_trains_beside_dense_parameters_on_uneven_shards_and_goes_on_from_a_checkpoint_on_any_ranks() {
    let folder = Arc::new(tempfile::tempdir().unwrap());
    let start = |comm: &Communicator| {
        Result::<_>::Ok((
            Embedding::new(comm, "table", TABLE)?,
            steps::model(comm, "model", ADAM, Strategy::new().accumulate(2))?,
        ))
    };
    // These steps give the same result after a load only if the counters and the optimizers' state
    // have been restored too.
    let go_on = |comm: &Communicator, table: &mut Embedding, model: &mut Replica| {
        for samples in (50..56).map(|step| share(step, comm.rank(), comm.size())) {
            train(comm, table, &samples)?;
            model.step(comm, steps::gradients(model, &samples))?;
        }
        Result::<_>::Ok([all_rows(comm, table)?, steps::flat(model)].concat())
    };
    let path = folder.clone();
    let expected = same_on_all_ranks(job(4, move |comm| {
        let (mut table, mut model) = start(comm)?;
        for samples in (0..[9, 0, 4, 7][comm.rank()]).map(|step| share(step, comm.rank(), 4)) {
            train(comm, &mut table, &samples)?;
            model.step(comm, steps::gradients(&model, &samples))?;
        }
        finish_epoch(comm, &mut [&mut model, &mut table])?;
        assert_eq!((table.steps(), model.steps()), (9, 5));

        let (mut checkpoint, before) = (Checkpoint::new(), comm.stats());
        table.save(&mut checkpoint);
        model.save(&mut checkpoint)?;
        let saved = checkpoint.save(comm, &*path)?;
        drop(checkpoint);
        assert!(comm.stats().since(&before).bytes() < 20_000);
        let shard =
            std::fs::read(saved.join(format!("rank-0000{}.safetensors", comm.rank()))).unwrap();
        let shard = safetensors::SafeTensors::deserialize(&shard).unwrap();
        let parts = (0..10).filter_map(|part| {
            Some((part, shard.tensor(&format!("table/{part}/admitted/keys")).ok()?))
        });
        assert!(parts.map(|(part, _)| part).eq((comm.rank()..10).step_by(4)));
        assert_eq!(shard.tensor("model/weights/table").is_ok(), comm.rank() == 0);
        let mut rows = [table.local_rows() as u64];
        comm.allreduce("rows", &mut rows, ReduceOp::Sum)?;
        assert!(rows[0] > 0);
        go_on(comm, &mut table, &mut model)
    }));
    for ranks in [3, 1] {
        let folder = folder.clone();
        let resumed = job(ranks, move |comm| {
            let ((mut table, mut model), stored) =
                (start(comm)?, StoredCheckpoint::open(comm, &*folder)?.unwrap());
            let error = Embedding::new(comm, "table", TABLE.parts(9))?.load(&stored).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Checkpoint);
            assert_mentions(error, &["\"table/parts\"", "[10, 0]", "[9, 0]"]);
            table.load(&stored).and(model.load(&stored))?;
            go_on(comm, &mut table, &mut model)
        });
        assert_close(&same_on_all_ranks(resumed), &expected);
    }
}
