//! SGD and AdamW on candle's tensors, with a state that can be saved and restored.
//!
//! [`Optimizer::update`] has the same formulas for slices of f32. They are written again here as
//! operations on whole tensors, because a variable may be on a GPU, or hold f64.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};

use crate::training::Optimizer;

/// A candle optimizer that applies an [`Optimizer`], which is SGD or AdamW. Unlike candle's own
/// optimizers, it can save its state in a checkpoint.
///
/// The state of a 16-bit variable is kept in f32.
#[doc(alias("AdamW", "SGD"))]
pub struct Resumable {
    rule: Optimizer,
    states: Vec<VariableState>,
}

struct VariableState {
    variable: Var,
    /// Nothing for plain SGD, the momentum for SGD with momentum, and for AdamW the running means
    /// of the gradient and of its square.
    state: Vec<Var>,
    /// How often the variable has been updated.
    updates: Var,
}

impl Resumable {
    pub(super) fn rule(&self) -> &Optimizer {
        &self.rule
    }

    /// Returns the count of updates of the variable at `index`, and then its state. Writing into these
    /// tensors restores the optimizer.
    pub(super) fn tensors(&self, index: usize) -> impl Iterator<Item = &Var> {
        let VariableState { state, updates, .. } = &self.states[index];
        [updates].into_iter().chain(state)
    }
}

impl candle_nn::Optimizer for Resumable {
    type Config = Optimizer;

    fn new(variables: Vec<Var>, rule: Optimizer) -> Result<Self> {
        rule.check()?;
        let state_of = |variable: Var| {
            let zeros =
                |_| Var::zeros(variable.shape(), state_type(variable.dtype()), variable.device());
            let state = (0..rule.state_per_weight()).map(zeros).collect::<Result<_>>()?;
            Ok(VariableState {
                variable,
                state,
                updates: Var::zeros((), DType::I64, &Device::Cpu)?,
            })
        };
        let states =
            variables.into_iter().filter(|variable| variable.dtype().is_float()).map(state_of);
        Ok(Self { rule, states: states.collect::<Result<_>>()? })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let Optimizer { rate, weight_decay, momentum, second_beta, epsilon, .. } = self.rule;
        for VariableState { variable, state, updates } in &self.states {
            let Some(gradient) = gradients.get(variable) else { continue };
            let step = updates.to_scalar::<i64>()? + 1;
            updates.set(&Tensor::new(step, &Device::Cpu)?)?;
            let dtype = state_type(variable.dtype());
            let weights = variable.detach().to_dtype(dtype)?;
            let gradient = gradient.detach().to_dtype(dtype)?;
            let decay = (weight_decay != 0.0).then(|| &weights * weight_decay).transpose()?;
            let decayed = |it: Tensor| if let Some(decay) = &decay { it + decay } else { Ok(it) };
            let change = match &state[..] {
                [mean, square] => {
                    let [first, second] = self.rule.bias_corrections(step as u64);
                    let blend = |old: &Var, new: Tensor, beta: f64| {
                        old.set(&((old.detach() * beta)? + (new * (1.0 - beta))?)?)
                    };
                    blend(mean, gradient.clone(), momentum)?;
                    blend(square, gradient.sqr()?, second_beta)?;
                    let root = ((square.detach() * second)?.sqrt()? + epsilon)?;
                    decayed(((mean.detach() * first)? / root)?)?
                }
                [velocity] => {
                    let gradient = decayed(gradient)?;
                    velocity.set(&((velocity.detach() * momentum)? + &gradient)?)?;
                    if self.rule.is_nesterov {
                        (gradient + (velocity.detach() * momentum)?)?
                    } else {
                        velocity.detach()
                    }
                }
                _ => decayed(gradient)?,
            };
            variable.set(&(&weights - (change * rate)?)?.to_dtype(variable.dtype())?)?;
        }
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.rule.rate
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.rule.rate = rate;
    }
}

/// The type in which a variable of type `dtype` is updated, and its state is kept.
fn state_type(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}
