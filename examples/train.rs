//! Trains a small network on handwritten digits. The ranks get different amounts of data on
//! purpose, to show how `join` handles ranks that run out of batches early.
//!
//! Started alone, it runs 4 ranks as threads. Under a launcher, each process is one rank:
//!
//!     cargo run --example train
//!     cargo build --release --example train
//!     mpirun -np 3 target/release/examples/train

mod digits;

use std::error::Error;

use fastrand::Rng;
use ringfuse::{Communicator, Divisor, ReduceOp, ReduceOptions};

use self::digits::{BATCH, Digit, Network};

const EPOCHS: usize = 30;
const LEARNING_RATE: f32 = 0.05;

fn main() -> Result<(), Box<dyn Error>> {
    let (training, held_out) = digits::load();
    let networks = ringfuse::launch(4, |comm| train(&comm, &training))?;
    // `launch` returns a result for each rank of this process. Only rank 0 returns its network.
    if let Some(network) = networks.into_iter().flatten().next() {
        println!("test accuracy {:.3}", network.accuracy(&held_out));
    }
    Ok(())
}

fn train(comm: &Communicator, digits: &[Digit]) -> ringfuse::Result<Option<Network>> {
    let (rank, size) = (comm.rank(), comm.size());
    let mut rng = Rng::with_seed(rank as u64);

    // Rank r gets r + 1 parts of the data, so the ranks run out of batches one after another.
    let boundary = |rank: usize| digits.len() * rank * (rank + 1) / (size * (size + 1));
    let mut shard: Vec<&Digit> = digits[boundary(rank)..boundary(rank + 1)].iter().collect();
    let batches = comm.allgather("batches", &[shard.len().div_ceil(BATCH) as u64])?;
    if rank == 0 {
        println!("{size} ranks, with {:?} batches in each epoch", batches.as_slice());
    }

    // Each rank draws different weights, so all ranks take those of rank 0.
    let mut network = Network::new(&mut rng);
    let mut velocities = network.zeros();
    comm.grouped_broadcast("weights", &mut network.layers, 0)?;

    // `Divisor::Active` averages over the ranks that still have batches.
    let average = ReduceOptions::new(ReduceOp::Average).divisor(Divisor::Active);
    for epoch in 0..EPOCHS {
        let rate = LEARNING_RATE * (1.0 - epoch as f32 / EPOCHS as f32);
        let mut loss = [0.0];
        rng.shuffle(&mut shard);
        for batch in shard.chunks(BATCH) {
            // A layer's gradient travels while those of the layers below are being computed.
            let mut pending = Vec::new();
            loss[0] += network.backward(batch, |layer, gradient| {
                let name = format!("layer {layer}");
                pending.push((layer, comm.allreduce_async(&name, gradient, average)));
            });
            for (layer, gradient) in pending {
                network.update(layer, &mut velocities[layer], &gradient.wait()?, rate);
            }
        }

        // `join` says that this rank has no more batches, and waits until all ranks have said so. A
        // rank that joined early has missed steps, so all take the state of the last rank to join.
        let last = comm.join()?.last_rank();
        comm.grouped_broadcast("weights", &mut network.layers, last)?;
        comm.grouped_broadcast("velocities", &mut velocities, last)?;

        comm.allreduce("loss", &mut loss, ReduceOp::Sum)?;
        if rank == 0 {
            println!("epoch {:2}/{EPOCHS}  loss {:.4}", epoch + 1, loss[0] / digits.len() as f32);
        }
    }

    // Check that all ranks have ended with exactly the same state.
    let bits: Vec<u32> =
        network.layers.iter().chain(&velocities).flatten().map(|value| value.to_bits()).collect();
    let all_bits = comm.allgather("bits", &bits)?;
    assert!(
        all_bits.as_slice().chunks(bits.len()).all(|theirs| theirs == bits),
        "the ranks have diverged"
    );
    if rank == 0 {
        println!("all ranks hold the same bits");
    }
    Ok((rank == 0).then_some(network))
}
