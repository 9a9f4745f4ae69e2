//! Trains an embedding table in 10 parts, together with a dense bias, on uneven shards.
//!
//! A key gets a row after 10 lookups, and loses the row after 50 steps without a lookup. At the end
//! each rank saves its own parts, and the checkpoint is loaded on fewer ranks.
//!
//!     cargo run --release --example partitioned_embedding

use std::path::Path;

use fastrand::Rng;
use ringfuse::training::{
    Checkpoint, Embedding, EmbeddingOptions, Gradients, Optimizer, Replica, StoredCheckpoint,
    Strategy, finish_epoch,
};
use ringfuse::{Communicator, ReduceOp, Shaped};

const WIDTH: usize = 4;
const BATCH: usize = 64;
const TABLE: EmbeddingOptions =
    EmbeddingOptions::new(WIDTH, Optimizer::adamw(0.02)).parts(10).admit_after(10).evict_after(50);

fn main() -> ringfuse::Result<()> {
    ringfuse::launch(4, |comm| {
        // All ranks use rank 0's temporary folder. A real job uses a folder that all its hosts see.
        let scratch = tempfile::tempdir().expect("a temporary folder");
        let own = scratch.path().to_str().expect("a path in UTF-8").as_bytes();
        let folder = comm.allgather("folder", if comm.rank() == 0 { own } else { &[] })?;
        run(&comm, Path::new(str::from_utf8(folder.as_slice()).expect("it was text")))?;
        // Rank 0 must not remove the folder while other ranks still read from it.
        comm.barrier()
    })
    .map(drop)
}

fn run(comm: &Communicator, folder: &Path) -> ringfuse::Result<()> {
    let mut rng = Rng::with_seed(comm.rank() as u64);
    let mut table = Embedding::new(comm, "items", TABLE)?;
    let bias = [("bias", Shaped::new(vec![0.0], [1]))];
    let mut model = Replica::new(comm, "model", bias, Optimizer::sgd(0.05), Strategy::new())?;

    for epoch in 0..20 {
        for _batch in 0..10 + comm.rank() {
            // Items 100-199 stop appearing after three epochs, so they are evicted. Every eighth
            // key is random and appears only once, so it is never admitted.
            let items = if epoch < 3 { 200 } else { 100 };
            let draw = |index| if index % 8 == 0 { rng.u64(..) } else { key(rng.u64(..items)) };
            let keys: Vec<u64> = (0..BATCH).map(draw).collect();

            let errors = errors(&keys, &table.lookup(comm, &keys)?, model["bias"][0]);
            let slopes = errors.iter().map(|error| 2.0 * error / BATCH as f32);
            let gradients: Vec<f32> = slopes.clone().flat_map(|slope| [slope; WIDTH]).collect();
            table.step(comm, &keys, &gradients)?;
            model.step(comm, Gradients::new().dense("bias", vec![slopes.sum()]))?;
        }
        finish_epoch(comm, &mut [&mut table, &mut model])?;
    }

    let (keys, mut rows) = ((0..100).map(key).collect::<Vec<_>>(), [table.local_rows() as u64]);
    let learnt = table.peek(comm, &keys)?;
    let loss =
        errors(&keys, &learnt, model["bias"][0]).iter().map(|error| error * error).sum::<f32>()
            / 100.0;
    comm.allreduce("rows", &mut rows, ReduceOp::Sum)?;
    if comm.rank() == 0 {
        println!(
            "{} rows are left after {} steps, with a loss of {loss:.4}",
            rows[0],
            table.steps()
        );
    }
    assert!(rows == [100] && loss < 0.02);

    let mut checkpoint = Checkpoint::new();
    table.save(&mut checkpoint);
    model.save(&mut checkpoint)?;
    checkpoint.save(comm, folder)?;
    // Load the table on 3 ranks and then on 1, and check that it has the same rows.
    for size in
        [3, 1].map(|size| comm.size().min(size)).into_iter().filter(|&size| comm.rank() < size)
    {
        let fewer = comm.process_set(0..size)?;
        let mut restored = Embedding::new(&fewer, "items", TABLE)?;
        restored.load(&StoredCheckpoint::open(&fewer, folder)?.expect("it has just been saved"))?;
        assert_eq!(restored.peek(&fewer, &keys)?, learnt);
    }
    Ok(())
}

/// Scatters the items over the whole range of keys.
fn key(item: u64) -> u64 {
    item.wrapping_mul(0x2545_f491_4f6c_dd1d)
}

/// Returns the prediction minus the target for each key. The prediction is the sum of the key's
/// row, plus the bias.
fn errors(keys: &[u64], rows: &[f32], bias: f32) -> Vec<f32> {
    let error =
        |(key, row): (&u64, &[f32])| row.iter().sum::<f32>() + bias - (key % 7) as f32 / 3.0;
    keys.iter().zip(rows.chunks(WIDTH)).map(error).collect()
}
