//! SGD with momentum and AdamW, with a state that can be read and written.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};

use crate::training::Optimizer;

/// A candle optimizer that follows an [`Optimizer`], and whose state goes into checkpoints.
///
/// The state of a 16-bit variable is kept in f32.
pub struct Resumable {
    rule: Optimizer,
    slots: Vec<Slot>,
}

struct Slot {
    variable: Var,
    /// The momentum, and then AdamW's mean square.
    state: Vec<Var>,
    updates: Var,
}

impl Resumable {
    /// For each variable, that and its state, each with its role. They share their storage.
    pub(super) fn tensors(
        &self,
    ) -> impl Iterator<Item = impl Iterator<Item = (&'static str, Tensor)>> {
        self.slots.iter().map(|Slot { variable, state, updates }| {
            let variables =
                [variable, updates].into_iter().chain(state).map(|variable| variable.detach());
            ["weights", "updates", "momentum", "square"].into_iter().zip(variables)
        })
    }
}

impl candle_nn::Optimizer for Resumable {
    type Config = Optimizer;

    fn new(variables: Vec<Var>, rule: Optimizer) -> Result<Self> {
        rule.check()?;
        let slot = |variable: Var| {
            let zeros = |_| Var::zeros(variable.shape(), wide(variable.dtype()), variable.device());
            let state = (0..rule.state_per_weight()).map(zeros).collect::<Result<_>>()?;
            Ok(Slot { variable, state, updates: Var::zeros((), DType::I64, &Device::Cpu)? })
        };
        let slots = variables.into_iter().filter(|variable| variable.dtype().is_float()).map(slot);
        Ok(Self { rule, slots: slots.collect::<Result<_>>()? })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let Optimizer { rate, weight_decay, momentum, second_beta, epsilon, is_nesterov, .. } =
            self.rule;
        for Slot { variable, state, updates } in &self.slots {
            let Some(gradient) = gradients.get(variable) else { continue };
            let step = updates.to_scalar::<i64>()? + 1;
            updates.set(&Tensor::new(step, &Device::Cpu)?)?;
            let dtype = wide(variable.dtype());
            let (weights, gradient) =
                (variable.detach().to_dtype(dtype)?, gradient.detach().to_dtype(dtype)?);
            let decayed = |gradient: Tensor| {
                if weight_decay == 0.0 {
                    Ok(gradient)
                } else {
                    gradient + (&weights * weight_decay)?
                }
            };
            let change = match &state[..] {
                [mean, square] => {
                    let [first, second] = self.rule.corrections(step as u64);
                    mean.set(&((mean.detach() * momentum)? + (&gradient * (1.0 - momentum))?)?)?;
                    square.set(
                        &((square.detach() * second_beta)?
                            + (gradient.sqr()? * (1.0 - second_beta))?)?,
                    )?;
                    let root = ((square.detach() * second)?.sqrt()? + epsilon)?;
                    decayed(((mean.detach() * first)? / root)?)?
                }
                [velocity] => {
                    let gradient = decayed(gradient)?;
                    velocity.set(&((velocity.detach() * momentum)? + &gradient)?)?;
                    if is_nesterov {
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

fn wide(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}
