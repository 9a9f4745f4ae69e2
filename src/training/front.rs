//! What a *front* implements to bring a framework's tensors into the toolkit.
//!
//! This module serves the fronts that are released together with this crate. It is not stable.
//!
//! A front implements [`Front`] for its model and optimizer, and wraps a [`DataParallel`] around it.
//! That gives it every [`Strategy`](super::Strategy) and [`finish_epoch`](super::finish_epoch). If it
//! implements [`Resume`] too, it gets checkpoints and elastic commits.
//!
//! Under [`Strategy::sharded`](super::Strategy::sharded), a front divides the optimizer's work in one of
//! two ways. Either each rank steps its [`share`] of every flattened parameter, which may be empty. Or,
//! if the optimizer needs whole tensors, each parameter is stepped by one rank, which [`owners`] names.
//! Neither ever changes, because an elastic job makes its models anew in each attempt.

use std::ops::Range;

pub use super::agreement::check_same_shapes;
use super::checkpoint::Key;
pub use super::data_parallel::DataParallel;
pub use super::epoch::Sealed;
pub use super::local_sgd::{OuterState, OuterTypes, Period};
pub use super::source::{PIECE_BYTES, Sink, Source, fill, source, to_vec};
pub use super::step::StepKind;
use super::{Optimizer, Strategy};
pub use crate::erased::DType;
use crate::{Communicator, Element, Error, ErrorKind, ReduceOptions, Result};

/// A collective that has been started. Calling it waits for the result.
pub type Wait<T> = Box<dyn FnOnce() -> Result<T>>;

/// One tensor of a model. Methods refer to it by its index in the list that [`DataParallel::new`] was
/// given, which must be the same on all ranks.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// The name in collectives and checkpoints.
    pub name: String,
    /// The dimensions, outermost first.
    pub shape: Vec<usize>,
    /// The type of the elements.
    pub dtype: DType,
    /// False for a tensor that is only saved and loaded. A trained tensor must hold floats.
    pub is_trained: bool,
}

impl Parameter {
    /// The number of weights.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

/// A model with its optimizer.
pub trait Front {
    /// The gradient of one parameter, or of this rank's share of it.
    type Gradient;

    /// The optimizer's learning rates. All ranks must give equally many.
    fn rates(&self) -> Vec<f64>;
    /// Sets the learning rates.
    fn set_rates(&mut self, rates: &[f64]);
    /// The optimizer's other settings, each with its name, as far as the framework tells them. They must
    /// never change.
    fn settings(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }
    /// Whether the gradient has values for only some rows.
    fn is_sparse(_: &Self::Gradient) -> bool {
        false
    }
    /// Adds two gradients of one parameter.
    fn add(sum: Self::Gradient, more: Self::Gradient) -> Result<Self::Gradient>;
    /// Starts to reduce one parameter's gradient over the ranks. `None` stands for zeros.
    fn reduce(
        &mut self,
        own: Option<Self::Gradient>,
        reduction: &Reduction<'_>,
    ) -> Result<Wait<Self::Gradient>>;
    /// Makes the optimizer's step with these gradients, each multiplied by `factor`. If the model is
    /// sharded, they are what `reduce` has given this rank.
    fn apply(&mut self, gradients: Vec<(usize, Self::Gradient)>, factor: f64) -> Result<()>;
    /// After a sharded `apply`, gives all ranks the new weights of these parameters.
    /// The names of its collectives must start with `name`.
    fn gather(&mut self, comm: &Communicator, name: &str, indices: &[usize]) -> Result<()>;
    /// Passes all weights of a parameter to `sink`.
    fn read_weights(&self, index: usize, sink: Sink<'_>) -> Result<()>;
    /// Whether `read_weights` waits for a GPU, which a step otherwise does not.
    fn does_reading_stall(&self) -> bool {
        false
    }
    /// Replaces all weights of a parameter.
    fn write_weights(&mut self, index: usize, weights: Source<'_>) -> Result<()>;

    /// Adds `more` to `sum`, which is `None` until it has its first term.
    fn accumulate(sum: &mut Option<Self::Gradient>, more: Self::Gradient) -> Result<()> {
        *sum = Some(if let Some(sum) = sum.take() { Self::add(sum, more)? } else { more });
        Ok(())
    }
}

/// A front whose optimizer can give and take its state. The methods are called only for trained
/// parameters.
pub trait Resume: Front {
    /// Returns the optimizer's tensors for a parameter. All ranks must list the same ones, apart from
    /// those that are [owned](State::owned), and except under local SGD.
    fn state(&self, index: usize, parameter: &Parameter) -> Result<Vec<(State, Source<'_>)>>;

    /// Returns the tensors that this rank loads for a parameter. `stored` lists those that the checkpoint
    /// has, for an optimizer that makes its state only in its first step.
    fn state_to_load(
        &self,
        index: usize,
        parameter: &Parameter,
        _stored: &[State],
    ) -> Result<Vec<State>> {
        Ok(self.state(index, parameter)?.into_iter().map(|(state, _)| state).collect())
    }

    /// Replaces a parameter's state with the tensors of [`state_to_load`](Self::state_to_load), in the
    /// same order. Their types and shapes have been checked.
    fn set_state(&mut self, index: usize, state: Vec<(State, Source<'_>)>) -> Result<()>;

    /// How this front stores the state of one of the toolkit's own optimizers, such as the outer
    /// optimizer of local SGD: first a 64-bit count of updates, and then the tensors with a value for
    /// each weight.
    fn state_of_rule(parameter: &Parameter, rule: &Optimizer) -> Vec<State> {
        let dtype = if parameter.dtype == DType::F64 { DType::F64 } else { DType::F32 };
        let roles = ["momentum", "square"].into_iter().take(rule.state_per_weight());
        let per_weight = roles.map(|role| State::per_weight(role, dtype, &parameter.shape));
        [State::scalar("updates", DType::I64)].into_iter().chain(per_weight).collect()
    }
}

/// The description of one tensor that an optimizer keeps for a parameter.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// In a checkpoint the tensor is called `MODEL/ROLE/PARAMETER`. The role must contain no slash, and
    /// be none of `weights`, `inner` and `residual`.
    pub role: String,
    /// The type of the elements.
    pub dtype: DType,
    /// The shape that the tensor has when the model is not sharded.
    pub shape: Vec<usize>,
    /// Whether the tensor has the same number of values for each weight, in the order of the weights. A
    /// sharded model then reads and writes only the values of this rank's share.
    pub is_per_weight: bool,
    /// Whether, in a sharded model, only the parameter's owner has the tensor. A tensor that is neither
    /// this nor per weight must be the same on all ranks.
    pub is_owned: bool,
}

impl State {
    /// Describes a tensor that is the same on all ranks.
    pub fn replicated(role: &str, dtype: DType, shape: &[usize]) -> Self {
        Self {
            role: role.into(),
            dtype,
            shape: shape.into(),
            is_per_weight: false,
            is_owned: false,
        }
    }

    /// Describes a single number that is the same on all ranks, such as a count of updates.
    pub fn scalar(role: &str, dtype: DType) -> Self {
        Self::replicated(role, dtype, &[])
    }

    /// Describes a tensor with values for each weight, such as a momentum.
    pub fn per_weight(role: &str, dtype: DType, shape: &[usize]) -> Self {
        Self { is_per_weight: true, ..Self::replicated(role, dtype, shape) }
    }

    /// Describes a tensor that, in a sharded model, only the rank that [`owners`] names has.
    pub fn owned(role: &str, dtype: DType, shape: &[usize]) -> Self {
        Self { is_owned: true, ..Self::replicated(role, dtype, shape) }
    }
}

/// How to reduce one parameter's gradient.
pub struct Reduction<'a> {
    /// The communicator of the step.
    pub comm: &'a Communicator,
    /// The parameter's index.
    pub index: usize,
    /// The name to give the collective.
    pub name: &'a str,
    /// With these options, a collective gives the sum over the ranks divided by `divisor`.
    pub options: ReduceOptions,
    /// The number of batches that went into the step, on all ranks together.
    pub divisor: u64,
    /// Whether no rank has a dense gradient for the parameter.
    pub is_sparse: bool,
    /// Whether the model is sharded. [`start`](Self::start) then makes a reducescatter, and otherwise an
    /// allreduce.
    pub is_sharded: bool,
}

impl Reduction<'_> {
    /// Starts the collective on a flattened gradient in host memory.
    pub fn start<T: Element>(&self, values: Vec<T>) -> Wait<Vec<T>> {
        if self.is_sharded {
            let pending = self.comm.reducescatter_async(self.name, values, self.options);
            Box::new(|| Ok(pending.wait()?.into_inner()))
        } else {
            let pending = self.comm.allreduce_async(self.name, values, self.options);
            Box::new(|| pending.wait())
        }
    }
}

/// Which of a parameter's `len` weights this rank's optimizer steps, in row-major order. `None` if the
/// strategy is not sharded.
pub fn share(comm: &Communicator, strategy: &Strategy, len: usize) -> Option<Range<usize>> {
    strategy.is_sharded.then(|| crate::collective::row_share(len, comm.rank(), comm.size()))
}

/// The rank that steps each parameter, for a front that does not divide its parameters. Each rank gets a
/// run of parameters with about equally many weights. `None` if the strategy is not sharded.
pub fn owners(
    comm: &Communicator,
    strategy: &Strategy,
    parameters: &[Parameter],
) -> Option<Vec<usize>> {
    let owner = |key: Key| key.owner(comm.size());
    strategy.is_sharded.then(|| keys(parameters).into_iter().map(owner).collect())
}

/// Places each parameter by its middle, among all trained weights.
pub(super) fn keys(parameters: &[Parameter]) -> Vec<Key> {
    let lengths = parameters.iter().map(|it| if it.is_trained { it.elements() } else { 0 });
    let (total, mut start) = (lengths.clone().sum(), 0);
    let key = |len: usize| {
        start += len;
        Key::Position { position: start - len.div_ceil(2), total }
    };
    lengths.map(key).collect()
}

/// Whether the strategy is local SGD.
pub fn is_local_sgd(strategy: &Strategy) -> bool {
    strategy.period.is_some()
}

/// Fails if the options of the strategy do not fit together.
pub fn check_strategy(strategy: &Strategy) -> Result<()> {
    strategy.check()
}

/// Makes an error of ringfuse, for example from one of the framework.
pub fn error(kind: ErrorKind, message: &str) -> Error {
    Error::new(kind, message)
}
