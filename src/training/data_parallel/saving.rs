//! Puts a model into a checkpoint, and takes it out again.

use std::collections::BTreeSet;
use std::ops::Range;

use super::DataParallel;
use crate::Result;
use crate::collective::row_share;
use crate::error::error;
use crate::training::checkpoint::Placement;
use crate::training::front::{Parameter, Resume, State, keys};
use crate::training::source::Source;
use crate::training::{Checkpoint, StoredCheckpoint};

impl<F: Resume> DataParallel<F> {
    /// Adds the weights, the optimizer state and the counters to `checkpoint`. It fails if there is
    /// unsent work, because a checkpoint holds only what the ranks have agreed on.
    pub fn save<'a>(&'a self, checkpoint: &mut Checkpoint<'a>) -> Result<()> {
        self.check_no_mean_in_flight()?;
        if self.has_unsent_work() {
            return Err(error!(
                InvalidArgument,
                "{:?} is in the middle of an accumulation or a period of local SGD. Save it when that has ended, or after finish_epoch",
                self.name
            ));
        }
        checkpoint.replicated(format!("{}/steps", self.name), &self.steps, &[]);
        let keys = keys(&self.parameters);
        for (index, parameter) in self.parameters.iter().enumerate() {
            let own: Source<'a> = Box::new(move |sink| self.front.read_weights(index, sink));
            let (weights, state) = match &self.local_sgd {
                _ if !parameter.is_trained => (own, Vec::new()),
                None => (own, self.front.state(index, parameter)?),
                Some(local_sgd) => {
                    let [weights, state @ ..] = local_sgd.tensors(index);
                    let roles = F::state_of_rule(parameter, &self.strategy.outer);
                    (weights, roles.into_iter().zip(state).collect())
                }
            };
            let Parameter { dtype, shape, .. } = parameter;
            let name = self.tensor_name("weights", parameter);
            checkpoint.add(name, *dtype, shape, Placement::Replicated, weights);
            for (state, source) in state {
                let placement = match self.share(parameter, &state) {
                    Some(own) => Placement::Share { weights: parameter.elements(), own },
                    None if state.is_owned && self.strategy.is_sharded => {
                        Placement::Owned(keys[index])
                    }
                    None => Placement::Replicated,
                };
                let name = self.tensor_name(&state.role, parameter);
                checkpoint.add(name, state.dtype, &state.shape, placement, source);
            }
        }
        if let Some(local_sgd) = &self.local_sgd {
            local_sgd.save_residuals(checkpoint, self.rank);
        }
        Ok(())
    }

    /// Restores what [`save`](Self::save) has saved, sharded or not, on any number of ranks. If the
    /// checkpoint does not fit this model, the call fails and changes nothing.
    pub fn load(&mut self, stored: &StoredCheckpoint) -> Result<()> {
        self.check_no_mean_in_flight()?;
        let steps = format!("{}/steps", self.name);
        stored.check::<u64>(&steps, &[])?;
        let (mut tensors, roles) = (Vec::new(), self.stored_roles(stored));
        self.check_owners(stored, &roles)?;
        for (index, parameter) in self.parameters.iter().enumerate() {
            let name = self.tensor_name("weights", parameter);
            let weights = stored.source(name, parameter.dtype, &parameter.shape, None)?;
            tensors.push((weights, self.stored_state(stored, &roles, index)?));
        }
        if let Some(local_sgd) = &mut self.local_sgd {
            local_sgd.load_residuals(stored, self.rank, self.size)?;
        }
        stored.read_into(&steps, &mut self.steps)?;
        self.drop_unsent_work()?;
        for (index, (weights, state)) in tensors.into_iter().enumerate() {
            self.front.write_weights(index, weights)?;
            match &mut self.local_sgd {
                _ if !self.parameters[index].is_trained => {}
                None => self.front.set_state(index, state)?,
                Some(local_sgd) => local_sgd.load(index, &self.front, &state)?,
            }
        }
        Ok(())
    }

    /// Fails if a commit has given this rank a state that another rank now needs. That rank would take the
    /// parameter for one that has never had a gradient.
    fn check_owners(&self, stored: &StoredCheckpoint, roles: &BTreeSet<&str>) -> Result<()> {
        for (parameter, key) in self.parameters.iter().zip(keys(&self.parameters)) {
            let is_only_ours =
                self.size == 1 || self.strategy.is_sharded && key.owner(self.size) == self.rank;
            let mut names = roles.iter().map(|role| self.tensor_name(role, parameter));
            if let Some(name) = names
                .find(|name| stored.key(name).is_some())
                .filter(|_| parameter.is_trained && !is_only_ours)
            {
                return Err(error!(
                    Checkpoint,
                    "{name:?} was committed sharded. Load a commit into a sharded optimizer whose trained \
                     parameters are those with which the committed one was made"
                ));
            }
        }
        Ok(())
    }

    /// Returns the roles of optimizer state that the checkpoint has for any parameter of this model.
    fn stored_roles<'a>(&self, stored: &'a StoredCheckpoint) -> BTreeSet<&'a str> {
        let role = |name: &'a str| {
            Some(name.strip_prefix(&self.name)?.strip_prefix('/')?.split_once('/')?.0)
        };
        stored
            .names()
            .filter_map(role)
            .filter(|role| !["weights", "residual"].contains(role))
            .collect()
    }

    /// Returns this rank's part of the stored optimizer state of one parameter.
    fn stored_state<'a>(
        &self,
        stored: &'a StoredCheckpoint,
        stored_roles: &BTreeSet<&str>,
        index: usize,
    ) -> Result<Vec<(State, Source<'a>)>> {
        let parameter = &self.parameters[index];
        let describe = |role: &&str| {
            let name = self.tensor_name(role, parameter);
            Some(State::replicated(role, stored.dtype(&name)?, stored.shape(&name)?))
        };
        let available: Vec<_> = stored_roles.iter().filter_map(describe).collect();
        let roles = match self.local_sgd {
            _ if !parameter.is_trained => Vec::new(),
            None => self.front.state_to_load(index, parameter, &available)?,
            Some(_) => F::state_of_rule(parameter, &self.strategy.outer),
        };
        let with_source = |state: State| {
            let name = self.tensor_name(&state.role, parameter);
            let share = self.share(parameter, &state).map(|own| (parameter.elements(), own));
            let source = stored.source(name, state.dtype, &state.shape, share)?;
            Ok((state, source))
        };
        roles.into_iter().map(with_source).collect()
    }

    /// The weights for which this rank has the values of `state`, or `None` if it has the whole tensor.
    fn share(&self, parameter: &Parameter, state: &State) -> Option<Range<usize>> {
        let is_divided = self.strategy.is_sharded && state.is_per_weight;
        is_divided.then(|| row_share(parameter.elements(), self.rank, self.size))
    }

    fn tensor_name(&self, role: &str, parameter: &Parameter) -> String {
        format!("{}/{role}/{}", self.name, parameter.name)
    }
}
