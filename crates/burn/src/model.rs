//! A burn module with its optimizer, as the toolkit's [`DataParallel`] sees them.
//!
//! The toolkit decides when the ranks send what. This module only moves the tensors, and lets
//! burn's optimizer do the arithmetic.

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::{Tensor, TensorData};
use ringfuse::training::Strategy;
use ringfuse::training::front::{self, DataParallel, Front, Reduction, Sink, Source, Wait};
use ringfuse::{Communicator, ErrorKind, Result};

use crate::broadcast;
use crate::parameters::{self, Parameter, Values};
use crate::tensors::{from_burn, from_source, plain_type, to_host, with_type, zeros};

/// What holds the module and its optimizer: this crate in a loop of the user's, or burn's `Learner`.
pub trait Trainer {
    type Module: Module;

    /// Returns a clone of the module, which shares its tensors.
    fn module(&self) -> Self::Module;
    fn replace(&mut self, parameters: &[Parameter], values: Values);
    /// Makes the optimizer's step. The gradients are grouped by their learning rate.
    fn step(&mut self, gradients: Vec<(f64, GradientsParams)>);
}

pub struct Model<T> {
    pub trainer: T,
    pub parameters: Vec<Parameter>,
    /// The learning rate of each parameter.
    pub rates: Vec<f64>,
    /// If the optimizer is sharded, the rank that steps each parameter. A parameter is never split,
    /// because LAMB, Muon, Adafactor and clipping by norm need the whole tensor for any of its weights.
    pub owners: Option<Vec<usize>>,
    /// How often this rank's optimizer has stepped.
    pub updates: u64,
    rank: usize,
}

impl<T: Trainer> Model<T> {
    /// Does not communicate, so the module must already be the same on all ranks.
    pub fn distribute(
        comm: &Communicator,
        name: &str,
        trainer: T,
        strategy: Strategy,
    ) -> Result<DataParallel<Self>> {
        let parameters = parameters::list(&trainer.module())?;
        let plain: Vec<_> = parameters.iter().map(|parameter| parameter.plain.clone()).collect();
        if !plain.iter().any(|parameter| parameter.is_trained) {
            let message = format!(
                "no parameter of {name:?} requires a gradient. Make the module on a device with autodiff, or call `train` on it"
            );
            return Err(front::error(ErrorKind::InvalidArgument, &message));
        }
        let owners = front::owners(comm, &strategy, &plain);
        let rates = vec![0.0; parameters.len()];
        let model = Self { trainer, parameters, rates, owners, updates: 0, rank: comm.rank() };
        DataParallel::new(comm, name, plain, model, strategy)
    }

    /// Whether this rank's optimizer steps the parameter at `index`.
    pub fn steps(&self, index: usize) -> bool {
        self.owners.as_ref().is_none_or(|owners| owners[index] == self.rank)
    }

    /// Returns the gradient of each parameter. As in burn, those of other modules are ignored.
    pub fn by_index(&self, mut gradients: GradientsParams) -> Vec<Option<Gradient>> {
        self.parameters.iter().map(|it| it.take_gradient(&mut gradients).map(Some)).collect()
    }
}

/// A flattened gradient. It is `None` once it has been reduced to another rank.
type Gradient = Option<Tensor<1>>;

impl<T: Trainer> Front for Model<T> {
    type Gradient = Gradient;

    fn rates(&self) -> Vec<f64> {
        self.rates.clone()
    }

    fn set_rates(&mut self, rates: &[f64]) {
        self.rates.copy_from_slice(rates);
    }

    fn add(sum: Gradient, more: Gradient) -> Result<Gradient> {
        Ok(sum.into_iter().chain(more).reduce(Tensor::add))
    }

    fn reduce(
        &mut self,
        own: Option<Gradient>,
        reduction: &Reduction<'_>,
    ) -> Result<Wait<Gradient>> {
        let &Reduction { comm, index, name, options, .. } = reduction;
        let Parameter { plain, dtype, device, .. } = &self.parameters[index];
        let (len, is_kept) = (plain.elements(), self.steps(index));
        let data = own.flatten().map_or_else(|| Ok(zeros(plain.dtype, &[len])), to_host)?;
        let wait: Wait<TensorData> = with_type!(plain_type(*dtype), E => {
            let values = data.try_into_vec_as::<E>().map_err(from_burn)?;
            let pending = match &self.owners {
                Some(owners) => comm.reduce_async(name, values, options, owners[index]),
                None => comm.allreduce_async(name, values, options),
            };
            Box::new(move || Ok(TensorData::new(pending.wait()?, [len])))
        });
        let (device, dtype) = (device.clone(), *dtype);
        Ok(Box::new(move || {
            let mean = wait()?;
            Ok(is_kept.then(|| Tensor::from_data(mean, (&device, dtype))))
        }))
    }

    fn apply(&mut self, gradients: Vec<(usize, Gradient)>, factor: f64) -> Result<()> {
        let mut groups: Vec<(f64, GradientsParams)> = Vec::new();
        for (index, gradient) in gradients {
            let Some(gradient) = gradient else { continue };
            let rate = self.rates[index];
            let group = groups.iter().position(|group| group.0 == rate).unwrap_or_else(|| {
                groups.push((rate, GradientsParams::new()));
                groups.len() - 1
            });
            let gradient = if factor == 1.0 { gradient } else { gradient.mul_scalar(factor) };
            self.parameters[index].put_gradient(&mut groups[group].1, gradient);
        }
        self.trainer.step(groups);
        self.updates += 1;
        Ok(())
    }

    fn gather(&mut self, comm: &Communicator, name: &str, indices: &[usize]) -> Result<()> {
        let owners = self.owners.as_ref().expect("only a sharded model is gathered");
        let roots = indices.iter().map(|&index| (index, owners[index]));
        let values =
            broadcast::from_roots(comm, name, &self.trainer.module(), &self.parameters, roots)?;
        self.trainer.replace(&self.parameters, values);
        Ok(())
    }

    fn read_weights(&self, index: usize, sink: Sink<'_>) -> Result<()> {
        sink(parameters::read(&self.trainer.module(), index)?.as_bytes())
    }

    fn write_weights(&mut self, index: usize, weights: Source<'_>) -> Result<()> {
        let plain = &self.parameters[index].plain;
        let data = from_source(weights, plain.dtype, &plain.shape)?;
        self.trainer.replace(&self.parameters, Values::from([(index, data)]));
        Ok(())
    }
}
