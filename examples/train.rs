//! Trains a small network on handwritten digits, with deliberately uneven shards.
//!
//!     cargo run --release --example train
//!     cargo build --release --example train --features mpi
//!     mpirun -np 3 target/release/examples/train
//!
//! `train` has everything that is distributed. The rest is an ordinary perceptron.

use std::error::Error;

use fastrand::Rng;
use ringfuse::{Communicator, Divisor, ReduceOp, ReduceOptions};

const WIDTHS: [usize; 4] = [64, 128, 64, 10];
const EPOCHS: usize = 30;
const BATCH: usize = 16;
const LEARNING_RATE: f32 = 0.05;
const MOMENTUM: f32 = 0.9;

fn main() -> Result<(), Box<dyn Error>> {
    let (training, held_out) = load_digits();
    let networks = ringfuse::launch(4, |comm| train(&comm, &training))?;
    // Under a launcher each process has one result, and only rank 0's has the network.
    if let Some(network) = networks.into_iter().flatten().next() {
        let correct = held_out.iter().filter(|digit| network.classify(digit) == digit.label);
        println!("test accuracy {:.3}", correct.count() as f64 / held_out.len() as f64);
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

    // Each rank draws other weights, and all start from those of rank 0.
    let mut network = Network::new(&mut rng);
    let mut velocities: Vec<Vec<f32>> =
        network.layers.iter().map(|layer| vec![0.0; layer.len()]).collect();
    comm.grouped_broadcast("weights", &mut network.layers, 0)?;

    let average = ReduceOptions::new(ReduceOp::Average).divisor(Divisor::Active);
    for epoch in 0..EPOCHS {
        let rate = LEARNING_RATE * (1.0 - epoch as f32 / EPOCHS as f32);
        let mut loss = [0.0];
        rng.shuffle(&mut shard);
        for batch in shard.chunks(BATCH) {
            // A layer's gradient travels while those of the layers below are being computed.
            let mut pending = Vec::new();
            loss[0] += network.backward(batch, |layer, gradient| {
                pending.push((
                    layer,
                    comm.allreduce_async(&format!("layer {layer}"), gradient, average),
                ));
            });
            for (layer, gradient) in pending {
                let state = network.layers[layer].iter_mut().zip(&mut velocities[layer]);
                for ((weight, velocity), gradient) in state.zip(gradient.wait()?) {
                    *velocity = MOMENTUM * *velocity + gradient;
                    *weight -= rate * *velocity;
                }
            }
        }

        // A rank that joined early has missed steps. The last one has missed none.
        let last = comm.join()?.last_rank();
        comm.grouped_broadcast("weights", &mut network.layers, last)?;
        comm.grouped_broadcast("velocities", &mut velocities, last)?;

        comm.allreduce("loss", &mut loss, ReduceOp::Sum)?;
        if rank == 0 {
            println!("epoch {:2}/{EPOCHS}  loss {:.4}", epoch + 1, loss[0] / digits.len() as f32);
        }
    }

    let bits: Vec<u32> =
        network.layers.iter().chain(&velocities).flatten().map(|value| value.to_bits()).collect();
    let everyones = comm.allgather("bits", &bits)?;
    assert!(
        everyones.as_slice().chunks(bits.len()).all(|theirs| theirs == bits),
        "the ranks have diverged"
    );
    if rank == 0 {
        println!("all ranks hold the same bits");
    }
    Ok((rank == 0).then_some(network))
}

struct Digit {
    pixels: Vec<f32>,
    label: usize,
}

/// The digits to train on, and every fifth one, which is held out.
fn load_digits() -> (Vec<Digit>, Vec<Digit>) {
    let (mut training, mut held_out) = (Vec::new(), Vec::new());
    for (index, row) in include_str!("data/digits.csv").lines().enumerate() {
        let numbers: Vec<u8> =
            row.split(',').map(|field| field.parse().expect("a small number")).collect();
        let pixels = numbers[..WIDTHS[0]].iter().map(|&pixel| f32::from(pixel) / 16.0).collect();
        let digit = Digit { pixels, label: numbers[WIDTHS[0]].into() };
        if index % 5 == 0 { held_out.push(digit) } else { training.push(digit) }
    }
    (training, held_out)
}

/// Dense layers with ReLU between them. A layer has a row for each output: its weights, then its bias.
struct Network {
    layers: Vec<Vec<f32>>,
}

impl Network {
    fn new(rng: &mut Rng) -> Self {
        let layer = |widths: &[usize]| {
            let bound = (6.0 / widths[0] as f32).sqrt();
            (0..(widths[0] + 1) * widths[1]).map(|_| (2.0 * rng.f32() - 1.0) * bound).collect()
        };
        Self { layers: WIDTHS.windows(2).map(layer).collect() }
    }

    /// The input of each layer, with a 1 for the bias at its end, and the last layer's output.
    fn forward(&self, digit: &Digit) -> (Vec<Vec<f32>>, Vec<f32>) {
        let (mut inputs, mut values) = (Vec::new(), digit.pixels.clone());
        for layer in &self.layers {
            let input: Vec<f32> = values.iter().map(|value| value.max(0.0)).chain([1.0]).collect();
            values = layer
                .chunks(input.len())
                .map(|row| row.iter().zip(&input).map(|(w, x)| w * x).sum())
                .collect();
            inputs.push(input);
        }
        (inputs, values)
    }

    fn classify(&self, digit: &Digit) -> usize {
        let (_, scores) = self.forward(digit);
        (0..scores.len())
            .max_by(|&a, &b| scores[a].total_cmp(&scores[b]))
            .expect("there are classes")
    }

    /// Yields each layer's gradient, the last layer's first, and returns the summed cross-entropy.
    fn backward(&self, batch: &[&Digit], mut emit: impl FnMut(usize, Vec<f32>)) -> f32 {
        let (inputs, mut errors): (Vec<_>, Vec<_>) =
            batch.iter().map(|digit| self.forward(digit)).unzip();
        let mut loss = 0.0;
        for (scores, digit) in errors.iter_mut().zip(batch) {
            let top = scores.iter().copied().fold(f32::MIN, f32::max);
            let log_total = top + scores.iter().map(|score| (score - top).exp()).sum::<f32>().ln();
            loss += log_total - scores[digit.label];
            for (class, score) in scores.iter_mut().enumerate() {
                *score =
                    ((*score - log_total).exp() - f32::from(class == digit.label)) / BATCH as f32;
            }
        }
        for (index, layer) in self.layers.iter().enumerate().rev() {
            let mut gradient = vec![0.0; layer.len()];
            for (inputs, errors) in inputs.iter().zip(&mut errors) {
                let input = &inputs[index];
                let mut below = vec![0.0; input.len()];
                let rows = layer.chunks(input.len()).zip(gradient.chunks_mut(input.len()));
                for ((weights, gradient), error) in rows.zip(&*errors) {
                    gradient.iter_mut().zip(input).for_each(|(sum, x)| *sum += error * x);
                    below.iter_mut().zip(weights).for_each(|(sum, w)| *sum += error * w);
                }
                *errors = below
                    .iter()
                    .zip(input)
                    .map(|(&error, &x)| if x > 0.0 { error } else { 0.0 })
                    .collect();
            }
            emit(index, gradient);
        }
        loss
    }
}
