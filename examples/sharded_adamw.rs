//! Times a training step with a sharded AdamW, against the same step without communication and against
//! an unsharded step. The model is a perceptron with 12.6 million weights.
//!
//!     cargo build --release --features candle --bin ringfuse --example sharded_adamw
//!     RAYON_NUM_THREADS=1 target/release/ringfuse run -n 2 target/release/examples/sharded_adamw
//!
//! The three ways take turns, so that all see the same state of the machine. The program fails unless
//! the sharded and the unsharded model end with the same loss.

use std::time::Instant;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{Linear, Module, Optimizer as _, VarBuilder, VarMap};
use ringfuse::Communicator;
use ringfuse::training::candle::{DistributedOptimizer, Resumable};
use ringfuse::training::{Optimizer, Strategy};

const LAYERS: usize = 12;
const WIDTH: usize = 1024;
const BATCH: usize = 32;
const STEPS: usize = 21;
const ADAMW: Optimizer = Optimizer::adamw(1e-5);

fn main() -> Result<()> {
    ringfuse::launch(2, |comm| compare(&comm)).map(drop)
}

fn compare(comm: &Communicator) -> Result<()> {
    let models = [Perceptron::new()?, Perceptron::new()?, Perceptron::new()?];
    let distributed = |name, model: &Perceptron, strategy| {
        DistributedOptimizer::<Resumable>::new(comm, name, &model.variables, ADAMW, strategy)
    };
    let mut alone = Resumable::new(models[0].variables.all_vars(), ADAMW)?;
    let mut unsharded = distributed("unsharded", &models[1], Strategy::new())?;
    let mut sharded = distributed("sharded", &models[2], Strategy::new().sharded())?;
    let batch = Tensor::randn(0_f32, 1.0, (BATCH, WIDTH), &Device::Cpu)?;
    let first_loss = models[2].loss(&batch)?.to_scalar::<f32>()?;

    let mut seconds = [const { Vec::new() }; 3];
    for way in (0..3).cycle().take(3 * STEPS) {
        comm.barrier()?;
        let start = Instant::now();
        let loss = models[way].loss(&batch)?;
        match way {
            0 => alone.backward_step(&loss)?,
            1 => unsharded.backward_step(comm, &loss)?,
            _ => sharded.backward_step(comm, &loss)?,
        }
        seconds[way].push(start.elapsed().as_secs_f64());
    }
    let medians = seconds.map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        seconds[STEPS / 2]
    });
    if comm.rank() == 0 {
        for (way, median) in ["no communication", "unsharded", "sharded"].iter().zip(medians) {
            println!("{way:16} {:6.1} ms, {:.2} times as long", median * 1e3, median / medians[0]);
        }
    }
    let [unsharded, sharded] = [1, 2].map(|way| models[way].loss(&batch)?.to_scalar::<f32>());
    let (unsharded, sharded) = (unsharded?, sharded?);
    assert!(sharded < first_loss && (sharded / unsharded - 1.0).abs() < 1e-4);
    Ok(())
}

struct Perceptron {
    variables: VarMap,
    layers: Vec<Linear>,
}

impl Perceptron {
    /// Makes a model. All models start with the same weights.
    fn new() -> Result<Self> {
        let (mut variables, mut rng) = (VarMap::new(), fastrand::Rng::with_seed(0));
        let builder = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
        let mut layer = |number: usize| {
            let name = number.to_string();
            let weight = builder.get((WIDTH, WIDTH), &name)?;
            let values =
                (0..WIDTH * WIDTH).map(|_| (rng.f32() - 0.5) * (12.0 / WIDTH as f32).sqrt());
            variables
                .set_one(name, Tensor::from_iter(values, &Device::Cpu)?.reshape(weight.shape())?)?;
            Ok(Linear::new(weight, None))
        };
        let layers = (0..LAYERS).map(&mut layer).collect::<Result<_>>()?;
        Ok(Self { variables, layers })
    }

    /// The squared error with which the model reproduces its input.
    fn loss(&self, batch: &Tensor) -> Result<Tensor> {
        let output =
            self.layers.iter().try_fold(batch.clone(), |it, layer| layer.forward(&it)?.tanh())?;
        candle_nn::loss::mse(&output, batch)
    }
}
