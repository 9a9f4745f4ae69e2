//! Distributed training with [candle](candle_core). It needs the `candle` feature, and for tensors
//! on a GPU the `cuda` feature too.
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

mod bridge;
#[cfg(feature = "cuda")]
mod gpu;
mod resumable;
mod tensors;
mod variables;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};
use candle_nn::VarMap;
/// The versions of candle whose types this module takes.
pub use {candle_core, candle_nn};

use self::bridge::Collective;
pub use self::resumable::Resumable;
use self::tensors::Input;
use self::variables::Variables;
use super::agreement::check_same_shapes;
use super::data_parallel::DataParallel;
use super::epoch::{Participant, Sealed};
use super::step::StepKind;
use super::{Checkpoint, StoredCheckpoint, Strategy};
use crate::Communicator;

/// Gives every rank the values that rank `root` has for all variables. Variables are matched by
/// name.
#[doc(alias = "broadcast_parameters")]
pub fn broadcast_variables(comm: &Communicator, variables: &VarMap, root: usize) -> Result<()> {
    let variables = variables::sorted(variables);
    let shapes = variables.iter().map(|(name, variable)| (name.clone(), variable.dims().into()));
    check_same_shapes(comm, "the variables", shapes.collect())?;
    for (name, variable) in &variables {
        let name = format!("ringfuse.variable {name}");
        let wait =
            tensors::start(comm, &name, Input::shared(variable), Collective::Broadcast { root })?;
        variable.set(&wait()?)?;
    }
    Ok(())
}

/// Wraps any of candle's optimizers, so that it steps on the gradients averaged over all ranks.
#[doc(alias("DistributedDataParallel", "DDP"))]
pub struct DistributedOptimizer<O: candle_nn::Optimizer>(DataParallel<Variables<O>>);

impl<O: candle_nn::Optimizer> DistributedOptimizer<O> {
    /// Makes an `O` from `config`. All ranks must call this, after the model has made all its
    /// variables. All ranks start with the values of rank 0.
    ///
    /// `name` tells this model apart from other models and tables, in collectives and in
    /// checkpoints.
    pub fn new(
        comm: &Communicator,
        name: &str,
        variables: &VarMap,
        config: O::Config,
        strategy: Strategy,
    ) -> Result<Self> {
        strategy.check()?;
        broadcast_variables(comm, variables, 0)?;
        let (front, parameters) = Variables::new(comm, variables, config, &strategy)?;
        Ok(Self(DataParallel::new(comm, name, parameters, front, strategy)?))
    }

    /// Takes the gradients of one batch, and makes a step if the [`Strategy`] says that one is due.
    ///
    /// If only some ranks have a gradient for a variable, it counts as zeros on the other ranks. If
    /// no rank has one, the wrapped optimizer gets none either.
    pub fn step(&mut self, comm: &Communicator, gradients: &GradStore) -> Result<()> {
        Ok(self.0.step(comm, self.pick(gradients, false))?)
    }

    /// Computes the gradients of `loss`, and makes a [`step`](Self::step) with them. On the CPU this is faster
    /// than the two calls, because the gradients need not be copied.
    pub fn backward_step(&mut self, comm: &Communicator, loss: &Tensor) -> Result<()> {
        // candle makes each gradient as a new sum, so with the store gone nothing else refers to it.
        let gradients = self.pick(&loss.backward()?, true);
        Ok(self.0.step(comm, gradients)?)
    }

    /// The gradient of each trained variable.
    fn pick(&self, gradients: &GradStore, is_own: bool) -> Vec<Option<Input>> {
        let variables = self.0.front.all.iter().take_while(|variable| variable.dtype().is_float());
        let input = |gradient: &Tensor| Input { tensor: gradient.detach(), is_own };
        variables.map(|variable| gradients.get(variable).map(input)).collect()
    }

    /// Returns how many steps the ranks have made together. Under local SGD, it counts the outer
    /// steps.
    pub fn steps(&self) -> u64 {
        self.0.steps()
    }

    /// Returns the wrapped optimizer. If the model is sharded, that optimizer's variables are flattened
    /// copies of this rank's shares.
    pub fn get_ref(&self) -> &O {
        &self.0.front.inner
    }

    /// Returns the wrapped optimizer, to change it. Unless all ranks make the same change at the same
    /// step, that step or a later one fails. The learning rate is an exception: a rank in [`finish_epoch`](super::finish_epoch)
    /// takes it over from the ranks that still have batches.
    pub fn get_mut(&mut self) -> &mut O {
        &mut self.0.front.inner
    }
}

/// Only a [`Resumable`] can be saved, because candle's own optimizers keep their state private.
impl DistributedOptimizer<Resumable> {
    /// Adds the variables, the optimizer state and the counters to `checkpoint`. It fails in the
    /// middle of an accumulation, or of a period of local SGD.
    ///
    /// Under local SGD, it saves the outer optimizer and each rank's inner one.
    #[doc(alias = "state_dict")]
    pub fn save<'a>(&'a self, checkpoint: &mut Checkpoint<'a>) -> Result<()> {
        Ok(self.0.save(checkpoint)?)
    }

    /// Restores what [`save`](Self::save) has saved. If the checkpoint does not fit this model, the
    /// call fails and changes nothing.
    #[doc(alias = "load_state_dict")]
    pub fn load(&mut self, stored: &StoredCheckpoint) -> Result<()> {
        Ok(self.0.load(stored)?)
    }
}

impl<O: candle_nn::Optimizer> Participant for DistributedOptimizer<O> {}

impl<O: candle_nn::Optimizer> Sealed for DistributedOptimizer<O> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn has_unsent_work(&self) -> bool {
        self.0.has_unsent_work()
    }

    fn take_part(&mut self, comm: &Communicator, _: StepKind) -> crate::Result<()> {
        self.0.take_part(comm)
    }
}
