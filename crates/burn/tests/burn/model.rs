//! A small network and its samples, and training in one process with burn alone.

use burn::module::{Module, ModuleVisitor, Param};
use burn::nn::Linear;
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::tensor::{Device, Tensor, TensorData};
use ringfuse::training::{Strategy, finish_epoch};
use ringfuse::{Communicator, Result};
use ringfuse_burn::DistributedOptimizer;

pub const RATE: f64 = 0.05;

pub fn device() -> Device {
    Device::flex().autodiff()
}

pub fn adamw() -> ModuleOptimizer {
    AdamWConfig::new().with_weight_decay(0.1).with_epsilon(1e-3).init()
}

/// Returns a tensor with values in -1..1 that depend on nothing but `seeds`, one seed for each row.
pub fn noise(seeds: &[usize], width: usize, device: &Device) -> Tensor<2> {
    let row = |&seed| (1..=width).map(move |at| ((seed * 131 + at * at * 17) as f32).sin());
    let values: Vec<f32> = seeds.iter().flat_map(row).collect();
    Tensor::from_data(TensorData::new(values, [seeds.len(), width]), device)
}

#[derive(Module, Debug)]
pub struct Network {
    pub hidden: Linear,
    pub output: Linear,
}

impl Network {
    /// burn's random numbers are shared by all threads, so the weights come from `seed` instead.
    pub fn new(seed: usize) -> Self {
        Self::with_width(seed, 5)
    }

    pub fn with_width(seed: usize, width: usize) -> Self {
        let layer = |first: usize, inputs: usize, outputs| Linear {
            weight: Param::from_tensor(noise(
                &Vec::from_iter(first..first + inputs),
                outputs,
                &device(),
            )),
            bias: Some(Param::from_data(
                noise(&[first + inputs], outputs, &device()).reshape([outputs]).into_data(),
                &device(),
            )),
        };
        Self {
            hidden: layer(1000 + 100 * seed, 3, width),
            output: layer(1050 + 100 * seed, width, 2),
        }
    }

    /// Returns the mean squared error on the samples with these numbers.
    pub fn loss(&self, samples: &[usize]) -> Tensor<1> {
        let data = noise(samples, 5, &self.hidden.weight.device());
        let hidden = self.hidden.forward(data.clone().narrow(1, 0, 3)).tanh();
        (self.output.forward(hidden) - data.narrow(1, 3, 2)).square().mean()
    }

    pub fn gradients(&self, samples: &[usize]) -> GradientsParams {
        GradientsParams::from_grads(self.loss(samples).backward(), self)
    }
}

/// Returns all the floats of a module, one parameter after the other.
pub fn weights(module: &impl Module) -> Vec<f32> {
    struct Weights(Vec<f32>);
    impl ModuleVisitor for Weights {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(param.val().dequantize().into_data().iter::<f32>());
        }
    }
    let mut weights = Weights(Vec::new());
    module.valid().visit(&mut weights);
    weights.0
}

/// Returns the samples that `rank` of `size` ranks gets in a step. All ranks together get 12.
pub fn share(step: usize, rank: usize, size: usize) -> Vec<usize> {
    (12 * step..12 * (step + 1)).skip(rank).step_by(size).collect()
}

/// Returns the weights that one process has after a step on each of the batches.
pub fn train_alone(
    mut optimizer: ModuleOptimizer,
    batches: impl IntoIterator<Item = Vec<usize>>,
) -> Vec<f32> {
    let mut network = Network::new(0);
    for batch in batches {
        let gradients = network.gradients(&batch);
        network = optimizer.step(RATE, network, gradients);
    }
    weights(&network)
}

/// Wraps a network whose first weights differ on each rank.
pub fn distribute(
    comm: &Communicator,
    optimizer: ModuleOptimizer,
    strategy: Strategy,
) -> Result<DistributedOptimizer<Network>> {
    DistributedOptimizer::new(comm, "net", Network::new(comm.rank()), optimizer, strategy)
}

/// Trains on this rank's [`share`] of the steps, and finishes the epoch.
pub fn train(
    comm: &Communicator,
    optimizer: &mut DistributedOptimizer<Network>,
    steps: std::ops::Range<usize>,
) -> Result<()> {
    for step in steps {
        let loss = optimizer.module().loss(&share(step, comm.rank(), comm.size()));
        optimizer.backward_step(comm, RATE, loss)?;
    }
    finish_epoch(comm, &mut [optimizer])
}
