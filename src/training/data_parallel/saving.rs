//! Puts a model into a checkpoint, and takes it out again.
//!
//! An optimizer's tensors are called `PREFIX/ROLE/PARAMETER`. The prefix is the model's name for the
//! optimizer that the ranks step together, which under local SGD is the outer one. Each rank's inner
//! optimizer has the prefix `NAME/inner/RANK`.

use std::collections::BTreeSet;
use std::ops::Range;

use super::DataParallel;
use crate::Result;
use crate::collective::row_share;
use crate::error::error;
use crate::training::checkpoint::Placement;
use crate::training::front::{DType, Front, OuterState, Parameter, Resume, State, keys};
use crate::training::local_sgd::LocalSgd;
use crate::training::source::{Source, source};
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
        let inner_ranks = [if self.local_sgd.is_some() { self.size as u64 } else { 0 }];
        let name = format!("{}/inner_ranks", self.name);
        checkpoint.add(name, DType::U64, &[], Placement::Replicated, source(inner_ranks));
        let keys = keys(&self.parameters);
        for (index, parameter) in self.parameters.iter().enumerate() {
            let own: Source<'a> = Box::new(move |sink| self.front.read_weights(index, sink));
            let (weights, state) = match &self.local_sgd {
                _ if !parameter.is_trained => (own, Vec::new()),
                None => (own, self.front.state(index, parameter)?),
                Some(local_sgd) => {
                    for (state, source) in self.front.state(index, parameter)? {
                        let name = tensor_name(&self.inner(self.rank), &state.role, parameter);
                        let placement = Placement::Local { rank: self.rank, size: self.size };
                        checkpoint.add(name, state.dtype, &state.shape, placement, source);
                    }
                    let [weights, state @ ..] = local_sgd.tensors(index);
                    let roles = F::state_of_rule(parameter, &self.strategy.outer);
                    (weights, roles.into_iter().zip(state).collect())
                }
            };
            let Parameter { dtype, shape, .. } = parameter;
            let name = tensor_name(&self.name, "weights", parameter);
            checkpoint.add(name, *dtype, shape, Placement::Replicated, weights);
            for (state, source) in state {
                let placement = match self.share(parameter, &state) {
                    Some(own) => Placement::Share { weights: parameter.elements(), own },
                    None if state.is_owned && self.strategy.is_sharded => {
                        Placement::Owned(keys[index])
                    }
                    None => Placement::Replicated,
                };
                let name = tensor_name(&self.name, &state.role, parameter);
                checkpoint.add(name, state.dtype, &state.shape, placement, source);
            }
        }
        if let Some(local_sgd) = &self.local_sgd {
            local_sgd.save_residuals(checkpoint, self.rank);
        }
        Ok(())
    }

    /// Restores what [`save`](Self::save) has saved, with any strategy and on any number of ranks. If
    /// the checkpoint does not fit this model, the call fails and changes nothing.
    pub fn load(&mut self, stored: &StoredCheckpoint) -> Result<()> {
        self.check_no_mean_in_flight()?;
        let steps = format!("{}/steps", self.name);
        stored.check::<u64>(&steps, &[])?;
        self.check_has_all_parameters(stored)?;
        self.check_owners(stored)?;
        let [own, outer] = self.optimizers_in(stored)?;
        let mut tensors = Vec::new();
        for (index, parameter) in self.parameters.iter().enumerate() {
            let name = tensor_name(&self.name, "weights", parameter);
            let weights = stored.source(name, parameter.dtype, &parameter.shape, None)?;
            let own = self.stored_state(own.as_ref(), parameter, |available| {
                self.front.state_to_load(index, parameter, available)
            })?;
            let outer = self.stored_state(outer.as_ref(), parameter, |_| {
                Ok(F::state_of_rule(parameter, &self.strategy.outer))
            })?;
            tensors.push((weights, own, outer.unwrap_or_default()));
        }
        if let Some(local_sgd) = &mut self.local_sgd {
            local_sgd.load_residuals(stored, self.rank, self.size)?;
        }
        stored.read_into(&steps, &mut self.steps)?;
        self.drop_unsent_work()?;
        for (index, (weights, own, outer)) in tensors.into_iter().enumerate() {
            self.front.write_weights(index, weights)?;
            if let Some(own) = own {
                self.front.set_state(index, own)?;
            }
            if let Some(local_sgd) = &mut self.local_sgd {
                local_sgd.load(index, &self.front, &outer)?;
            }
        }
        Ok(())
    }

    /// Returns what the front's optimizer loads, and what the outer one loads.
    fn optimizers_in<'a>(
        &self,
        stored: &'a StoredCheckpoint,
    ) -> Result<[Option<StoredOptimizer<'a>>; 2]> {
        let (name, mut inner_ranks) = (format!("{}/inner_ranks", self.name), [0_u64]);
        let has_inner_ranks = stored.shape(&name).is_some();
        if has_inner_ranks {
            stored.read_into(&name, &mut inner_ranks)?;
        }
        let together = Some(self.name.clone());
        let prefixes = match (self.local_sgd.is_some(), inner_ranks[0] as usize) {
            // An older checkpoint of local SGD has only the outer optimizer.
            (true, _) if !has_inner_ranks => [None, together],
            (_, 0) => [together, None],
            (true, savers) => [Some(self.inner(self.rank % savers)), together],
            (false, _) if stored.is_commit() => {
                let why = "was committed under local SGD, and needs that strategy";
                return Err(stored.error(format!("{:?} {why}", self.name)));
            }
            (false, _) => [Some(self.inner(0)), None],
        };
        Ok(prefixes.map(|prefix| Some(StoredOptimizer::new(stored, prefix?))))
    }

    /// Fails if the checkpoint is that of a larger model, whose other parameters would be dropped.
    fn check_has_all_parameters(&self, stored: &StoredCheckpoint) -> Result<()> {
        let prefix = format!("{}/weights/", self.name);
        let ours: BTreeSet<_> = self.parameters.iter().map(|it| &it.name[..]).collect();
        let mut saved = stored.names().filter_map(|name| name.strip_prefix(&prefix));
        match saved.find(|name| !ours.contains(name)) {
            None => Ok(()),
            Some(name) => Err(stored.error(format!(
                "{:?} was saved with the parameter {name:?}, which it now lacks. To take only some \
                 parameters, use StoredCheckpoint::read",
                self.name
            ))),
        }
    }

    /// Fails if a commit has given this rank a state that another rank now needs. That rank would take the
    /// parameter for one that has never had a gradient.
    fn check_owners(&self, stored: &StoredCheckpoint) -> Result<()> {
        let roles = StoredOptimizer::new(stored, self.name.clone()).roles;
        for (parameter, key) in self.parameters.iter().zip(keys(&self.parameters)) {
            let is_only_ours =
                self.size == 1 || self.strategy.is_sharded && key.owner(self.size) == self.rank;
            let mut names = roles.iter().map(|role| tensor_name(&self.name, role, parameter));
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

    /// Returns this rank's part of one parameter's state in `optimizer`, or `None` if it loads none.
    /// `choose` gets the tensors that are there, and returns those to load.
    fn stored_state<'a>(
        &self,
        optimizer: Option<&StoredOptimizer<'a>>,
        parameter: &Parameter,
        choose: impl FnOnce(&[State]) -> Result<Vec<State>>,
    ) -> Result<Option<Vec<(State, Source<'a>)>>> {
        let Some(StoredOptimizer { stored, prefix, roles }) =
            optimizer.filter(|_| parameter.is_trained)
        else {
            return Ok(None);
        };
        let describe = |role: &&str| {
            let name = tensor_name(prefix, role, parameter);
            Some(State::replicated(role, stored.dtype(&name)?, stored.shape(&name)?))
        };
        let available: Vec<_> = roles.iter().filter_map(describe).collect();
        let chosen = choose(&available)?;
        // A rank that loads nothing leaves the parameter to its owner.
        let is_left_over = |it: &&State| chosen.iter().all(|chosen| chosen.role != it.role);
        if let Some(state) = available.iter().find(is_left_over).filter(|_| !chosen.is_empty()) {
            let name = tensor_name(prefix, &state.role, parameter);
            return Err(stored.error(format!("{name:?} is the state of another optimizer")));
        }
        let with_source = |state: State| {
            let name = tensor_name(prefix, &state.role, parameter);
            let share = self.share(parameter, &state).map(|own| (parameter.elements(), own));
            let source = stored.source(name, state.dtype, &state.shape, share)?;
            Ok((state, source))
        };
        chosen.into_iter().map(with_source).collect::<Result<_>>().map(Some)
    }

    /// The weights for which this rank has the values of `state`, or `None` if it has the whole tensor.
    fn share(&self, parameter: &Parameter, state: &State) -> Option<Range<usize>> {
        let is_divided = self.strategy.is_sharded && state.is_per_weight;
        is_divided.then(|| row_share(parameter.elements(), self.rank, self.size))
    }

    /// The prefix of the inner optimizer of `rank`.
    fn inner(&self, rank: usize) -> String {
        format!("{}/inner/{rank}", self.name)
    }
}

impl<F: Front> DataParallel<F> {
    /// Copies the state of the outer loop, after `finish_epoch`. `None` unless the strategy is local SGD.
    pub fn outer_state(&self) -> Option<OuterState> {
        self.local_sgd.as_ref().map(LocalSgd::state)
    }

    /// Restores what [`outer_state`](Self::outer_state) has returned, before the first step.
    pub fn set_outer_state(&mut self, state: &OuterState) -> Result<()> {
        self.local_sgd.as_mut().map_or(Ok(()), |local_sgd| local_sgd.set_state(state))
    }
}

/// The state of one optimizer in a checkpoint.
struct StoredOptimizer<'a> {
    stored: &'a StoredCheckpoint,
    prefix: String,
    /// The roles that any parameter has.
    roles: BTreeSet<&'a str>,
}

impl<'a> StoredOptimizer<'a> {
    fn new(stored: &'a StoredCheckpoint, prefix: String) -> Self {
        let role =
            |name: &'a str| Some(name.strip_prefix(&prefix)?.strip_prefix('/')?.split_once('/')?.0);
        let roles = stored.names().filter_map(role);
        let roles = roles.filter(|role| !["weights", "inner", "residual"].contains(role)).collect();
        Self { stored, prefix, roles }
    }
}

fn tensor_name(prefix: &str, role: &str, parameter: &Parameter) -> String {
    format!("{prefix}/{role}/{}", parameter.name)
}
