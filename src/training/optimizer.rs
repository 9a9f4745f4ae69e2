//! Update rules. Whoever has the weights keeps the state, so that it can be saved and moved.

use crate::Result;
use crate::error::error;

/// SGD or AdamW, with the arithmetic of PyTorch's.
///
/// A weight with no gradient is left alone: it has no decay, and its state does not change. With a
/// sparse gradient that holds for each row.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Optimizer {
    pub(super) rate: f64,
    pub(super) weight_decay: f64,
    pub(super) is_adam: bool,
    /// Adam's first beta.
    pub(super) momentum: f64,
    pub(super) is_nesterov: bool,
    pub(super) second_beta: f64,
    pub(super) epsilon: f64,
}

impl Optimizer {
    /// With no momentum and no weight decay.
    pub const fn sgd(rate: f64) -> Self {
        Self {
            rate,
            weight_decay: 0.0,
            is_adam: false,
            momentum: 0.0,
            is_nesterov: false,
            second_beta: 0.999,
            epsilon: 1e-8,
        }
    }

    /// With betas of 0.9 and 0.999, an epsilon of 1e-8 and a weight decay of 0.01.
    pub const fn adamw(rate: f64) -> Self {
        Self { is_adam: true, momentum: 0.9, weight_decay: 0.01, ..Self::sgd(rate) }
    }

    /// For AdamW this is the first beta.
    pub const fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Makes SGD's momentum Nesterov's.
    pub const fn nesterov(self) -> Self {
        Self { is_nesterov: true, ..self }
    }

    /// SGD adds it to the gradient, and AdamW applies it apart from that.
    pub const fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// AdamW's decay of the mean square.
    pub const fn second_beta(self, second_beta: f64) -> Self {
        Self { second_beta, ..self }
    }

    /// What AdamW adds to the root of the mean square.
    pub const fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let are_sizes = [self.rate, self.weight_decay, self.epsilon]
            .iter()
            .all(|x| (0.0..f64::INFINITY).contains(x));
        let are_decays = [self.momentum, self.second_beta].iter().all(|x| (0.0..1.0).contains(x));
        if self.is_adam && self.is_nesterov {
            Err(error!(InvalidArgument, "AdamW has no Nesterov momentum"))
        } else if are_sizes && are_decays {
            Ok(())
        } else {
            Err(error!(
                InvalidArgument,
                "{self:?}: all must be finite and not negative, and momentum and betas below 1"
            ))
        }
    }

    /// How many numbers of state [`update`](Self::update) needs for each weight.
    pub fn state_per_weight(&self) -> usize {
        if self.is_adam { 2 } else { usize::from(self.momentum != 0.0) }
    }

    /// Makes the `step`-th update of these weights, counted from 1. `state` starts out as zeros.
    ///
    /// # Panics
    ///
    /// If the lengths do not fit together.
    pub fn update(&self, weights: &mut [f32], state: &mut [f32], gradient: &[f32], step: u64) {
        assert_eq!(
            [gradient.len(), state.len()],
            [weights.len(), weights.len() * self.state_per_weight()]
        );
        let [rate, decay, momentum] =
            [self.rate, self.weight_decay, self.momentum].map(|x| x as f32);
        let pairs = weights.iter_mut().zip(gradient);
        if self.is_adam {
            let [first, second] = self.corrections(step).map(|x| x as f32);
            let (beta, epsilon) = (self.second_beta as f32, self.epsilon as f32);
            let rests = [self.momentum, self.second_beta].map(|beta| (1.0 - beta) as f32);
            for ((weight, gradient), [mean, square]) in pairs.zip(state.as_chunks_mut().0) {
                *mean = momentum * *mean + rests[0] * gradient;
                *square = beta * *square + rests[1] * gradient * gradient;
                let change = *mean * first / ((*square * second).sqrt() + epsilon);
                *weight = *weight * (1.0 - rate * decay) - rate * change;
            }
        } else if state.is_empty() {
            pairs.for_each(|(weight, gradient)| *weight -= rate * (gradient + decay * *weight));
        } else {
            for ((weight, gradient), velocity) in pairs.zip(state) {
                let gradient = gradient + decay * *weight;
                *velocity = momentum * *velocity + gradient;
                *weight -= rate
                    * if self.is_nesterov { gradient + momentum * *velocity } else { *velocity };
            }
        }
    }

    /// What undoes the bias of Adam's two averages.
    pub(super) fn corrections(&self, step: u64) -> [f64; 2] {
        [self.momentum, self.second_beta].map(|beta| 1.0 / (1.0 - beta.powf(step as f64)))
    }
}
