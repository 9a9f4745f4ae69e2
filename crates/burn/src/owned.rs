//! The module and the optimizer that a `DistributedOptimizer` holds.

use burn::module::Module;
use burn::optim::{GradientsParams, ModuleOptimizer};

use crate::model::Trainer;
use crate::parameters::{self, Parameter, Values};
use crate::state::StagedState;

const LOST: &str = "burn has panicked in an earlier step, and has dropped the module";

pub struct Owned<M> {
    /// `None` while burn has the module. burn takes it by value, and could not update the weights in
    /// place if a clone were kept here.
    module: Option<M>,
    pub optimizer: ModuleOptimizer,
    pub staged: StagedState,
}

impl<M> Owned<M> {
    pub fn new(module: M, optimizer: ModuleOptimizer) -> Self {
        Self { module: Some(module), optimizer, staged: StagedState::default() }
    }

    pub fn get(&self) -> &M {
        self.module.as_ref().expect(LOST)
    }

    pub fn set(&mut self, module: M) {
        self.module = Some(module);
    }
}

impl<M: Module> Trainer for Owned<M> {
    type Module = M;

    fn module(&self) -> M {
        self.get().clone()
    }

    fn replace(&mut self, _: &[Parameter], values: Values) {
        self.module = Some(parameters::replace(self.module.take().expect(LOST), values));
    }

    fn step(&mut self, gradients: Vec<(f64, GradientsParams)>) {
        for (rate, gradients) in gradients {
            self.module =
                Some(self.optimizer.step(rate, self.module.take().expect(LOST), gradients));
        }
    }
}
