//! The update rules SGD and AdamW.
//!
//! An [`Optimizer`] holds only the rule. Its state is kept with the weights, so that both can be
//! saved and sent together.

use super::float::Float;
use crate::Result;
use crate::error::error;

/// An update rule, SGD or AdamW, with the same formulas as PyTorch's optimizers.
///
/// A weight that has no gradient is left alone: it does not decay, and its state does not change.
/// With a sparse gradient, the same holds for each row that the gradient does not have.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Optimizer {
    pub(super) rate: f64,
    pub(super) weight_decay: f64,
    pub(super) is_adam: bool,
    /// SGD's momentum, or AdamW's first beta.
    pub(super) momentum: f64,
    pub(super) is_nesterov: bool,
    pub(super) second_beta: f64,
    pub(super) epsilon: f64,
}

impl Optimizer {
    /// SGD with this learning rate, no momentum and no weight decay.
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

    /// AdamW with this learning rate, betas of 0.9 and 0.999, an epsilon of 1e-8 and a weight decay
    /// of 0.01.
    #[doc(alias = "adam")]
    pub const fn adamw(rate: f64) -> Self {
        Self { is_adam: true, momentum: 0.9, weight_decay: 0.01, ..Self::sgd(rate) }
    }

    /// Sets SGD's momentum, or AdamW's first beta.
    #[doc(alias = "beta1")]
    pub const fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Makes SGD use Nesterov momentum.
    pub const fn nesterov(self) -> Self {
        Self { is_nesterov: true, ..self }
    }

    /// Sets the weight decay. SGD adds the decay to the gradient. AdamW applies it directly to the
    /// weights, so it does not enter the running averages.
    pub const fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Sets the factor by which AdamW's running mean of the squared gradient decays.
    #[doc(alias = "beta2")]
    pub const fn second_beta(self, second_beta: f64) -> Self {
        Self { second_beta, ..self }
    }

    /// Sets the number that AdamW adds to the root of the mean square before it divides by that
    /// root.
    pub const fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let all_below = |limit, values: &[f64]| values.iter().all(|x| (0.0..limit).contains(x));
        let is_valid = all_below(f64::INFINITY, &[self.rate, self.weight_decay, self.epsilon])
            && all_below(1.0, &[self.momentum, self.second_beta]);
        if self.is_adam && self.is_nesterov {
            Err(error!(InvalidArgument, "AdamW has no Nesterov momentum"))
        } else if is_valid {
            Ok(())
        } else {
            let rule = "values must be finite and not negative, and momentum and betas below 1";
            Err(error!(InvalidArgument, "{self:?}: {rule}"))
        }
    }

    /// All settings but the learning rate, each with its name.
    pub(super) fn settings(&self) -> Vec<(&'static str, String)> {
        vec![
            ("the optimizer", if self.is_adam { "AdamW" } else { "SGD" }.into()),
            ("weight_decay", self.weight_decay.to_string()),
            ("momentum", self.momentum.to_string()),
            ("nesterov", self.is_nesterov.to_string()),
            ("second_beta", self.second_beta.to_string()),
            ("epsilon", self.epsilon.to_string()),
        ]
    }

    /// Returns how many numbers of state [`update`](Self::update) needs for each weight.
    pub fn state_per_weight(&self) -> usize {
        if self.is_adam { 2 } else { usize::from(self.momentum != 0.0) }
    }

    /// Updates `weights` and `state` with `gradient`. `step` counts the updates of these weights,
    /// and is 1 for the first. Before the first update, `state` must be all zeros.
    ///
    /// # Panics
    ///
    /// Panics unless `gradient` has one number for each weight, and `state` has
    /// [`state_per_weight`](Self::state_per_weight) numbers for each weight.
    pub fn update(&self, weights: &mut [f32], state: &mut [f32], gradient: &[f32], step: u64) {
        assert_eq!(gradient.len(), weights.len());
        assert_eq!(state.len(), weights.len() * self.state_per_weight());
        if !self.is_adam {
            return self.update_sgd(weights, state, gradient);
        }
        let (rate, decay) = (self.rate as f32, self.weight_decay as f32);
        let [first, second] = self.bias_corrections(step).map(|x| x as f32);
        let (momentum, beta) = (self.momentum as f32, self.second_beta as f32);
        let gains = [self.momentum, self.second_beta].map(|beta| (1.0 - beta) as f32);
        let (epsilon, pairs) = (self.epsilon as f32, weights.iter_mut().zip(gradient));
        for ((weight, gradient), [mean, square]) in pairs.zip(state.as_chunks_mut().0) {
            *mean = momentum * *mean + gains[0] * gradient;
            *square = beta * *square + gains[1] * gradient * gradient;
            let change = *mean * first / ((*square * second).sqrt() + epsilon);
            *weight = *weight * (1.0 - rate * decay) - rate * change;
        }
    }

    /// SGD's part of [`update`](Self::update). The outer optimizer of local SGD needs it in f64 too.
    pub(super) fn update_sgd<T: Float>(&self, weights: &mut [T], state: &mut [T], gradient: &[T]) {
        let [rate, decay, momentum] = [self.rate, self.weight_decay, self.momentum].map(T::of);
        let pairs = weights.iter_mut().zip(gradient);
        if state.is_empty() {
            for (weight, &gradient) in pairs {
                *weight = *weight - rate * (gradient + decay * *weight);
            }
            return;
        }
        for ((weight, &gradient), velocity) in pairs.zip(state) {
            let gradient = gradient + decay * *weight;
            *velocity = momentum * *velocity + gradient;
            let nesterov = gradient + momentum * *velocity;
            *weight = *weight - rate * if self.is_nesterov { nesterov } else { *velocity };
        }
    }

    /// AdamW's two running averages start at zero, so they are too small at first. Multiplying them
    /// by these factors corrects that.
    pub(super) fn bias_corrections(&self, step: u64) -> [f64; 2] {
        [self.momentum, self.second_beta].map(|beta| 1.0 / (1.0 - beta.powf(step as f64)))
    }
}
