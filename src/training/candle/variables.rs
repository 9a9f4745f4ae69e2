//! The variables of a `VarMap`, as the parameters of a data-parallel model.
//!
//! Variables are matched between ranks by name, because their ids and their order differ from
//! process to process.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{Device, Result, Tensor, Var};
use candle_nn::{Optimizer, VarMap};

use super::Resumable;
use super::bridge::{Collective, Resizing, dtype, from_candle};
use super::tensors::{self, Input};
use crate::Communicator;
use crate::training::Strategy;
use crate::training::front::{Front, Parameter, Reduction, Resume, State, Wait, share};
use crate::training::source::{Sink, Source, source};

/// Returns the variables with their names, sorted by name.
pub(super) fn sorted(variables: &VarMap) -> BTreeMap<String, Var> {
    let variables = variables.data().lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    BTreeMap::from_iter(variables.clone())
}

pub(super) struct Variables<O> {
    /// First the variables that hold floats, and then the others, which are saved but never updated.
    /// Each kind is sorted by name. So a trained variable has the same index in `inner` as here.
    pub all: Vec<Var>,
    /// If the model is sharded, this rank's share of each trained variable. Otherwise it is empty.
    shares: Vec<Share>,
    pub inner: O,
}

/// The weights of a variable that this rank steps.
struct Share {
    range: Range<usize>,
    /// A copy of those weights, which the optimizer gets in place of the variable. candle's optimizers
    /// fail on an empty tensor, so for an empty share this is a single zero.
    variable: Var,
}

impl<O: Optimizer> Variables<O> {
    /// Returns the variables together with their descriptions.
    pub fn new(
        comm: &Communicator,
        map: &VarMap,
        config: O::Config,
        strategy: &Strategy,
    ) -> Result<(Self, Vec<Parameter>)> {
        let mut named = Vec::from_iter(sorted(map));
        named.sort_by_key(|(_, variable)| !variable.dtype().is_float());
        let (mut all, mut shares, mut stepped, mut parameters) = (vec![], vec![], vec![], vec![]);
        for (name, whole) in named {
            let is_trained = whole.dtype().is_float();
            parameters.push(Parameter {
                name,
                shape: whole.dims().into(),
                dtype: dtype(&whole)?,
                is_trained,
            });
            match share(comm, strategy, whole.elem_count()) {
                _ if !is_trained => {}
                None => stepped.push(whole.clone()),
                Some(range) => {
                    let variable = Var::from_tensor(&padded(slice(&whole, &range)?)?)?;
                    stepped.push(variable.clone());
                    shares.push(Share { range, variable });
                }
            }
            all.push(whole);
        }
        Ok((Self { all, shares, inner: O::new(stepped, config)? }, parameters))
    }

    fn step(&mut self, gradients: Vec<(usize, Input)>, factor: f64) -> Result<()> {
        // candle has no constructor for an empty `GradStore`, so this differentiates a constant.
        let mut store = Tensor::new(0_f32, &Device::Cpu)?.backward()?;
        for (index, Input { tensor: gradient, .. }) in gradients {
            let (stepped, gradient) = match self.shares.get(index) {
                // The program may have set the variable since the last step.
                Some(Share { range, variable }) => {
                    variable.set(&padded(slice(&self.all[index], range)?)?)?;
                    (variable, padded(gradient)?)
                }
                None => (&self.all[index], gradient),
            };
            store.insert(stepped, if factor == 1.0 { gradient } else { (gradient * factor)? });
        }
        self.inner.step(&store)
    }
}

/// Returns some elements of a flattened variable.
fn slice(whole: &Var, range: &Range<usize>) -> Result<Tensor> {
    whole.detach().flatten_all()?.narrow(0, range.start, range.len())
}

/// Replaces an empty share with a single zero.
fn padded(share: Tensor) -> Result<Tensor> {
    if share.elem_count() == 0 {
        Tensor::zeros(1, share.dtype(), share.device())
    } else {
        Ok(share)
    }
}

impl<O: Optimizer> Front for Variables<O> {
    type Gradient = Input;

    fn rates(&self) -> Vec<f64> {
        vec![self.inner.learning_rate()]
    }

    fn set_rates(&mut self, rates: &[f64]) {
        self.inner.set_learning_rate(rates[0]);
    }

    fn add(sum: Input, more: Input) -> crate::Result<Input> {
        from_candle(sum.tensor + more.tensor).map(Input::own)
    }

    fn reduce(&mut self, own: Option<Input>, args: &Reduction<'_>) -> crate::Result<Wait<Input>> {
        let &Reduction { comm, index, name, options, .. } = args;
        let own =
            from_candle(own.map_or_else(|| self.all[index].zeros_like().map(Input::own), Ok))?;
        let wait = from_candle(match self.shares.get(index) {
            None => tensors::start(comm, name, own, Collective::Allreduce(options)),
            Some(Share { range, .. }) if tensors::should_block(&own.tensor) => {
                tensors::reducescatter(comm, name, &own.tensor, range.len(), options)
            }
            Some(Share { range, .. }) => tensors::start_resizing(
                comm,
                name,
                &own.tensor,
                range.len(),
                Resizing::Reducescatter(options),
            ),
        })?;
        Ok(Box::new(|| wait().map(Input::own)))
    }

    fn apply(&mut self, gradients: Vec<(usize, Input)>, factor: f64) -> crate::Result<()> {
        from_candle(self.step(gradients, factor))
    }

    fn gather(&mut self, comm: &Communicator, name: &str, indices: &[usize]) -> crate::Result<()> {
        let mut waits = Vec::new();
        for &index in indices {
            let (name, whole) = (&format!("{name}/{index}"), &self.all[index]);
            let Share { range, variable } = &self.shares[index];
            let own = &from_candle(slice(variable, &(0..range.len())))?;
            if tensors::should_block(whole) {
                tensors::allgather_into(comm, name, own, whole)?;
            } else {
                let wait = tensors::start_resizing(
                    comm,
                    name,
                    own,
                    whole.elem_count(),
                    Resizing::Allgather,
                );
                waits.push((whole, from_candle(wait)?));
            }
        }
        for (whole, wait) in waits {
            from_candle(wait()?.reshape(whole.shape()).and_then(|new| whole.set(&new)))?;
        }
        Ok(())
    }

    fn read_weights(&self, index: usize, sink: Sink<'_>) -> crate::Result<()> {
        from_candle(tensors::source(&self.all[index]))?(sink)
    }

    fn does_reading_stall(&self) -> bool {
        self.all.iter().any(|variable| variable.device().is_cuda())
    }

    fn write_weights(&mut self, index: usize, weights: Source<'_>) -> crate::Result<()> {
        tensors::fill(&self.all[index], &weights)
    }
}

impl Resume for Variables<Resumable> {
    fn state(
        &self,
        index: usize,
        parameter: &Parameter,
    ) -> crate::Result<Vec<(State, Source<'_>)>> {
        let roles = Self::state_of_rule(parameter, self.inner.rule());
        let is_padded = self.shares.get(index).is_some_and(|share| share.range.is_empty());
        let with_source = |(role, tensor): (State, &Var)| match is_padded && role.is_per_weight {
            true => Ok((role, source::<u8>([]))),
            false => Ok((role, tensors::source(tensor)?)),
        };
        from_candle(roles.into_iter().zip(self.inner.tensors(index)).map(with_source).collect())
    }

    fn set_state(&mut self, index: usize, state: Vec<(State, Source<'_>)>) -> crate::Result<()> {
        let mut pairs = self.inner.tensors(index).zip(state);
        pairs.try_for_each(|(tensor, (_, source))| tensors::fill(tensor, &source))
    }
}
