//! Trains a convolutional network on handwritten digits, with burn and a sharded AdamW. It fails
//! unless the network reads at least 95% of the test digits.
//!
//!     cargo run --example digits                    # 4 ranks, as threads
//!     mpirun -np 3 target/debug/examples/digits     # one rank for each process

mod model;

use burn::module::Module;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::Device;
use ringfuse::training::{Sampler, Strategy, finish_epoch};
use ringfuse::{Communicator, ReduceOp};
use ringfuse_burn::DistributedOptimizer;

use self::model::{Batch, Network};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const EPOCHS: u64 = 4;
/// The size of the combined batch of all ranks.
const BATCH: usize = 48;

fn main() -> Result<()> {
    // Threads share burn's random numbers, so the seed fixes the weights only if they are drawn once.
    let device = Device::flex().autodiff();
    device.seed(0);
    let network = Network::new(8, &device);
    ringfuse::launch(4, |comm| train(&comm, network.clone(), &device)).map(drop)
}

fn train(comm: &Communicator, network: Network, device: &Device) -> Result<()> {
    let (training, held_out) = model::load();
    let (adamw, strategy) = (AdamWConfig::new().init(), Strategy::new().sharded());
    let mut optimizer = DistributedOptimizer::new(comm, "digits", network, adamw, strategy)?;
    if comm.rank() == 0 {
        println!("{} ranks, {} weights", comm.size(), optimizer.module().num_params());
    }

    for epoch in 0..EPOCHS {
        let rate = 0.015 * 0.6_f64.powi(epoch as i32);
        // The sum of this rank's losses, and the number of its batches.
        let mut totals = [0.0_f32; 2];
        let shard = Sampler::new(training.len()).shard(comm, epoch);
        for samples in shard.chunks(BATCH.div_ceil(comm.size())) {
            let batch = Batch::new(samples.iter().map(|&sample| &training[sample]), device);
            let loss = optimizer.module().loss(batch);
            let gradients = GradientsParams::from_grads(loss.backward(), optimizer.module());
            optimizer.step(comm, rate, gradients)?;
            totals = [totals[0] + loss.into_scalar::<f32>(), totals[1] + 1.0];
        }
        finish_epoch(comm, &mut [&mut optimizer])?;
        comm.allreduce("loss", &mut totals, ReduceOp::Sum)?;
        if comm.rank() == 0 {
            println!("epoch {}: loss {:.3}", epoch + 1, totals[0] / totals[1]);
        }
    }

    let share = held_out.iter().skip(comm.rank()).step_by(comm.size());
    let mut correct =
        [optimizer.module().valid().count_correct(Batch::new(share, &device.clone().inner()))];
    comm.allreduce("correct", &mut correct, ReduceOp::Sum)?;
    let accuracy = f64::from(correct[0]) / held_out.len() as f64;
    if comm.rank() == 0 {
        println!("test accuracy {accuracy:.3}");
    }
    if accuracy < 0.95 {
        return Err(
            format!("the test accuracy is {accuracy:.3}, but should be 0.95 or more").into()
        );
    }
    Ok(())
}
