//! The global weights of all the trained parameters of one type, with their outer optimizer.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::convert;
use super::mean::Mean;
use super::period::OuterTypes;
use crate::training::checkpoint::{Key, Placement};
use crate::training::float::Float;
use crate::training::front::{DType, Front, Parameter, State};
use crate::training::source::{Source, fill, source};
use crate::training::strategy::AVERAGING;
use crate::training::{Checkpoint, StoredCheckpoint, Strategy};
use crate::{Communicator, Result};

/// The vectors hold the group's parameters one after the other.
pub(super) struct Group<T> {
    /// The name of the group's collectives.
    name: String,
    /// What the names of the ranks' residuals start with in a checkpoint.
    residual_prefix: String,
    dtype: DType,
    strategy: Strategy,
    /// The parameters by their indices.
    members: BTreeMap<usize, Member>,
    global: Vec<T>,
    /// Empty if the outer optimizer has no momentum.
    momentum: Vec<T>,
    /// The weights from which this rank started the period, if they are not the global ones.
    start: Option<Vec<T>>,
    /// See [`Mean`].
    residual: Vec<T>,
    /// The mean of the previous period's changes. The lock is never taken. It only keeps a model
    /// `Sync` and unwind safe.
    overlapped: Mutex<Option<Mean<T>>>,
}

/// All that the outer loop keeps between two periods besides the weights, for a front that saves it in
/// its framework's own checkpoints. Each field has the bytes of the groups one after the other, or none.
#[derive(Clone, Debug, Default)]
pub struct OuterState {
    /// The outer optimizer's momentum, which is the same on all ranks.
    pub momentum: Vec<u8>,
    /// What the rounding to 8 bits has held back on this rank.
    pub residual: Vec<u8>,
}

struct Member {
    /// Where the parameter lies in the group's vectors.
    range: Range<usize>,
    updates: [u64; 1],
    /// Whether any rank had a gradient for it in the period whose mean comes next.
    had_gradient: bool,
}

impl<T: Float> Group<T> {
    /// Returns `None` if no trained parameter has the type `dtype`.
    pub fn new(
        model: &str,
        dtype: DType,
        parameters: &[Parameter],
        front: &impl Front,
        strategy: Strategy,
    ) -> Result<Option<Self>> {
        let (mut members, mut len) = (BTreeMap::new(), 0);
        for (index, parameter) in parameters.iter().enumerate() {
            if parameter.is_trained && parameter.dtype == dtype {
                members.insert(
                    index,
                    Member {
                        range: len..len + parameter.elements(),
                        updates: [0],
                        had_gradient: true,
                    },
                );
                len += parameter.elements();
            }
        }
        let mut group = Self {
            name: format!("ringfuse.{dtype} changes of {model}"),
            residual_prefix: format!("{model}/residual/{dtype}/"),
            dtype,
            strategy,
            members,
            global: Vec::new(),
            momentum: vec![T::zeroed(); len * strategy.outer.state_per_weight()],
            start: None,
            residual: Vec::new(),
            overlapped: Mutex::new(None),
        };
        group.global = group.read_local(front)?;
        Ok((!group.members.is_empty()).then_some(group))
    }

    pub fn poll(&mut self, comm: &Communicator) -> Result<()> {
        if let Some(mean) = self.overlapped().take() {
            *self.overlapped() = Some(mean.poll(comm, &self.name, &mut self.residual)?);
        }
        Ok(())
    }

    /// Ends a period in which `divisor` ranks took a local step, and sets the local weights.
    pub fn end_period(
        &mut self,
        comm: &Communicator,
        front: &mut impl Front,
        divisor: u64,
        had_gradient: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let (mut change, start) = (self.read_local(front)?, self.start.take());
        let start = start.as_ref().unwrap_or(&self.global);
        change.iter_mut().zip(start).for_each(|(local, &start)| *local = start - *local);
        if let Some(mean) = self.overlapped().take() {
            self.outer_step(comm, mean)?;
        }
        for (&index, member) in &mut self.members {
            member.had_gradient = had_gradient(index);
        }
        if divisor > 0 {
            if self.strategy.overlaps {
                // The mean arrives only a period later. Until then this rank's own change stands in
                // for it, so that the next period does not repeat this one's progress.
                let mut estimate = self.global.clone();
                update(
                    &self.strategy,
                    &self.members,
                    &mut estimate,
                    &mut self.momentum.clone(),
                    &change,
                );
                convert::round(&mut estimate, self.dtype);
                self.start = Some(estimate);
            }
            let wire = OuterTypes::of(self.dtype).wire;
            let Self { name, strategy, residual, .. } = self;
            let mean = Mean::start(comm, name, strategy, wire, change, divisor, residual);
            if self.strategy.overlaps {
                *self.overlapped() = Some(mean);
            } else {
                self.outer_step(comm, mean)?;
            }
        }
        self.write_local(front)
    }

    pub fn broadcast(
        &mut self,
        comm: &Communicator,
        root: usize,
        front: &mut impl Front,
    ) -> Result<()> {
        comm.grouped_broadcast(&self.name, &mut [&mut self.global, &mut self.momentum], root)?;
        let mut updates: Vec<_> = self.members.values_mut().map(|it| &mut it.updates).collect();
        comm.grouped_broadcast(&self.name, &mut updates, root)?;
        self.write_local(front)
    }

    /// Returns a member's global weights, its count of updates, and its momentum.
    pub fn tensors(&self, index: usize) -> Option<[Source<'_>; 3]> {
        let Member { range, updates, .. } = self.members.get(&index)?;
        let weights = convert::as_source(&self.global[range.clone()], self.dtype);
        Some([weights, source(updates), source(self.momentum.get(range.clone()).unwrap_or(&[]))])
    }

    /// The reverse of [`tensors`](Self::tensors), with the weights taken from `front`. It does nothing
    /// for a parameter of another group.
    pub fn load(
        &mut self,
        index: usize,
        front: &impl Front,
        state: &[(State, Source<'_>)],
    ) -> Result<()> {
        let Some(Member { range, updates, .. }) = self.members.get_mut(&index) else {
            return Ok(());
        };
        let mut weights = Vec::with_capacity(range.len());
        convert::read(front, index, self.dtype, &mut weights)?;
        self.global[range.clone()].copy_from_slice(&weights);
        let momentum = self.momentum.get_mut(range.clone()).unwrap_or_default();
        *updates = [0];
        momentum.fill(T::zeroed());
        state.first().map_or(Ok(()), |(_, stored)| fill(updates, stored))?;
        state.get(1).map_or(Ok(()), |(_, stored)| fill(momentum, stored))
    }

    /// The size of one value for each weight.
    pub fn bytes(&self) -> usize {
        size_of_val(&self.global[..])
    }

    pub fn append_state(&self, state: &mut OuterState) {
        state.momentum.extend_from_slice(bytemuck::cast_slice(&self.momentum));
        state.residual.extend_from_slice(bytemuck::cast_slice(&self.residual));
    }

    /// Takes this group's values from the front of each slice. An empty slice stands for zeros.
    pub fn take_state<'a>(&mut self, momentum: &mut &'a [u8], residual: &mut &'a [u8]) {
        let (len, bytes) = (self.momentum.len(), self.bytes());
        [self.momentum, self.residual] = [momentum, residual]
            .map(|rest| bytemuck::pod_collect_to_vec(rest.split_off(..bytes).unwrap_or_default()));
        self.momentum.resize(len, T::zeroed());
    }

    pub fn save_residual<'a>(&'a self, checkpoint: &mut Checkpoint<'a>, rank: usize) {
        if !self.residual.is_empty() {
            let (name, shape) = (format!("{}{rank}", self.residual_prefix), [self.residual.len()]);
            checkpoint.add_values(
                name,
                &self.residual,
                &shape,
                Placement::Owned(Key::Number(rank)),
            );
        }
    }

    /// Checks the stored residuals, and returns each one's name with the rank that saved it.
    pub fn stored_residuals<'a>(
        &self,
        stored: &'a StoredCheckpoint,
    ) -> Result<Vec<(&'a str, usize)>> {
        let saver = |name: &str| name.strip_prefix(&self.residual_prefix)?.parse().ok();
        let all: Vec<_> = stored.names().filter_map(|name| Some((name, saver(name)?))).collect();
        all.iter().try_for_each(|(name, _)| stored.check::<T>(name, &[self.global.len()]))?;
        Ok(all)
    }

    /// Only the sum of all ranks' residuals matters, so a rank may take over several.
    pub fn load_residual(
        &mut self,
        stored: &StoredCheckpoint,
        rank: usize,
        size: usize,
    ) -> Result<()> {
        self.residual.clear();
        for (name, saver) in self.stored_residuals(stored)? {
            if Key::Number(saver).owner(size) == rank {
                let more = stored.read::<T>(name)?.into_inner();
                self.residual.resize(more.len(), T::zeroed());
                self.residual.iter_mut().zip(more).for_each(|(sum, more)| *sum = *sum + more);
            }
        }
        Ok(())
    }

    fn outer_step(&mut self, comm: &Communicator, mean: Mean<T>) -> Result<()> {
        let mean = mean.wait(comm, &self.name, &mut self.residual)?;
        update(&self.strategy, &self.members, &mut self.global, &mut self.momentum, &mean);
        // A rank that takes no step must see no change, and a checkpoint must hold the exact weights.
        convert::round(&mut self.global, self.dtype);
        self.members.values_mut().for_each(|member| member.updates[0] += 1);
        Ok(())
    }

    fn read_local(&self, front: &impl Front) -> Result<Vec<T>> {
        let mut local = Vec::with_capacity(self.members.values().map(|it| it.range.len()).sum());
        self.members.keys().try_for_each(|&at| convert::read(front, at, self.dtype, &mut local))?;
        Ok(local)
    }

    fn write_local(&self, front: &mut impl Front) -> Result<()> {
        let start = self.start.as_ref().unwrap_or(&self.global);
        self.members.iter().try_for_each(|(&index, Member { range, .. })| {
            front.write_weights(index, convert::as_source(&start[range.clone()], self.dtype))
        })
    }

    fn overlapped(&mut self) -> &mut Option<Mean<T>> {
        self.overlapped.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The outer step. A parameter that had no gradient is only averaged. Otherwise the momentum would go on
/// moving a frozen layer, and could make a batch norm's running variance negative.
fn update<T: Float>(
    strategy: &Strategy,
    members: &BTreeMap<usize, Member>,
    weights: &mut [T],
    momentum: &mut [T],
    change: &[T],
) {
    for Member { range, had_gradient, .. } in members.values() {
        let (rule, momentum) = match had_gradient {
            true => (strategy.outer, momentum.get_mut(range.clone()).unwrap_or_default()),
            false => (AVERAGING, Default::default()),
        };
        rule.update_sgd(&mut weights[range.clone()], momentum, &change[range.clone()]);
    }
}
