//! Training with [candle](candle_core). Needs the `candle` feature, and `cuda` for GPU tensors.
//!
//! ```
//! use ringfuse::training::candle::candle_core::{DType, Device, Result};
//! use ringfuse::training::candle::candle_nn::{Init, SGD, VarMap};
//! use ringfuse::training::candle::DistributedOptimizer;
//! use ringfuse::training::{Strategy, finish_epoch};
//!
//! ringfuse::launch(2, |comm| -> Result<()> {
//!     let variables = VarMap::new();
//!     let weight = variables.get((), "weight", Init::Const(1.0), DType::F32, &Device::Cpu)?;
//!     let mut optimizer = DistributedOptimizer::<SGD>::new(&comm, "model", &variables, 0.25, Strategy::new())?;
//!     for _batch in 0..=comm.rank() {
//!         optimizer.backward_step(&comm, &weight.sqr()?)?;
//!     }
//!     finish_epoch(&comm, &mut [&mut optimizer])?;
//!     assert_eq!(weight.to_scalar::<f32>()?, 0.25);
//!     Ok(())
//! })?;
//! # Result::Ok(())
//! ```

#[cfg_attr(not(feature = "cuda"), path = "no_device.rs")]
mod device;
mod resumable;
mod tensors;
mod variables;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};
use candle_nn::VarMap;
/// The versions of candle whose types this module takes.
pub use {candle_core, candle_nn};

pub use self::resumable::Resumable;
use self::variables::Variables;
use super::epoch::{Exchange, Follower, Participant};
use super::stepper::Stepper;
use super::{Checkpoint, StoredCheckpoint, Strategy, named};
use crate::Communicator;

impl From<crate::Error> for candle_core::Error {
    fn from(error: crate::Error) -> Self {
        Self::wrap(error)
    }
}

/// Gives every rank the root's values of all variables, which are matched by name.
pub fn broadcast_variables(comm: &Communicator, variables: &VarMap, root: usize) -> Result<()> {
    let variables = variables::sorted(variables);
    let outline = variables.iter().map(|(name, variable)| (name.clone(), variable.dims().into()));
    named::check_same(comm, "the variables", outline.collect())?;
    for (name, variable) in &variables {
        let call = tensors::Call::Broadcast { root };
        variable.set(&tensors::start(
            comm,
            &format!("ringfuse.variable {name}"),
            variable,
            call,
        )?()?)?;
    }
    Ok(())
}

/// Any of candle's optimizers, on the mean gradients of all ranks.
pub struct DistributedOptimizer<O: candle_nn::Optimizer>(Stepper<Variables<O>>);

impl<O: candle_nn::Optimizer> DistributedOptimizer<O> {
    /// Makes an `O` from `config`. All ranks call this once the model has all its variables, and start
    /// from those of rank 0. `name` tells it from other models and tables, also in checkpoints.
    pub fn new(
        comm: &Communicator,
        name: &str,
        variables: &VarMap,
        config: O::Config,
        strategy: Strategy,
    ) -> Result<Self> {
        let outer = strategy.check()?;
        broadcast_variables(comm, variables, 0)?;
        Ok(Self(Stepper::new(name, Variables::new(variables, config, outer)?, strategy)))
    }

    /// Takes one batch's gradients, and makes a step when the [`Strategy`] says so.
    ///
    /// A gradient that only some ranks have counts as zeros on the others. A variable for which no
    /// rank has one still has none.
    pub fn step(&mut self, comm: &Communicator, gradients: &GradStore) -> Result<()> {
        let gradients = self
            .0
            .model
            .trained
            .iter()
            .map(|(_, variable)| gradients.get(variable).map(Tensor::detach));
        Ok(self.0.step(comm, gradients.collect())?)
    }

    /// A [`step`](Self::step) on the gradients of `loss`.
    pub fn backward_step(&mut self, comm: &Communicator, loss: &Tensor) -> Result<()> {
        self.step(comm, &loss.backward()?)
    }

    /// How many steps the ranks have made together. Under local SGD those are the outer ones.
    pub fn steps(&self) -> u64 {
        self.0.steps[0]
    }

    /// The optimizer inside.
    pub fn get_ref(&self) -> &O {
        &self.0.model.inner
    }

    /// The optimizer inside. All ranks must change it at the same step, but for its rate, which a rank
    /// in [`finish_epoch`](super::finish_epoch) takes over from those that still step.
    pub fn get_mut(&mut self) -> &mut O {
        &mut self.0.model.inner
    }
}

/// candle keeps the state of its own optimizers private, so only a [`Resumable`] can be saved.
impl DistributedOptimizer<Resumable> {
    /// Adds the variables, the optimizer's state and the counters. Under local SGD that is the outer
    /// optimizer: the inner ones differ between ranks, and are not saved.
    pub fn save<'a>(&'a self, checkpoint: &mut Checkpoint<'a>) -> Result<()> {
        self.0.check_settled()?;
        checkpoint.replicated(format!("{}/steps", self.0.name), &self.0.steps, &[]);
        self.0
            .model
            .state(&self.0.name)
            .into_iter()
            .try_for_each(|(name, tensor)| tensors::save(checkpoint, name, tensor))
    }

    /// The reverse of [`save`](Self::save). A checkpoint that does not fit changes nothing.
    pub fn load(&mut self, stored: &StoredCheckpoint) -> Result<()> {
        let state = self.0.model.state(&self.0.name);
        state.iter().try_for_each(|(name, tensor)| tensors::expect(stored, name, tensor))?;
        stored.read_into(&format!("{}/steps", self.0.name), &mut self.0.steps)?;
        state.iter().try_for_each(|(name, tensor)| tensors::load(stored, name, tensor))?;
        self.0.forget_leftovers();
        self.0.model.adopt_shared()
    }
}

impl<O: candle_nn::Optimizer> Participant for DistributedOptimizer<O> {}

impl<O: candle_nn::Optimizer> Follower for DistributedOptimizer<O> {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn has_leftovers(&self) -> bool {
        self.0.has_leftovers()
    }

    fn follow(&mut self, comm: &Communicator, _: Exchange) -> crate::Result<()> {
        self.0.follow(comm)
    }
}
