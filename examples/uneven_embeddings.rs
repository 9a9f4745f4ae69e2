//! Trains a model that has a dense and a sparse gradient, with Adam, on uneven shards. Each epoch
//! ends with a `join` and a checkpoint.
//!
//!     cargo run --release --example uneven_embeddings
//!
//! The model has a table with a row for each item, and one dense vector. An item's score is the dot
//! product of its row and that vector.

use std::error::Error;
use std::path::Path;

use fastrand::Rng;
use ringfuse::training::{
    Checkpoint, Gradients, Optimizer, Replica, SparseRows, StoredCheckpoint, Strategy,
};
use ringfuse::{Communicator, ReduceOp, Shaped};

const ITEMS: usize = 40;
const WIDTH: usize = 4;
const BATCH: usize = 32;

fn main() -> Result<(), Box<dyn Error>> {
    ringfuse::launch(3, |comm| {
        // All ranks use rank 0's temporary folder. A real job uses a folder that all its hosts see.
        let scratch = tempfile::tempdir().expect("a temporary folder");
        let own = scratch.path().to_str().expect("a path in UTF-8").as_bytes();
        let folder = comm.allgather("folder", if comm.rank() == 0 { own } else { &[] })?;
        train(&comm, Path::new(str::from_utf8(folder.as_slice()).expect("it was text")))?;
        // Rank 0 must not remove the folder while other ranks still read from it.
        comm.barrier()
    })?;
    Ok(())
}

fn train(comm: &Communicator, folder: &Path) -> ringfuse::Result<()> {
    let mut rng = Rng::with_seed(comm.rank() as u64);
    let mut model = new_model(comm, &mut rng)?;
    let (batches, before) = ([2, 3, 5][comm.rank() % 3], loss(&model));
    let mut most_batches = [batches];
    comm.allreduce("batches", &mut most_batches, ReduceOp::Max)?;

    for epoch in 1..=6 {
        for _ in 0..batches {
            let items: Vec<usize> = (0..BATCH).map(|_| rng.usize(..ITEMS)).collect();
            model.step(comm, gradients(&model, &items)?)?;
            // Check that the ranks that are still training have the same bits.
            let all = comm.allgather("check", &model["table"])?;
            assert!(all.as_slice().chunks(ITEMS * WIDTH).all(|table| *table == model["table"]));
        }
        // Ranks that joined early have missed steps, so all take the state of the last to join.
        let last = comm.join()?.last_rank();
        model.broadcast(comm, last)?;

        let mut checkpoint = Checkpoint::new();
        model.save(&mut checkpoint)?;
        checkpoint.save(comm, folder)?;
        let mut restored = new_model(comm, &mut rng)?;
        restored.load(&StoredCheckpoint::open(comm, folder)?.expect("it has just been saved"))?;
        assert!(
            restored.steps() == epoch * most_batches[0]
                && restored.parameters().eq(model.parameters())
        );
        if comm.rank() == 0 {
            println!("epoch {epoch}: loss {:.4}", loss(&model));
        }
    }
    assert!(loss(&model) < before / 4.0, "the model has not learnt");
    Ok(())
}

fn new_model(comm: &Communicator, rng: &mut Rng) -> ringfuse::Result<Replica> {
    let mut random = |len| (0..len).map(|_| rng.f32() - 0.5).collect();
    let parameters = [
        ("table", Shaped::new(random(ITEMS * WIDTH), [ITEMS, WIDTH])),
        ("head", Shaped::new(random(WIDTH), [WIDTH])),
    ];
    Replica::new(
        comm,
        "model",
        parameters,
        Optimizer::adamw(0.08).weight_decay(0.0),
        Strategy::new(),
    )
}

fn row(model: &Replica, item: usize) -> &[f32] {
    &model["table"][item * WIDTH..][..WIDTH]
}

fn error(model: &Replica, item: usize) -> f32 {
    let score: f32 = row(model, item).iter().zip(&model["head"]).map(|(a, b)| a * b).sum();
    score - (item as f32).sin()
}

fn loss(model: &Replica) -> f32 {
    (0..ITEMS).map(|item| error(model, item).powi(2)).sum::<f32>() / ITEMS as f32
}

fn gradients(model: &Replica, items: &[usize]) -> ringfuse::Result<Gradients> {
    let (mut head, mut rows) = (vec![0.0; WIDTH], Vec::new());
    for &item in items {
        let slope = 2.0 * error(model, item) / items.len() as f32;
        head.iter_mut().zip(row(model, item)).for_each(|(sum, value)| *sum += slope * value);
        rows.extend(model["head"].iter().map(|value| slope * value));
    }
    let rows = SparseRows::new(items.iter().map(|&item| item as u64).collect(), rows, WIDTH)?;
    Ok(Gradients::new().dense("head", head).sparse("table", rows))
}
