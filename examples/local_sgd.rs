//! Local SGD on uneven shards: each rank takes 3 steps alone, with its own momentum. Then an outer
//! optimizer with Nesterov momentum applies the mean of the ranks' changes.
//!
//!     cargo run --release --example local_sgd

use fastrand::Rng;
use ringfuse::training::{Gradients, Optimizer, Replica, Strategy, finish_epoch};
use ringfuse::{Communicator, Shaped};

/// The weights of the linear function that is to be learnt.
const TRUTH: [f32; 4] = [2.0, -1.0, 0.5, 3.0];
const BATCH: usize = 16;

fn main() -> ringfuse::Result<()> {
    ringfuse::launch(3, |comm| train(&comm)).map(drop)
}

fn train(comm: &Communicator) -> ringfuse::Result<()> {
    let mut rng = Rng::with_seed(comm.rank() as u64);
    let strategy = Strategy::new().local_sgd(3).outer_rate(0.7).outer_momentum(0.5);
    let parameters = [("weights", Shaped::new(vec![0.0; 4], [4]))];
    let mut model =
        Replica::new(comm, "model", parameters, Optimizer::sgd(0.1).momentum(0.5), strategy)?;

    for _epoch in 0..30 {
        for _batch in 0..[2, 4, 7][comm.rank() % 3] {
            let gradient = gradient(&model["weights"], &mut rng);
            model.step(comm, Gradients::new().dense("weights", gradient))?;
        }
        // The ranks have 2, 4 or 7 batches. After this call, all have the same weights.
        finish_epoch(comm, &mut [&mut model])?;
        let all = comm.allgather("check", &model["weights"])?;
        assert!(all.as_slice().chunks(4).all(|weights| *weights == model["weights"]));
    }
    if comm.rank() == 0 {
        println!("weights after {} rounds: {:.3?}", model.steps(), &model["weights"]);
    }
    assert!(
        model["weights"].iter().zip(TRUTH).all(|(weight, truth)| (weight - truth).abs() < 0.01)
    );
    Ok(())
}

/// Returns the gradient of the mean squared error on a batch of random inputs.
fn gradient(weights: &[f32], rng: &mut Rng) -> Vec<f32> {
    let mut gradient = vec![0.0; 4];
    for _ in 0..BATCH {
        let input = [(); 4].map(|()| 2.0 * rng.f32() - 1.0);
        let error: f32 = (0..4).map(|index| (weights[index] - TRUTH[index]) * input[index]).sum();
        gradient
            .iter_mut()
            .zip(input)
            .for_each(|(sum, input)| *sum += 2.0 * error * input / BATCH as f32);
    }
    gradient
}
