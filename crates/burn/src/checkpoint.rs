//! Passes the optimizer's state to the toolkit's checkpoints, and takes it from them.
//!
//! The toolkit asks for the state of one parameter at a time, but burn gives and takes only the state
//! of all parameters at once. A [`state::StagedState`] holds the state in between.

use std::sync::PoisonError;

use burn::module::Module;
use ringfuse::training::front::{self, Resume, Source, State};
use ringfuse::{ErrorKind, Result};

use crate::model::Model;
use crate::owned::Owned;
use crate::state;
use crate::tensors::{from_source, plain_type, zeros};

/// A field's role in a checkpoint is its name behind this prefix. So no field of a user's optimizer
/// collides with a role of the toolkit.
const PREFIX: &str = "state.";

impl<M: Module> Model<Owned<M>> {
    pub fn end_save(&self) {
        *self.trainer.staged.saving.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    /// Gives the optimizer the state that has been loaded, if the load has succeeded.
    pub fn end_load(&mut self, outcome: Result<()>) -> Result<()> {
        let loaded = std::mem::take(&mut self.trainer.staged.loading);
        outcome?;
        // Nothing is loaded from a checkpoint of local SGD that lacks the inner optimizers.
        if !loaded.is_empty() {
            let states =
                loaded.into_iter().map(|(index, fields)| (&self.parameters[index], fields));
            self.trainer.optimizer = state::import(&self.trainer.optimizer, states)?;
        }
        Ok(())
    }

    /// Fails unless the optimizer can take the stored state of a parameter as it is. burn would drop or
    /// convert what does not fit, without an error. So this loads a tiny state with the same fields
    /// into a copy of the optimizer, and looks at what has arrived.
    fn check_fits(&self, index: usize, stored: &[State]) -> Result<()> {
        let parameter = &self.parameters[index];
        let refuse = |why: String| {
            let message = format!("the optimizer state of {:?} {why}", parameter.plain.name);
            Err(front::error(ErrorKind::Checkpoint, &message))
        };
        let tiny = stored.iter().filter_map(|State { role, dtype, shape, .. }| {
            Some((role.strip_prefix(PREFIX)?.to_owned(), zeros(*dtype, &vec![1; shape.len()])))
        });
        let copy = state::import(&self.trainer.optimizer, [(parameter, tiny.collect())])?;
        let arrived = state::export(&copy)?.remove(&parameter.id).unwrap_or_default();
        for State { role, dtype, .. } in stored {
            let Some(data) = role.strip_prefix(PREFIX).and_then(|field| arrived.get(field)) else {
                return refuse("in the checkpoint is that of another optimizer or strategy".into());
            };
            if plain_type(data.dtype()) != *dtype {
                let loaded = data.dtype().name();
                return refuse(format!(
                    "holds {dtype}, but burn would load it as {loaded}. Make {dtype} the float type of burn's default device"
                ));
            }
        }
        Ok(())
    }
}

impl<M: Module> Resume for Model<Owned<M>> {
    fn state(&self, index: usize, _: &front::Parameter) -> Result<Vec<(State, Source<'_>)>> {
        if !self.steps(index) {
            return Ok(Vec::new());
        }
        let mut saving = self.trainer.staged.saving.lock().unwrap_or_else(PoisonError::into_inner);
        let states = match &mut *saving {
            Some(states) => states,
            none => none.insert(state::export(&self.trainer.optimizer)?),
        };
        let fields = states.remove(&self.parameters[index].id).unwrap_or_default();
        let tensors = fields.into_iter().map(|(field, data)| {
            let state =
                State::owned(&format!("{PREFIX}{field}"), plain_type(data.dtype()), data.shape());
            (state, Box::new(move |sink: front::Sink<'_>| sink(data.as_bytes())) as Source<'_>)
        });
        Ok(tensors.collect())
    }

    fn state_to_load(
        &self,
        index: usize,
        _: &front::Parameter,
        stored: &[State],
    ) -> Result<Vec<State>> {
        // A rank checks the state of other ranks too, so that all ranks refuse a checkpoint alike.
        self.check_fits(index, stored)?;
        let own = stored.iter().filter(|_| self.steps(index));
        Ok(own.map(|state| State::owned(&state.role, state.dtype, &state.shape)).collect())
    }

    fn set_state(&mut self, index: usize, state: Vec<(State, Source<'_>)>) -> Result<()> {
        let fields = state.into_iter().map(|(State { role, dtype, shape, .. }, source)| {
            Ok((role[PREFIX.len()..].to_owned(), from_source(source, dtype, &shape)?))
        });
        self.trainer.staged.loading.push((index, fields.collect::<Result<_>>()?));
        Ok(())
    }
}
